"""Consecutive rows of episodes on the host, as the bytes that a ring stores."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpureplay_kernels.layout import OBS_FRAMES, FrameRing, Layout

from .._checkpoint.evidence import Flags, alike
from .._checkpoint.ring import Integers
from .._checkpoint.state import Bytes


@dataclass(frozen=True)
class Stacks:
    """The frames of N rows, laid out as in one env's ring: a row that begins an episode has a stack of its own."""

    frames: dict[int, Bytes]  # by OBS_FRAMES column
    at: Integers  # [N, 2]: the first frame of obs, and of next_obs
    stack: int
    shared: int = 0  # how many frames of the first row's obs belong to the row before it too

    @property
    def ends(self) -> Integers:
        """[N]: just past each row's newest frame."""
        return self.at[:, 1] + self.stack


@dataclass(frozen=True)
class Block:
    first: Flags  # [N]. If row 0 begins no episode, it follows the last row of the block before.
    jumps: Flags  # [N]. Only the observations show that these rows are `first`.
    columns: dict[int, Bytes]  # those that are not frames
    priorities: NDArray[np.float32] | None = None
    stacks: Stacks | None = None

    def __len__(self) -> int:
        return len(self.first)

    def rows(self, start: int, stop: int | None = None) -> "Block":
        part, stacks = slice(start, stop), self.stacks
        if stacks is not None:
            shared = int(stacks.at[start - 1, 1] + stacks.stack - stacks.at[start, 0]) if start else stacks.shared
            stacks = Stacks(stacks.frames, stacks.at[part], stacks.stack, shared)
        priorities = None if self.priorities is None else self.priorities[part]
        columns = {index: data[part] for index, data in self.columns.items()}
        return Block(self.first[part], self.jumps[part], columns, priorities, stacks)


def merged(blocks: Iterable[Block], most_rows: int) -> Iterator[Block]:
    """The same rows in fewer blocks."""
    waiting: list[Block] = []
    rows = 0
    for block in blocks:
        if waiting and (rows + len(block) > most_rows or not block.first[0]):
            yield _joined(waiting)
            waiting, rows = [], 0
        waiting.append(block)
        rows += len(block)
    if waiting:
        yield _joined(waiting)


def _joined(blocks: Sequence[Block]) -> Block:
    head = blocks[0]
    if len(blocks) == 1:
        return head
    stacks = head.stacks
    if stacks is not None:
        frames: dict[int, list[Bytes]] = {index: [] for index in stacks.frames}
        places, count = [], 0
        for part in (block.stacks for block in blocks if block.stacks):
            low, high = int(part.at[0, 0]), int(part.at[-1, 1]) + part.stack
            for index, data in part.frames.items():
                frames[index].append(data[low:high])
            places.append(part.at + (count - low))
            count += high - low
        whole = {index: np.concatenate(parts) for index, parts in frames.items()}
        stacks = Stacks(whole, np.concatenate(places), stacks.stack, stacks.shared)
    priorities: list[Any] = [block.priorities for block in blocks]
    return Block(
        np.concatenate([block.first for block in blocks]),
        np.concatenate([block.jumps for block in blocks]),
        {index: np.concatenate([block.columns[index] for block in blocks]) for index in head.columns},
        None if head.priorities is None else np.concatenate(priorities),
        stacks,
    )


class UnrelatedStacks(ValueError):
    """A next_obs that is not its obs moved on by one frame, for a ring that has no way to store that."""


def stack_frames(layout: Layout, given: dict[int, Bytes], first: Flags, whole_stacks: bool) -> Stacks:
    """What the write kernels do with the frames of one env. Rows that do not follow the one before become `first`.

    `given` has every framed column, as stacks or as single frames.
    """
    ring = layout.frames
    assert ring is not None
    count, depth = len(first), ring.stack if whole_stacks else 1
    columns = {index: layout.columns[index] for index in given}
    shaped = {index: given[index].reshape(count, depth, column.slot_bytes) for index, column in columns.items()}
    obs = {index: shaped[index] for index, column in columns.items() if column.lane == OBS_FRAMES}
    after = {column.frames_of: shaped[index] for index, column in columns.items() if column.lane != OBS_FRAMES}
    if ring.has_next:
        first[1:] |= ~alike(count - 1, [(obs[index][1:], after[index][:-1]) for index in obs])
        slides = alike(count, [(obs[index][:, 1:], after[index][:, :-1]) for index in obs])
        if not (ring.stacked or slides.all()):
            raise UnrelatedStacks
        new_obs, new_next = first * ring.stack, np.where(slides, 1, ring.stack)
    else:
        slides = ~first
        slides[1:] &= alike(count - 1, [(stacks[1:, :-1], stacks[:-1, 1:]) for stacks in obs.values()])
        if not ring.stacked:  # only a break gives such a row a stack of its own
            first |= ~slides
        new_obs, new_next = np.where(slides, 1, ring.stack), np.zeros(count, np.int64)
    ends = np.cumsum(new_obs + new_next)
    at = np.stack([ends - new_next, ends], 1) - ring.stack
    frames = {index: np.empty((ends[-1], columns[index].slot_bytes), np.uint8) for index in obs}
    for index, out in frames.items():
        _write_new_frames(ring, out, obs[index], at[:, 0], new_obs)
        if ring.has_next:
            _write_new_frames(ring, out, after[index], at[:, 1], new_next)
    return Stacks(frames, at, ring.stack)


def _write_new_frames(ring: FrameRing, out: Bytes, stacks: Any, at: Integers, new: Integers) -> None:
    """Each row brings its newest frame, its whole stack, or nothing. One frame is padded to a stack."""
    rows = slice(None) if new.all() else new > 0
    out[at[rows] + ring.stack - 1] = stacks[rows, -1]
    whole = np.flatnonzero(new > 1)
    padding = 0 if ring.zero_padding else stacks[whole]
    out[at[whole, None] + np.arange(ring.stack - 1)] = stacks[whole, :-1] if stacks.shape[1] > 1 else padding
