"""Arrays and groups that stay on disk, as those of HDF5 and zarr do, and are read a block at a time."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _is_group(node: Any) -> bool:
    return hasattr(node, "array_keys") and not isinstance(node, Mapping)


def with_plain_groups(node: Any) -> Any:
    """A group of zarr 3, which is no Mapping, or a dict that holds such groups, as nested dicts. No array is read."""
    if _is_group(node):
        return {key: with_plain_groups(node[key]) for key in sorted(node.keys())}
    if type(node) is dict and any(map(_is_group, node.values())):
        return {key: with_plain_groups(item) for key, item in node.items()}
    return node


class ChunkReader:
    """Reads whole chunks along the time axis and keeps the latest, so that no chunk is decompressed for every block."""

    def __init__(self, name: str, array: Any, axis: int) -> None:
        self.shape: tuple[int, ...] = tuple(array.shape)
        self.axis, self._name, self._array = axis, name, array
        size = array.chunks[axis] if array.chunks else 1
        self._chunk: int = size if isinstance(size, int) else 1  # Dask lists the size of each chunk.
        self._held, self._values = range(0), np.empty(0)

    def read(self, steps: range) -> NDArray[Any]:
        if steps.start not in self._held or steps.stop > self._held.stop:
            held = range(steps.start - steps.start % self._chunk, steps.stop + -steps.stop % self._chunk)
            try:
                values = np.asarray(self._array[self._index(held.start, min(held.stop, self.shape[self.axis]))])
            except (OSError, RuntimeError) as error:  # Zarr's codecs raise the latter for a damaged chunk.
                raise OSError(f"{self._name} cannot be read: {error}") from error
            self._held, self._values = held, values
        return self._values[self._index(steps.start - self._held.start, steps.stop - self._held.start)]

    def _index(self, start: int, stop: int) -> tuple[slice, ...]:
        return (slice(None),) * self.axis + (slice(start, stop),)


@dataclasses.dataclass(frozen=True)
class LazySteps:
    """Consecutive steps of an array on disk. They are read when NumPy asks for them."""

    reader: ChunkReader
    steps: range

    @property
    def shape(self) -> tuple[int, ...]:
        shape, axis = self.reader.shape, self.reader.axis
        return (*shape[:axis], len(self.steps), *shape[axis + 1 :])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.reader.read(self.steps), dtype)


def lazy_steps(name: str, value: Any, axis: int) -> LazySteps | None:
    """All the steps of an array that is stored in chunks and has this time axis, or None for any other value."""
    if not (hasattr(value, "chunks") and hasattr(value, "__getitem__") and len(getattr(value, "shape", ())) > axis):
        return None
    return LazySteps(ChunkReader(name, value, axis), range(value.shape[axis]))
