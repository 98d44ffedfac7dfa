"""Random numbers, and the ways in which a read chooses its entries."""

import math
from typing import Any

import numpy as np

from ..layout import (
    AMONG_TRIES,
    DRAWS,
    EVEN_ROWS,
    GOLDEN,
    HEAD,
    LIVE_SUM,
    MIX_A,
    MIX_B,
    NO_WINDOWS,
    NOTHING_TO_DRAW,
    READ_LANES,
    SCRAMBLE_ODD,
    SCRAMBLE_ROUNDS,
    SEED,
    SHUFFLE_ROUNDS,
    SMALLEST,
    TAIL,
)
from .native import (
    Option,
    float32s,
    float64s,
    helper,
    inlined,
    int64s,
    least,
    most,
    quotient,
    remainder,
)
from .records import read_at, ring_at
from .rows import cursor, is_drawable, readable, split_id
from .tree import group_least, group_sum, search

# The attributes of a batch are one block. These are byte offsets, in units of the batch's count; `first`
# follows `mask`.
IDS_AT, STEPS_AT, WEIGHTS_AT, DISCOUNTS_AT, MASK_AT = 0, 8, 16, 20, 24
# Scratch is the plan, then these arrays of one word for each entry of the batch.
ENVS, TIMES, TARGETS = range(3)
ENTRY_WORDS = 3
FEWEST_SHUFFLED = 16  # places at a time, which share the cost of each round's pivot


@inlined
def _mix(word: Any) -> Any:
    word = (word ^ word >> np.uint64(30)) * np.uint64(MIX_A)
    word = (word ^ word >> np.uint64(27)) * np.uint64(MIX_B)
    return word ^ word >> np.uint64(31)


@inlined
def random_key(ring: Any, draws: int) -> Any:
    return _mix(_mix(np.uint64(int64s(ring.header)[SEED])) + np.uint64(draws) * np.uint64(GOLDEN))


@inlined
def random_word(key: Any, index: int) -> Any:
    return _mix(key + np.uint64(index + 2) * np.uint64(GOLDEN))


@inlined
def random_unit(key: Any, index: int) -> Any:
    """Uniform in [0, 1)."""
    return np.int64(random_word(key, index) >> np.uint64(11)) * 2.0**-53


@inlined
def random_below(key: Any, index: int, bound: int) -> Any:
    return least(np.int64(random_unit(key, index) * bound), bound - 1)


@helper
def _shuffle(key: Any, ranks: Any, count: int, total: int) -> None:
    """Turn places into what a shuffle of `total` ranks has there. Its rounds each swap random mirror images."""
    for round_ in range(SHUFFLE_ROUNDS):
        pivot, coins = random_below(key, round_, total), random_word(key, round_)
        for i in range(count):
            partner = pivot - ranks[i] + (total & pivot - ranks[i] >> 63)
            swaps = np.int64(random_word(coins, max(ranks[i], partner))) >> 63
            ranks[i] ^= (ranks[i] ^ partner) & swaps


@inlined
def _draw_ranks(key: Any, ranks: Any, count: int, total: int, distinct: int) -> None:
    """Uniform below `total`. If distinct, the first places of a shuffle."""
    for i in range(count):
        ranks[i] = i if distinct else random_below(key, i, total)
    if distinct:
        _shuffle(key, ranks, count, total)


@inlined
def entry_array(ring: Any, count: int, which: int) -> Any:
    return ring.scratch + 8 * count * (READ_LANES * ring.length + which)


@inlined
def _rows_of_ranks(ring: Any, count: int, attributes: int) -> None:
    """From each entry's rank among the live rows, which its t holds."""
    envs, times = int64s(entry_array(ring, count, ENVS)), int64s(entry_array(ring, count, TIMES))
    sums, heads, even = cursor(ring, LIVE_SUM), cursor(ring, HEAD), int64s(ring.header)[EVEN_ROWS]
    chosen, weights, width = int64s(attributes), float32s(attributes + WEIGHTS_AT * count), ring.envs
    if width == 1:
        tail = heads[0] - sums[0]
        for i in range(count):
            envs[i], weights[i] = 0, 1
            chosen[i] = times[i] = tail + times[i]
        return
    for i in range(count):
        rank, env, span = times[i], 0, width
        if even:
            env, span = np.int64((rank + 0.5) * (1 / even)), 1  # the exact quotient of any rank below 2**50
        while span > 1:
            env += (span >> 1) * (sums[env + (span >> 1) - 1] <= rank)
            span -= span >> 1
        envs[i], times[i], weights[i] = env, heads[env] - sums[env] + rank, 1
        chosen[i] = times[i] * width + env


