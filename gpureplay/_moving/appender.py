"""Writes blocks to a ring. The host plans slots and marks, as it does for a checkpoint."""

from typing import NamedTuple

import numpy as np
import torch

from gpureplay_kernels.contract import NUMPY_DTYPES, Ring, Source
from gpureplay_kernels.layout import (
    COMPARED,
    FIRST,
    FRAME_HEAD,
    HEAD,
    JUMP,
    LARGEST,
    NEXT_MARK,
    NO_WINDOWS,
    STEP_SHIFT,
    TAIL,
    TERMINAL,
)

from .._checkpoint.evidence import raised
from .._checkpoint.ring import Integers, frame_slots, put, row_slots, take
from .._checkpoint.state import Bytes
from .block import Block
from .room import Pieces, Room

_MOST_IDLE_ROWS = 4096  # that a repair of the tree visits in untouched envs, to spare a second repair


class _Open(NamedTuple):
    """Where the latest row went. Its episode can go on there, unless another thread has written since."""

    env: int
    head: int
    frame_head: int
    next_step: int


def _ranges(starts: Integers, counts: Integers) -> Integers:
    """`arange(start, start + count)` for each pair, end to end."""
    stops = np.cumsum(counts)
    ranges: Integers = np.arange(stops[-1]) + np.repeat(starts - (stops - counts), counts)
    return ranges


def _queued(envs: Integers, counts: Integers, heads: Integers) -> Integers:
    """Where each piece begins in its env. Moves `heads` past them all."""
    order = np.argsort(envs, kind="stable")
    before = np.cumsum(counts[order]) - counts[order]
    starts = np.empty_like(counts)
    starts[order] = heads[envs[order]] + before - before[np.searchsorted(envs[order], envs[order])]
    np.add.at(heads, envs, counts)
    return starts


def _as_source(ring: Ring, index: int, data: Bytes | None) -> Source | None:
    if data is None or not data.size:
        return None
    column, flat = ring.layout.columns[index], np.ascontiguousarray(data).reshape(-1)
    if column.stored in NUMPY_DTYPES:
        return flat.view(NUMPY_DTYPES[column.stored]).reshape(len(data), *column.shape)
    return torch.from_numpy(flat.copy()).to(ring.device).view(column.stored).view(len(data), *column.shape)


def _first_frames(ring: Ring, envs: Integers, t: Integers) -> Integers:
    return take(ring.stacks, row_slots(ring, envs, t)).view(np.int64)[:, 0]


