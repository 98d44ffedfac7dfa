"""Episodes that users hold as arrays, and the source that has them all in one mapping."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .._batch import Batch
from .._checkpoint.evidence import raised
from .._checkpoint.ring import Integers
from .._encode.leaves import LeafEncoder
from .._encode.nones import NoneCheck
from .._encode.stacks import refuse_written_stacks
from .._inputs.arrays import as_array, from_tensor
from .._options import Path
from .._schema import nesting
from .._schema.leaf import NUMBERS, Leaf
from .._schema.schema import Schema, count_steps
from .._schema.settings import Settings
from .destination import BAD_DATA, Destination, encoded, first_schema, refusal
from .episodes import Block, Episodes, Outline, find_episodes
from .lazy import LazySteps, lazy_steps
from .misread import ADD_TRANSITIONS, Named, advice_for_stacked_episodes, gaps_in_ids

_FIRST_ROWS = 32  # So many rows of a source show whether its frames are stacks.


def loaded(path: Path, value: Any, batch_dim: int) -> Any:
    """An array that `sliced` takes, or a number. An HDF5 or zarr array stays on disk."""
    if value is None or isinstance(value, (*NUMBERS, np.ndarray, LazySteps)):
        return value
    try:
        return lazy_steps(nesting.label(path), value, batch_dim) or as_array(nesting.label(path), value)
    except OSError as error:
        raise OSError(f"{nesting.label(path)} cannot be read: {error}") from error


def named_leaves(rows: Any, settings: Settings) -> list[Named]:
    """The loaded leaves of rows that no schema has vetted."""
    given = [
        (path, value, settings.field(path).batch_dim) for path, value in nesting.first_leaves(nesting.as_step(rows))
    ]
    return [(path, loaded(path, value, dim), dim) for path, value, dim in given]


def sliced(value: Any, batch_dim: int, start: int, stop: int) -> Any:
    """These steps of a loaded leaf. A number stands for all of them."""
    if value is None or isinstance(value, NUMBERS):
        return value
    if isinstance(value, LazySteps):
        return LazySteps(value.reader, value.steps[start:stop])
    return value[(slice(None),) * batch_dim + (slice(start, stop),)]


def steps_of(leaf: Named) -> int | None:
    """The length of its time axis, or None for a number."""
    return len(leaf[1].steps) if isinstance(leaf[1], LazySteps) else count_steps([leaf], has_envs=False)


def first_length(named: Sequence[Named]) -> int:
    for leaf in named:
        if (count := steps_of(leaf)) is not None:
            return count
    raise ValueError(f"its fields must be arrays with a time axis, got only numbers. {ADD_TRANSITIONS}")


def common_length(leaves: Sequence[Leaf], arrays: Sequence[Any]) -> int:
    """The steps that all loaded leaves have."""
    named = [(leaf.path, array, leaf.field.batch_dim) for leaf, array in zip(leaves, arrays, strict=True)]
    count = first_length(named)
    lengths = {each[0]: own for each in named if (own := steps_of(each)) is not None}
    for path, own in lengths.items():
        if own != count:
            first = nesting.label(next(iter(lengths)))
            raise ValueError(f"{nesting.label(path)} has {own} steps, but {first} has {count}")
    return count


def destination_for(
    rows: Any, settings: Settings, schema: Schema | None, device: torch.device, read_with: Settings | None
) -> Destination | None:
    """As the first rows of a source settle it, or None if they are empty. `read_with` is as for `first_schema`."""
    named = named_leaves(rows, settings)
    if not (count := first_length(named)):
        return None
    settled = schema or first_schema(settings, _without_lazy_leaves(rows, named), count, device, read_with)
    heads = {path: sliced(value, dim, 0, _FIRST_ROWS) for path, value, dim in named}
    values: list[Any] = [heads.get(leaf.path) for leaf in settled.leaves]
    destination = Destination(settings, settled, [tuple(getattr(value, "shape", ())[1:]) for value in values])
    framed = [value for value, column in zip(values, destination.layout.columns, strict=False) if column.framed]
    if schema is None and not destination.restacks and all(hasattr(value, "shape") for value in framed):
        refuse_written_stacks(destination.layout, settled.leaves, values, (count,), 1)
    return destination


def _without_lazy_leaves(rows: Any, named: Sequence[Named]) -> Any:
    """For a schema, which needs only shapes and dtypes: each array on disk is its first step, repeated."""
    given: list[tuple[Path, Any]] = []
    nest = nesting.outline(nesting.as_step(rows), given)
    values = [
        np.broadcast_to(sliced(value, dim, 0, 1), value.shape) if isinstance(value, LazySteps) else own
        for (_, own), (_, value, dim) in zip(given, named, strict=True)
    ]
    return nesting.fill(nest, values)


def settings_of(rows: Any) -> Settings | None:
    """Those of the buffer that a batch was read from."""
    return rows._owner.settings if isinstance(rows, Batch) and rows._owner else None


def cut_arrays(destination: Destination, arrays: Sequence[Any], known: Integers) -> tuple[Episodes, Exception | None]:
    """As `find_episodes`, for loaded leaves. Rows are encoded each time that they are read, which bounds memory."""
    leaves, nones = destination.leaves, NoneCheck(destination.settings, destination.leaves)

    def read(start: int, stop: int) -> Block:
        values = [sliced(array, leaf.field.batch_dim, start, stop) for leaf, array in zip(leaves, arrays, strict=True)]
        for index, value in enumerate(values):
            if value is None:
                nones.in_write(index, values, (stop - start,))
        return Block({index: encoded(leaf, values[index], stop - start) for index, leaf in enumerate(leaves)})

    return find_episodes(destination, read, known)


class FlatArrays:
    """One mapping of [N, ...] leaves, which is cut at `ends` and wherever the data shows an episode's end."""

    def __init__(self, rows: Any, ends: Any, destination: Destination, may_be_stacked: bool) -> None:
        self.destination, layout, leaves = destination, destination.layout, destination.leaves
        values = LeafEncoder(destination.schema).values(rows)
        arrays = [loaded(leaf.path, value, leaf.field.batch_dim) for leaf, value in zip(leaves, values, strict=True)]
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
        if isinstance(rows, Batch) and rows._owner and tuple(rows.mask.shape) == (count,):
            if not rows.mask.all():
                raise ValueError("some of its rows are not real, and hold zeros: read only batch.ids[batch.mask]")
            if not layout.compares_observations:
                is_bound[1:-1] |= gaps_in_ids(rows, rows._owner.settings.envs, must_be_a_stream=ends is None)
        self._known = np.flatnonzero(is_bound)
        self._episodes, self._error = cut_arrays(destination, arrays, self._known)
        self.total: int | None = int(self._episodes.bounds[-1])
        # Unless a flag or an id has one number a row, only the observations can show that the first axis is time.
        has_marks = flags or any(leaf.path == destination.settings.role("episode") for leaf in leaves)
        is_no_stream = self._error is None and 2 * len(self._episodes.jumps) > count
        if may_be_stacked and ends is None and not has_marks and is_no_stream:
            raise ValueError(
                "along its first axis, obs is mostly not the previous next_obs. If that axis does hold single steps, "
                f"pass ends=[{count}]"
            )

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
    advice = ""
    try:
        rows = rows if isinstance(rows, Batch) else nesting.as_step(rows)  # An npz file reads an array at each look-up.
        advice = advice_for_stacked_episodes(named_leaves(rows, settings), settings)
        destination = destination_for(rows, settings, schema, device, settings_of(rows))
        return None if destination is None else FlatArrays(rows, ends, destination, bool(advice))
    except BAD_DATA as error:
        refused = refusal("episode 0 of the mapping, or any other", error)
        raise type(refused)(f"{refused}{advice}") from error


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
