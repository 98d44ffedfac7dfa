"""Refuses stacks of frames that `Frames(stacked=False)` would stack again.

Their shape cannot tell: `[3, H, W]` may be one RGB frame. Their values can, by moving along an axis.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gpureplay_kernels.contract import Ring, Source
from gpureplay_kernels.layout import FIRST, NEXT_FRAMES, OBS_FRAMES, Layout

from .._inputs.arrays import as_array, as_tensor
from .._schema.leaf import Leaf

_ROWS = 64  # So many rows are compared.
_LEAST_OVERLAP = 3  # Fewer elements can match by chance, and so many can in one pair.
_LEAST_STORED = 4  # So many stored rows must have moved to show anything, since their refusal comes late.
_MOST_STEPS = 1000  # An observation that has shown nothing in so many steps is not looked at again.
_USUAL_DEPTHS, _MOST_DEPTH = (3, 4), 16
_REMEDY = (
    "Frames(stacked=False) would stack it again. Write only its newest frame, or make the buffer with stacked=True and "
    "have the frames on the first axis. If it really is one frame, give it a leading axis of 1"
)


class _Stacking(NamedTuple):
    """A way in which an observation could be a stack."""

    axis: int
    depth: int
    overlap: int  # the elements that two consecutive stacks share


def _stackings(shape: tuple[int, ...], stack: int) -> list[_Stacking]:
    """Other than `stack` frames on the first axis, only those count that a scrolling image would not fit."""
    found = {(0, stack)} if shape else set()
    for axis, neighbour in ((0, 1), (len(shape) - 1, -2)) if len(shape) > 1 and shape[0] > 1 else ():
        size = shape[axis]
        if size != shape[neighbour]:  # Otherwise it is the side of a square.
            found |= {(axis, depth) for depth in (stack, *_USUAL_DEPTHS)}
        if len(shape) > 2 and 2 < size <= _MOST_DEPTH and 2 * size <= sorted(shape)[1]:
            found.add((axis, size))
    ways = [_Stacking(axis, depth, math.prod(shape) // depth * (depth - 1)) for axis, depth in sorted(found)]
    return [way for way in ways if shape[way.axis] % way.depth == 0 and way.overlap >= _LEAST_OVERLAP]


def _suspects(layout: Layout) -> dict[int, list[_Stacking]]:
    """By their index, the columns of single frames that have the shape of a stack."""
    frames = layout.frames
    if frames is None or frames.stacked or frames.stack == 1:
        return {}
    return {
        index: ways
        for index, column in enumerate(layout.columns)
        if column.lane == OBS_FRAMES and (ways := _stackings(column.shape, frames.stack))
    }


def refuse_written_stacks(
    layout: Layout, leaves: Sequence[Leaf], sources: Sequence[Source], lead: tuple[int, ...], envs: int
) -> None:
    """For a first write, to `envs` envs. It waits for a GPU if a leaf has the shape of a stack."""
    successors = {column.frames_of: index for index, column in enumerate(layout.columns) if column.lane == NEXT_FRAMES}
    for index, ways in () if 0 in lead else _suspects(layout).items():
        leaf = leaves[index]
        before, after = (_first_rows(leaf, sources[at], _ROWS + envs) for at in (index, successors.get(index, index)))
        pairs = _changed(before, after if index in successors else after[envs:])
        for way in ways:
            moves = _moves(pairs, way)
            # Without next_obs, some of the pairs may span a reset.
            if 2 * sum(moves) > len(moves) and sum(moves) * way.overlap > _LEAST_OVERLAP:
                raise ValueError(f"{leaf.name}, of shape {leaf.shape}, is a stack of frames already, and {_REMEDY}")


def refuse_stored_stacks(ring: Ring) -> bool:
    """For a first write that showed nothing, as a still image does. Returns whether the rows have settled it.

    It waits for a GPU if a leaf has the shape of a stack.
    """
    layout, is_settled = ring.layout, True
    for index, ways in _suspects(layout).items():
        assert layout.frames is not None
        stack, ids = layout.frames.stack, ring.live_ids(-(-_ROWS // layout.envs))[-_ROWS:]
        env, t = ids % layout.envs, ids // layout.envs
        slots = env * layout.strides[0] + t % layout.rows * layout.strides[1]
        follows = ring.marks[slots] & FIRST == 0
        # These are the two newest frames of each obs, as bytes [rows, 2, *shape, bytes of an element].
        positions = ring.stacks[slots[follows], :1] + torch.arange(stack - 2, stack, device=ring.device)
        frames = positions % layout.frames.length * layout.envs + env[follows, None]
        column, stored = layout.columns[index], ring.table.stores[index].index_select(0, frames.view(-1)).cpu().numpy()
        stored = stored.reshape(-1, 2, *column.shape, column.slot_bytes // math.prod(column.shape))
        pairs = _changed(stored[:, 0], stored[:, 1])
        for way in ways:
            moves = _moves(pairs, way)
            if all(moves) and len(moves) >= _LEAST_STORED:
                raise ValueError(
                    f"the observation of shape {column.shape} was written as a stack of frames already, and {_REMEDY}"
                )
            is_settled &= not all(moves) or bool((t > _MOST_STEPS).any())
    return is_settled


def _first_rows(leaf: Leaf, source: Source, count: int) -> NDArray[Any]:
    """As bytes [at most count, *shape, bytes of an element] on the host. A next_obs of None has no rows."""
    array = as_array(leaf.name, source)
    while array.ndim > len(leaf.shape) + 1:  # These are a few steps of all envs.
        array = array[:count].reshape(-1, *array.shape[2:])
    if not array.ndim:
        return np.zeros(0, np.uint8)
    rows = as_tensor(array[None] if array.ndim == len(leaf.shape) else array[:count]).cpu().contiguous()
    return rows.view(-1).view(torch.uint8).view(len(rows), *leaf.shape, -1).numpy()


def _changed(before: NDArray[Any], after: NDArray[Any]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    return [(old, new) for old, new in zip(before, after, strict=False) if not np.array_equal(old, new)]


def _moves(pairs: Sequence[tuple[NDArray[Any], NDArray[Any]]], way: _Stacking) -> list[bool]:
    """For each pair that shows anything, whether the later is the earlier moved on by one frame.

    A one-hot vector or a sprite can move so too. A stack shows itself by two newest frames that differ, and of which
    neither is background.
    """
    moves = []
    for pair in pairs:
        old, new = (np.moveaxis(each, way.axis, 0).reshape(way.depth, -1, each.shape[-1]) for each in pair)
        if not np.array_equal(old[1:], new[:-1]):
            moves.append(False)
        elif not np.array_equal(new[-2], new[-1]):
            frames = np.concatenate([old, new[-1:]])
            if not any(_is_background(frame, frames) for frame in new[-2:]):
                moves.append(True)
    return moves


def _is_background(frame: NDArray[Any], frames: NDArray[Any]) -> bool:
    """Whether it is all zeros, or all one value that fills another of the frames too."""
    return not frame.any() or bool((frame == frame[0]).all() and (frames == frame).all((1, 2)).sum() > 1)
