"""The adapter's calls that change rows and priorities."""

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor

from gpureplay_kernels.streams import capturing

from .._adapting import as_breaks, compared_paths
from .._inputs.arrays import CPU
from .._types import Ids, Values
from . import _assigning, _breaks, _data, _slices
from ._indices import mark_as_ids, may_be_positions, refuse_positions
from ._priorities import reduced
from ._state import AdapterState


class WriteMethods(AdapterState):
    def add(self, data: TensorDictBase) -> Tensor:
        envs = self._num_envs
        expected = () if envs is None else (envs,)
        if _data.batch_size_of(data) != expected:
            raise ValueError(
                f"add takes one step, of batch size {list(expected)} for num_envs={envs}, "
                f"got {list(data.batch_size)}; extend takes many"
            )
        return self._write(data, True)

    def extend(self, data: TensorDictBase, with_priorities: bool) -> Tensor:
        size, envs = data.batch_size, self._num_envs
        if envs is not None and (len(size) < 2 or math.prod(size[:-1]) != envs):
            raise ValueError(
                f"a buffer with num_envs={envs} takes [{envs}, time], got batch size {list(size)}: match num_envs to "
                "the collector's and do not flatten its data; for one unbatched env, pass data.unsqueeze(0)"
            )
        return self._write(data, with_priorities, has_time=True)

    def _write(self, data: TensorDictBase, with_priorities: bool, has_time: bool = False) -> Tensor:
        size, envs = data.batch_size, self._buffer.num_envs
        if self._n_step > 1 and "steps_to_next_obs" in data:
            raise ValueError("the data has n-step returns already: drop the MultiStep postproc, or n_step")
        count, time = size.numel(), size[-1] if has_time else 1
        length = count if self._flat_slices else time  # of each env's part

        def time_first(tensor: Tensor) -> Tensor:
            row = tensor.shape[len(size) :]
            return tensor.reshape(count, *row) if envs is None else tensor.reshape(envs, length, *row).transpose(0, 1)

        groups: _data.Groups = {}
        steps = self._stored_part(data, groups)
        mask = _data.padding_mask(steps, size)
        if envs is not None or len(size) != 1:
            steps = _data.map_tensors(steps, time_first)
        priorities = data.get(self.priority_key, None) if self._prioritized and with_priorities else None
        mask = None if mask is None else time_first(mask)
        priorities = None if priorities is None else time_first(reduced(priorities, size))
        if self._slice_len is not None:
            steps = _slices.with_endings(steps, self._endings, time)
        device, indices = self._buffer.device, self._host_indices
        if capturing(device):
            if self._ordered:
                raise RuntimeError(
                    "with n_step, slices or single frames, each write is compared with the one before it, so it "
                    "cannot be captured in a CUDA graph: write eagerly, and capture the sample and the update"
                )
            indices.is_in_a_graph = True
        with self._store.lock:  # makes a write and its breaks one step
            next_ids = indices.forget()
            if self._ordered:
                ids = self._extend_in_order(steps, length, mask, priorities)
            else:
                ids = self._buffer.extend(steps, mask=mask, priorities=priorities, return_ids=True)
            self._groups = groups
            self._write_count += count
            if self._epoch is not None:
                self._epoch.is_stale = True
            indices.advance(next_ids, len(ids), mask)
            # A TensorDict on the host would wait for the GPU to download its entry.
            downloads = device.type == "cuda" and data.device == CPU and not data.is_locked
            entry = indices.of_latest_write(len(ids), mask) if downloads else None
        index = mark_as_ids((ids if envs is None else ids.T).reshape(size))
        if not data.is_locked:
            data.set("index", index if entry is None else mark_as_ids(entry.T.reshape(size)))
        return index

    def _extend_in_order(
        self, steps: _data.Step, length: int, mask: Tensor | None, priorities: Tensor | None
    ) -> Tensor:
        """Steps [T, E] continue the steps before them, in this write or the last, unless the data shows a reset."""
        if self._writing:
            raise RuntimeError("a signal handler cannot write to a buffer while the program is writing to it")
        try:
            self._writing = True
            store, lead = self._store, (length, self._buffer.num_envs or 1)
            if store.ring is None:
                self._settle_roles(self._unsettled_settings().first_schema(steps, lead, self._buffer.device).leaves)
            if not length:
                return self._buffer.extend(steps, return_ids=True)
            compared = self._compared = self._compared or compared_paths(store)
            links, stopped_at = _breaks.links_of(steps), self._stopped_at
            stops = zip(links, stopped_at, strict=False)
            if any(stop is not None and link.start.shape[1:] != stop.shape for link, stop in stops):
                stopped_at = []  # The write refuses wrong shapes, and takes [1] for [].
            cuts, jumps = _breaks.breaks_of(steps, links, compared, stopped_at, mask)
            if cuts or jumps:
                none = torch.zeros_like((cuts or jumps)[0])
                breaks = as_breaks(_breaks.union([none, *cuts]), _breaks.union([none, *jumps]), store.device)
                ids = store.append(steps, True, None, mask, priorities, True, breaks)
                assert ids is not None
            else:
                ids = self._buffer.extend(steps, priorities=priorities, return_ids=True)
            self._stopped_at = [
                link.stop[-1].detach().clone() if _breaks.is_own(link, compared) else None for link in links
            ]
            if mask is not None:  # Padded data has a row for each trajectory, so the next write does not continue it.
                self._buffer.end_episodes()
        finally:
            self._writing = False
        return ids

    def __setitem__(self, index: Ids | slice, data: TensorDictBase) -> None:
        size = _data.batch_size_of(data)
        with self._store.lock:
            ids, axes = self._live_ids(index)
            if size not in (axes, (*axes, 1), ()):
                raise ValueError(f"the index gives rows of batch size {list(axes)}, but the data has {list(size)}")

            def as_rows(tensor: Tensor) -> Tensor:
                row = tensor.shape[len(size) :]
                return tensor.reshape(len(ids), *row) if size else tensor.expand(len(ids), *row)

            values = _data.map_tensors(self._stored_part(data, {}), as_rows)
            if self._n_step > 1:
                values = _assigning.without_steps(values)
            if self.images and "index" in data:
                _assigning.refuse_images(values, self.images)
            priorities = data.get(self.priority_key, None) if self._prioritized else None
            priorities = None if priorities is None else as_rows(reduced(priorities, size))
            if len(ids):
                self._rows.update(
                    ids, _assigning.without_fixed(self._store.settings, self._rows, ids, values, self._ordered)
                )
                if priorities is not None:
                    self._buffer.update_priorities(ids, priorities)

    def _stored_part(self, data: TensorDictBase, groups: _data.Groups) -> _data.Step:
        return _data.to_step(data, groups, ("index", "priority_weight", *[self.priority_key] * self._prioritized))

    def update_priority(self, index: Ids, priority: Values) -> None:
        if self._prioritized:
            index = torch.as_tensor(index)
            if may_be_positions(index, self._store, self._was_sampled):
                with self._store.lock:
                    refuse_positions(index, self._rows, len(self._buffer), self._was_sampled)
            self._set_priorities(index, torch.as_tensor(priority))

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        if self._prioritized:
            self._set_priorities(data["index"], data[self.priority_key])

    def _set_priorities(self, ids: Tensor, priority: Tensor) -> None:
        if ids.ndim != 1 or priority.shape != ids.shape:
            largest = reduced(priority, ids.shape) if priority.numel() != 1 else priority.reshape(())
            ids, priority = ids.reshape(-1), largest.expand(ids.shape).reshape(-1)
        self._buffer.update_priorities(ids, priority)
