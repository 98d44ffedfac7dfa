"""An iterable of episodes. Short ones go in together, so each costs a few checks and a copy."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gpureplay_kernels.contract import NUMPY_DTYPES

from .._checkpoint.ring import Integers
from .._checkpoint.state import Bytes
from .._schema.nesting import Nest
from .arrays import BAD_DATA, Arrays, loaded, refusal
from .block import Block
from .destination import encoded

_dtype = operator.attrgetter("dtype")
_UNLIKE = (*BAD_DATA, LookupError, RuntimeError)  # why episodes cannot be joined, which shows again when they go singly


def _by_leaf(nest: Nest, nodes: Sequence[Any], found: dict[int, Any]) -> None:
    """Each leaf's value in every one of `nodes`, which must be plain dicts and tuples."""
    if type(nest) is int:
        found[nest] = nodes
    elif set(map(type, nodes)) != {type(nest)} or set(map(len, nodes)) != {len(nest)}:
        raise ValueError
    else:
        for key, child in nest.items() if type(nest) is dict else enumerate(nest):
            _by_leaf(child, [*map(operator.itemgetter(key), nodes)], found)


def _joined(arrays: Sequence[Any], lengths: list[int]) -> Any:
    """If they have one type and dtype, and these lengths."""
    kinds = set(map(type, arrays))
    if kinds == {ndarray} and [*map(len, arrays)] == lengths:
        return np.concatenate(arrays, casting="no")
    if kinds == {Tensor} and len(set(map(_dtype, arrays))) == 1 and [each.shape[0] for each in arrays] == lengths:
        return torch.cat(list(arrays))
    raise ValueError


class EpisodeArrays(Arrays):
    def blocks(self, episodes: Iterable[Any]) -> Iterator[Block]:
        self._waiting: list[bytes] = []  # the stored bytes of each leaf of each episode
        self._lengths: list[int] = []
        self._given = 0  # rows in the blocks so far
        numbered = enumerate(episodes)
        for number, episode in numbered:
            try:
                if self._begin(episode):
                    break
            except BAD_DATA as error:
                raise refusal(f"episode {number}", error) from error
        else:
            return
        self._prepare()
        try:
            if isinstance(episodes, list | tuple) and (bounds := self._bounds(rest := episodes[number:])) is not None:
                self.total = int(bounds[-1])
                for group in self._groups(bounds):
                    some = rest[group.start : group.stop]
                    yield from self._together(some, number + group.start, bounds[group.start : group.stop + 1])
            else:
                yield from self._singly([(number, episode)])
                yield from self._singly(numbered)
        except Exception:
            yield from self._flush(is_last=True)
            raise
        yield from self._flush(is_last=True)

    def _prepare(self) -> None:
        assert self._writer is not None
        leaves, self._values = self.destination.leaves, self._writer.values
        # Only `Destination.block` can tell that stacks do not fit, and it must know whose they are.
        self._most_rows = 0 if self.destination.restacks else self.destination.most_rows
        dtypes = [NUMPY_DTYPES.get(leaf.dtype) if leaf.verbatim and not leaf.may_hide_nan else None for leaf in leaves]

        @functools.lru_cache(1024)
        def clean(count: int) -> list[tuple[int, Any, Any]]:
            """The dtype and shape in which each leaf needs no check or cast."""
            forms = enumerate(zip(leaves, dtypes, strict=True))
            return [(at, dtype, None if dtype is None else (count, *leaf.shape)) for at, (leaf, dtype) in forms]

        self._clean = clean
        self._time_leads = not any(leaf.field.batch_dim for leaf in leaves)

    def _bounds(self, episodes: Sequence[Any]) -> Integers | None:
        """The rows between which they lie, by their first leaf, if that is quick to tell."""
        values: Iterable[Any] = episodes
        for key in self.destination.leaves[0].path:
            values = map(operator.itemgetter(key), values)
        try:
            lengths = [value.shape[0] for value in values]
        except (*_UNLIKE, AttributeError):
            return None
        return np.cumsum([0, *lengths]) if self._time_leads else None

    def _together(self, episodes: Sequence[Any], number: int, bounds: Integers) -> Iterator[Block]:
        """Episodes that are all there, and so can be joined leaf by leaf."""
        block, lengths, count = None, np.diff(bounds), int(bounds[-1] - bounds[0])
        if len(episodes) > 1 and lengths.all():
            with contextlib.suppress(*_UNLIKE):
                found: dict[int, Any] = {}
                _by_leaf(self.destination.schema.nest, episodes, found)
                leaves, sizes = self.destination.leaves, lengths.tolist()
                data = {at: encoded(leaves[at], _joined(arrays, sizes), count) for at, arrays in found.items()}
                block = self._cut(data, lengths)
        if block is None:
            yield from self._singly(enumerate(episodes, number))
        yield from self._flush()
        if block is not None:
            self._given += count
            yield block

    def _singly(self, episodes: Iterable[tuple[int, Any]]) -> Iterator[Block]:
        """Each is copied before the next is asked for, since an iterator may reuse its arrays."""
        waiting, lengths, leaves = self._waiting, self._lengths, self.destination.leaves
        values_of, clean, most, time_leads = self._values, self._clean, self._most_rows, self._time_leads
        rows = sum(lengths)
        for number, episode in episodes:
            try:
                values = values_of(episode)
                if time_leads and type(head := values[0]) in (ndarray, Tensor) and head.ndim:
                    count = head.shape[0]
                else:
                    values, count = self._arrays(values)
                if 0 < count <= most:
                    for at, dtype, shape in clean(count):
                        value = values[at]
                        if type(value) is Tensor and value.is_cpu and shape is not None:
                            with contextlib.suppress(RuntimeError, TypeError):
                                value = value.numpy()
                        if not (type(value) is ndarray and value.shape == shape and value.dtype == dtype):
                            is_lazy = not isinstance(value, Tensor) and hasattr(value, "__array__")
                            value = encoded(leaves[at], loaded(leaves[at].path, value) if is_lazy else value, count)
                        waiting.append(value.tobytes())
                    lengths.append(count)
                    if (rows := rows + count) < most:
                        continue
                    alone: Iterable[Block] = ()
                else:
                    values, count = self._arrays(values)
                    alone = self._whole_episode(values, 0, count) if count else ()
            except BAD_DATA as error:
                raise refusal(f"episode {number}", error) from error
            yield from self._flush()
            for block in alone:
                self._given += len(block)
                yield block
            rows = 0

    def _flush(self, is_last: bool = False) -> Iterator[Block]:
        """The whole episodes that wait. One that has failed may have left some of its leaves."""
        leaves, lengths, count = self.destination.leaves, np.array(self._lengths, np.int64), sum(self._lengths)
        data = {}
        for at, leaf in enumerate(leaves if count else ()):
            parts = self._waiting[at : len(leaves) * len(lengths) : len(leaves)]
            width = math.prod(leaf.shape) * leaf.stored.itemsize
            data[at] = np.frombuffer(bytearray().join(parts), np.uint8).reshape(count, width)
        self._waiting.clear()
        self._lengths.clear()
        self._given += count
        if is_last:
            self.total = self._given
        if count:
            yield self._cut(data, lengths)

    def _cut(self, data: dict[int, Bytes], lengths: Integers) -> Block:
        first = np.zeros(lengths.sum(), bool)
        first[np.cumsum(lengths) - lengths] = True
        return self.destination.block(data, first)
