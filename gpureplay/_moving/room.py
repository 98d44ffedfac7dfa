"""Shares the episodes of a block among the envs that have room."""

import bisect
import heapq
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
    """The rows and the frames that each env can take without evicting a row that is to stay.

    Envs go by rank here. Of those with equal room, that with the fewest rows ever added is first, so full envs take
    turns. The heap's keys are `rank - room * envs`: numbers compare several times quicker than tuples.
    """

    def __init__(self, layout: Layout, rows: Integers, frames: Integers, added: Integers) -> None:
        self._envs = np.argsort(added, kind="stable")  # by rank
        self._rows: list[int] = rows[self._envs].tolist()
        self._frames: list[int] = frames[self._envs].tolist()
        # An ordinary episode takes this many frames more than it has rows.
        self._padding = layout.frames.stack - (not layout.frames.has_next) if layout.frames else 0
        self._counts: list[int] = []
        self._keys: list[int] = []

    def share(self, block: Block, open_env: int | None) -> Pieces:
        """As many of the rows as fit. The first episode goes on in `open_env` if that has room."""
        starts = np.flatnonzero(block.first[1:]) + 1 if len(self._envs) > 1 else np.zeros(0, np.int64)
        lengths: list[int] = np.diff(starts, prepend=0, append=len(block)).tolist()
        self._stacks, self._start = block.stacks, 0
        if block.stacks is not None:
            self._begins, self._ends = block.stacks.at[:, 0].tolist(), block.stacks.ends.tolist()
        if open_env is not None:
            rank = int(np.flatnonzero(self._envs == open_env)[0])
            lengths[0] -= self._take(rank, lengths[0], block.stacks.shared if block.stacks else 0)
        continues = bool(self._counts)
        heap = sorted(self._key(rank) for rank, rows in enumerate(self._rows) if rows)
        (self._deal_rows if block.stacks is None else self._deal_frames)(heap, [*filter(None, lengths)])
        ranks = np.array(self._keys, np.int64) % len(self._envs)
        return Pieces(np.array(self._counts, np.int64), self._envs[ranks], continues)

    def _deal_rows(self, heap: list[int], lengths: list[int]) -> None:
        envs, counts, keys, replace = len(self._envs), self._counts, self._keys, heapq.heapreplace
        for count in lengths if heap else ():
            while (key := heap[0] + count * envs) >= envs:  # it does not fit even there
                room = -(heap[0] // envs)
                if not room:
                    return
                counts.append(room)
                keys.append(replace(heap, heap[0] + room * envs))
                count -= room
            counts.append(count)
            keys.append(replace(heap, key))

    def _deal_frames(self, heap: list[int], lengths: list[int]) -> None:
        for left in lengths:
            while left:
                if not heap:
                    return
                rank = heap[0] % len(self._envs)
                if count := self._take(rank, left, 0):
                    heapq.heapreplace(heap, self._key(rank))
                    left -= count
                else:
                    heapq.heappop(heap)

    def _key(self, rank: int) -> int:
        room = self._rows[rank] if self._stacks is None else min(self._rows[rank], self._frames[rank] - self._padding)
        return rank - room * len(self._envs)

    def _take(self, rank: int, wanted: int, shared: int) -> int:
        """Gives an env as many of the next rows as fit, and returns their number."""
        start, count = self._start, min(wanted, self._rows[rank])
        if self._stacks is not None:
            begin = self._begins[start] + shared
            count = bisect.bisect_right(self._ends, begin + self._frames[rank], start, start + count) - start
            self._frames[rank] -= self._ends[start + count - 1] - begin if count else 0
        if count:
            self._rows[rank] -= count
            self._start += count
            self._counts.append(count)
            self._keys.append(rank)
        return count