@inlined
def next_key(ring: Any) -> Any:
    int64s(ring.header)[DRAWS] += 1
    return random_key(ring, int64s(ring.header)[DRAWS] - 1)


@inlined
def _stratify(key: Any, targets: Any, count: int, total: float) -> None:
    """One target in each of `count` equal segments, in the order of a keyed permutation.

    The permutation walks a bijection of the next power of two until it lands in range. The turn after it
    makes every position exactly equally likely to hold each segment.
    """
    bits = 1
    while 1 << bits < count:
        bits += 1
    salt, turn, segment = np.int64(random_word(key, -2) >> np.uint64(1)), random_below(key, -1, count), total / count
    for i in range(count):
        stratum: Any = i
        while True:
            for round_ in range(SCRAMBLE_ROUNDS):
                stratum = (stratum * SCRAMBLE_ODD + (salt >> 20 * round_ & 0x7FFFFFFF)) & (1 << bits) - 1
                stratum ^= stratum >> (bits + 1) // 2
            if stratum < count:
                break
        stratum += turn if stratum + turn < count else turn - count
        targets[i] = (stratum + random_unit(key, i)) * segment


@inlined
def _draw_by_mass(ring: Any, key: Any, count: int, distinct: int, beta: float, weights: Any) -> None:
    envs, slots = int64s(entry_array(ring, count, ENVS)), int64s(entry_array(ring, count, TIMES))
    targets, total = float64s(entry_array(ring, count, TARGETS)), group_sum(float64s(ring.tree))
    if ring.prioritized:
        _stratify(key, targets, count, total)
    else:
        _draw_ranks(key, slots, count, int(total), distinct)
        for i in range(count):
            targets[i] = slots[i]
    search(ring, targets, slots, count)
    if ring.prioritized:
        leaves = float64s(ring.tree + 8 * ring.leaves_at)
        smallest = group_least(float64s(ring.min_tree)) if ring.has_min_tree else math.inf
        for i in range(count):
            smallest = min(smallest, leaves[slots[i]])
        float64s(ring.float_state)[SMALLEST] = smallest
        for i in range(count):
            ratio = smallest / leaves[slots[i]]
            # The float32 power is twice as quick, and this near 1 it is good to a few units in the last place.
            weights[i] = np.float32(ratio) ** np.float32(beta) if ratio > 1e-3 and beta <= 1 else math.pow(ratio, beta)
    for i in range(count):
        if ring.boundary == NO_WINDOWS:
            env, phase = split_id(ring, slots[i])
        else:
            env, phase = quotient(slots[i], ring.rows), remainder(slots[i], ring.rows)
        tail = cursor(ring, TAIL)[env]
        ahead = phase - remainder(tail, ring.rows)
        envs[i], slots[i] = env, tail + ahead + (ring.rows & ahead >> 63)


# The ways to choose. Each fills the ids and weights, and each entry's env and t: -1 for one with nothing to read. It
# returns 0, or NOTHING_TO_DRAW and leaves the output alone.


@Option
def choose_uniformly(
    ring_address: int, read_address: int, ids: int, id_count: int, beta: float, attributes: int
) -> int:
    ring, count = ring_at(ring_address), read_at(read_address).entries
    total, ranks = cursor(ring, LIVE_SUM)[ring.envs - 1], int64s(entry_array(ring, count, TIMES))
    if not total:
        return NOTHING_TO_DRAW
    key = next_key(ring)
    for i in range(count):
        ranks[i] = random_below(key, i, total)
    _rows_of_ranks(ring, count, attributes)
    return 0


@Option
def choose_distinct(ring_address: int, read_address: int, ids: int, id_count: int, beta: float, attributes: int) -> int:
    ring, count = ring_at(ring_address), read_at(read_address).entries
    total = cursor(ring, LIVE_SUM)[ring.envs - 1]
    if total < count:
        return NOTHING_TO_DRAW
    _draw_ranks(next_key(ring), int64s(entry_array(ring, count, TIMES)), count, total, read_at(read_address).distinct)
    _rows_of_ranks(ring, count, attributes)
    return 0


