"""Where a row is, and whether it can be drawn."""

import triton
import triton.language as tl

from .constants import BLOCK, ENVS, HEAD, LENGTH, NEXT_MARK, NO_WINDOWS, PAD, ROWS, STEP_SHIFT, STRIDE, TAIL
from .kernel import kernel
from .turns import wait_for_previous_kernel


@triton.jit
def only_if(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """`mask & condition` for a scalar `condition`, and it compiles to that.

    The interpreter broadcasts a scalar comparison in its operands' type, and since Triton 3.9 refuses such a mask.
    """
    return mask & (tl.full((), True, tl.int1) & condition)


@triton.jit
def size(ring: tl.tuple, which: tl.constexpr) -> tl.tensor:
    return tl.load(ring.sizes + which)


@triton.jit
def cursor(ring: tl.tuple, word: tl.constexpr, env: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.load(ring.cursors + size(ring, ENVS) * word + env, mask=valid, other=0)


@triton.jit
def slot_of(ring: tl.tuple, env: tl.tensor, t: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """For t >= 0."""
    rows = size(ring, ROWS)
    return t % rows * size(ring, ENVS) + env if KIND.boundary == NO_WINDOWS else env * rows + t % rows


@triton.jit
def mark_of(ring: tl.tuple, env: tl.tensor, t: tl.tensor, valid: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return tl.load(ring.marks + slot_of(ring, env, t, KIND), mask=valid, other=0)


@triton.jit
def drawable(ring: tl.tuple, env: tl.tensor, t: tl.tensor, valid: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    head = cursor(ring, HEAD, env, valid)
    live = valid & (t >= cursor(ring, TAIL, env, valid)) & (t < head)
    if KIND.boundary != NO_WINDOWS:
        step, rest = mark_of(ring, env, t, live, KIND) >> STEP_SHIFT, size(ring, LENGTH) - 1
        live = live & (step % size(ring, STRIDE) == 0)
        written = live & (rest < head - t)
        if KIND.boundary == PAD:  # whole, or the row to come is not of this episode
            live = written | (live & (cursor(ring, NEXT_MARK, env, valid) >> STEP_SHIFT != step + head - t))
        else:
            live = written & (mark_of(ring, env, t + rest, written, KIND) >> STEP_SHIFT == step + rest)
    return live


@triton.jit
def settled(ring: tl.tuple, env: tl.tensor, valid: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Rows from this t on are not drawable yet, and later writes do not change whether the live ones before it are."""
    waiting = env * 0 + size(ring, LENGTH) - 1
    if KIND.boundary == PAD:
        waiting = tl.minimum(waiting, cursor(ring, NEXT_MARK, env, valid) >> STEP_SHIFT)
    return tl.maximum(cursor(ring, HEAD, env, valid) - waiting, cursor(ring, TAIL, env, valid))


@triton.jit
def locate(ring: tl.tuple, ids: tl.tensor, valid: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """Each id's env and t, and whether it is drawable. Any int64 is safe."""
    valid = valid & (ids >= 0)
    ids = tl.where(valid, ids, 0)
    env, t = ids % size(ring, ENVS), ids // size(ring, ENVS)
    return env, t, drawable(ring, env, t, valid, KIND)


@triton.jit
def slot_of_id(ring: tl.tuple, ids: tl.tensor, valid: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    env, t, live = locate(ring, ids, valid, KIND)
    return tl.where(live, slot_of(ring, env, t, KIND), -1)


@kernel()
def find(ids: tl.tensor, slots: tl.tensor, count: tl.int64, ring: tl.tuple, KIND: tl.constexpr) -> None:
    """slots[i] is the slot of ids[i], or -1. Both are int64 [count]."""
    wait_for_previous_kernel()
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    valid = index < count
    tl.store(slots + index, slot_of_id(ring, tl.load(ids + index, mask=valid, other=-1), valid, KIND), mask=valid)
