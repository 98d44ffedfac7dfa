"""Numbers the episodes, finds their ends, and chooses goals within them."""

import math
from typing import Any

from ..layout import DRAWS, EPISODE, FINAL, FIRST, FUTURE, GOALS_AT, HEAD, NEXT_MARK, TAIL
from .draw import random_below, random_key, random_unit, random_word
from .native import helper, inlined, int32s, int64s, kernel, prefetch, remainder, uint8s
from .records import ring_at
from .rows import cursor, is_live, slot_of, split_id


@inlined
def _place_of(ring: Any, env: int, t: int) -> int:
    """A place of the env even for a negative t."""
    return int(env * ring.rows + remainder(t, ring.rows))


@helper
def _prepare(ring: Any, numbers: int, indexed: int, ids: int, count: int) -> None:
    """Number the rows that are new since the last call, and fetch the numbers around those of `ids`."""
    for env in range(ring.envs):
        head, tail = cursor(ring, HEAD)[env], cursor(ring, TAIL)[env]
        start = max(int64s(indexed)[env], tail)
        number = int32s(numbers)[_place_of(ring, env, start - 1)] if tail < start < head else 0
        for t in range(start, head):
            number += int64s(ring.marks)[slot_of(ring, env, t)] & FIRST
            int32s(numbers)[_place_of(ring, env, t)] = number
        int64s(indexed)[env] = head
    for i in range(count):
        env, t = split_id(ring, int64s(ids)[i])
        for ahead in range(0, 192, 64):
            prefetch(numbers + 4 * _place_of(ring, env, t) + ahead)


@inlined
def _reach(ring: Any, numbers: int, env: int, t: int, way: int) -> int:
    """How far a live row's episode goes on, forward (way = 1) or back (-1).

    Probes reach four times as far each time until one leaves the episode, and then halve the gap.
    """
    rows = cursor(ring, HEAD)[env] - t if way > 0 else t - cursor(ring, TAIL)[env] + 1
    ring_of_env, phase = int32s(numbers + 4 * env * ring.rows), remainder(t, ring.rows)
    inside, outside, stride = 0, rows, 4
    while outside - inside > 1:
        probe = min(inside + stride, inside + outside >> 1)
        at = phase + way * probe
        same = ring_of_env[at + ring.rows * ((at < 0) - (at >= ring.rows))] == ring_of_env[phase]
        inside, outside, stride = probe if same else inside, outside if same else probe, min(4 * stride, rows)
    return inside


@kernel
def episode_bounds(
    ring_address: int, numbers: int, indexed: int, ids: int, count: int, first: int, last: int, ended: int
) -> None:
    ring = ring_at(ring_address)
    _prepare(ring, numbers, indexed, ids, count)
    for i in range(count):
        env, t = split_id(ring, int64s(ids)[i])
        int64s(first)[i], int64s(last)[i], uint8s(ended)[i] = -1, -1, 0
        if is_live(ring, env, t):
            newest = t + _reach(ring, numbers, env, t, 1)
            int64s(first)[i] = (t - _reach(ring, numbers, env, t, -1)) * ring.envs + env
            int64s(last)[i] = newest * ring.envs + env
            uint8s(ended)[i] = newest + 1 < cursor(ring, HEAD)[env] or cursor(ring, NEXT_MARK)[env] & FIRST != 0


@kernel
def choose_goals(
    ring_address: int,
    numbers: int,
    indexed: int,
    ids: int,
    count: int,
    goals: int,
    strategy: int,
    gamma: float,
    share: float,
    advance: int,
) -> None:
    ring = ring_at(ring_address)
    _prepare(ring, numbers, indexed, ids, count)
    int64s(ring.header)[DRAWS] += advance
    key = random_word(random_key(ring, int64s(ring.header)[DRAWS] - 1), GOALS_AT)
    for i in range(count):
        env, t = split_id(ring, int64s(ids)[i])
        int64s(goals)[i] = -1
        if not is_live(ring, env, t) or random_unit(key, 2 * i + 1) >= share:
            continue
        on = _reach(ring, numbers, env, t, 1)
        if strategy in (FUTURE, EPISODE):
            back = _reach(ring, numbers, env, t, -1) if strategy == EPISODE else 0
            on = random_below(key, 2 * i, back + on + 1) - back
        elif strategy != FINAL:  # the goal is k or more rows on iff 1 - u <= gamma ** k
            fall, rate = math.log(1 - random_unit(key, 2 * i)), math.log(gamma)
            on = on if fall <= on * rate else min(int(fall / rate), on)
        int64s(goals)[i] = (t + on) * ring.envs + env