@Option
def choose_by_mass(ring_address: int, read_address: int, ids: int, id_count: int, beta: float, attributes: int) -> int:
    ring, count = ring_at(ring_address), read_at(read_address).entries
    total = group_sum(float64s(ring.tree))
    if total == 0 or (read_at(read_address).distinct and total < count):
        return NOTHING_TO_DRAW
    chosen, weights = int64s(attributes), float32s(attributes + WEIGHTS_AT * count)
    envs, times = int64s(entry_array(ring, count, ENVS)), int64s(entry_array(ring, count, TIMES))
    for i in range(count):
        weights[i] = 1
    _draw_by_mass(ring, next_key(ring), count, read_at(read_address).distinct, beta, weights)
    for i in range(count):
        chosen[i] = times[i] * ring.envs + envs[i]
    return 0


@Option
def choose_given(ring_address: int, read_address: int, ids: int, id_count: int, beta: float, attributes: int) -> int:
    ring, count = ring_at(ring_address), read_at(read_address).entries
    chosen, weights = int64s(attributes), float32s(attributes + WEIGHTS_AT * count)
    envs, times = int64s(entry_array(ring, count, ENVS)), int64s(entry_array(ring, count, TIMES))
    for i in range(count):
        chosen[i] = int64s(ids)[i]
        envs[i], t = split_id(ring, chosen[i])
        weights[i] = live = readable(ring, envs[i], t)
        times[i] = t if live else -1
    return 0


@inlined
def _pick(ring: Any, key: Any, ids: Any, id_count: int, picked: Any, count: int) -> bool:
    """Whether any of the ids is drawable. The entries without one try together, so that cache misses overlap."""
    waiting, left = int64s(entry_array(ring, count, TARGETS)), count
    for i in range(count):
        waiting[i] = i
    for try_ in range(AMONG_TRIES):
        for at in range(left):
            picked[waiting[at]] = ids[random_below(key, try_ * count + waiting[at], id_count)]
        tried, left = left, 0
        for at in range(tried):
            waiting[left] = i = waiting[at]
            left += not is_drawable(ring, picked[i])
        if not left:
            return True
    kept, total = int64s(entry_array(ring, count, ENTRY_WORDS)), 0
    for place in range(id_count):
        kept[total] = ids[place]
        total += is_drawable(ring, ids[place])
    for at in range(left if total else 0):
        picked[waiting[at]] = kept[random_below(key, AMONG_TRIES * count + waiting[at], total)]
    return total > 0


@inlined
def _pick_distinct(ring: Any, key: Any, ids: Any, id_count: int, picked: Any, count: int) -> bool:
    """Whether enough of the ids are drawable."""
    tried, found, start = int64s(entry_array(ring, count, ENTRY_WORDS)), 0, 0
    while found < count and start < id_count:
        size = least(most(count - found, FEWEST_SHUFFLED), id_count - start)
        for at in range(size):
            tried[at] = start + at
        _shuffle(key, tried, size, id_count)
        for at in range(size):
            tried[at] = ids[tried[at]]
        for at in range(size):
            if found < count:
                picked[found] = tried[at]
                found += is_drawable(ring, tried[at])
        start += size
    return found == count


@Option
def choose_among(ring_address: int, read_address: int, ids: int, id_count: int, beta: float, attributes: int) -> int:
    """The scratch has a word for each of the ids after the entries' arrays."""
    ring, count = ring_at(ring_address), read_at(read_address).entries
    chosen, weights = int64s(attributes), float32s(attributes + WEIGHTS_AT * count)
    envs, times = int64s(entry_array(ring, count, ENVS)), int64s(entry_array(ring, count, TIMES))
    key = random_key(ring, int64s(ring.header)[DRAWS])
    if read_at(read_address).distinct:
        found = _pick_distinct(ring, key, int64s(ids), id_count, times, count)
    else:
        found = _pick(ring, key, int64s(ids), id_count, times, count)
    if not found:
        return NOTHING_TO_DRAW
    int64s(ring.header)[DRAWS] += 1
    for i in range(count):
        chosen[i], weights[i] = times[i], 1
        envs[i], times[i] = split_id(ring, chosen[i])
    return 0
