"""Writes episodes to the envs that a plan gives them, block by block, through the store's one write."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpureplay_kernels.contract import NUMPY_DTYPES, Ring, Source
from gpureplay_kernels.layout import COMPARED, FIRST, HEAD, JUMP, NEXT_MARK, TAIL, WARNED_OF_SPARE

from .._checkpoint.ring import Integers
from .._checkpoint.state import ranges
from .._encode import Chunk
from .._store import Store, locked
from .destination import Destination
from .episodes import Block, Episodes, read_stacked
from .room import Plan

_BYTES_A_WRITE = 1 << 16  # A further write takes about as long as copying this much.
Rows = Integers | slice


class _Open(NamedTuple):
    """The env of the latest row, and its cursors before the break that ended the block."""

    env: int
    cursors: Integers


@locked()
def cursors_of(store: Store, words: int, envs: range) -> Integers:
    """[words, len(envs)]: the first of these envs' cursors, which are zeros before the first write. It synchronizes."""
    if store.ring is None:
        return np.zeros((words, len(envs)), np.int64)
    return np.array(store.ring.cursors[:words, envs.start : envs.stop].cpu().numpy())


@locked(write=True)
def _resume(store: Store, last: _Open) -> bool:
    """Take back the break after the previous block, unless a call has changed that env. Returns whether it did."""
    assert store.ring is not None
    cursors, words = store.ring.cursors[:, last.env], [HEAD, TAIL]
    if not np.array_equal(cursors.cpu().numpy()[words], last.cursors[words]):
        return False
    cursors[NEXT_MARK].fill_(int(last.cursors[NEXT_MARK]))
    return True


@locked()
def _set_warned_of_spare(store: Store, warned: int) -> int:
    """Returns the previous value."""
    assert store.ring is not None
    before = int(store.ring.header[WARNED_OF_SPARE])
    store.ring.header[WARNED_OF_SPARE].fill_(warned)
    return before


