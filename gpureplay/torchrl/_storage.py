"""A buffer's rows, addressed by their positions in the storage that TorchRL would have kept."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from gpureplay_kernels.streams import capturing

from .._adapting import differ
from .._base import AnyBuffer
from .._batch import Batch
from .._inputs.arguments import id_vector
from .._options import Path
from .._replay import ReplayBuffer
from .._store import store_of
from .._store.locks import fork_safe_lock
from . import _assigning, _data
from ._data import Groups, Step
from ._widening import copy_widened

Numbers = TypeVar("Numbers", Tensor, NDArray[np.int64])
_SAVED = ("env_axes", "row_axes", "row_names", "groups", "origin", "watched", "revision")


class Storage:
    """Its shape is [time, *env_axes]. A position counts through that, from the first row since the last `clear`.

    All envs are written together, so the host knows every id. Each row stores its own coordinates, as "index".
    """

    def __init__(self, max_size: int, ndim: int, device: Any, widens: bool, options: Mapping[str, Any]) -> None:
        """Nothing is allocated until the first write.

        Args:
            device: With "auto", it is that of the first write.
            widens: Entries that earlier writes lacked are stored too. Otherwise they are left out.
            options: Those of `gpureplay.ReplayBuffer`.
        """
        self.lock = fork_safe_lock()
        self.ndim, self._widens, self._given = ndim, widens, (max_size, device, options)
        self.env_axes: tuple[int, ...] | None = None  # The first write fixes them, and the three below.
        self.row_axes: tuple[int, ...] = ()  # the batch axes that each row keeps
        self.row_names: list[str | None] = []  # of those axes, if any has a name
        self.groups: Groups = {}
        self.origin = 0  # This id has, or would have had, position 0.
        self.images: Any = None
        self.watched: tuple[Path, ...] = ()  # An assignment that changes one of these entries adds to `revision`.
        self.revision = 0
        self._next_id: int | None = 0  # It is None during a write, which may be interrupted.
        self.buffer = self._new_buffer((), None if options["backend"] else "cpu")

    def _new_buffer(self, env_axes: tuple[int, ...], auto: Any) -> ReplayBuffer:
        (max_size, device, options), envs = self._given, math.prod(env_axes)
        place = {"device": auto if device == "auto" else device, "num_envs": envs if env_axes else None}
        return self.under_the_lock(ReplayBuffer(-(-max_size // envs) * envs, **place, **options))

    def under_the_lock(self, buffer: AnyBuffer) -> AnyBuffer:
        """One lock for all the parts, since a fork takes locks in any order."""
        store_of(buffer).lock = self.lock
        return buffer

    # What TorchRL's storages show.

    @property
    def max_size(self) -> int:
        """The number of rows that it can hold. The first write rounds it up to whole steps of all envs."""
        return self.buffer.capacity

    @property
    def device(self) -> torch.device:
        return self.buffer.device

    @property
    def shape(self) -> torch.Size | None:
        """[time, *envs] of the rows so far, or None before the first write."""
        return None if self.env_axes is None else torch.Size([len(self) // self.envs, *self.env_axes])

    def __len__(self) -> int:
        return self.next_id - self.oldest_id

    def __getitem__(self, index: Any) -> Any:
        return self.read(index, 0)

    def __setitem__(self, index: Any, data: TensorDictBase) -> None:
        self.assign(index, 0, data)

    def __repr__(self) -> str:
        return f"Storage(max_size={self.max_size}, ndim={self.ndim}, shape={self.shape}, device='{self.device}')"

    # Ids.

    @property
    def envs(self) -> int:
        return self.buffer.num_envs or 1

    @property
    def next_id(self) -> int:
        if (known := self._next_id) is not None:
            return known
        with self.lock:
            return self.buffer.added

    @property
    def oldest_id(self) -> int:
        return max(self.origin, self.next_id - self.buffer.capacity)

    def ids_at(self, positions: Numbers) -> Numbers:
        """For positions from 0 to `max_size`: the ids of the rows that are there now, or else ids that are not live."""
        next_id, size = self.next_id, self.buffer.capacity
        return (positions - (next_id - self.origin)) % size + (next_id - size)

    def ids_of_index(self, index: Tensor) -> Tensor:
        """int64 [N], from positions [N] or coordinates [N, ndim]. A negative one gives -1, which TorchRL skips too.

        Only an index on the host is checked.
        """
        self._refuse_capture("update_priority")
        if index.dtype is not torch.int64:
            index = id_vector("index", index.reshape(-1), index.device).view(index.shape)
        size, numbers = self.buffer.capacity, index.numpy() if index.is_cpu else index
        axes = (size,) if index.ndim == 1 else (size // self.envs, *(self.env_axes or ()))
        positions: Any = numbers if index.ndim == 1 else numbers[:, 0]
        for axis in range(1, len(axes)):
            positions = positions * axes[axis] + numbers[:, axis]
        if isinstance(numbers, np.ndarray):
            if (numbers.view(np.uint64) < np.array(axes, np.uint64)).all():  # This also finds negative ones.
                return torch.from_numpy(self.ids_at(positions))
            if (numbers >= axes).any():
                raise IndexError(f"an index is beyond the storage, whose full shape is {list(axes)}")
        places, is_negative = torch.as_tensor(positions), index < 0 if index.ndim == 1 else (index < 0).any(1)
        return self.ids_at(places).masked_fill_(is_negative | (places >= size), -1)

    def _refuse_capture(self, call: str) -> None:
        if capturing(self.device):
            raise RuntimeError(
                f"with storage=, the host keeps the cursor, as in TorchRL, so {call} cannot be captured in a CUDA "
                "graph: call it eagerly, or pass a capacity in place of the storage"
            )

    # Writing.

    def write(self, steps: Step, size: torch.Size, groups: Groups, priorities: Tensor | None) -> NDArray[np.int64]:
        """Append steps and priorities of batch size [T, *env_axes, *row_axes]. Returns "index": [T] or [T, E, ndim]."""
        self._refuse_capture("a write")
        buffer, time, env_axes, row_axes = self.buffer, size[0], tuple(size[1 : self.ndim]), tuple(size[self.ndim :])
        if self.env_axes is None:
            first = next((_data.entry(steps, path) for path in _data.leaf_paths(steps)), None)
            if first is None or not math.prod(env_axes):
                raise ValueError("the data must have at least one entry, and one env")
            buffer = self._new_buffer(env_axes, first.device)
        elif (env_axes, row_axes) != (self.env_axes, self.row_axes):
            raise ValueError(
                f"each step of this storage has batch size {[*self.env_axes, *self.row_axes]}, as in its first write, "
                f"but the data's have {list(size[1:])}. To store [envs, time] as single transitions, give the storage "
                "ndim=2, or flatten the data with data.reshape(-1)"
            )
        envs, start = buffer.num_envs or 1, self.next_id
        cursor = (start - self.origin) // envs
        index: Any = np.arange(cursor, cursor + time) % (buffer.capacity // envs)
        if env_axes:
            times, index = index, np.empty((time, envs, self.ndim), np.int64)
            index[..., 0], index[..., 1:] = times[:, None], np.indices(env_axes).reshape(-1, envs).T
        if len(env_axes) > 1:
            steps = _data.map_tensors(steps, lambda leaf: leaf.flatten(1, len(env_axes)))
            priorities = None if priorities is None else priorities.flatten(1)
        steps, self._next_id = steps | {"index": index}, None
        try:
            buffer.extend(steps, priorities=priorities)
        except ValueError:
            if not (added := self._new_entries(steps)):
                raise
            start -= self._write_with_new_entries(steps, priorities, added)
        else:
            self.buffer = buffer
        self.env_axes, self.row_axes, self.groups = env_axes, row_axes, groups
        self._next_id = start + time * envs
        return index  # type: ignore[no-any-return]

    def _new_entries(self, steps: Step) -> dict[Path, Any]:
        """Those that the rows lack, if the steps have all that the rows have."""
        stored, paths = {leaf.path for leaf in store_of(self.buffer).leaves}, list(_data.leaf_paths(steps))
        is_wider = stored and stored.issubset(paths)
        return {path: _data.entry(steps, path) for path in paths if is_wider and path not in stored}

    def _write_with_new_entries(self, steps: Step, priorities: Tensor | None, added: dict[Path, Any]) -> int:
        """Returns the number by which all ids have gone down. To widen, it copies the rows to another buffer."""
        if not self._widens:
            kept: Any = {path: _data.entry(steps, path) for path in _data.leaf_paths(steps) if path not in added}
            self.buffer.extend(_data.with_entries({}, kept) | {"index": steps["index"]}, priorities=priorities)
            return 0
        wider, live = self._new_buffer(self.env_axes or (), self.device), range(self.oldest_id, self.next_id)
        copy_widened(self.buffer, wider, live, added)
        wider.extend(steps, priorities=priorities)
        self.buffer, self.origin = wider, self.origin - live.start
        return live.start

    def clear(self) -> None:
        self.origin = self.next_id
        self.buffer.clear()

    # Indexing.

    def _ids_like(self, index: Any, time_axis: int) -> Tensor | None:
        """The ids that `index` picks once time is swapped with this axis, or None if it reaches into the rows."""
        if (shape := self.shape) is None:
            raise IndexError("the buffer has no rows yet")
        parts = [_on_the_host(part) for part in (index if isinstance(index, tuple) else (index,))]
        used = sum(part.ndim if getattr(part, "dtype", None) == np.bool_ else part is not None for part in parts)
        if time_axis >= self.ndim or (self.row_axes and (used > self.ndim or any(part is ... for part in parts))):
            return None
        return torch.as_tensor(self.ids_at(np.asarray(_positions(tuple(shape), time_axis, parts))))

    def read(self, index: Any, time_axis: int) -> Any:
        with self.lock:
            if _data.is_key(index):
                return self.read(slice(None), time_axis)[index]
            if (ids := self._ids_like(index, time_axis)) is None:
                return self.read(slice(None), 0).transpose(0, time_axis)[index]
            return self.as_stored(self.buffer.get(ids.reshape(-1), images=self.images), ids.shape)

    def assign(self, index: Any, time_axis: int, data: Any) -> None:
        with self.lock:
            if _data.is_key(index):
                index, data = slice(None), TensorDict({index: data}, self._whole_size(time_axis))
            size = _data.batch_size_of(data)
            values = _data.to_step(data, {}, ("index",))
            if self.images and "index" in data:
                _assigning.refuse_images(values, self.images)
            if (ids := self._ids_like(index, time_axis)) is None:
                raise IndexError(f"only whole rows can be assigned, so the index may have at most {self.ndim} axes")
            values = _data.map_tensors(values, _rows_of(size, ids.shape, self.row_axes))
            ids = ids.reshape(-1)
            if len(ids):
                self.revision += any(self._changes(ids, values, path) for path in self.watched)
                self.buffer.update(ids, values)

    def _whole_size(self, time_axis: int) -> list[int]:
        size = [*(self.shape or (0,)), *self.row_axes]
        size[0], size[time_axis] = size[time_axis], size[0]
        return size

    def _changes(self, ids: Tensor, values: Step, path: Path) -> bool:
        if (value := _data.entry(values, path)) is None:
            return False
        stored: Any = _data.entry(self.buffer.get(ids, fields=[path]), path)
        return stored.numel() != value.numel() or bool(differ(stored, value.reshape(stored.shape), axes=1).any())

    def as_stored(self, batch: Batch, axes: tuple[int, ...]) -> TensorDict:
        """Rows [N] with these batch axes, as TorchRL's storage holds them: their "index" is their time alone."""
        entries = dict(batch._fields)
        if self.ndim > 1:
            entries["index"] = entries["index"][:, 0]
        return self.as_tensordict(entries, axes)

    def as_tensordict(self, entries: Step, axes: tuple[int, ...]) -> TensorDict:
        """From entries [N, ...]. It repeats those that have one number for a row with batch axes."""
        size = torch.Size((*axes, *self.row_axes))
        if len(axes) != 1:
            entries = _data.map_tensors(entries, lambda leaf: leaf.reshape((*axes, *leaf.shape[1:])))
        if self.row_axes:
            entries = _data.map_tensors(entries, lambda leaf: _data.expanded(leaf, size))
        data = _data.to_tensordict(entries, size, self.buffer.device, self.groups)
        if self.row_names:
            data.names = [None] * len(axes) + self.row_names
        return data

    # Saving.

    def state_dict(self) -> dict[str, Any]:
        return {"buffer": self.buffer.state_dict(), "storage": {name: getattr(self, name) for name in _SAVED}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = {name: state["storage"][name] for name in _SAVED}
        env_axes = saved["env_axes"]
        if env_axes is not None and len(env_axes) + 1 != self.ndim:
            raise ValueError(f"the state is of a storage with ndim={len(env_axes) + 1}, and this one has {self.ndim}")
        buffer = self.buffer if env_axes == self.env_axes else self._new_buffer(env_axes or (), self.device)
        self._next_id = None
        buffer.load_state_dict(state["buffer"])
        vars(self).update(saved, buffer=buffer, _next_id=buffer.added)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("lock", "_next_id")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=fork_safe_lock())
        self._next_id = self.under_the_lock(self.buffer).added


