"""The adapter's calls that give TensorDicts."""

from tensordict import TensorDict
from torch import Tensor

from .._batch import Batch
from .._errors import NoStreamError
from .._replay import ReplayBuffer
from .._types import Ids
from . import _breaks, _data, _rewards, _slices
from ._indices import mark_as_ids
from ._state import AdapterState


class ReadMethods(AdapterState):
    def sample(self, batch_size: int, include_info: bool) -> tuple[TensorDict, dict[str, Tensor]]:
        try:
            with self._store.lock:  # rewards may be read in a second call
                data, info = (
                    self._sample_rows(batch_size) if self._slice_len is None else self._sample_slices(batch_size)
                )
        except NoStreamError:
            raise _breaks.no_stream(leaf.path for leaf in self._store.leaves) from None
        self._was_sampled = True
        return data if include_info else data.exclude(*info), info

    def _sample_rows(self, batch_size: int) -> tuple[TensorDict, dict[str, Tensor]]:
        buffer, epoch = self._buffer, self._epoch
        assert isinstance(buffer, ReplayBuffer)
        if epoch is None:
            batch = buffer.sample(
                batch_size, images=self.images, n_step=self._n_step, gamma=self._horizon(), beta=self.beta
            )
        else:
            batch = epoch.take(buffer, batch_size, self._get)
        info = {"index": batch.ids, "priority_weight": batch.weights} if self._prioritized else {"index": batch.ids}
        return self._as_tensordict(buffer, batch, info), info

    def _sample_slices(self, batch_size: int) -> tuple[TensorDict, dict[str, Tensor]]:
        buffer, length = self._buffer, self._slice_len or 1
        count, _ = _slices.count_and_length(batch_size, None, length)
        if not self._has_endings and self._store.leaves:
            _slices.require_known_endings(self._store.settings, self._store.leaves, self._given_keys)
            self._has_endings = True
        if self._epoch is None:
            batch = buffer.sample(count, images=self.images, beta=self.beta)
        else:
            batch = self._epoch.take(buffer, count, self._get)
        entries, info = _slices.flattened(batch, buffer.num_envs or 1, self._prioritized)
        return _data.to_tensordict(entries | info, mark_as_ids(info["index"]).shape, buffer.device, self._groups), info

    def _get(self, ids: Tensor) -> Batch:
        try:
            if isinstance(self._buffer, ReplayBuffer):
                return self._buffer.get(ids, images=self.images, n_step=self._n_step, gamma=self._horizon())
            return self._buffer.get(ids, images=self.images)
        except NoStreamError:
            raise _breaks.no_stream(leaf.path for leaf in self._store.leaves) from None

    def __getitem__(self, index: Ids | slice) -> TensorDict:
        with self._store.lock:
            ids, axes = self._live_ids(index)
            if isinstance(self._rows, ReplayBuffer):
                data = self._as_tensordict(self._rows, batch := self._get(ids), {"index": batch.ids})
            else:
                batch = self._rows.get(ids, images=self.images)
                entries = _slices.stored_entries(batch) | {"index": batch.ids}
                data = _data.to_tensordict(entries, ids.shape, self._buffer.device, self._groups)
        mark_as_ids(batch.ids)
        return data if len(axes) == 1 else data.reshape(axes) if axes else data[0]

    def _horizon(self) -> float | None:
        """The gamma of a read. The first n-step read finds the rewards here, so a refusal comes before the sample."""
        if self._n_step == 1:
            return None
        if self._rewards is None and self._store.leaves:
            self._rewards = _rewards.Rewards.of(self._store.settings, self._store.leaves, self._given_keys)
        return self._gamma

    def _as_tensordict(self, rows: ReplayBuffer, batch: Batch, info: dict[str, Tensor]) -> TensorDict:
        entries = {**batch._fields, **info}
        if self._n_step == 1 or self._gamma is None:
            return _data.to_tensordict(entries, batch.ids.shape, self._buffer.device, self._groups)
        reward = _data.entry(entries, self._reward_path)
        entries[_rewards.STEPS] = _rewards.steps_like(reward, batch.steps)
        data = _data.to_tensordict(entries, batch.ids.shape, self._buffer.device, self._groups)
        if self._rewards is not None:
            self._rewards.complete(data, rows, batch, self._n_step, self._gamma)
        return data