class EpisodeWriter:
    """For one source. Each block goes in under the buffer's lock, and leaves every env that it wrote to at a break."""

    def __init__(self, store: Store, destination: Destination) -> None:
        self._store, self._destination = store, destination
        self.given = self.kept = 0  # the rows written, and those of them that were live after the latest block
        self._kept_in = np.zeros(destination.layout.envs, np.int64)
        self._open: _Open | None = None

    def write(self, episodes: Episodes, plan: Plan) -> Iterator[int]:
        """Write the rows that the plan covers, and yield the size of each block. A change of env is a break."""
        moves, size = np.diff(plan.envs, prepend=-1, append=-2) != 0, self._destination.most_rows
        bounds, envs = np.append(0, np.cumsum(plan.counts))[moves], plan.envs[moves[:-1]]
        for start in range(0, int(bounds[-1]), size):
            stop = min(start + size, int(bounds[-1]))
            # The episodes were found from all the evidence, and saved rows may have been updated since.
            breaks = np.full(stop - start, COMPARED, np.uint8)
            breaks[bounds[slice(*np.searchsorted(bounds, [start, stop]))] - start] |= FIRST
            begun = slice(*np.searchsorted(episodes.bounds, [start, stop]))
            breaks[episodes.bounds[begun] - start] = COMPARED | FIRST | episodes.jumps[begun] * JUMP
            low, high = np.searchsorted(bounds, [start + 1, stop])
            part = Plan(np.diff(bounds[low - 1 : high + 1].clip(start, stop)), envs[low - 1 : high])
            # Where an episode of single frames is cut, the write would pad its next row in place of the frames before.
            stacks = self._destination.pads and np.count_nonzero(breaks & FIRST) > begun.stop - begun.start
            block = read_stacked(self._destination, episodes, start, stop) if stacks else episodes.read(start, stop)
            with self._store.lock:
                self._write_block(block, breaks, part, bool(stacks) or self._destination.restacks)
            yield stop - start

    def _write_block(self, block: Block, breaks: NDArray[np.uint8], plan: Plan, stacks: bool) -> None:
        """With `stacks`, the block has whole stacks for a ring that takes single frames."""
        store, schema = self._store, self._destination.schema
        store.adopt_schema(schema)
        if store.leaves != tuple(schema.leaves):
            raise RuntimeError("another write gave the buffer its fields while extend_episodes began; call it again")
        assert store.ring is not None
        span = range(plan.envs.min(), plan.envs.max() + 1)
        counts = np.bincount(plan.envs - span.start, plan.counts).astype(np.int64)
        warned = _set_warned_of_spare(store, 1)  # The caller counts the rows that too few frames cost.

        def finish() -> None:
            store.end_episodes(counts > 0, span)
            _set_warned_of_spare(store, warned)

        try:
            if not (breaks[0] & FIRST or (self._open and _resume(store, self._open))):
                breaks[0] |= FIRST
            for envs, rows, mask in self._writes(plan, counts, span):
                chunk = self._chunk(store.ring, block, rows, mask, stacks)
                store.write(chunk, envs, _on(store.device, breaks[rows]), None, stacks)
            cursors = cursors_of(store, NEXT_MARK + 1, span)
            finish()
        except BaseException:  # Ctrl-C, even within `finish`, must not join these rows to the next ones.
            finish()
            raise
        self._open = _Open(int(plan.envs[-1]), cursors[:, plan.envs[-1] - span.start])
        kept = self._kept_in[span.start : span.stop]
        change = np.minimum(counts, cursors[HEAD] - cursors[TAIL] - kept) * (counts > 0)
        kept += change
        self.given, self.kept = self.given + len(breaks), self.kept + int(change.sum())

    def _writes(self, plan: Plan, counts: Integers, span: range) -> Iterator[tuple[range, Rows, Tensor | None]]:
        """The envs, the block's rows and the mask of each write: one env at a time, or [T, E] if that costs less.

        `counts` has the rows of each env of the span.
        """
        order, starts = np.argsort(plan.envs, kind="stable"), np.cumsum(plan.counts) - plan.counts
        rows, firsts = ranges(starts[order], plan.counts[order]), np.cumsum(counts) - counts  # env by env
        touched, longest = np.flatnonzero(counts), int(counts.max())
        # An env's rows need no copy if they are one run, and the [T, E] form also copies its masked rows.
        further_rows = longest * len(span) - (len(rows) if len(plan.envs) > len(touched) else 0)
        if (len(touched) - 1) * _BYTES_A_WRITE <= further_rows * self._destination.row_bytes:
            for at in touched.tolist():
                own = rows[firsts[at] : firsts[at] + counts[at]]
                is_one_run = own[-1] - own[0] + 1 == len(own)
                yield span[at : at + 1], slice(own[0], own[-1] + 1) if is_one_run else own, None
            return
        size = max(1, self._destination.most_rows // len(span))
        for start in range(0, longest, size):
            t = np.arange(start, min(start + size, longest))[:, None]
            present = t < counts
            mask = None if present.all() else _on(self._store.device, present)
            yield span, rows.take(firsts + t, mode="clip"), mask

    def _chunk(self, ring: Ring, block: Block, rows: Rows, mask: Tensor | None, stacks: bool) -> Chunk:
        sources: list[Source] = []
        for index, column in enumerate(ring.layout.columns[: len(block.leaves)]):
            data = block.leaves[index][rows] if isinstance(rows, slice) else block.leaves[index].take(rows, 0)
            lead, flat = data.shape[:-1], np.ascontiguousarray(data).reshape(-1)
            if stacks and column.framed:  # `Ring.write_stacks` takes these as tensors.
                sources.append(_on(ring.device, flat).view(column.stored).view(*lead, *column.out_shape))
            elif column.stored in NUMPY_DTYPES:
                sources.append(flat.view(NUMPY_DTYPES[column.stored]).reshape(*lead, *column.shape))
            else:
                sources.append(_on(ring.device, flat).view(column.stored).view(*lead, *column.shape))
        sources = self._store.encoder.leaves.with_discount_copy(sources)
        priorities = None
        if ring.layout.prioritized and block.priorities is not None:
            priorities = _on(ring.device, block.priorities[rows])
        return Chunk(sources, lead[0], int(np.prod(lead)), mask, priorities)


def _on(device: torch.device, array: NDArray[np.generic]) -> Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)
