"""Decides where a write's rows and frames go. It changes only the fault word: the scatter commits its plan."""

import triton
import triton.language as tl

from .constants import (
    ALWAYS,
    BLOCK,
    COMPARED,
    CROSS,
    DIFFERS,
    ENVS,
    FAULTS,
    FIRST,
    FRAME_HEAD,
    FRAME_LENGTH,
    HEAD,
    ID_DIFFERS,
    JUMP,
    LARGEST,
    LIVE_SUM,
    MARK,
    NEXT_AT,
    NEXT_DIFFERS,
    NEXT_FRAMES,
    NEXT_MARK,
    NEXT_WRITTEN,
    OBS_APPENDED,
    OBS_AT,
    OBS_DIFFERS,
    OBS_FRAMES,
    OBS_WRITTEN,
    PLAN_GAP,
    ROWS,
    STAGED_WORDS,
    STEP_SHIFT,
    TAIL,
    TERMINAL,
)
from .kernel import kernel
from .rows import cursor, only_if, size, slot_of
from .tally import store_tally
from .turns import wait_for_previous_kernel


@triton.jit
def _larger(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right)


@triton.jit
def running_max(values: tl.tensor) -> tl.tensor:
    """Along the first axis."""
    if values.shape[0] > 1:
        values = tl.associative_scan(values, 0, _larger)
    return values


@triton.jit
def is_present(mask: tl.tensor, row: tl.tensor, valid: tl.tensor) -> tl.tensor:
    if mask is not None:
        valid = tl.load(mask + row, mask=valid, other=0) != 0
    return valid


@triton.jit
def _flag(values: tl.tensor, row: tl.tensor, valid: tl.tensor, TRUTH_BITS: tl.constexpr) -> tl.tensor:
    if TRUTH_BITS == 0:  # there is no such flag
        raised = row < row
    else:
        raised = tl.load(values + row, mask=valid, other=0).to(tl.int64) & TRUTH_BITS != 0
    return raised


