"""Finds the ends of episodes, chooses goals within them, and copies those goals into a batch.

A row's number in the index is its distance from the first row of the next episode, or 0 until that row has come.
So the end of an episode takes one load, where a search would take a mispredicted branch for each probe.
"""

import math
from typing import Any

from ..layout import DRAWS, EPISODE, FINAL, FIRST, GEOMETRIC, GOALS_AT, HEAD, NEXT_MARK, OBS_FRAMES, TAIL
from .copy import GIL_FREE_BYTES, column_of, decode_piece, stored_piece
from .draw import random_below, random_key, random_unit, random_word
from .native import (
    acquire_gil,
    helper,
    inlined,
    int32s,
    int64s,
    kernel,
    least,
    memcpy,
    prefetch,
    release_gil,
    remainder,
    uint8s,
)
from .records import ring_at, table_at
from .rows import cursor, is_live, slot_of, split_id

AHEAD = 16  # A row's number is fetched so many rows before its turn, so that the work hides the cache miss.


@inlined
def _place_of(ring: Any, env: int, t: int) -> int:
    """A place of the env even for a negative t."""
    return int(env * ring.rows + remainder(t, ring.rows))


@inlined
def _number_of(ring: Any, numbers: int, env: int, t: int) -> int:
    return int(int32s(numbers)[_place_of(ring, env, t)] & 0xFFFFFFFF)


@helper
def _number_new_rows(ring: Any, numbers: int, indexed: int) -> None:
    """Number the rows that are new since the last call, and the episodes that they end."""
    for env in range(ring.envs):
        head, tail = cursor(ring, HEAD)[env], cursor(ring, TAIL)[env]
        for t in range(max(int64s(indexed)[env], tail), head):
            int32s(numbers)[_place_of(ring, env, t)] = 0
            if int64s(ring.marks)[slot_of(ring, env, t)] & FIRST:
                earlier = t - 1
                while earlier >= tail and not _number_of(ring, numbers, env, earlier):
                    int32s(numbers)[_place_of(ring, env, earlier)] = t - earlier
                    earlier -= 1
        int64s(indexed)[env] = head


@inlined
def _row_at(ring: Any, numbers: int, ids: int, count: int, i: int) -> tuple[int, int]:
    """The env and t of id i."""
    env, t = split_id(ring, int64s(ids)[least(i + AHEAD, count - 1)])
    prefetch(numbers + 4 * _place_of(ring, env, t))
    return split_id(ring, int64s(ids)[i])


@inlined
def _rows_after(ring: Any, numbers: int, env: int, t: int) -> int:
    """How many rows of its episode follow a live row."""
    number = _number_of(ring, numbers, env, t)
    return int((number if number else cursor(ring, HEAD)[env] - t) - 1)


@inlined
def _rows_before(ring: Any, numbers: int, env: int, t: int) -> int:
    """How many live rows of its episode precede a live row.

    Probes reach four times as far each time until one leaves the episode, and then halve the gap.
    """
    rows = t - cursor(ring, TAIL)[env] + 1
    ring_of_env, phase = int32s(numbers + 4 * env * ring.rows), remainder(t, ring.rows)
    own, inside, outside, stride = ring_of_env[phase], 0, rows, 4
    while outside - inside > 1:
        probe = min(inside + stride, inside + outside >> 1)
        other = ring_of_env[phase - probe + ring.rows * (phase < probe)]
        same = (other - own) & 0xFFFFFFFF == (probe if own else 0)
        inside, outside, stride = probe if same else inside, outside if same else probe, min(4 * stride, rows)
    return inside


