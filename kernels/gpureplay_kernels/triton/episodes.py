"""Numbers the episodes, finds their ends, and chooses goals within them."""

import triton
import triton.language as tl

from .choose import random_below, random_key, random_unit, random_word
from .constants import BLOCK, DRAWS, ENVS, EPISODE, FINAL, FIRST, FUTURE, GOALS_AT, HEAD, NEXT_MARK, ROWS, TAIL
from .draw import scalar
from .kernel import kernel
from .rows import cursor, mark_of, size
from .turns import wait_for_previous_kernel


@triton.jit
def _number_of(numbers: tl.tensor, ring: tl.tuple, env: tl.tensor, t: tl.tensor) -> tl.tensor:
    """Its address, for t >= 0."""
    return numbers + env * size(ring, ROWS) + t % size(ring, ROWS)


@kernel()
def number_episodes(
    numbers: tl.tensor,
    indexed: tl.tensor,
    advance: tl.int64,
    ring: tl.tuple,
    KIND: tl.constexpr,
    STEP_BLOCK: tl.constexpr,
    ENV_BLOCK: tl.constexpr,
) -> None:
    """A program numbers the rows that ENV_BLOCK envs have gained since the last call. DRAWS moves on by `advance`."""
    wait_for_previous_kernel()
    env = tl.program_id(0).to(tl.int64) * ENV_BLOCK + tl.arange(0, ENV_BLOCK)
    is_env = env < size(ring, ENVS)
    if tl.program_id(0) == 0:
        tl.atomic_add(ring.header + DRAWS, advance.to(tl.int64), sem="relaxed")
    head, tail = cursor(ring, HEAD, env, is_env), cursor(ring, TAIL, env, is_env)
    start = tl.maximum(tl.load(indexed + env, mask=is_env, other=0), tail)
    number = tl.load(_number_of(numbers, ring, env, tl.maximum(start - 1, 0)), mask=start > tail, other=0)
    while tl.max(head - start) > 0:
        t = start[None, :] + tl.arange(0, STEP_BLOCK)[:, None]
        begins = (mark_of(ring, env[None, :], t, t < head[None, :], KIND) & FIRST).to(tl.int32)
        tl.store(
            _number_of(numbers, ring, env[None, :], t), number[None, :] + tl.cumsum(begins, 0), mask=t < head[None, :]
        )
        number += tl.sum(begins, 0)
        start += STEP_BLOCK
    tl.debug_barrier()
    tl.store(indexed + env, head, mask=is_env)


@triton.jit
def _reach(
    numbers: tl.tensor, ring: tl.tuple, env: tl.tensor, t: tl.tensor, rows: tl.tensor, WAY: tl.constexpr
) -> tl.tensor:
    """How far row t's episode goes on, among the `rows` rows from t forward (WAY = 1) or back (-1).

    Probes reach four times as far each time until one leaves the episode, and then halve the gap.
    """
    own = tl.load(_number_of(numbers, ring, env, t), mask=rows > 0, other=0)
    inside, outside, stride = t * 0, rows, t * 0 + 4
    while tl.max(outside - inside) > 1:
        searching, probe = outside - inside > 1, tl.minimum(inside + stride, (inside + outside) // 2)
        same = tl.load(_number_of(numbers, ring, env, t + probe * WAY), mask=searching, other=0) == own
        inside, outside = tl.where(searching & same, probe, inside), tl.where(searching & ~same, probe, outside)
        stride = tl.minimum(stride * 4, rows)
    return inside


@triton.jit
def _live_rows(ids: tl.tensor, count: tl.tensor, ring: tl.tuple) -> tl.tuple:
    """This program's entries: their index, env and t, and the live rows from each back and forward, or 0."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    given = tl.load(ids + index, mask=index < count, other=-1)
    env, t = tl.maximum(given, 0) % size(ring, ENVS), tl.maximum(given, 0) // size(ring, ENVS)
    head, tail = cursor(ring, HEAD, env, given >= 0), cursor(ring, TAIL, env, given >= 0)
    live = (t >= tail) & (t < head)
    return index, env, tl.where(live, t, 0), tl.where(live, t - tail + 1, 0), tl.where(live, head - t, 0)


@kernel()
def episode_bounds(
    ids: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    ended: tl.tensor,
    numbers: tl.tensor,
    count: tl.int64,
    ring: tl.tuple,
) -> None:
    wait_for_previous_kernel()
    index, env, t, behind, ahead = _live_rows(ids, count, ring)
    back, on = _reach(numbers, ring, env, t, behind, -1), _reach(numbers, ring, env, t, ahead, 1)
    live, valid = ahead > 0, index < count
    tl.store(first + index, tl.where(live, (t - back) * size(ring, ENVS) + env, -1), mask=valid)
    tl.store(last + index, tl.where(live, (t + on) * size(ring, ENVS) + env, -1), mask=valid)
    tl.store(ended + index, live & ((on + 1 < ahead) | (cursor(ring, NEXT_MARK, env, live) & FIRST != 0)), mask=valid)


@kernel()
def choose_goals(
    ids: tl.tensor,
    goals: tl.tensor,
    numbers: tl.tensor,
    gamma: tl.tensor,
    count: tl.int64,
    strategy: tl.int64,
    gamma_bits: tl.int64,
    share_bits: tl.int64,
    ring: tl.tuple,
) -> None:
    """`number_episodes` has already advanced DRAWS if this is a call of its own."""
    wait_for_previous_kernel()
    index, env, t, behind, ahead = _live_rows(ids, count, ring)
    draws = tl.load(ring.header + DRAWS) - 1
    key, on = random_word(random_key(ring, draws), draws * 0 + GOALS_AT), _reach(numbers, ring, env, t, ahead, 1)
    if strategy == FUTURE:
        on = random_below(key, 2 * index, on + 1)
    elif strategy == EPISODE:
        back = _reach(numbers, ring, env, t, behind, -1)
        on = random_below(key, 2 * index, back + on + 1) - back
    elif strategy != FINAL:  # the goal is k or more rows on iff 1 - u <= gamma ** k
        fall, rate = tl.log2(1 - random_unit(key, 2 * index)), tl.log2(scalar(gamma, gamma_bits))
        on = tl.where(fall <= on.to(tl.float64) * rate, on, tl.minimum(tl.maximum((fall / rate).to(tl.int64), 0), on))
    chosen = (ahead > 0) & (random_unit(key, 2 * index + 1) < scalar(None, share_bits))
    tl.store(goals + index, tl.where(chosen, (t + on) * size(ring, ENVS) + env, -1), mask=index < count)