class Appender:
    """For one source. Rows go to free room first, then over what the ring held before, and last over their own kind.

    Each `append` is one step, under the buffer's lock, and leaves every env that it wrote to at a break.
    """

    def __init__(self) -> None:
        self.given = 0
        self._own: Integers | None = None  # for each env, the rows that went to it
        self._open: _Open | None = None

    def append(self, ring: Ring, block: Block, total: int | None) -> None:
        """`total` is the source's number of rows, if known. Then exactly its newest ones stay."""
        layout = ring.layout
        self._cursors = ring.cursors.cpu().numpy().copy()
        if self._own is None:
            self._own = np.zeros(layout.envs, np.int64)
            # Both are [2, envs], rows and frames. What lies before `_protected` may be evicted.
            self._protected = np.zeros((2, layout.envs), np.int64)
            self._before: Integers | None = self._cursors[[HEAD, FRAME_HEAD]]
        ring.may_jump |= bool(block.jumps.any())
        last_lap = max(total or 0, self.given + len(block)) - layout.slots - self.given  # from this row, all can stay
        at = max(0, len(block) - layout.slots)
        if at:
            self._open = None
        while at < len(block):
            if at == last_lap:
                self._before = None
                self._free_older_rows(block.rows(at))
            stop = min(last_lap, len(block)) if at < last_lap else len(block)
            at += self._place(ring, block.rows(at, stop))
            if at < stop:
                self._free_older_rows(block.rows(at))
        self.given += len(block)

    def kept(self) -> int:
        """How many of the rows given were live after the latest `append`."""
        return 0 if self._own is None else int(np.minimum(self._own, self._cursors[HEAD] - self._cursors[TAIL]).sum())

    def _free_older_rows(self, rest: Block) -> None:
        self._protected = self._cursors[[HEAD, FRAME_HEAD]] if self._before is None else self._before
        self._before = None
        if self._open is not None and rest.stacks is not None and not rest.first[0]:
            frames, env = self._protected[1], self._open.env
            frames[env] = min(frames[env], self._open.frame_head - rest.stacks.shared)

    def _place(self, ring: Ring, block: Block) -> int:
        """Writes as many rows as there is room for, and returns their number."""
        layout, (heads, tails, frame_heads) = ring.layout, self._cursors[[HEAD, TAIL, FRAME_HEAD]]
        rows = layout.rows - heads + self._protected[0].clip(tails, heads)
        frames = np.zeros_like(rows)
        if layout.frames:
            oldest = np.where(tails < heads, _first_frames(ring, np.arange(layout.envs), tails), frame_heads)
            frames = layout.frames.length - frame_heads + self._protected[1].clip(oldest, frame_heads)
        env = None
        if (last := self._open) is not None and not block.first[0]:
            is_newest = tails[last.env] < heads[last.env] == last.head and frame_heads[last.env] == last.frame_head
            env = last.env if is_newest else None
        pieces = Room(layout, rows, frames, heads).share(block, env)
        if count := int(pieces.counts.sum()):
            self._write(ring, block.rows(0, count), pieces)
        return count

    def _write(self, ring: Ring, block: Block, pieces: Pieces) -> None:
        layout, old, (counts, envs, continues) = ring.layout, self._cursors, pieces
        new, starts = old.copy(), np.cumsum(counts) - counts
        slots = row_slots(ring, np.repeat(envs, counts), _ranges(_queued(envs, counts, new[HEAD]), counts))
        marks = self._marks(ring, block, starts[int(continues) :])
        if (stacks := block.stacks) is not None:
            begins = stacks.at[starts, 0]
            begins[0] += stacks.shared * continues
            lengths = stacks.ends[starts + counts - 1] - begins
            positions = _queued(envs, lengths, new[FRAME_HEAD])
        new[TAIL] = self._new_tails(ring, new)
        new[NEXT_MARK, envs] = FIRST

        # Rows leave before their slots are written, and arrive after. So a call that is cut short tears none.
        ring.needs_rebuild = True
        between = old.copy()
        between[[TAIL, NEXT_MARK]] = new[[TAIL, NEXT_MARK]]
        ring.cursors.copy_(torch.from_numpy(between))
        put(ring.marks, slots, marks)
        if block.columns:
            ring.table.scatter(
                slots, [_as_source(ring, at, block.columns.get(at)) for at in range(len(layout.columns))]
            )
        if stacks is not None:
            put(ring.stacks, slots, stacks.at + np.repeat(positions - begins, counts)[:, None])
            sources = _ranges(begins, lengths)
            places = frame_slots(ring, np.repeat(envs, lengths), _ranges(positions, lengths))
            in_order = sources[-1] - sources[0] + 1 == len(sources)  # unless an episode was split
            for index, data in stacks.frames.items():
                put(ring.table.stores[index], places, data[sources[0] : sources[-1] + 1] if in_order else data[sources])
        if layout.prioritized:
            largest = float(ring.float_state[LARGEST])
            priorities = np.full(len(block), largest, np.float32) if block.priorities is None else block.priorities
            put(ring.priorities, slots, priorities)
            ring.float_state[LARGEST].fill_(max(largest, float(priorities.max())))
        ring.cursors.copy_(torch.from_numpy(new))
        ring.recount()
        if layout.has_tree:
            self._repair_tree(ring, new[HEAD] - old[HEAD], new[TAIL] - old[TAIL])
        ring.needs_rebuild = False

        assert self._own is not None
        self._own += new[HEAD] - old[HEAD]
        self._cursors, env = new, int(envs[-1])
        self._open = _Open(env, new[HEAD, env], new[FRAME_HEAD, env], (marks[-1] >> STEP_SHIFT) + 1)

    def _marks(self, ring: Ring, block: Block, breaks: Integers) -> Integers:
        layout, first = ring.layout, block.first.copy()
        first[breaks] = True
        marks: Integers = first * np.int64(FIRST) | block.jumps * np.int64(JUMP) | COMPARED
        if layout.terminated >= 0:
            marks |= raised(block.columns, layout, layout.terminated) * TERMINAL
        if layout.boundary != NO_WINDOWS:
            row = np.arange(len(block))
            begun = 0 if first[0] or self._open is None else -self._open.next_step
            marks |= row - np.maximum.accumulate(np.where(first, row, begun)) << STEP_SHIFT
        return marks

    def _new_tails(self, ring: Ring, new: Integers) -> Integers:
        """A row leaves when its slot or its first frame is overwritten."""
        layout = ring.layout
        low: Integers = np.maximum(new[TAIL], new[HEAD] - layout.rows)
        if layout.frames:
            high, oldest_frames = self._cursors[HEAD].copy(), new[FRAME_HEAD] - layout.frames.length
            probe = low.copy()  # most often no other row leaves
            while len(envs := np.flatnonzero(low < high)):
                stays = _first_frames(ring, envs, probe[envs]) >= oldest_frames[envs]
                high[envs[stays]], low[envs[~stays]] = probe[envs[stays]], probe[envs[~stays]] + 1
                probe = (low + high) // 2
        return low

    @staticmethod
    def _repair_tree(ring: Ring, added: Integers, dropped: Integers) -> None:
        touched = np.flatnonzero(added)
        apart = np.flatnonzero((np.diff(touched) - 1) * added.max() > _MOST_IDLE_ROWS) + 1
        for envs in np.split(touched, apart):
            left = int(dropped[envs].max()) if ring.layout.frames else 0
            ring.refresh(int(added[envs].max()), range(envs[0], envs[-1] + 1), left)