@kernel
def episode_bounds(
    ring_address: int, numbers: int, indexed: int, ids: int, count: int, first: int, last: int, ended: int
) -> None:
    ring = ring_at(ring_address)
    _number_new_rows(ring, numbers, indexed)
    for i in range(count):
        env, t = _row_at(ring, numbers, ids, count, i)
        int64s(first)[i], int64s(last)[i], uint8s(ended)[i] = -1, -1, 0
        if is_live(ring, env, t):
            newest = t + _rows_after(ring, numbers, env, t)
            int64s(first)[i] = (t - _rows_before(ring, numbers, env, t)) * ring.envs + env
            int64s(last)[i] = newest * ring.envs + env
            uint8s(ended)[i] = newest + 1 < cursor(ring, HEAD)[env] or cursor(ring, NEXT_MARK)[env] & FIRST != 0


@inlined
def _rows_to_goal(ring: Any, numbers: int, env: int, t: int, key: Any, word: int, strategy: int, rate: float) -> int:
    """From a live row. `rate` is the logarithm of gamma."""
    on = _rows_after(ring, numbers, env, t)
    if strategy == FINAL:
        return on
    if strategy == GEOMETRIC:  # the goal is k or more rows on iff 1 - u <= gamma ** k
        fall = math.log(1 - random_unit(key, word))
        return on if fall <= on * rate else int(least(int(fall / rate), on))
    back = _rows_before(ring, numbers, env, t) if strategy == EPISODE else 0
    return int(random_below(key, word, back + on + 1) - back)


@kernel
def choose_goals(
    ring_address: int,
    numbers: int,
    indexed: int,
    ids: int,
    goals: int,
    chosen: int,
    count: int,
    copied: int,
    strategy: int,
    gamma: float,
    share: float,
    advance: int,
) -> int:
    """Returns how many entries got a goal.

    Unless `copied` is -1, it lists each of them with its goal's slot in the scratch, and fetches that column.
    """
    ring = ring_at(ring_address)
    _number_new_rows(ring, numbers, indexed)
    int64s(ring.header)[DRAWS] += advance
    key = random_word(random_key(ring, int64s(ring.header)[DRAWS] - 1), GOALS_AT)
    rate, column = math.log(gamma) if strategy == GEOMETRIC else 0.0, column_of(table_at(ring.table), copied)
    found = 0
    for i in range(count):
        env, t = _row_at(ring, numbers, ids, count, i)
        goal = -1
        if is_live(ring, env, t) and (share == 1 or random_unit(key, 2 * i + 1) < share):
            t += _rows_to_goal(ring, numbers, env, t, key, 2 * i, strategy, rate)
            goal = t * ring.envs + env
            if copied >= 0:
                slot = slot_of(ring, env, t)
                prefetch(column.store + slot * column.pitch)
                int64s(ring.scratch)[2 * found], int64s(ring.scratch)[2 * found + 1] = i, slot
            found += 1
        int64s(goals)[i] = goal
        if chosen:
            uint8s(chosen)[i] = goal >= 0
    return found


@kernel
def copy_goals(ring_address: int, start: int, count: int, found: int, index: int, target: int) -> None:
    """Decode column `index` of the goals that `choose_goals` has listed, into `count` rows of `target` from `start`."""
    ring = ring_at(ring_address)
    table = table_at(ring.table)
    column = column_of(table, index)
    pieces, width = column.pieces, column.out_width
    row_step, piece_step = (width, count * width) if column.piece_major else (pieces * width, width)
    thread = release_gil() if count * pieces * width >= GIL_FREE_BYTES else 0
    for listed in range(found):
        i, slot = int64s(ring.scratch)[2 * listed], int64s(ring.scratch)[2 * listed + 1]
        if column.lane >= OBS_FRAMES:  # Without windows, a slot modulo the envs is its env.
            position = int64s(ring.stacks)[2 * slot + column.lane - OBS_FRAMES]
            slot = remainder(position, ring.frame_length) * ring.envs + remainder(slot, ring.envs)
        for piece in range(pieces):
            source = stored_piece(table, column, slot, piece)
            place = target + (start + i) * row_step + piece * piece_step
            if column.decode:
                decode_piece(column, place, source)
            else:
                memcpy(place, source, width)
    if thread:
        acquire_gil(thread)
