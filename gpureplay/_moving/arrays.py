"""Episodes that users hold as arrays, and the source that has them all in one mapping."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from .._batch import Batch
from .._checkpoint.evidence import raised
from .._checkpoint.ring import Integers
from .._encode.leaves import LeafEncoder
from .._encode.stacks import warn_of_stacking_twice
from .._inputs.arrays import as_array
from .._schema import nesting
from .._schema.leaf import NUMBERS, Leaf
from .._schema.schema import Schema, count_steps
from .._schema.settings import Settings
from .block import Block
from .destination import Destination, encoded, first_schema

BAD_DATA = (TypeError, ValueError, OSError)


def refusal(what: str, error: Exception) -> Exception:
    kind = next(kind for kind in BAD_DATA if isinstance(error, kind))
    return kind(f"cannot add {what}: {error}")


def loaded(path: Any, value: Any) -> Any:
    """An array that can be sliced. A lazy one, such as an HDF5 data set, is read here."""
    if value is None or isinstance(value, (*NUMBERS, ndarray)):
        return value
    try:
        return as_array(nesting.label(path), value)
    except OSError as error:
        raise OSError(f"{nesting.label(path)} cannot be read: {error}") from error


def _sliced(leaf: Leaf, value: Any, start: int, stop: int) -> Any:
    if value is None or isinstance(value, NUMBERS):
        return value
    return value[(slice(None),) * leaf.field.batch_dim + (slice(start, stop),)]


class Arrays:
    """What all sources of arrays share. `destination` is known once there has been a row."""

    destination: Destination
    skipped = 0

    def __init__(self, settings: Settings, schema: Schema | None, device: torch.device) -> None:
        self._settings, self._schema, self._device = settings, schema, device
        self._writer: LeafEncoder | None = None
        self.total: int | None = None  # the source's rows, as soon as that is known

    def _begin(self, rows: Any) -> bool:
        """Settle the destination by the first rows that come. Returns whether there are any."""
        settings, given = self._settings, nesting.first_leaves(nesting.as_step(rows))
        arrays = [loaded(path, value) for path, value in given]
        paths = [path for path, _ in given]
        if not (count := self._count(zip(paths, arrays, (settings.field(p).batch_dim for p in paths), strict=True))):
            return False
        maker = rows._owner if isinstance(rows, Batch) else None
        schema = self._schema or first_schema(settings, rows, count, self._device, maker and maker.settings)
        writer = LeafEncoder(schema)
        by_path = dict(zip(paths, arrays, strict=True))
        shapes = [tuple(getattr(by_path.get(leaf.path), "shape", ())[1:]) for leaf in schema.leaves]
        self.destination = destination = Destination(settings, schema, shapes)
        if self._schema is None and not destination.restacks:
            values: list[Any] = [by_path.get(leaf.path) for leaf in schema.leaves]
            if all(hasattr(v, "shape") for v, c in zip(values, destination.layout.columns, strict=False) if c.framed):
                warn_of_stacking_twice(destination.layout, schema.leaves, values, (count,), 1)
        self._writer = writer
        return True

    @staticmethod
    def _count(named: Iterable[tuple[Any, Any, int]]) -> int:
        if (count := count_steps(list(named), has_envs=False)) is None:
            raise ValueError("its fields must be arrays with a time axis, got only numbers")
        return count

    def _arrays(self, values: Sequence[Any]) -> tuple[list[Any], int]:
        """The leaves, all of one length, and that length."""
        leaves = self.destination.leaves
        arrays = [loaded(leaf.path, value) for leaf, value in zip(leaves, values, strict=True)]
        named = [(leaf.path, array, leaf.field.batch_dim) for leaf, array in zip(leaves, arrays, strict=True)]
        count = self._count(named)
        lengths = {each[0]: own for each in named if (own := count_steps([each], has_envs=False)) is not None}
        for path, own in lengths.items():
            if own != count:
                first = nesting.label(next(iter(lengths)))
                raise ValueError(f"{nesting.label(path)} has {own} steps, but {first} has {count}")
        return arrays, count

    def _groups(self, bounds: Integers) -> Iterator[range]:
        """Of the episodes between these rows: one, or as many as a block takes."""
        episode = 0
        while episode < len(bounds) - 1:
            fitting = int(np.searchsorted(bounds, bounds[episode] + self.destination.most_rows, "right")) - 1
            yield range(episode, episode := max(fitting, episode + 1))

    def _block(self, arrays: Sequence[Any], start: int, stop: int) -> Block:
        leaves = self.destination.leaves
        data = {
            index: encoded(leaf, _sliced(leaf, array, start, stop), stop - start)
            for index, (leaf, array) in enumerate(zip(leaves, arrays, strict=True))
        }
        return self.destination.block(data, np.zeros(stop - start, bool))

    def _whole_episode(self, arrays: Sequence[Any], start: int, stop: int) -> Iterable[Block]:
        """It raises here or not at all. A long episode is converted twice, since memory is bounded."""
        most, overlap = self.destination.most_rows, self.destination.overlap
        if stop - start <= most:
            return [self._block(arrays, start, stop)]

        def slices() -> Iterator[Block]:
            for at in range(start, stop, most):
                ahead = min(overlap, at - start)
                yield self._block(arrays, at - ahead, min(at + most, stop)).rows(ahead)

        for _ in slices():
            pass
        return slices()


class FlatArrays(Arrays):
    """One mapping of [N, ...] leaves, which is cut wherever the data shows an episode's end."""

    def blocks(self, rows: Any) -> Iterator[Block]:
        try:
            if not self._begin(rows):
                return
            assert self._writer is not None
            arrays, self.total = self._arrays(self._writer.values(rows))
            bounds = self._episode_bounds(arrays, self.total)
        except BAD_DATA as error:
            raise refusal("episode 0 of the mapping, or any other", error) from error
        for group in self._groups(bounds):
            yield from self._episodes(arrays, bounds, group)

    def _episode_bounds(self, arrays: Sequence[Any], count: int) -> Integers:
        layout, leaves = self.destination.layout, self.destination.leaves
        flags = [flag for flag in (layout.terminated, layout.truncated) if flag >= 0]
        ended = raised({flag: encoded(leaves[flag], arrays[flag], count) for flag in flags}, layout, *flags)
        return np.concatenate([[0], np.flatnonzero(ended[:-1]) + 1, [count]])

    def _episodes(self, arrays: Sequence[Any], bounds: Integers, group: range) -> Iterator[Block]:
        """All at once, or else by halves, down to the episode that is at fault."""
        start, stop = int(bounds[group.start]), int(bounds[group.stop])
        try:
            blocks = self._whole_episode(arrays, start, stop)
        except BAD_DATA as error:
            if len(group) == 1:
                raise refusal(f"episode {group.start}, rows {start} to {stop - 1} of the mapping", error) from error
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            blocks = itertools.chain.from_iterable(self._episodes(arrays, bounds, half) for half in halves)
        yield from blocks
