"""Finds where the episodes of a source begin, since each must go whole to one env."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpureplay_kernels.layout import NEXT_FRAMES

from .._checkpoint.evidence import Flags, alike, apply_evidence, raised
from .._checkpoint.ring import Integers
from .._checkpoint.state import Bytes
from .destination import BAD_DATA, Destination


class Block(NamedTuple):
    """N consecutive rows on the host."""

    leaves: dict[int, Bytes]  # [N, bytes] for each leaf of the destination, as it is stored
    priorities: NDArray[np.float32] | None = None  # [N]


class Outline(NamedTuple):
    """What it takes to share K episodes among envs."""

    lengths: Integers  # [K]
    frames: Integers  # [K]: how many each takes in a ring of frames, or zeros
    origins: Integers | None = None  # [K]: the env that each has in a saved buffer


class Episodes(NamedTuple):
    """K whole episodes, whose rows are numbered from 0 and can all be read without an error."""

    bounds: Integers  # [K + 1]
    jumps: Flags  # [K]: only the observations show that these begin
    frames: Integers  # [K], as in `Outline`
    read: Callable[[int, int], Block]  # gives the rows from a start to a stop


class Source(Protocol):
    """`destination` is known once there has been an episode."""

    destination: Destination
    total: int | None  # the rows that `episodes` gives in all, as soon as that is known

    def episodes(self) -> Iterator[Episodes]:
        """All of them, some at a time. At bad data it gives those before it, and then raises."""

    def outlines(self) -> Iterator[Outline]:
        """Ever finer outlines of all that `episodes` will give, or none if that cannot be known ahead."""


def find_episodes(
    destination: Destination,
    read: Callable[[int, int], Block],
    known: Integers,
    known_jumps: Flags | None = None,
    compared: Collection[int] = (),
    over_flags: bool = False,
) -> tuple[Episodes, Exception | None]:
    """Read all rows block by block, and cut them wherever they show the end of an episode.

    Args:
        known: [K + 1], the ascending bounds of the episodes that the source itself tells apart, from 0.
        known_jumps: [K], as in `Episodes`.
        compared: Linked columns that the source has compared already. They may have been updated since.
        over_flags: Do not cut at flags, so that "cross" windows run over them.

    Returns:
        The whole episodes before the first row that cannot be read or stored, and that row's error if there is one.
    """
    layout, count, size, error = destination.layout, int(known[-1]), destination.most_rows, None
    pairs = [index for index in layout.linked if index not in compared]
    found: list[tuple[Integers, Flags, Integers]] = []
    at = frames_so_far = 0
    while at < count:
        # A block repeats the row before it, which its first new row is compared with.
        start, stop = max(at - 1, 0), min(at + size, count)
        low, high = np.searchsorted(known, [at, stop])
        told, jumps = np.zeros((2, stop - start), bool)
        told[known[low:high] - start] = True
        if known_jumps is not None:
            jumps[known[low:high] - start] = known_jumps[low:high]
        first = told.copy()
        try:
            leaves = read(start, stop).leaves
            apply_evidence(leaves, layout, pairs, first, jumps)
            frames = _count_frames(destination, leaves, first, jumps)[at - start :]
        except BAD_DATA as cause:
            if size == 1:
                error = cause
                break
            size = (stop - at + 1) // 2
            continue
        if over_flags:
            first[1:] &= told[1:] | ~raised(leaves, layout, layout.terminated, layout.truncated)[:-1]
        rows, frame_ends = np.flatnonzero(first[at - start :]), frames_so_far + np.cumsum(frames)
        found.append((at + rows, jumps[at - start :][rows], frame_ends[rows] - frames[rows]))
        at, frames_so_far = stop, int(frame_ends[-1])
    if at in known:  # Otherwise the bad row belongs to the last episode found, whose start is then the last bound.
        found.append((np.array([at]), np.array([False]), np.array([frames_so_far])))
    bounds, jumps, frame_bounds = map(np.concatenate, zip(*found, strict=True))
    return Episodes(bounds, jumps[:-1], np.diff(frame_bounds), read), error


def _count_frames(destination: Destination, leaves: dict[int, Bytes], first: Flags, jumps: Flags) -> Integers:
    """[N]: the frames that each row appends. It adds the breaks that they show to `first` and `jumps`."""
    count, ring, columns = len(first), destination.layout.frames, destination.layout.columns
    if ring is None:
        return np.zeros(count, np.int64)
    depth = ring.stack if ring.stacked or destination.restacks else 1
    stacks = {i: leaves[i].reshape(count, depth, each.slot_bytes) for i, each in enumerate(columns) if each.framed}
    if not ring.has_next:
        slides = ~first
        slides[1:] &= alike(count - 1, [(obs[1:, :-1], obs[:-1, 1:]) for obs in stacks.values()])
        if not ring.stacked:  # Only a break gives such a row a stack of its own.
            first |= ~slides
        return np.where(slides, 1, ring.stack)
    following = [index for index in stacks if columns[index].lane == NEXT_FRAMES]
    pairs = [(stacks[columns[index].frames_of], stacks[index]) for index in following]
    jumps[1:] |= ~(first[1:] | alike(count - 1, [(obs[1:], next_obs[:-1]) for obs, next_obs in pairs]))
    first |= jumps
    slides = alike(count, [(obs[:, 1:], next_obs[:, :-1]) for obs, next_obs in pairs])
    if not (ring.stacked or slides.all()):
        raise ValueError(
            f"{destination.leaves[following[0]].name} is not always its obs moved on by one frame, so "
            "Frames(stacked=False) cannot give it back as it is; use stacked=True"
        )
    frames: Integers = first * ring.stack + np.where(slides, 1, ring.stack)
    return frames


def read_stacked(destination: Destination, episodes: Episodes, start: int, stop: int) -> Block:
    """These rows of single frames, with the stacks that they have within their episodes."""
    ring, columns = destination.layout.frames, destination.layout.columns
    assert ring is not None
    low, t = max(start - ring.stack + 1, 0), np.arange(start, stop)[:, None]
    block, past = episodes.read(low, stop), t + np.arange(1 - ring.stack, 1)
    begins = episodes.bounds[np.searchsorted(episodes.bounds, t, "right") - 1]
    leaves = {index: rows[start - low :] for index, rows in block.leaves.items()}
    for index, column in enumerate(columns):
        if column.framed:
            stacks = block.leaves[column.frames_of if column.lane == NEXT_FRAMES else index][past.clip(begins) - low]
            if ring.zero_padding:
                stacks[past < begins] = 0
            if column.lane == NEXT_FRAMES:
                stacks = np.concatenate([stacks[:, 1:], leaves[index][:, None]], 1)
            leaves[index] = stacks.reshape(stop - start, ring.stack * column.slot_bytes)
    return Block(leaves, None if block.priorities is None else block.priorities[start - low :])