@triton.jit
def _record_nan(
    ring: tl.tuple,
    values: tl.tensor,
    row: tl.tensor,
    valid: tl.tensor,
    TRUTH_BITS: tl.constexpr,
    LARGEST_NUMBER: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    if FAULT != 0:  # the flag is a float
        magnitudes = tl.load(values + row, mask=valid, other=0).to(tl.int64) & TRUTH_BITS
        if tl.max(magnitudes) > LARGEST_NUMBER:
            tl.atomic_or(ring.header + FAULTS, FAULT, sem="relaxed")


@triton.jit
def read_flags(
    ring: tl.tuple,
    terminations: tl.tensor,
    truncations: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tuple:
    """Whether each row has terminated, and whether it has ended in either way. A NaN is recorded as a fault."""
    terminated = _flag(terminations, row, present, FORMAT.terminated_bits)
    ended = terminated | _flag(truncations, row, present, FORMAT.truncated_bits)
    _record_nan(
        ring, terminations, row, present, FORMAT.terminated_bits, FORMAT.terminated_largest, FORMAT.terminated_fault
    )
    _record_nan(
        ring, truncations, row, present, FORMAT.truncated_bits, FORMAT.truncated_largest, FORMAT.truncated_fault
    )
    return terminated, ended


@triton.jit
def mark_rows(
    first: tl.tensor,
    terminated: tl.tensor,
    differs: tl.tensor,
    breaks: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tuple:
    """Each row's mark without its step, and whether the stream breaks there. `first` is what flags and calls say."""
    cut = ~first & (differs & ID_DIFFERS != 0)
    # Without next_obs, a stack that has not moved on by one frame says nothing of episodes.
    jumps = (differs & OBS_DIFFERS != 0) & (KIND.stack == 0 or KIND.has_next)
    mark = terminated.to(tl.int64) * TERMINAL
    if breaks is not None:
        told = tl.load(breaks + row, mask=present, other=0)
        compared = told & COMPARED != 0
        cut = (cut & ~compared) | (told & (FIRST | JUMP) == FIRST)
        if KIND.stack == 0:  # Frames are always compared, since their storage depends on it.
            jumps &= ~compared
        jumps |= told & JUMP != 0
        first &= told != FIRST | JUMP | COMPARED
        mark += compared.to(tl.int64) * COMPARED
    jumps &= ~(first | cut)
    return mark + (first | cut | jumps).to(tl.int64) * FIRST + jumps.to(tl.int64) * JUMP, cut | jumps


@triton.jit
def next_slots(
    ring: tl.tuple, row: tl.tensor, width: tl.tensor, mask: tl.tensor, first_env: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """What the plan of one step would hold, from the cursors before it: each row's slot, or -1."""
    env, valid = first_env + row, row < width
    return tl.where(is_present(mask, row, valid), slot_of(ring, env, cursor(ring, HEAD, env, valid), KIND), -1)


@triton.jit
def _differences(lanes: tl.tensor, rows: tl.tensor, present: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """All that `compare` has found for each row."""
    differs = tl.zeros(present.shape, tl.int64)
    for lane in range(KIND.overlap + (1 if KIND.compares_early else 0)):
        differs |= tl.load(lanes + rows * (lane + DIFFERS), mask=present, other=0)
    return differs


@triton.jit
def _plan_frames(
    lanes: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    first: tl.tensor,
    differs: tl.tensor,
    frame_head: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """Position the stacks of a tile. Returns the new frame heads."""
    fresh = first | (differs & OBS_DIFFERS != 0)
    if KIND.has_next:
        from_obs = tl.where(fresh, KIND.stack, 0)
        from_next = tl.where(differs & NEXT_DIFFERS != 0, KIND.stack, 1)
    else:
        from_obs = tl.where(fresh, KIND.stack, 1)
        from_next = 0
    appended = tl.where(present, from_obs + from_next, 0).to(tl.int64)
    next_at = frame_head[None, :] + tl.cumsum(appended, 0) - KIND.stack
    tl.store(lanes + rows * OBS_AT, next_at - from_next, mask=present)
    tl.store(lanes + rows * NEXT_AT, next_at, mask=present)
    tl.store(lanes + rows * OBS_APPENDED, from_obs, mask=present)
    return frame_head + tl.sum(appended, 0)


@triton.jit
def _first_intact(
    ring: tl.tuple, env: tl.tensor, low: tl.tensor, high: tl.tensor, oldest_frame: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """The first stored row in [low, high) whose frames all survive, else high. Positions only grow with t."""
    while tl.max(high - low) > 0:
        middle, searching = (low + high) // 2, low < high
        lost = tl.load(ring.stacks + 2 * slot_of(ring, env, middle, KIND), mask=searching, other=0) < oldest_frame
        low = tl.where(searching & lost, middle + 1, low)
        high = tl.where(searching & ~lost, middle, high)
    return low


@triton.jit
def _settle_frames(
    plan: tl.tensor,
    steps: tl.tensor,
    width: tl.tensor,
    column: tl.tensor,
    env: tl.tensor,
    oldest_frame: tl.tensor,
    ring: tl.tuple,
    KIND: tl.constexpr,
    STEP_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Leave out of the plan the frames that this very write overwrites. Returns the new rows that lose one."""
    envs, length = size(ring, ENVS), size(ring, FRAME_LENGTH)
    rows, lost, start = steps * width, tl.zeros(env.shape, tl.int64), steps * 0
    while start < steps:
        step = start + tl.arange(0, STEP_BLOCK)[:, None]
        lanes, valid = plan + step * width + column[None, :], (step < steps) & (column < width)[None, :]
        present = tl.load(lanes, mask=valid, other=-1) >= 0
        obs_at = tl.load(lanes + rows * OBS_AT, mask=present, other=0)
        next_at = tl.load(lanes + rows * NEXT_AT, mask=present, other=0)
        from_obs = tl.load(lanes + rows * OBS_APPENDED, mask=present, other=0)
        reach = KIND.stack - oldest_frame[None, :]
        tl.store(lanes + rows * OBS_WRITTEN, tl.minimum(from_obs, obs_at + reach), mask=valid)
        tl.store(lanes + rows * NEXT_WRITTEN, tl.minimum(next_at - obs_at, next_at + reach), mask=valid)
        tl.store(lanes + rows * OBS_FRAMES, obs_at % length * envs + env[None, :], mask=valid)
        tl.store(lanes + rows * NEXT_FRAMES, next_at % length * envs + env[None, :], mask=valid)
        lost += tl.sum((present & (obs_at < oldest_frame[None, :])).to(tl.int64), 0)
        start += STEP_BLOCK
    return lost


@kernel()
def place(
    flags: tl.tuple,
    mask: tl.tensor,
    breaks: tl.tensor,
    ids: tl.tensor,
    scratch: tl.tensor,
    steps: tl.int64,
    share: tl.int64,
    first_env: tl.int64,
    width: tl.int64,
    ring: tl.tuple,
    KIND: tl.constexpr,
    FLAG_FORMAT: tl.constexpr,
    STEP_BLOCK: tl.constexpr,
    ENV_BLOCK: tl.constexpr,
) -> None:
    """`flags` (terminated, truncated), `mask`, `breaks` and `ids` are [steps, width], for the envs from `first_env`.

    A program takes `share` steps of ENV_BLOCK envs. With a mask, frames or counted steps a row depends on all
    before it, and `share` must be all the steps.
    """
    wait_for_previous_kernel()
    program, steps, envs = tl.program_id(0).to(tl.int64), steps.to(tl.int64), size(ring, ENVS)
    first_env, width = first_env.to(tl.int64), width.to(tl.int64)
    env_blocks, rows = (width + (ENV_BLOCK - 1)) // ENV_BLOCK, steps * width
    column, start = program % env_blocks * ENV_BLOCK + tl.arange(0, ENV_BLOCK), program // env_blocks * share
    env, is_env, stop = first_env + column, column < width, tl.minimum(start + share, steps)
    plan = scratch + width * STAGED_WORDS + PLAN_GAP
    if (program == 0) & (first_env + width < envs):
        tl.store(plan - 2, tl.load(ring.cursors + envs * LIVE_SUM + (first_env + width - 1)))
    if KIND.prioritized and program == 0:
        tl.store(plan - 1, tl.load(ring.float_state + LARGEST).to(tl.int64, bitcast=True))

    old_head, due = cursor(ring, HEAD, env, is_env), cursor(ring, NEXT_MARK, env, is_env)
    head, frame_head = old_head + start, cursor(ring, FRAME_HEAD, env, is_env)
    begins = tl.where(due & FIRST != 0, old_head, -1)  # the latest t known to begin an episode
    origin = old_head - (due >> STEP_SHIFT)  # the latest t whose step is 0
    while start < stop:
        step = start + tl.arange(0, STEP_BLOCK)[:, None]
        row, valid = step * width + column[None, :], (step < stop) & is_env[None, :]
        present = is_present(mask, row, valid)
        taken = present.to(tl.int64)
        t = head[None, :] + tl.cumsum(taken, 0) - taken
        terminated, ended = read_flags(ring, flags[0], flags[1], row, present, FLAG_FORMAT)

        first = t == begins[None, :]
        if STEP_BLOCK > 1:
            before = is_present(mask, row - width, valid & (step > 0))
            after_end = _flag(flags[0], row - width, before, FLAG_FORMAT.terminated_bits)
            after_end |= _flag(flags[1], row - width, before, FLAG_FORMAT.truncated_bits)
            if mask is not None:  # an end passes over the masked steps that follow it
                after_end = running_max(tl.where(after_end, t, -1)) == t
            first |= after_end
        differs = _differences(plan + row, rows, present, KIND)
        mark, broken = mark_rows(first, terminated, differs, breaks, row, present, KIND)
        first = mark & FIRST != 0
        restarts = broken | (present & first & (KIND.boundary != CROSS))
        if KIND.stack > 0:
            frame_head = _plan_frames(plan + row, rows, present, first, differs, frame_head, KIND)
        if KIND.short_spans != ALWAYS:
            origins = tl.maximum(running_max(tl.where(restarts, t, -1)), origin[None, :])
            mark += (t - origins) << STEP_SHIFT
            origin = tl.max(origins, 0)

        tl.store(plan + row, tl.where(present, slot_of(ring, env[None, :], t, KIND), -1), mask=valid)
        tl.store(plan + rows * MARK + row, mark, mask=valid)
        if ids is not None:
            tl.store(ids + row, tl.where(present, t * envs + env[None, :], -1), mask=valid)
        begins = tl.maximum(begins, tl.max(tl.where(ended, t + 1, -1), 0))
        head += tl.sum(taken, 0)
        start += STEP_BLOCK

    tail = tl.maximum(cursor(ring, TAIL, env, is_env), head - size(ring, ROWS))
    if KIND.stack > 0:
        tl.debug_barrier()
        oldest_frame = frame_head - size(ring, FRAME_LENGTH)
        # A new row appends at most two stacks, and each frame evicts at most one row.
        bound = tl.minimum(old_head, tail + 2 * KIND.stack * (head - old_head))
        tail = _first_intact(ring, env, tail, bound, oldest_frame, KIND)
        tail += _settle_frames(plan, steps, width, column, env, oldest_frame, ring, KIND, STEP_BLOCK)
    next_mark = (begins == head).to(tl.int64) * FIRST
    if KIND.short_spans != ALWAYS:
        next_mark += tl.where((begins != head) | (KIND.boundary == CROSS), head - origin, 0) << STEP_SHIFT
    last_share = only_if(is_env, stop == steps)
    tl.store(scratch + width * HEAD + column, head, mask=last_share)
    tl.store(scratch + width * TAIL + column, tail, mask=last_share)
    tl.store(scratch + width * FRAME_HEAD + column, frame_head, mask=last_share)
    tl.store(scratch + width * NEXT_MARK + column, next_mark, mask=last_share)
    if (width > BLOCK) & (stop == steps):
        store_tally(scratch, width, program % env_blocks, ring, env, is_env, head, tail, KIND)
