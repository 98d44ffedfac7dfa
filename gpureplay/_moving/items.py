"""An iterable of episodes. Short ones go in together, so each costs a few checks and a copy."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence, Sized, ValuesView
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gpureplay_kernels.contract import NUMPY_DTYPES

from .._checkpoint.ring import Integers
from .._checkpoint.state import Bytes
from .._encode.leaves import LeafEncoder
from .._encode.nones import NoneCheck
from .._options import Path
from .._schema import nesting
from .._schema.schema import Schema
from .._schema.settings import Settings, below
from .arrays import (
    common_length,
    cut_arrays,
    destination_for,
    first_length,
    loaded,
    named_leaves,
    settings_of,
    sliced,
    steps_of,
)
from .destination import BAD_DATA, Destination, encoded, refusal
from .episodes import Block, Episodes, Outline, find_episodes
from .lazy import with_plain_groups
from .misread import Named, refuse_a_transition

# Why the episodes of a list cannot be joined. If it is bad data, it shows again when they go one by one.
_UNLIKE = (*BAD_DATA, LookupError, RuntimeError, AttributeError)


def _with_next_obs(episode: Any, settings: Settings) -> Any:
    """The episode, with T + 1 observations split into obs and next_obs if it has T steps and no next_obs."""
    episode = with_plain_groups(episode)
    obs, next_obs, step = settings.role("obs"), settings.role("next_obs"), nesting.as_step(episode)
    named = named_leaves(step, settings)
    if obs is None or next_obs is None or any(below(path, next_obs) for path, _, _ in named):
        return episode
    count = _length(named, settings)
    if {steps_of(each) for each in named if below(each[0], obs)} != {count + 1}:
        return episode
    nest = nesting.outline(step, [])
    before, after = (nesting.fill(nest, [sliced(x, dim, t, t + count) for _, x, dim in named]) for t in (0, 1))
    before = _replaced(nesting.fill(nest, [value for _, value, _ in named]), obs, _node(before, obs))
    return _replaced(before, next_obs, _node(after, obs))


def _length(named: Sequence[Named], settings: Settings) -> int:
    """The steps of an episode. The observations come last, since they may have one more."""
    return first_length(sorted(named, key=lambda leaf: below(leaf[0], settings.role("obs"))))


def _node(node: Any, path: Path) -> Any:
    return functools.reduce(lambda parent, key: (nesting.children(parent) or {})[key], path, node)


def _replaced(node: Any, path: Path, value: Any) -> Any:
    """A copy of the containers on the way to `path`, with `value` there."""
    if not path:
        return value
    items = nesting.children(node) or {}
    return nesting.like(node, items | {path[0]: _replaced(items.get(path[0]), path[1:], value)})


def _by_leaf(nest: nesting.Nest, nodes: Sequence[Any]) -> Iterator[tuple[int, Sequence[Any]]]:
    """Each leaf's index, and its value in every one of `nodes`, which must be plain dicts and tuples."""
    if type(nest) is int:
        yield nest, nodes
    elif set(map(type, nodes)) != {type(nest)} or set(map(len, nodes)) != {len(nest)}:
        raise ValueError
    else:
        for key, child in nest.items() if type(nest) is dict else enumerate(nest):
            yield from _by_leaf(child, [*map(operator.itemgetter(key), nodes)])


def _joined(arrays: Sequence[Any], lengths: list[int]) -> Any:
    """The arrays end to end. They must have one type and dtype, and these lengths."""
    kinds = set(map(type, arrays))
    if kinds == {ndarray} and [*map(len, arrays)] == lengths:
        return np.concatenate(arrays, casting="no")
    if kinds == {Tensor} and len({each.dtype for each in arrays}) == 1 and [x.shape[0] for x in arrays] == lengths:
        return torch.cat(list(arrays))
    raise ValueError


