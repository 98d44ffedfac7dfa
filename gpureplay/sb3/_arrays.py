"""Reads the buffer inside by Stable-Baselines3's positions, and copies it to arrays in that layout."""

import math
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from gpureplay_kernels.layout import FIRST

from .. import _replay
from .._checkpoint.checks import CHUNK_BYTES
from .._checkpoint.ring import row_slots, take
from .._inputs.arrays import CPU
from .._memory import require_memory
from .._options import Path
from .._store import Store, locked, store_of
from ._steps import Format

Integers = NDArray[np.int64]


def ids_at(buffer: _replay.ReplayBuffer, pos: int, positions: Any, envs: Any) -> Integers:
    """The ids of these envs' rows at these positions, where each env's newest is at `pos - 1`. It synchronizes."""
    n_envs, store = buffer.num_envs or 1, store_of(buffer)
    next_ids = np.array(store.next_ids(range(n_envs)) if store.leaves else [-1] * n_envs)
    ids: Integers = next_ids[envs] - n_envs * (1 + (pos - 1 - positions) % (buffer.capacity // n_envs))
    return ids


def begin_episodes(buffer: _replay.ReplayBuffer, ids: Integers) -> NDArray[np.bool_]:
    """Whether each of these live rows is its episode's first, and not only the oldest that is left. It synchronizes."""
    return _marks(store_of(buffer), ids) & FIRST != 0  # type: ignore[no-any-return]


@locked()
def _marks(store: Store, ids: Integers) -> Integers:
    assert store.ring is not None
    steps, envs = np.divmod(ids, store.settings.envs)
    return take(store.ring.marks, row_slots(store.ring, envs, steps)).view(np.int64)[:, 0]


def checked_indices(name: str, indices: Any, length: int) -> Integers:
    """As NumPy takes them for an axis of this length."""
    array = np.asarray(indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a vector of integers, got {array.dtype} of shape {array.shape}")
    if array.size and not -length <= array.min() <= array.max() < length:
        raise IndexError(f"{name} must be below {length}, got values from {array.min()} to {array.max()}")
    return array.astype(np.int64) % length


def blocks(steps: int, step_bytes: int) -> list[slice]:
    """Runs of steps, each of a few megabytes."""
    size = max(1, CHUNK_BYTES // max(step_bytes, 1))
    return [slice(start, min(start + size, steps)) for start in range(0, steps, size)]


def bytes_of(leaf: Format) -> int:
    return int(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize)


def copied(buffer: _replay.ReplayBuffer, ids: Integers, path: Path, leaf: Format) -> NDArray[Any]:
    """[buffer_size, n_envs, ...]: one leaf of the rows `ids`, which are [size, n_envs], and then zeros."""
    require_memory(f"a copy of {leaf.name}", len(ids) * bytes_of(leaf), CPU, "read rows with _get_samples instead")
    array = np.zeros((buffer.capacity // leaf.shape[0], *leaf.shape), leaf.dtype)
    for block in blocks(len(ids), bytes_of(leaf)):
        array[block] = buffer.get(ids[block], fields=[path])[path].numpy(force=True)
    return array


def read_only(value: Any) -> Any:
    """An array, or a dict of them. The flag of a view cannot be set again."""
    if isinstance(value, dict):
        return _ReadOnlyDict({key: read_only(leaf) for key, leaf in value.items()})
    value.flags.writeable = False
    return value.view()


def refuse_write(*_: Any) -> NoReturn:
    raise AttributeError(
        "the buffer's NumPy arrays are read-only copies, so a write would not reach it. Write with add or extend, or "
        "fill a buffer of Stable-Baselines3's and convert it with gpureplay.sb3.ReplayBuffer.from_sb3"
    )


class _ReadOnlyDict(dict[str, Any]):
    __setitem__ = __delitem__ = __ior__ = update = pop = popitem = clear = refuse_write  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