def _on_the_host(part: Any) -> Any:
    if isinstance(part, Tensor):
        return part.cpu().numpy()
    return np.array(part, dtype=None if len(part) else np.int64) if isinstance(part, list | range) else part


def _positions(shape: tuple[int, ...], time_axis: int, parts: list[Any]) -> Any:
    """Those that the parts of an index pick from a storage of this shape, once time is swapped with that axis."""
    if len(parts) == len(shape) and all(np.asarray(part).dtype.kind == "i" for part in parts):
        picked = list(parts)  # Plain coordinates need no grid, which would take a pass over the time axis.
        picked[0], picked[time_axis] = picked[time_axis], picked[0]
        if any(np.any((part < -size) | (part >= size)) for part, size in zip(picked, shape, strict=True)):
            raise IndexError(f"an index is beyond the storage, whose shape is {list(shape)}")
    else:
        grids = (np.broadcast_to(grid, shape).swapaxes(0, time_axis) for grid in np.indices(shape, sparse=True))
        picked = [grid[tuple(parts)] for grid in grids]
    return np.ravel_multi_index(picked, shape, mode="wrap")


def _rows_of(size: torch.Size, axes: torch.Size, row_axes: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    """Makes [N, *row_axes, ...] of a leaf with this batch size, which is broadcast to the rows [*axes, *row_axes]."""
    whole = (*axes, *row_axes)
    if tuple(size) != whole[len(whole) - len(size) :]:
        raise ValueError(f"the index gives rows of batch size {list(whole)}, but the data has {list(size)}")

    def as_rows(leaf: Tensor) -> Tensor:
        own = leaf.shape[len(size) :]
        return leaf.expand((*whole, *own)).reshape(axes.numel(), *row_axes, *own)

    return as_rows