class Items:
    """An iterable whose items are mappings of [T, ...] leaves. A sequence may be gone through more than once."""

    destination: Destination

    def __init__(self, items: Iterable[Any], settings: Settings, schema: Schema | None, device: torch.device) -> None:
        self._items, self._buffer = items, (settings, schema, device)
        self.total: int | None = None
        self._is_outlined = False

    def episodes(self) -> Iterator[Episodes]:
        numbered: Iterator[tuple[int, Any]] = enumerate(self._items)
        if (first := self._begin(numbered)) is None:
            return
        if not isinstance(self._items, list | tuple) or self._lengths is None:
            if self._has_many_passes() and not self._is_outlined:  # The total tells which rows are the newest.
                self.total = sum(self._measured())
                numbered = enumerate(self._items)
            else:
                numbered = itertools.chain([first], numbered)
            yield from self._one_by_one(numbered, is_all=True)
            return
        bounds = np.append(0, np.cumsum(self._lengths))
        start, self.total = first[0], int(bounds[-1])
        while start < len(self._items):
            stop = max(start + 1, int(np.searchsorted(bounds, bounds[start] + self.destination.most_rows, "right")) - 1)
            if (together := self._together(self._items[start:stop], self._lengths[start:stop].tolist())) is None:
                yield from self._one_by_one(enumerate(self._items[start:stop], start), is_all=False)
            else:
                yield together
            start = stop

    def outlines(self) -> Iterator[Outline]:
        if not self._has_many_passes() or self._begin(enumerate(self._items)) is None:
            return
        self._is_outlined = True
        if self._lengths is not None and not self.destination.layout.frames:  # Frames are counted from the data.
            yield Outline(self._lengths, np.zeros_like(self._lengths))
        found = [(np.zeros(0, np.int64), np.zeros(0, np.int64))]
        with contextlib.suppress(*BAD_DATA):  # It is raised again once the episodes before it are written.
            for some in self.episodes():
                found.append((np.diff(some.bounds), some.frames))
        lengths, frames = map(np.concatenate, zip(*found, strict=True))
        yield Outline(lengths, frames)

    def _has_many_passes(self) -> bool:
        """A length alone does not promise a second pass: a progress bar has one, and so does a loader that shuffles."""
        is_indexed = isinstance(self._items, Sized) and hasattr(self._items, "__getitem__")
        return not isinstance(self._items, Iterator) and (is_indexed or isinstance(self._items, ValuesView))

    def _measured(self) -> Iterator[int]:
        """The length of each item, up to the first bad one, whose error is raised when it is to be written."""
        settings = self.destination.settings
        with contextlib.suppress(*BAD_DATA):
            for item in self._items:
                yield _length(named_leaves(with_plain_groups(item), settings), settings)

    def _begin(self, numbered: Iterator[tuple[int, Any]]) -> tuple[int, Any] | None:
        """Take the first item that has rows, and settle the destination by it."""
        for number, item in numbered:
            if hasattr(self, "destination"):
                return number, item
            settings, schema, device = self._buffer
            try:
                if schema is None:  # Otherwise the shapes of the rows tell.
                    refuse_a_transition(named_leaves(with_plain_groups(item), settings), settings)
                rows = _with_next_obs(item, settings)
                destination = destination_for(rows, settings, schema, device, settings_of(item))
            except BAD_DATA as error:
                raise refusal(f"episode {number}", error) from error
            if destination is not None:
                self.destination = destination
                return number, item
        return None

    @functools.cached_property
    def _lengths(self) -> Integers | None:
        """Those of the items of a list, by one of their leaves, if that is quick to tell."""
        obs, values = self.destination.settings.role("obs"), self._items
        if not isinstance(values, list | tuple) or any(leaf.field.batch_dim for leaf in self.destination.leaves):
            return None
        paths = [leaf.path for leaf in self.destination.leaves]
        for key in next((path for path in paths if obs is None or path[: len(obs)] != obs), paths[0]):
            values = map(operator.itemgetter(key), values)
        with contextlib.suppress(*_UNLIKE):
            return np.array([value.shape[0] for value in values], np.int64)
        return None

    def _together(self, items: Sequence[Any], lengths: list[int]) -> Episodes | None:
        """Items that are all there, if they can be joined leaf by leaf and then encoded at once."""
        leaves, count = self.destination.leaves, sum(lengths)
        with contextlib.suppress(*_UNLIKE):
            if len(items) > 1 and all(lengths):
                found = _by_leaf(self.destination.schema.nest, items)
                return self._cut(
                    {at: encoded(leaves[at], _joined(all_, lengths), count) for at, all_ in found}, lengths
                )
        return None

    def _one_by_one(self, numbered: Iterable[tuple[int, Any]], is_all: bool) -> Iterator[Episodes]:
        """Each item is checked and copied before the next is asked for, since an iterator may reuse its arrays."""
        leaves, most, rows, given = self.destination.leaves, self.destination.most_rows, 0, 0
        lengths: list[int] = []
        waiting: list[bytes] = []  # the stored bytes of each leaf of each item

        def flush() -> Iterator[Episodes]:
            if rows:
                parts = (bytearray().join(waiting[at :: len(leaves)]) for at in range(len(leaves)))
                data = [np.frombuffer(part, np.uint8).reshape(rows, len(part) // rows) for part in parts]
                yield self._cut(dict(enumerate(data)), lengths)

        encode = _ItemEncoder(self.destination).encode
        try:
            for number, item in numbered:
                try:
                    count, stored = encode(item)
                except BAD_DATA as error:
                    raise refusal(f"episode {number}", error) from error
                if isinstance(stored, list):
                    waiting += stored
                    lengths.append(count)
                    if (rows := rows + count) < most:
                        continue
                yield from flush()
                waiting, lengths, rows, given = [], [], 0, given + rows
                if isinstance(stored, Episodes):
                    yield stored
                    given += count
        except Exception:
            self.total = given + rows if is_all else self.total
            yield from flush()
            raise
        self.total = given + rows if is_all else self.total
        yield from flush()

    def _cut(self, data: dict[int, Bytes], lengths: list[int]) -> Episodes:
        def read(start: int, stop: int) -> Block:
            return Block({index: rows[start:stop] for index, rows in data.items()})

        episodes, error = find_episodes(self.destination, read, np.cumsum([0, *filter(None, lengths)]))
        if error is not None:
            raise error
        return episodes


class _ItemEncoder:
    """Checks one item, and gives its length and the stored bytes of its leaves, or its `Episodes` if it is long."""

    def __init__(self, destination: Destination) -> None:
        self._destination, self._values = destination, LeafEncoder(destination.schema).values
        leaves = destination.leaves
        # Stacks are checked as they are cut, and the error must name the item.
        self._most_rows = 0 if destination.restacks else destination.most_rows
        self._time_leads = not any(leaf.field.batch_dim for leaf in leaves)
        dtypes = [NUMPY_DTYPES.get(leaf.dtype) if leaf.verbatim and not leaf.may_hide_nan else None for leaf in leaves]

        @functools.lru_cache(1024)
        def clean(count: int) -> list[tuple[int, Any, Any]]:
            """The dtype and shape in which each leaf needs no check or cast."""
            return [
                (at, dtype, None if dtype is None else (count, *leaves[at].shape)) for at, dtype in enumerate(dtypes)
            ]

        self._clean = clean

    def encode(self, item: Any) -> tuple[int, list[bytes] | Episodes]:
        leaves = self._destination.leaves
        try:
            values = self._values(item)
        except (TypeError, ValueError):
            values = self._values(_with_next_obs(item, self._destination.settings))
        head = values[0]
        count = head.shape[0] if self._time_leads and type(head) in (ndarray, Tensor) and head.ndim else 0
        if not 0 < count <= self._most_rows:
            values = [loaded(leaf.path, x, leaf.field.batch_dim) for leaf, x in zip(leaves, values, strict=True)]
            if not (count := common_length(leaves, values)):
                return 0, [b""] * len(leaves)
            if count > self._most_rows:
                episodes, error = cut_arrays(self._destination, values, np.array([0, count]))
                if error is not None:
                    raise error
                return count, episodes
        stored = []
        for at, dtype, shape in self._clean(count):
            value = values[at]
            if type(value) is Tensor and value.is_cpu and shape is not None:
                with contextlib.suppress(RuntimeError, TypeError):
                    value = value.numpy()
            if not (type(value) is ndarray and value.shape == shape and value.dtype == dtype):
                if value is None:
                    NoneCheck(self._destination.settings, leaves).in_write(at, values, (count,))
                leaf, is_lazy = leaves[at], not isinstance(value, Tensor) and hasattr(value, "__array__")
                value = encoded(leaf, loaded(leaf.path, value, leaf.field.batch_dim) if is_lazy else value, count)
            stored.append(value.tobytes())
        return count, stored
