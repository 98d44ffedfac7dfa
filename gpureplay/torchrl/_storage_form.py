"""The buffer that is made with `storage=`, which behaves as TensorDictReplayBuffer does."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from gpureplay_kernels.layout import LARGEST

from .._batch import Batch
from .._errors import EmptyBufferError
from .._inputs.arguments import as_seed, whole_number
from .._inputs.arrays import CPU, to_device
from .._options import Keys, Prioritized
from .._store import store_of
from .._types import Values
from . import _arguments, _data, _slices
from ._epochs import Epoch
from ._priorities import float_state, reduced
from ._sampler_view import SamplerView
from ._storage import Storage
from ._trajectories import Rule, Trajectories, boundary_entries

Info = dict[Any, Any]  # what a sampler says of its rows, under TensorDict keys
_NO_ROLES = _data.with_torchrl_names(Keys(), frames=False, episodes=False)


class StorageForm:
    """The sampler is only read, and at each sample, so that a change to its `beta` or `slice_len` takes effect."""

    batch_size: int | None
    priority_key: str | tuple[str, ...]

    def __init__(
        self,
        storage: Any,
        sampler: Any,
        options: Mapping[str, Any],
        *,
        transform: Any = None,
        transform_factory: Any = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        dim_extend: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        """`options` are those of `gpureplay.ReplayBuffer`."""
        self._sampler, self._collate, self._pins = sampler, collate_fn, pin_memory
        self._time_axis = storage.ndim - 1 if dim_extend is None else whole_number("dim_extend", dim_extend, 0)
        self._epoch = Epoch() if _arguments.gives_epochs(sampler) else None
        self._gives_slices = _arguments.gives_slices(sampler)
        self._trajectories: Trajectories | None = None  # The first sample of slices makes them.
        self._priority = None
        if _arguments.is_prioritized(sampler):
            self._priority = Prioritized(sampler.alpha, _arguments.private_setting(sampler, "_eps"), "buffer")
        options = dict(options, keys=_NO_ROLES, priority=self._priority)
        options["seed"] = _seed(options["seed"], generator)
        options["offload"] = _reusable(options["offload"])
        self._random = np.random.default_rng(options["seed"] % 2**64)
        rows = storage[:] if len(storage) else None
        if (device := options.pop("device")) is None:
            device = getattr(rows, "device", None) or storage.device or "auto"
        self.storage = Storage(storage.max_size, storage.ndim, device, not _arguments.is_on_disk(storage), options)
        self.write_count = 0
        if rows is not None:
            self._write(rows, 0, False)
            self.write_count = 0
        self.transform = _arguments.holding(transform, transform_factory).transform

    @property
    def lock(self) -> Any:
        return self.storage.lock

    @property
    def ran_out(self) -> bool:
        return self._epoch is not None and self._epoch.size > 0 and self._epoch.is_over

    @property
    def beta(self) -> Any:
        return getattr(self._sampler, "beta", 0.4)

    @beta.setter
    def beta(self, value: Any) -> None:
        self._sampler.beta = value

    @property
    def images(self) -> Any:
        return self.storage.images

    @images.setter
    def images(self, value: Any) -> None:
        self.storage.images = value

    def sampler_view(self) -> SamplerView:
        return SamplerView(self._sampler, self)

    def check_batch_size(self, batch_size: int) -> None:
        if self._gives_slices:
            _slices.count_and_length(batch_size, self._sampler.num_slices, self._sampler.slice_len)

    def __len__(self) -> int:
        return len(self.storage)

    def __repr__(self) -> str:
        return f"storage={self.storage!r}, sampler={self._sampler!r}"

    # Writing.

    def add(self, data: TensorDictBase) -> Any:
        _data.batch_size_of(data)
        if (data := self._inverted(data)) is None:
            return self._no_index()
        index = self._write(data, None, True)
        return int(index[0]) if index.ndim == 1 else torch.from_numpy(index[0])

    def extend(self, data: TensorDictBase, with_priorities: bool) -> Tensor:
        if (data := self._inverted(data)) is None:
            return self._no_index()
        index = self._write(data, self._time_axis, with_priorities)
        index = index if index.ndim == 1 else index.reshape(-1, self.storage.ndim)
        return to_device(index, torch.int64, data.device or CPU)

    def _inverted(self, data: TensorDictBase) -> Any:
        """It is None if a transform holds the steps back."""
        return self.transform.inv(data) if len(self.transform) else data

    def _no_index(self) -> Tensor:
        return torch.zeros(0, self.storage.ndim, dtype=torch.int64)

    def _write(self, data: TensorDictBase, time_axis: int | None, with_priorities: bool) -> Any:
        """Without a time axis, the data is one step."""
        storage, size = self.storage, list(_data.batch_size_of(data))
        names = list(data.names) if len(size) + (time_axis is None) > storage.ndim else [None] * len(size)
        if time_axis is None:
            size, names = [1, *size], [None, *names]
        if len(size) < max(storage.ndim, (time_axis or 0) + 1):
            raise ValueError(
                f"data of batch size {list(data.batch_size)} has too few axes for ndim={storage.ndim} and "
                f"dim_extend={self._time_axis}: extend takes [envs, time] and add takes [envs], unflattened"
            )
        groups: _data.Groups = {}
        steps = _data.to_step(data, groups, ("index",))
        if time_axis is None:
            steps = _data.map_tensors(steps, lambda leaf: leaf.unsqueeze(0))
        elif time_axis:
            steps = _data.map_tensors(steps, lambda leaf: leaf.transpose(0, time_axis))
            size[0], size[time_axis], names[time_axis] = size[time_axis], size[0], names[0]
        priorities = None
        if self._priority is not None and with_priorities:
            priorities = _data.entry(steps, _data.key_path(self.priority_key))
        if priorities is not None:
            priorities = reduced(priorities, torch.Size(size[: storage.ndim]), self._sampler.reduction)
        with storage.lock:
            trajectories, buffer, origin = self._current_trajectories(), storage.buffer, storage.origin
            index = storage.write(steps, torch.Size(size), groups, priorities)
            if storage.buffer is not buffer:  # The rows have moved, and have other ids.
                trajectories = self._trajectories = None
                if self._epoch is not None and self._epoch.unseen is not None:
                    self._epoch.unseen = self._epoch.unseen + (storage.origin - origin)
            self.write_count += size[0]
            if any(names[storage.ndim :]):
                storage.row_names = names[storage.ndim :]
            if self._epoch is not None:
                self._epoch.is_stale = True
            if trajectories is not None and size[0]:
                trajectories.follow(steps)
        return index

    def __setitem__(self, index: Any, data: Any) -> None:
        self.storage.assign(index, self._time_axis, self._inverted(data) if isinstance(data, TensorDictBase) else data)

    def empty(self, empty_write_count: bool) -> None:
        with self.lock:
            self.storage.clear()
            if self._priority is not None:
                self.storage.buffer.reset_max_priority()
            if self._trajectories is not None:
                self._trajectories.buffer.clear()
            self._epoch = self._epoch and Epoch()
            if empty_write_count:
                self.write_count = 0

    # Priorities.

    def update_priority(self, index: Any, priority: Values) -> None:
        if self._priority is None:
            return
        ndim, priority = self.storage.ndim, torch.as_tensor(priority)
        index = torch.stack([*map(torch.as_tensor, index)], -1) if isinstance(index, tuple) else torch.as_tensor(index)
        size = index.shape[:-1] if ndim > 1 and index.ndim > 1 else index.shape
        if len(size) < index.ndim and index.shape[-1] != ndim:
            raise ValueError(f"with ndim={ndim}, an index is [N, {ndim}] or a tuple, got {list(index.shape)}")
        if len(size) == 1 < ndim <= priority.ndim and priority.shape[:1] != size:  # It is shaped like a write's data.
            priority = priority.transpose(0, self._time_axis).flatten(0, ndim - 1)
        self._set_priorities(index if len(size) == 1 else index.reshape(-1, *index.shape[len(size) :]), priority, size)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        if self._priority is None:
            return
        ndim, index, priority = self.storage.ndim, data["index"], data.get(self.priority_key, None)
        if ndim > 1 and index.shape != (*data.batch_size, ndim):
            raise ValueError(f'with ndim={ndim}, "index" must be a sample\'s, with {ndim} numbers for each row')
        if priority is None:
            priority = float_state(store_of(self.storage.buffer), LARGEST).float()
        if ndim > 1:
            self._set_priorities(index.reshape(-1, ndim), priority, data.batch_size)
        else:  # If the sample has further axes, its first row along them gets the priority of all.
            size = data.batch_size[:1]
            self._set_priorities(index if index.ndim == 1 else index.reshape(size.numel(), -1)[:, 0], priority, size)

    def _set_priorities(self, index: Tensor, priority: Tensor, size: torch.Size) -> None:
        """`index` is [N] or [N, ndim], and `priority` is one number, N of them, or [*size, ...]."""
        if (count := priority.numel()) == 1:
            priority = priority.reshape(1).expand(index.shape[0])
        elif count != index.shape[0]:
            priority = reduced(priority, size, self._sampler.reduction)
        with self.storage.lock:
            ids = self.storage.ids_of_index(index)
            self.storage.buffer.update_priorities(ids, priority if priority.ndim == 1 else priority.reshape(-1))
            if (trajectories := self._current_trajectories()) is not None and len(ids):
                trajectories.reweigh(ids)

    # Reading.

    def __getitem__(self, index: Any) -> Any:
        if _data.is_key(index):
            return self[:][index]
        return self._finished(self.storage.read(index, self._time_axis))

    def _finished(self, data: Any) -> Any:
        data = data if self._collate is None else self._collate(data)
        data = self.transform(data) if len(self.transform) else data
        return data.pin_memory() if self._pins and data.device == CPU else data

    def sample(self, batch_size: int, include_info: bool) -> tuple[Any, Info]:
        storage = self.storage
        if self._priority is not None and self._sampler.alpha != self._priority.alpha:
            advice = f"it is fixed when the buffer is made, so set the sampler's back to {self._priority.alpha}"
            raise ValueError(_arguments.unsupported("a change of alpha", advice))
        # Transforms see the rows as they are stored. If nothing does, the info takes their entries' places at once.
        is_plain = include_info and self._collate is None and not self._pins and not len(self.transform)
        with storage.lock:
            if self._gives_slices:
                batch, info, axes = self._sample_slices(batch_size, is_plain)
            else:
                batch, info = self._sample_rows(whole_number("batch_size", batch_size, 1))
                axes = info["index"].shape[:1]
        if is_plain:
            data = storage.as_tensordict(_data.with_entries(batch._fields, info), axes)
        else:
            data = storage.as_stored(batch, axes)
        if len(axes) > 1:
            data.names = [None, self._sampler.time_dim_name]
            info = {key: value.unflatten(0, axes) for key, value in info.items()}
        if not is_plain:
            data = self._finished(data)
            if include_info:
                _include(data, info)
        if self._gives_slices or storage.ndim > 1:
            info["index"] = info["index"].unbind(-1)
        return data, info

    def _sample_rows(self, batch_size: int) -> tuple[Batch, Info]:
        buffer, images, sampler = self.storage.buffer, self.storage.images, self._sampler
        if self._priority is not None:
            batch = buffer.sample(batch_size, images=images, beta=sampler.beta)
            return batch, {"priority_weight": batch.weights, "index": batch["index"]}
        if self._epoch is None:
            batch = buffer.sample(batch_size, images=images)
        else:
            get = functools.partial(buffer.get, images=images)
            in_order = None if sampler.shuffle else self._ids_in_order
            batch = self._epoch.take(buffer, batch_size, get, sampler.drop_last, in_order)
        return batch, {"index": batch["index"]}

    def _ids_in_order(self) -> Tensor:
        return self.storage.ids_at(torch.arange(len(self.storage), device=self.storage.device))

    def _current_trajectories(self) -> Trajectories | None:
        known = self._trajectories
        return known if known is not None and known.stop == self.storage.next_id else None

    def _trajectories_for(self, length: int) -> Trajectories:
        storage, sampler, known = self.storage, self._sampler, self._current_trajectories()
        if not len(storage):
            raise EmptyBufferError("there is nothing to draw: the buffer is empty")
        boundaries = boundary_entries(sampler, storage) if known is None else (known.rule.paths, known.rule.are_ids)
        rule = Rule(length, sampler.strict_length, sampler.span[0], sampler.span[1], *boundaries, storage.revision)
        if known is None or known.rule != rule:
            if any(reach is not True and reach >= length for reach in sampler.span):
                raise ValueError(f"span must be less than the slices' length of {length}, got {sampler.span}")
            known = self._trajectories = Trajectories.of(storage, rule, int(self._random.integers(2**62)))
            storage.watched = rule.paths
        return known

    def _sample_slices(self, batch_size: int, in_place: bool) -> tuple[Batch, Info, tuple[int, ...]]:
        """Rows [N], their info, and the axes that N stands for. With `in_place`, the info may change their flags."""
        storage, sampler = self.storage, self._sampler
        count, length = _slices.count_and_length(batch_size, sampler.num_slices, sampler.slice_len)
        has_time_axis = getattr(sampler, "output_layout", "flat") == "batch_time"
        padded = has_time_axis or getattr(sampler, "pad_output", False)
        slices = self._trajectories_for(length).sample(count, padded, self.beta, self._random)
        batch = storage.buffer.get(slices.ids, images=storage.images)
        entries = batch._fields
        info: Info = {}
        if slices.weights is not None:
            info["priority_weight"] = slices.weights
        if has_time_axis:
            info[sampler.slice_end_key] = _slices.marked(slices.lasts, _slices.no_flags(slices.ids))
        elif sampler.truncated_key is not None:
            info |= _slices.end_flags(entries, slices.ids, slices.lasts, sampler.truncated_key, in_place)
        if slices.real is not None:
            info["collector", "mask"] = slices.real
        info |= _slices.start_flags(entries, slices.firsts, getattr(sampler, "init_key", "is_init"), in_place)
        info["index"] = entries["index"].unsqueeze(1) if storage.ndim == 1 else entries["index"]
        return batch, info, (count, length) if has_time_axis else slices.ids.shape

    # Saving.

    def state_dict(self) -> dict[str, Any]:
        with self.lock:
            state = self.storage.state_dict()
            state |= {"write_count": self.write_count, "random": self._random.bit_generator.state}
            state["transform"] = self.transform.state_dict()
            if self._priority is not None:
                state["beta"] = float(self.beta)
            if self._epoch is not None:
                state["epoch"] = dict(vars(self._epoch))
            if (trajectories := self._current_trajectories()) is not None:
                state["trajectories"] = trajectories.state_dict()
            return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self.lock:
            self.storage.load_state_dict(state)
            self._trajectories, self.write_count = None, state["write_count"]
            self._random.bit_generator.state = state["random"]
            self._epoch = self._epoch and Epoch(**state.get("epoch", {}))
            if self._priority is not None:
                self.beta = state["beta"]
            if self._gives_slices and "trajectories" in state:
                saved = Trajectories.from_state_dict(self.storage, state["trajectories"])
                if (saved.rule.paths, saved.rule.are_ids) == boundary_entries(self._sampler, self.storage):
                    self._trajectories = saved
            self.transform.load_state_dict(state["transform"])

    def __getstate__(self) -> dict[str, Any]:
        trajectories = self._current_trajectories()
        return vars(self) | {"_trajectories": trajectories and trajectories.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if (saved := state["_trajectories"]) is not None:
            self._trajectories = Trajectories.from_state_dict(self.storage, saved)


def _seed(seed: int | None, generator: torch.Generator | None) -> int:
    if seed is not None and generator is not None:
        raise ValueError("pass either seed or generator")
    device = CPU if generator is None else generator.device
    return as_seed(int(torch.randint(2**62, (), generator=generator, device=device)) if seed is None else seed)


def _reusable(names: Any) -> Any:
    """The first write makes the buffer again, so an iterator would be used up."""
    return list(names) if hasattr(names, "__next__") else names


def _include(data: TensorDict, info: Info) -> None:
    """For a sample that a transform may have moved or reshaped."""
    for key, value in info.items():
        size = data.batch_size if isinstance(data, TensorDictBase) else None
        if size is None or value.shape[: len(size)] != size[: value.ndim]:
            raise ValueError(
                f"the sample cannot hold {key!r}, since a transform or collate_fn has changed its type or its batch "
                "size: call sample(include_info=False), or reshape the sample afterwards"
            )
        data.set(key, _data.expanded(value, size))
