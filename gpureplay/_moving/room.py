"""Shares the episodes of a block among the envs that have room."""

import bisect
import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpureplay_kernels.layout import Layout

from .._checkpoint.ring import Integers
from .block import Block


class Pieces(NamedTuple):
    """Runs of a block's rows, from row 0 on without a gap. Each goes to the end of one env."""

    counts: Integers
    envs: Integers
    continues: bool  # whether the first one follows its env's newest row with no break


class Room:
    """The rows and the frames that each env can take without evicting a row that is to stay."""

    def __init__(self, layout: Layout, rows: Integers, frames: Integers, added: Integers) -> None:
        self._rows: list[int] = rows.tolist()
        self._frames: list[int] = frames.tolist()
        self._added: list[int] = added.tolist()
        # An ordinary episode takes this many frames more than it has rows.
        self._padding = layout.frames.stack - (not layout.frames.has_next) if layout.frames else None

    def share(self, block: Block, open_env: int | None) -> Pieces:
        """As many of the rows as fit. The first episode goes on in `open_env` if that has room."""
        bounds = [0, len(block)]
        if len(self._rows) > 1:
            bounds[1:1] = (np.flatnonzero(block.first[1:]) + 1).tolist()
        if block.stacks is not None:
            self._begins, self._ends = block.stacks.at[:, 0].tolist(), block.stacks.ends.tolist()
        counts: list[int] = []
        envs: list[int] = []
        start = 0
        if open_env is not None:
            start = self._take(open_env, 0, bounds[1], block.stacks.shared if block.stacks else 0)
            counts, envs = [start] * bool(start), [open_env] * bool(start)
        self._fill(start, bounds[1:], counts, envs)
        return Pieces(np.array(counts, np.int64), np.array(envs, np.int64), start > 0)

    def _fill(self, start: int, stops: Sequence[int], counts: list[int], envs: list[int]) -> None:
        # Of envs with equal room, that with the fewest rows ever added comes first, so full envs take turns.
        heap = [self._rank(env) for env, rows in enumerate(self._rows) if rows]
        heapq.heapify(heap)
        for stop in stops:
            while start < stop:
                if not heap:
                    return
                env = heap[0][2]
                if count := self._take(env, start, stop, 0):
                    counts.append(count)
                    envs.append(env)
                    start += count
                    heapq.heapreplace(heap, self._rank(env))
                else:
                    heapq.heappop(heap)

    def _rank(self, env: int) -> tuple[int, int, int]:
        rows = self._rows[env]
        return -(rows if self._padding is None else min(rows, self._frames[env] - self._padding)), self._added[env], env

    def _take(self, env: int, start: int, stop: int, shared: int) -> int:
        """Reserves room for as many of these rows as fit, and returns their number."""
        count = stop - start
        if count > self._rows[env]:
            count = self._rows[env]
        if self._padding is not None:
            begin = self._begins[start] + shared
            count = bisect.bisect_right(self._ends, begin + self._frames[env], start, start + count) - start
            self._frames[env] -= self._ends[start + count - 1] - begin if count else 0
        self._rows[env] -= count
        self._added[env] += count
        return count
