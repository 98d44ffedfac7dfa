"""Lists the episodes that have something to draw, and draws an episode first. layout.py describes the list."""

from typing import Any

from ..layout import (
    BEGUN,
    DROPPED,
    EPISODE_SUM,
    EPISODES,
    FIRST,
    LIST_WORDS,
    LISTED,
    NOTHING_TO_DRAW,
    OLDEST,
    TAIL,
    TOTAL,
)
from .draw import ENVS, TIMES, WEIGHTS_AT, entry_array, next_key, random_below
from .native import Option, float32s, helper, inlined, int64s, kernel, most, prefetch, quotient
from .records import read_at, ring_at
from .rows import cursor, drawable, settled, slot_of


@inlined
def _word(ring: Any, listed: int, word: int) -> Any:
    """One word of every env's list."""
    return int64s(listed + 8 * word * ring.envs)


@inlined
def _place(ring: Any, place: int) -> int:
    """For one that is less than a lap too far."""
    return int(place - (ring.rows + 1 if place > ring.rows else 0))


@inlined
def _item_at(ring: Any, listed: int, env: int, place: int) -> int:
    return int(listed + 8 * (LIST_WORDS * ring.envs + 2 * (_place(ring, place) * ring.envs + env)))


@inlined
def _episode(ring: Any, listed: int, env: int, place: int) -> tuple[int, int]:
    """Its first drawable t, and the count of them."""
    item = int64s(_item_at(ring, listed, env, place))
    return item[0], int64s(_item_at(ring, listed, env, place + 1))[1] - item[1]


@helper
def _update(ring: Any, listed: int, env: int) -> None:
    """Drop what has left the env, and then list the rows that have been settled since the last call."""
    start, begun = _word(ring, listed, LISTED)[env], _word(ring, listed, BEGUN)[env]
    oldest, count = _word(ring, listed, OLDEST)[env], _word(ring, listed, EPISODES)[env]
    tail, stop, stride = cursor(ring, TAIL)[env], settled(ring, env), ring.stride
    if stop < start:  # A break has been taken back.
        start = begun = count = 0
    while count:
        first, size = _episode(ring, listed, env, oldest)
        if first + (size - 1) * stride >= tail:
            skipped = quotient(tail - first - 1, stride) + 1 if first < tail else 0
            item = int64s(_item_at(ring, listed, env, oldest))
            item[0] += skipped * stride
            item[1] += skipped
            break
        oldest, count = _place(ring, oldest + 1), count - 1
    passed = int64s(_item_at(ring, listed, env, oldest + count))[1]
    for t in range(most(start, tail), stop):
        if int64s(ring.marks)[slot_of(ring, env, t)] & FIRST:
            begun = t
        if drawable(ring, env, t):
            if t - stride < most(begun, tail):
                item = int64s(_item_at(ring, listed, env, oldest + count))
                item[0], item[1], count = t, passed, count + 1
            passed += 1
    int64s(_item_at(ring, listed, env, oldest + count))[1] = passed
    _word(ring, listed, LISTED)[env], _word(ring, listed, BEGUN)[env] = stop, begun
    _word(ring, listed, OLDEST)[env], _word(ring, listed, EPISODES)[env] = oldest, count
    _word(ring, listed, DROPPED)[env] = tail


@helper
def _list(ring: Any, listed: int) -> Any:
    """Returns TOTAL. All envs are one band."""
    stops, tails, changed = _word(ring, listed, LISTED), _word(ring, listed, DROPPED), 0
    for env in range(ring.envs):  # This loop is vectorized.
        changed |= (stops[env] ^ settled(ring, env)) | (tails[env] ^ cursor(ring, TAIL)[env])
    if changed:
        total = 0
        for env in range(ring.envs):
            if stops[env] != settled(ring, env) or tails[env] != cursor(ring, TAIL)[env]:
                _update(ring, listed, env)
            total += _word(ring, listed, EPISODES)[env]
            _word(ring, listed, EPISODE_SUM)[env] = total
        _word(ring, listed, TOTAL)[0] = total
    return _word(ring, listed, TOTAL)[0]


@kernel
def list_episodes(ring_address: int, listed: int) -> None:
    _list(ring_at(ring_address), listed)


@Option
def choose_by_episode(
    ring_address: int, read_address: int, ids: int, id_count: int, beta: float, attributes: int
) -> int:
    """A way to choose, as those of draw.py. The whole batch takes each step together, so that cache misses overlap."""
    ring, count, listed = ring_at(ring_address), read_at(read_address).entries, read_at(read_address).listed
    total = _list(ring, listed)
    if not total:
        return NOTHING_TO_DRAW
    chosen, weights = int64s(attributes), float32s(attributes + WEIGHTS_AT * count)
    envs, times = int64s(entry_array(ring, count, ENVS)), int64s(entry_array(ring, count, TIMES))
    key, sums, span, width = next_key(ring), _word(ring, listed, EPISODE_SUM), ring.envs, ring.envs
    for i in range(count):
        envs[i], times[i], weights[i] = 0, random_below(key, i, total), 1
    while span > 1:
        half = span >> 1
        for i in range(count):
            envs[i] += half * (sums[envs[i] + half - 1] <= times[i])
        span -= half
    oldest, counts, stride = _word(ring, listed, OLDEST), _word(ring, listed, EPISODES), ring.stride
    for i in range(count):
        times[i] += oldest[envs[i]] + counts[envs[i]] - sums[envs[i]]
        prefetch(_item_at(ring, listed, envs[i], times[i]))
        prefetch(_item_at(ring, listed, envs[i], times[i] + 1))
    for i in range(count):
        first, size = _episode(ring, listed, envs[i], times[i])
        times[i] = first + random_below(key, count + i, size) * stride
        chosen[i] = times[i] * width + envs[i]
    return 0
