"""Episodes that users hold as arrays: one by one, or all in one mapping."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gpureplay_kernels.contract import NUMPY_DTYPES

from .._batch import Batch
from .._inputs.arrays import as_array
from .._schema import nesting
from .._schema.leaf import NUMBERS, Leaf
from .._schema.schema import Schema, count_steps
from .._schema.settings import Settings
from .._schema.stacks import warn_of_misplaced_stacks
from .._schema.writer import Writer
from .block import Block, raised
from .destination import Destination, encoded, first_schema

_BAD_DATA = (TypeError, ValueError, OSError)


def refusal(what: str, error: Exception) -> Exception:
    kind = next(kind for kind in _BAD_DATA if isinstance(error, kind))
    return kind(f"cannot add {what}: {error}")


def _loaded(path: Any, value: Any) -> Any:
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
    """What both forms share. `destination` is known once there has been a row."""

    destination: Destination
    skipped = 0

    def __init__(self, settings: Settings, schema: Schema | None, device: torch.device) -> None:
        self._settings, self._schema, self._device = settings, schema, device
        self._writer: Writer | None = None
        self.total: int | None = None  # the source's rows, as soon as that is known

    def _begin(self, rows: Any) -> bool:
        """Settle the destination by the first rows that come. Returns whether there are any."""
        settings, given = self._settings, nesting.first_leaves(nesting.as_step(rows))
        arrays = [_loaded(path, value) for path, value in given]
        paths = [path for path, _ in given]
        if not (count := self._count(zip(paths, arrays, (settings.field(p).batch_dim for p in paths), strict=True))):
            return False
        maker = rows._owner if isinstance(rows, Batch) else None
        schema = self._schema or first_schema(settings, rows, count, self._device, maker and maker.settings)
        writer = Writer(schema)
        by_path = dict(zip(paths, arrays, strict=True))
        shapes = [tuple(getattr(by_path.get(leaf.path), "shape", ())[1:]) for leaf in schema.leaves]
        self.destination = destination = Destination(settings, schema, shapes)
        if self._schema is None and not destination.restacks:
            values: list[Any] = [by_path.get(leaf.path) for leaf in schema.leaves]
            if all(hasattr(v, "shape") for v, c in zip(values, destination.layout.columns, strict=False) if c.framed):
                warn_of_misplaced_stacks(destination.layout, schema.leaves, values, (count,), 1)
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
        arrays = [_loaded(leaf.path, value) for leaf, value in zip(leaves, values, strict=True)]
        named = [(leaf.path, array, leaf.field.batch_dim) for leaf, array in zip(leaves, arrays, strict=True)]
        count = self._count(named)
        lengths = {each[0]: own for each in named if (own := count_steps([each], has_envs=False)) is not None}
        for path, own in lengths.items():
            if own != count:
                first = nesting.label(next(iter(lengths)))
                raise ValueError(f"{nesting.label(path)} has {own} steps, but {first} has {count}")
        return arrays, count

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
    """One mapping of [N, ...] leaves, cut at its flags."""

    def blocks(self, rows: Any) -> Iterator[Block]:
        try:
            if not self._begin(rows):
                return
            assert self._writer is not None
            arrays, self.total = self._arrays(self._writer.values(rows))
            bounds = self._episode_bounds(arrays, self.total)
        except _BAD_DATA as error:
            raise refusal("episode 0 of the mapping, or any other", error) from error
        episode = 0
        while episode < len(bounds) - 1:
            fitting = int(np.searchsorted(bounds, bounds[episode] + self.destination.most_rows, "right")) - 1
            group = range(episode, max(fitting, episode + 1))
            yield from self._episodes(arrays, bounds, group)
            episode = group.stop

    def _episode_bounds(self, arrays: Sequence[Any], count: int) -> Any:
        layout, leaves = self.destination.layout, self.destination.leaves
        flags = [flag for flag in (layout.terminated, layout.truncated) if flag >= 0]
        ended = raised({flag: encoded(leaves[flag], arrays[flag], count) for flag in flags}, layout, *flags)
        return np.concatenate([[0], np.flatnonzero(ended[:-1]) + 1, [count]])

    def _episodes(self, arrays: Sequence[Any], bounds: Any, group: range) -> Iterator[Block]:
        """All at once, or else by halves, down to the episode that is at fault."""
        start, stop = int(bounds[group.start]), int(bounds[group.stop])
        try:
            blocks = self._whole_episode(arrays, start, stop)
        except _BAD_DATA as error:
            if len(group) == 1:
                raise refusal(f"episode {group.start}, rows {start} to {stop - 1} of the mapping", error) from error
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            blocks = itertools.chain.from_iterable(self._episodes(arrays, bounds, half) for half in halves)
        yield from blocks


class EpisodeArrays(Arrays):
    """An iterable of mappings of [T, ...] leaves. Short ones are copied as they come, and go in together."""

    def blocks(self, episodes: Iterable[Any]) -> Iterator[Block]:
        self._waiting: list[list[bytes]] = []  # each episode's stored bytes, leaf by leaf
        self._starts = [0]
        rows = 0
        try:
            for number, episode in enumerate(episodes):
                try:
                    if self._writer is None:
                        if not self._begin(episode):
                            continue
                        self._prepare(episodes, number)
                    count, alone = self._take(episode)
                except _BAD_DATA as error:
                    raise refusal(f"episode {number}", error) from error
                rows += count
                if alone or self._starts[-1] >= self._most_rows:
                    yield from self._flush()
                    yield from alone
        except Exception:
            self.total = rows
            yield from self._flush()
            raise
        self.total = rows
        yield from self._flush()

    def _prepare(self, episodes: Iterable[Any], skipped: int) -> None:
        assert self._writer is not None
        leaves, self._values = self.destination.leaves, self._writer.values
        self._most_rows = 0 if self.destination.restacks else self.destination.most_rows  # stacks may be refused
        dtypes = [NUMPY_DTYPES.get(leaf.dtype) if leaf.verbatim and not leaf.may_hide_nan else None for leaf in leaves]

        @functools.lru_cache(1024)
        def clean(count: int) -> list[tuple[Leaf, Any, Any]]:
            """The dtype and shape that each leaf needs no check or cast in."""
            pairs = zip(leaves, dtypes, strict=True)
            return [(leaf, dtype, None if dtype is None else (count, *leaf.shape)) for leaf, dtype in pairs]

        self._clean = clean
        # The first leaf's length is an episode's, if any is.
        self._timed = not leaves[0].field.batch_dim
        if isinstance(episodes, list | tuple) and self._timed:
            with contextlib.suppress(*_BAD_DATA):  # which shows again in its turn
                self.total = sum(map(len, [self._values(episode)[0] for episode in episodes[skipped:]]))

    def _take(self, episode: Any) -> tuple[int, Iterable[Block]]:
        """Its length, and its blocks unless it now waits with the others."""
        values = self._values(episode)
        head = values[0]
        if self._timed and type(head) in (ndarray, Tensor) and head.ndim:
            count = head.shape[0]
        else:
            values, count = self._arrays(values)
        if not 0 < count <= self._most_rows:
            values, count = self._arrays(values)
            return count, self._whole_episode(values, 0, count) if count else ()
        parts = []
        for value, (leaf, dtype, shape) in zip(values, self._clean(count)):  # noqa: B905
            if type(value) is Tensor:
                try:  # noqa: SIM105 - quicker
                    value = value.numpy()
                except (RuntimeError, TypeError):
                    pass
            if not (type(value) is ndarray and value.shape == shape and value.dtype == dtype):
                value = encoded(leaf, _loaded(leaf.path, value) if hasattr(value, "__array__") else value, count)
            parts.append(value.tobytes())
        self._waiting.append(parts)
        self._starts.append(self._starts[-1] + count)
        return count, ()

    def _flush(self) -> Iterator[Block]:
        waiting, (*starts, count) = self._waiting, self._starts
        self._waiting, self._starts = [], [0]
        if waiting:
            data = {}
            for index, parts in enumerate(zip(*waiting, strict=True)):
                leaf = self.destination.leaves[index]
                width = math.prod(leaf.shape) * leaf.stored.itemsize
                data[index] = np.frombuffer(bytearray().join(parts), np.uint8).reshape(count, width)
            first = np.zeros(count, bool)
            first[starts] = True
            yield self.destination.block(data, first)
