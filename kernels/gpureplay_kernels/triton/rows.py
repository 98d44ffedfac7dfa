"""Where a row is, and whether it can be drawn."""

import triton
import triton.language as tl

from .constants import (
    ALWAYS,
    BLOCK,
    ENDED,
    ENVS,
    FRAME_LENGTH,
    HEAD,
    NEXT_MARK,
    NO_WINDOWS,
    ROWS,
    SPAN_ROWS,
    STEP_SHIFT,
    STRIDE,
    TAIL,
    TERMINAL,
    TERMINATED,
)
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
def frame_slot(ring: tl.tuple, env: tl.tensor, slot: tl.tensor, stack: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """That of the first frame of a row's obs, for `stack` 0, or of its next_obs, for 1."""
    position = tl.load(ring.stacks + 2 * slot + stack, mask=valid, other=0)
    return position % size(ring, FRAME_LENGTH) * size(ring, ENVS) + env


@triton.jit
def mark_of(ring: tl.tuple, env: tl.tensor, t: tl.tensor, valid: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return tl.load(ring.marks + slot_of(ring, env, t, KIND), mask=valid, other=0)


@triton.jit
def _is_live(ring: tl.tuple, env: tl.tensor, t: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return valid & (t >= cursor(ring, TAIL, env, valid)) & (t < cursor(ring, HEAD, env, valid))


@triton.jit
def _terminates(
    ring: tl.tuple, env: tl.tensor, t: tl.tensor, step: tl.tensor, written: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """Whether the last joined one of the `written` rows from t is terminal. Most often it is the very last."""
    inside, outside, probe = written * 0, written, written - 1
    while tl.max(outside - inside) > 1:
        searching = outside - inside > 1
        joined = mark_of(ring, env, t + probe, searching, KIND) >> STEP_SHIFT == step + probe
        inside, outside = tl.where(searching & joined, probe, inside), tl.where(searching & ~joined, probe, outside)
        probe = (inside + outside) >> 1
    return mark_of(ring, env, t + inside, written > 0, KIND) & TERMINAL != 0


@triton.jit
def drawable(ring: tl.tuple, env: tl.tensor, t: tl.tensor, valid: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    draws = _is_live(ring, env, t, valid)
    if KIND.short_spans != ALWAYS:
        step, rest = mark_of(ring, env, t, draws, KIND) >> STEP_SHIFT, size(ring, SPAN_ROWS) - 1
        head, live = cursor(ring, HEAD, env, valid), draws & (step % size(ring, STRIDE) == 0)
        written = live & (rest < head - t)
        if KIND.short_spans == ENDED:  # whole, or the row to come is not of this episode
            draws = written | (live & (cursor(ring, NEXT_MARK, env, valid) >> STEP_SHIFT != step + head - t))
        else:
            draws = written & (mark_of(ring, env, t + rest, written, KIND) >> STEP_SHIFT == step + rest)
        if KIND.short_spans == TERMINATED:
            draws |= _terminates(ring, env, t, step, tl.where(live & ~draws, tl.minimum(head - t, rest), 0), KIND)
    return draws


@triton.jit
def settled(ring: tl.tuple, env: tl.tensor, valid: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Rows from this t on are not drawable yet, and later writes do not change whether the live ones before it are."""
    head, waiting = cursor(ring, HEAD, env, valid), env * 0 + size(ring, SPAN_ROWS) - 1
    if KIND.short_spans == ENDED:
        waiting = tl.minimum(waiting, cursor(ring, NEXT_MARK, env, valid) >> STEP_SHIFT)
    if KIND.short_spans == TERMINATED:  # A break settles nothing, since it may be taken back.
        newest = mark_of(ring, env, tl.maximum(head - 1, 0), valid, KIND)
        waiting = tl.where(newest & TERMINAL != 0, 0, tl.minimum(waiting, (newest >> STEP_SHIFT) + 1))
    return tl.maximum(head - waiting, cursor(ring, TAIL, env, valid))


@triton.jit
def id_of(ring: tl.tuple, env: tl.tensor, t: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.where(real, t * size(ring, ENVS) + env, -1)


@triton.jit
def _split(ring: tl.tuple, ids: tl.tensor, valid: tl.tensor) -> tl.tuple:
    """Each id's env and t, and whether it has them. Any int64 is safe."""
    valid = valid & (ids >= 0)
    ids = tl.where(valid, ids, 0)
    return ids % size(ring, ENVS), ids // size(ring, ENVS), valid


@triton.jit
def locate(ring: tl.tuple, ids: tl.tensor, valid: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """Each id's env and t, and whether a GET finds it: any live row, or a drawable window."""
    env, t, valid = _split(ring, ids, valid)
    return env, t, _is_live(ring, env, t, valid) if KIND.boundary == NO_WINDOWS else drawable(ring, env, t, valid, KIND)


@triton.jit
def is_drawable(ring: tl.tuple, ids: tl.tensor, valid: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    env, t, valid = _split(ring, ids, valid)
    return drawable(ring, env, t, valid, KIND)


@triton.jit
def slot_of_id(ring: tl.tuple, ids: tl.tensor, valid: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    env, t, live = locate(ring, ids, valid, KIND)
    return tl.where(live, slot_of(ring, env, t, KIND), -1)


@kernel()
def find(
    ids: tl.tensor, slots: tl.tensor, count: tl.int64, only_drawable: tl.int64, ring: tl.tuple, KIND: tl.constexpr
) -> None:
    """slots[i] is the slot of ids[i], or -1. Both are int64 [count]."""
    wait_for_previous_kernel()
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    valid = index < count
    given = tl.load(ids + index, mask=valid, other=-1)
    if KIND.has_horizon:
        given = tl.where(only_if(~is_drawable(ring, given, valid, KIND), only_drawable != 0), -1, given)
    tl.store(slots + index, slot_of_id(ring, given, valid, KIND), mask=valid)
