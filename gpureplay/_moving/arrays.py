"""Episodes that users hold as arrays, and the source that has them all in one mapping."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .._batch import Batch
from .._checkpoint.evidence import raised
from .._checkpoint.ring import Integers
from .._encode.leaves import LeafEncoder
from .._encode.stacks import warn_of_stacking_twice
from .._inputs.arrays import as_array, from_tensor
from .._options import Path
from .._schema import nesting
from .._schema.leaf import NUMBERS, Leaf
from .._schema.schema import Schema, count_steps
from .._schema.settings import Settings
from .destination import BAD_DATA, Destination, encoded, first_schema, refusal
from .episodes import Block, Episodes, Outline, find_episodes


def loaded(path: Path, value: Any) -> Any:
    """An array that can be sliced, or a number. A lazy array, such as an HDF5 data set, is read here."""
    if value is None or isinstance(value, (*NUMBERS, np.ndarray)):
        return value
    try:
        return as_array(nesting.label(path), value)
    except OSError as error:
        raise OSError(f"{nesting.label(path)} cannot be read: {error}") from error


def sliced(value: Any, batch_dim: int, start: int, stop: int) -> Any:
    """These steps of a loaded leaf. A number stands for all of them."""
    if value is None or isinstance(value, NUMBERS):
        return value
    return value[(slice(None),) * batch_dim + (slice(start, stop),)]


def common_length(leaves: Sequence[Leaf], arrays: Sequence[Any]) -> int:
    """The steps that all loaded leaves have."""
    named = [(leaf.path, array, leaf.field.batch_dim) for leaf, array in zip(leaves, arrays, strict=True)]
    count = _first_length(named)
    lengths = {each[0]: own for each in named if (own := count_steps([each], has_envs=False)) is not None}
    for path, own in lengths.items():
        if own != count:
            first = nesting.label(next(iter(lengths)))
            raise ValueError(f"{nesting.label(path)} has {own} steps, but {first} has {count}")
    return count


def _first_length(named: Sequence[tuple[Path, Any, int]]) -> int:
    if (count := count_steps(named, has_envs=False)) is None:
        raise ValueError("its fields must be arrays with a time axis, got only numbers")
    return count


def destination_for(
    rows: Any, settings: Settings, schema: Schema | None, device: torch.device, read_with: Settings | None
) -> Destination | None:
    """As the first rows of a source settle it, or None if they are empty. `read_with` is as for `first_schema`."""
    given = {path: loaded(path, value) for path, value in nesting.first_leaves(nesting.as_step(rows))}
    count = _first_length([(path, value, settings.field(path).batch_dim) for path, value in given.items()])
    if not count:
        return None
    settled = schema or first_schema(settings, rows, count, device, read_with)
    values: list[Any] = [given.get(leaf.path) for leaf in settled.leaves]
    destination = Destination(settings, settled, [tuple(getattr(value, "shape", ())[1:]) for value in values])
    framed = [value for value, column in zip(values, destination.layout.columns, strict=False) if column.framed]
    if schema is None and not destination.restacks and all(hasattr(value, "shape") for value in framed):
        warn_of_stacking_twice(destination.layout, settled.leaves, values, (count,), 1)
    return destination


def settings_of(rows: Any) -> Settings | None:
    """Those of the buffer that a batch was read from."""
    return rows._owner.settings if isinstance(rows, Batch) and rows._owner else None


def cut_arrays(destination: Destination, arrays: Sequence[Any], known: Integers) -> tuple[Episodes, Exception | None]:
    """As `find_episodes`, for loaded leaves. Rows are encoded each time that they are read, which bounds memory."""

    def read(start: int, stop: int) -> Block:
        return Block(
            {
                index: encoded(leaf, sliced(arrays[index], leaf.field.batch_dim, start, stop), stop - start)
                for index, leaf in enumerate(destination.leaves)
            }
        )

    return find_episodes(destination, read, known)


class FlatArrays:
    """One mapping of [N, ...] leaves, which is cut at `ends` and wherever the data shows an episode's end."""

    def __init__(self, rows: Any, ends: Any, destination: Destination) -> None:
        self.destination, layout, leaves = destination, destination.layout, destination.leaves
        values = LeafEncoder(destination.schema).values(rows)
        arrays = [loaded(leaf.path, value) for leaf, value in zip(leaves, values, strict=True)]
        count = common_length(leaves, arrays)
        flags = [flag for flag in (layout.terminated, layout.truncated) if flag >= 0]
        if ends is None and not (flags or layout.linked or layout.compares_observations):
            raise ValueError(
                "nothing in it shows where episodes end. Pass ends=, with the exclusive end of each episode; or give "
                "the buffer keys=Keys(...) that name its flags, its obs and next_obs, or its episode id. If it is one "
                "episode, pass [episode]"
            )
        is_bound = np.zeros(count + 1, bool)
        is_bound[1:] = raised({flag: encoded(leaves[flag], arrays[flag], count) for flag in flags}, layout, *flags)
        is_bound[0] = is_bound[count if ends is None else _checked_ends(ends, count)] = True
        self._known = np.flatnonzero(is_bound)
        self._episodes, self._error = cut_arrays(destination, arrays, self._known)
        self.total: int | None = int(self._episodes.bounds[-1])

    def episodes(self) -> Iterator[Episodes]:
        yield self._episodes
        if self._error is not None:
            number, start = len(self._episodes.jumps), self._episodes.bounds[-1]
            last = self._known[self._known > start][0] - 1
            raise refusal(f"episode {number}, rows {start} to {last} of the mapping", self._error) from self._error

    def outlines(self) -> Iterator[Outline]:
        yield Outline(np.diff(self._episodes.bounds), self._episodes.frames)


def flat_arrays(
    rows: Any, ends: Any, settings: Settings, schema: Schema | None, device: torch.device
) -> FlatArrays | None:
    """The source for one mapping, or None if that has no rows."""
    try:
        destination = destination_for(rows, settings, schema, device, settings_of(rows))
        return None if destination is None else FlatArrays(rows, ends, destination)
    except BAD_DATA as error:
        raise refusal("episode 0 of the mapping, or any other", error) from error


def _checked_ends(ends: Any, count: int) -> Integers:
    given = as_array("ends", ends)
    array = from_tensor(given.cpu()) if isinstance(given, torch.Tensor) else given
    if isinstance(array, torch.Tensor) or array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"ends must be a vector of integers, got {given.dtype} of shape {tuple(given.shape)}")
    array = array.astype(np.int64)
    if not array.size or array[-1] != count or (np.diff(array, prepend=0) < 0).any():
        raise ValueError(
            f"ends must be the exclusive end of each episode, ascending up to the mapping's {count} rows, as from "
            f"numpy.cumsum(lengths), got {np.array2string(array, threshold=8)}"
        )
    return array
