"""The buffer that is made with a capacity, whose indices are ids."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .. import _adapting, _replay
from .._inputs.arguments import real_number, whole_number
from .._options import Frames, Keys, Prioritized, Unset
from .._sequence import SequenceBuffer
from . import _data, _slices
from ._epochs import Epoch
from ._reading import ReadMethods
from ._state import AdapterState
from ._writing import WriteMethods


class CapacityForm(WriteMethods, ReadMethods):
    def __init__(
        self,
        capacity: Any,
        alpha: float | None,
        eps: float | None,
        beta: float | Tensor,
        options: Mapping[str, Any],
        *,
        num_envs: int | None,
        n_step: int,
        gamma: float | None,
        priority: Prioritized | None,
        frames: Frames | None,
        keys: Keys,
        replace: bool,
        slice_len: int | None,
    ) -> None:
        """`options` are further ones of `gpureplay.ReplayBuffer`."""
        self.beta = beta
        self._n_step = whole_number("n_step", n_step, 1)
        self._gamma = None if gamma is None else real_number("gamma", gamma, 0, 1)
        if self._n_step > 1 and gamma is None:
            raise ValueError(f"n_step={n_step} needs gamma, to sum the rewards")
        self._ordered = self._n_step > 1 or (isinstance(frames, Frames) and not frames.stacked)
        if slice_len is not None:
            self._slice_len = whole_number("slice_len", slice_len, 1)
            if self._n_step > 1:
                raise ValueError("slices hold single steps, so slice_len takes no n_step: use TorchRL's TD estimators")
            self._ordered, self._flat_slices = True, num_envs is None
        elif self._ordered and num_envs is None:
            raise ValueError(
                "n_step and Frames(stacked=False) need each env's steps in order, which flat data does not give: "
                "pass num_envs, and extend with [num_envs, time]"
            )
        if alpha is not None and priority is None:
            priority = Prioritized(alpha, 1e-8 if eps is None else eps, normalize="buffer")
        elif alpha is not None or eps is not None:
            raise ValueError("pass either alpha, with eps if you like, or priority=Prioritized(...)")
        if replace not in (True, False):
            raise TypeError(f"replace must be True or False, got {replace!r}")
        if not replace:
            if priority is not None:
                raise ValueError("replace=False gives every row once an epoch, so it takes no alpha or priority")
            self._epoch = Epoch()
        self._given_keys = keys
        if isinstance(keys, Keys) and self._slice_len is not None:
            keys, self._endings = _slices.roles(_data.with_torchrl_names(keys, frames is not None, False))
        elif isinstance(keys, Keys):
            keys = _data.with_torchrl_names(keys, frames is not None, frames is not None or self._ordered)
        options = {**options, "priority": priority, "frames": frames, "keys": keys}
        if self._slice_len is None:
            self._buffer = _replay.ReplayBuffer(capacity, num_envs=num_envs, **options)
        else:
            envs = 1 if num_envs is None else num_envs
            self._buffer = SequenceBuffer(capacity, self._slice_len, boundary="inside", num_envs=envs, **options)
        if keys.discount not in (None, Unset.UNSET):
            raise ValueError(
                "TorchRL's losses discount by gamma alone, so Keys.discount is not supported: where a discount is 0, "
                "set ('next', 'terminated') and ('next', 'done') instead"
            )
        self._prioritized, self._unsettled_keys = priority is not None, keys
        self._groups = {}
        self._stopped_at = []
        self._write_count = 0
        self._set_unsaved_state()

    @classmethod
    def taken_from(cls, attributes: dict[str, Any]) -> "CapacityForm":
        """Its own are removed from these attributes of an earlier release's buffer, and a user's stay."""
        form = cls.__new__(cls)
        form.__setstate__({name: attributes.pop(name) for name in AdapterState.__annotations__ if name in attributes})
        return form

    @property
    def lock(self) -> Any:
        return self._store.lock

    @property
    def ran_out(self) -> bool:
        return self._epoch is not None and self._epoch.is_over

    @property
    def write_count(self) -> int:
        return self._write_count

    def check_batch_size(self, batch_size: int) -> None:
        if self._slice_len is not None:
            _slices.count_and_length(batch_size, None, self._slice_len)

    def __len__(self) -> int:
        return len(self._buffer)

    def __repr__(self) -> str:
        return repr(self._buffer)

    def empty(self, empty_write_count: bool) -> None:
        with self._store.lock:
            self._buffer.clear()
            self._epoch = self._epoch and Epoch()
            if empty_write_count:
                self._write_count = 0

    def state_dict(self) -> dict[str, Any]:
        with self._store.lock:
            return {
                "buffer": self._buffer.state_dict(),
                "groups": dict(self._groups),
                "stopped_at": list(self._stopped_at),
                "write_count": self._write_count,
                "beta": self.beta,
            } | ({} if self._epoch is None else {"epoch": dict(vars(self._epoch))})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._store.lock:
            self._host_indices.forget()
            _adapting.load_state_dict(self._store, state["buffer"], self._settle_roles)
            self._groups, self._stopped_at = dict(state["groups"]), list(state["stopped_at"])
            self._write_count, self.beta = state["write_count"], state["beta"]
            self._epoch = self._epoch and Epoch(**state.get("epoch", {}))
