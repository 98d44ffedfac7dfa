"""Commits a write in one launch: every field, each row's bookkeeping, and the cursors."""

import triton
import triton.language as tl

from .constants import (
    BLOCK,
    ENVS,
    EVEN_ROWS,
    FAULTS,
    FRAME_HEAD,
    FRAMES_SHORT,
    HEAD,
    LIVE_SUM,
    MARK,
    NEXT_AT,
    NEXT_MARK,
    OBS_AT,
    PLACED_ENVS,
    PLAN_GAP,
    ROWS,
    STAGED_WORDS,
    TAIL,
    WARNED_OF_SPARE,
)
from .copy import scatter_tiles
from .kernel import kernel
from .place import running_max
from .rows import size
from .tally import first_tallies, tally
from .tree import checked_priorities, record_largest
from .turns import wait_for_previous_kernel


@triton.jit
def _commit_cursors(
    block: tl.tensor,
    scratch: tl.tensor,
    rows: tl.tensor,
    first_env: tl.tensor,
    width: tl.tensor,
    ring: tl.tuple,
    KIND: tl.constexpr,
) -> None:
    """For a block of the envs that are written. The last also sums them up.

    Blocks beyond that are of the envs that follow, whose LIVE_SUM grows by as much as that of the last.
    """
    envs, last_block = size(ring, ENVS), (width - 1) // BLOCK
    start = tl.minimum(block, last_block) * BLOCK
    column = start + tl.arange(0, BLOCK)
    env, valid = first_env + column, column < width
    head = tl.load(scratch + width * HEAD + column, mask=valid, other=0)
    tail = tl.load(scratch + width * TAIL + column, mask=valid, other=0)
    next_mark = tl.load(scratch + width * NEXT_MARK + column, mask=valid, other=0)
    frame_head = tl.load(scratch + width * FRAME_HEAD + column, mask=valid, other=0)
    live, most, lost = first_tallies(scratch, width, tl.where(rows == width, start // BLOCK, start // PLACED_ENVS))
    if first_env > 0:
        live += tl.load(ring.cursors + envs * LIVE_SUM + (first_env - 1))
    if block > last_block:
        following = first_env + width + (block - last_block - 1) * BLOCK + tl.arange(0, BLOCK)
        growth = live + tl.sum(head - tail) - tl.load(scratch + width * STAGED_WORDS + (PLAN_GAP - 2))
        tl.atomic_add(ring.cursors + envs * LIVE_SUM + following, growth, mask=following < envs, sem="relaxed")
    else:
        cursors = ring.cursors + env
        tl.store(cursors + envs * HEAD, head, mask=valid)
        tl.store(cursors + envs * TAIL, tail, mask=valid)
        tl.store(cursors + envs * NEXT_MARK, next_mark, mask=valid)
        tl.store(cursors + envs * FRAME_HEAD, frame_head, mask=valid)
        tl.store(cursors + envs * LIVE_SUM, live + tl.cumsum(head - tail, 0), mask=valid)
    if block == last_block:
        own_live, own_most, own_lost = tally(ring, env, valid, head, tail, KIND)
        most = tl.maximum(most, own_most)
        tl.store(ring.header + EVEN_ROWS, tl.where((width == envs) & (live + own_live == most * envs), most, 0))
        if KIND.stack > 0 and (lost + own_lost) * 10 >= width * size(ring, ROWS):
            reported = tl.atomic_xchg(ring.header + WARNED_OF_SPARE, 1, sem="relaxed")
            tl.atomic_or(ring.header + FAULTS, (1 - reported) * FRAMES_SHORT, sem="relaxed")


@triton.jit
def _largest_before(priorities: tl.tensor, plan: tl.tensor, start: tl.tensor, own: tl.tensor) -> tl.tensor:
    """For each row of the block at `start`, the largest priority of this write up to it."""
    largest, earlier = running_max(own), start * 0
    while earlier < start:
        row = earlier + tl.arange(0, BLOCK)
        given = tl.abs(tl.load(priorities + row))
        largest = tl.maximum(largest, tl.max(tl.where((tl.load(plan + row) >= 0) & (given < float("inf")), given, 0.0)))
        earlier += BLOCK
    return largest


@triton.jit
def _commit_rows(
    start: tl.tensor, priorities: tl.tensor, plan: tl.tensor, rows: tl.tensor, ring: tl.tuple, KIND: tl.constexpr
) -> None:
    row = start + tl.arange(0, BLOCK)
    slot = tl.load(plan + row, mask=row < rows, other=-1)
    present = slot >= 0
    tl.store(ring.marks + slot, tl.load(plan + rows * MARK + row, mask=present, other=0), mask=present)
    if KIND.stack > 0:
        tl.store(ring.stacks + 2 * slot, tl.load(plan + rows * OBS_AT + row, mask=present, other=0), mask=present)
        tl.store(ring.stacks + 2 * slot + 1, tl.load(plan + rows * NEXT_AT + row, mask=present, other=0), mask=present)
    if KIND.prioritized:
        priority = tl.zeros((BLOCK,), tl.float32) + tl.load(plan - 1).to(tl.float64, bitcast=True).to(tl.float32)
        if priorities is not None:
            given, finite = checked_priorities(ring, priorities + row, present)
            record_largest(ring, given)
            if tl.max((present & ~finite).to(tl.int32)) > 0:
                priority = tl.maximum(priority, _largest_before(priorities, plan, start, given))
            priority = tl.where(finite, given, priority)
        tl.store(ring.priorities + slot, priority, mask=present)


@kernel()
def scatter(
    sources: tl.tuple,
    priorities: tl.tensor,
    scratch: tl.tensor,
    rows: tl.int64,
    first_env: tl.int64,
    width: tl.int64,
    stores: tl.tuple,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """The first programs commit BLOCK envs' cursors each, the next BLOCK rows' bookkeeping; the rest copy a tile."""
    wait_for_previous_kernel()
    program, rows, plan = tl.program_id(0).to(tl.int64), rows.to(tl.int64), scratch + width * STAGED_WORDS + PLAN_GAP
    first_env, width = first_env.to(tl.int64), width.to(tl.int64)
    env_blocks = (width + (BLOCK - 1)) // BLOCK + (size(ring, ENVS) - first_env - width + (BLOCK - 1)) // BLOCK
    keepers = env_blocks + (rows + (BLOCK - 1)) // BLOCK
    if program < env_blocks:
        _commit_cursors(program, scratch, rows, first_env, width, ring, KIND)
    elif program < keepers:
        _commit_rows((program - env_blocks) * BLOCK, priorities, plan, rows, ring, KIND)
    else:
        scatter_tiles(program - keepers, sources, stores, plan, rows, ring, COLUMNS, KIND)
