"""Numbers the episodes, finds their ends, chooses goals within them, and copies those goals into a batch.

A row's number changes at each row that begins an episode, and may wrap.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import triton
import triton.language as tl

from .choose import random_below, random_key, random_unit, random_word
from .constants import (
    BLOCK,
    DRAWS,
    ENVS,
    EPISODE,
    FINAL,
    FIRST,
    FUTURE,
    GOALS_AT,
    HEAD,
    NEXT_MARK,
    OBS_FRAMES,
    ROWS,
    TAIL,
)
from .copy import decode, stored_piece
from .draw import scalar
from .kernel import kernel
from .rows import cursor, frame_slot, mark_of, size, slot_of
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
def _live_rows(ids: tl.tensor, index: tl.tensor, count: tl.tensor, ring: tl.tuple) -> tl.tuple:
    """Each entry's env and t, and the live rows from it back and forward, or 0."""
    given = tl.load(ids + index, mask=index < count, other=-1)
    env, t = tl.maximum(given, 0) % size(ring, ENVS), tl.maximum(given, 0) // size(ring, ENVS)
    head, tail = cursor(ring, HEAD, env, given >= 0), cursor(ring, TAIL, env, given >= 0)
    live = (t >= tail) & (t < head)
    return env, tl.where(live, t, 0), tl.where(live, t - tail + 1, 0), tl.where(live, head - t, 0)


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
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    env, t, behind, ahead = _live_rows(ids, index, count, ring)
    back, on = _reach(numbers, ring, env, t, behind, -1), _reach(numbers, ring, env, t, ahead, 1)
    live, valid = ahead > 0, index < count
    tl.store(first + index, tl.where(live, (t - back) * size(ring, ENVS) + env, -1), mask=valid)
    tl.store(last + index, tl.where(live, (t + on) * size(ring, ENVS) + env, -1), mask=valid)
    tl.store(ended + index, live & ((on + 1 < ahead) | (cursor(ring, NEXT_MARK, env, live) & FIRST != 0)), mask=valid)


@triton.jit
def _copy_goals(
    part: tl.tensor,
    target: tl.tensor,
    store: tl.tensor,
    lookup: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    env: tl.tensor,
    slot: tl.tensor,
    has_goal: tl.tensor,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One span of one piece of each goal's `slot`, into row `index` of the target."""
    COLUMN: tl.constexpr = COLUMNS[INDEX]
    piece, word = part // COLUMN.spans, part % COLUMN.spans * COLUMN.span + tl.arange(0, COLUMN.span)[None, :]
    if COLUMN.lane >= OBS_FRAMES:
        slot = frame_slot(ring, env, slot, COLUMN.lane - OBS_FRAMES, has_goal)
    real = has_goal[:, None] & (word < COLUMN.width)
    words = tl.load(store + stored_piece(slot, piece, ring, COLUMN)[:, None] * COLUMN.width + word, mask=real, other=0)
    place = piece * count + index if COLUMN.piece_major else index * COLUMN.pieces + piece
    words = decode(words, real, lookup, target.dtype.element_ty, COLUMN.decode)
    tl.store(target + place[:, None] * COLUMN.width + word, words, mask=real)


@kernel()
def choose_goals(
    targets: tl.tuple,
    ids: tl.tensor,
    goals: tl.tensor,
    chosen: tl.tensor,
    numbers: tl.tensor,
    gamma: tl.tensor,
    count: tl.int64,
    parts: tl.int64,
    strategy: tl.int64,
    gamma_bits: tl.int64,
    share_bits: tl.int64,
    stores: tl.tuple,
    lookups: tl.tuple,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
) -> None:
    """`parts` programs choose the same goals for ROW_BLOCK entries, and each copies its own part of them.

    So none waits for another. `number_episodes` has already advanced DRAWS if this is a call of its own.
    """
    wait_for_previous_kernel()
    program, count = tl.program_id(0).to(tl.int64), count.to(tl.int64)
    index, part = program // parts * ROW_BLOCK + tl.arange(0, ROW_BLOCK), program % parts
    env, t, behind, ahead = _live_rows(ids, index, count, ring)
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
    has_goal = (ahead > 0) & (random_unit(key, 2 * index + 1) < scalar(None, share_bits))
    if part == 0:
        tl.store(goals + index, tl.where(has_goal, (t + on) * size(ring, ENVS) + env, -1), mask=index < count)
        if chosen is not None:
            tl.store(chosen + index, has_goal, mask=index < count)
    if COLUMNS is not None:
        slot = slot_of(ring, env, t + on, KIND)
        for i in tl.static_range(len(targets)):
            if COLUMNS[i].spans > 0:
                if part < COLUMNS[i].spans * COLUMNS[i].pieces:
                    _copy_goals(
                        part, targets[i], stores[i], lookups[i], index, count, env, slot, has_goal, ring, COLUMNS, i
                    )


def goal_arguments(
    of_ring: Mapping[str, Any], copied: tuple[int, ...], wide: Sequence[int]
) -> tuple[dict[str, Any], list[int]]:
    """What `choose_goals` is compiled for if it copies these columns, and which of its targets are then `wide`.

    Without any, one kernel serves every schema.
    """
    own = {name: tuple(of_ring[name][index] for index in copied) or None for name in ("stores", "lookups", "columns")}
    own |= {"ring": of_ring["ring"], "kind": of_ring["kind"] if copied else None}
    return own, [place for place, index in enumerate(copied) if index in wide]
