"""Refuses stacks of frames that `Frames(stacked=False)` would stack again.

Their shape cannot tell: `[3, H, W]` may be one RGB frame. Their values can, by moving along the leading axis.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpureplay_kernels.contract import Ring, Source
from gpureplay_kernels.layout import FIRST, NEXT_FRAMES, OBS_FRAMES, Layout

from .._inputs.arrays import as_array, as_tensor
from .._schema.leaf import Leaf

_ROWS = 64  # So many rows are compared.
_LEAST_OVERLAP = 3  # Fewer elements can match by chance.
_LEAST_STORED = 4  # So many stored rows must have moved to show anything, since their refusal comes late.
_REMEDY = (
    "Frames(stacked=False) would stack it again. Make the buffer with stacked=True. If it really is one frame, give it "
    "a leading axis of 1"
)


def _suspects(layout: Layout) -> list[int]:
    """The columns of single frames that have the shape of a stack."""
    frames = layout.frames
    if frames is None or frames.stacked:
        return []
    return [
        index
        for index, column in enumerate(layout.columns)
        if column.lane == OBS_FRAMES
        and column.shape[:1] == (frames.stack,)
        and column.piece_elements * (frames.stack - 1) >= _LEAST_OVERLAP * frames.stack
    ]


def refuse_written_stacks(
    layout: Layout, leaves: Sequence[Leaf], sources: Sequence[Source], lead: tuple[int, ...], envs: int
) -> None:
    """For a first write, to `envs` envs. It waits for a GPU if a leaf has the shape of a stack."""
    successors = {column.frames_of: index for index, column in enumerate(layout.columns) if column.lane == NEXT_FRAMES}
    for index in () if 0 in lead else _suspects(layout):
        leaf = leaves[index]
        before, after = (_first_rows(leaf, sources[at], _ROWS + envs) for at in (index, successors.get(index, index)))
        moves = _moves(before, after if index in successors else after[envs:])
        if 2 * sum(moves) > len(moves):  # Without next_obs, some of the pairs may span a reset.
            raise ValueError(f"{leaf.name}, of shape {leaf.shape}, is a stack of frames already, and {_REMEDY}")


def refuse_stored_stacks(ring: Ring) -> bool:
    """For a first write that showed nothing, as a still image does. Returns whether the rows have settled it.

    It waits for a GPU if a leaf has the shape of a stack.
    """
    layout, is_settled = ring.layout, True
    for index in _suspects(layout):
        assert layout.frames is not None
        stack, ids = layout.frames.stack, ring.live_ids(-(-_ROWS // layout.envs))[-_ROWS:]
        env, t = ids % layout.envs, ids // layout.envs
        slots = env * layout.strides[0] + t % layout.rows * layout.strides[1]
        follows = ring.marks[slots] & FIRST == 0
        # These are the two newest frames of each obs, as bytes [rows, 2, stack, ...].
        positions = ring.stacks[slots[follows], :1] + torch.arange(stack - 2, stack, device=ring.device)
        frames = positions % layout.frames.length * layout.envs + env[follows, None]
        pairs = ring.table.stores[index].index_select(0, frames.view(-1)).cpu().numpy()
        pairs = pairs.reshape(-1, 2, stack, layout.columns[index].slot_bytes // stack)
        moves = _moves(pairs[:, 0], pairs[:, 1])
        if all(moves) and len(moves) >= _LEAST_STORED:
            shape = layout.columns[index].shape
            raise ValueError(
                f"the observation of shape {shape} was written as a stack of frames already, and {_REMEDY}"
            )
        is_settled &= not all(moves)
    return is_settled


def _first_rows(leaf: Leaf, source: Source, count: int) -> NDArray[Any]:
    """As bytes [at most count, stack, ...] on the host. A next_obs of None has no rows."""
    array = as_array(leaf.name, source)
    while array.ndim > len(leaf.shape) + 1:  # These are a few steps of all envs.
        array = array[:count].reshape(-1, *array.shape[2:])
    if not array.ndim:
        return np.zeros(0, np.uint8)
    rows = as_tensor(array[None] if array.ndim == len(leaf.shape) else array[:count]).cpu().contiguous()
    return rows.view(-1).view(torch.uint8).view(len(rows), leaf.shape[0], -1).numpy()


def _moves(before: NDArray[Any], after: NDArray[Any]) -> list[bool]:
    """For each pair that shows anything, whether the later is the earlier moved on by one frame."""
    pairs = [(old, new) for old, new in zip(before, after, strict=False) if not np.array_equal(old, new)]
    # A move to a stack whose frames are all alike fits too many explanations.
    return [_slides(old, new) for old, new in pairs if not (_slides(old, new) and _slides(new, new))]


def _slides(before: NDArray[Any], after: NDArray[Any]) -> bool:
    return np.array_equal(before[1:], after[:-1])
