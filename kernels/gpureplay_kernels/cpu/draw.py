"""The read kernel: choose rows, resolve each into a plan, and gather."""

import math
from typing import Any

import numpy as np

from ..layout import (
    AMONG,
    CROSS,
    DRAW,
    DRAWS,
    EVEN_ROWS,
    FAULTS,
    FIRST,
    FIRST_ROW,
    GET,
    GOLDEN,
    HEAD,
    INSIDE,
    LAST_ROW,
    LIVE_SUM,
    MIX_A,
    MIX_B,
    NEXT_FRAMES,
    NO_WINDOWS,
    NOTHING_TO_DRAW,
    OBS_FRAMES,
    PAD,
    READ_LANES,
    SCRAMBLE_ODD,
    SCRAMBLE_ROUNDS,
    SEED,
    SHUFFLE_ROUNDS,
    SMALLEST,
    STEP_SHIFT,
    TAIL,
    TERMINAL,
)
from .copy import begin, column_of, copy, end
from .native import float32s, float64s, helper, inlined, int64s, kernel, prefetch, quotient, remainder, uint8s
from .records import read_at, ring_at, table_at
from .rows import cursor, drawable, slot_of, split_id
from .tree import group_least, group_sum, search

# The attributes of a batch are one block. These are byte offsets, in units of the batch's count; `first`
# follows `mask`.
IDS_AT, STEPS_AT, WEIGHTS_AT, DISCOUNTS_AT, MASK_AT = 0, 8, 16, 20, 24
# Scratch is the plan, then these arrays of one word for each entry of the batch.
ENVS, TIMES, TARGETS = range(3)
ENTRY_WORDS = 3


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
def random_unit(key: Any, index: int) -> float:
    """Uniform in [0, 1)."""
    return float(np.int64(random_word(key, index) >> np.uint64(11)) * 2.0**-53)


@inlined
def random_below(key: Any, index: int, bound: int) -> int:
    return min(int(random_unit(key, index) * bound), bound - 1)


@helper
def _draw_ranks(key: Any, ranks: Any, count: int, total: int, distinct: int) -> None:
    """Uniform below `total`. If distinct, the first places of a shuffle whose rounds each swap random mirror images."""
    for i in range(count):
        ranks[i] = i if distinct else random_below(key, i, total)
    for round_ in range(SHUFFLE_ROUNDS if distinct else 0):
        pivot, coins = random_below(key, round_, total), random_word(key, round_)
        for i in range(count):
            partner = pivot - ranks[i] + (total & pivot - ranks[i] >> 63)
            swaps = np.int64(random_word(coins, max(ranks[i], partner))) >> 63
            ranks[i] ^= (ranks[i] ^ partner) & swaps


@inlined
def _entries(ring: Any, count: int, which: int) -> int:
    return int(ring.scratch + 8 * count * (READ_LANES * ring.length + which))


@inlined
def _draw_uniform(ring: Any, key: Any, count: int, distinct: int) -> None:
    envs, times = int64s(_entries(ring, count, ENVS)), int64s(_entries(ring, count, TIMES))
    sums, heads, even = cursor(ring, LIVE_SUM), cursor(ring, HEAD), int64s(ring.header)[EVEN_ROWS]
    total = sums[ring.envs - 1]
    _draw_ranks(key, times, count, total, distinct)
    if ring.envs == 1:
        tail = heads[0] - total
        for i in range(count):
            envs[i], times[i] = 0, tail + times[i]
        return
    for i in range(count):
        rank, env = times[i], 0
        if even:
            env = quotient(rank, even)
        else:
            span = ring.envs
            while span > 1:
                env += span // 2 * (sums[env + span // 2 - 1] <= rank)
                span -= span // 2
        envs[i], times[i] = env, heads[env] - sums[env] + rank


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
    envs, slots = int64s(_entries(ring, count, ENVS)), int64s(_entries(ring, count, TIMES))
    targets, total = float64s(_entries(ring, count, TARGETS)), group_sum(float64s(ring.tree))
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


@helper
def _choose(ring: Any, read: Any, ids: int, id_count: int, beta: float, attributes: int) -> None:
    """Fill the ids and weights, and each entry's env and t. An entry with nothing to read gets t = -1."""
    mode, count = read.mode, read.entries
    header, chosen, weights = int64s(ring.header), int64s(attributes), float32s(attributes + WEIGHTS_AT * count)
    envs, times = int64s(_entries(ring, count, ENVS)), int64s(_entries(ring, count, TIMES))
    key = random_key(ring, header[DRAWS])
    header[DRAWS] += mode != GET
    if mode == AMONG:
        _draw_ranks(key, times, count, id_count, read.distinct)
    if mode != DRAW:
        for i in range(count):
            chosen[i] = int64s(ids)[times[i] if mode == AMONG else i]
            envs[i], t = split_id(ring, chosen[i])
            weights[i] = live = drawable(ring, envs[i], t)
            times[i] = t if live else -1
        return
    for i in range(count):
        weights[i] = 1
    if ring.has_tree:
        _draw_by_mass(ring, key, count, read.distinct, beta, weights)
    else:
        _draw_uniform(ring, key, count, read.distinct)
    for i in range(count):
        chosen[i] = times[i] * ring.envs + envs[i]


@inlined
def _next_slot(ring: Any, env: int, slot: int) -> int:
    first = env * ring.env_stride
    return int(slot + ring.time_stride if slot < first + (ring.rows - 1) * ring.time_stride else first)


@inlined
def _plan_row(ring: Any, rows: int, row: int, env: int, first: int, last: int) -> None:
    plan = int64s(ring.scratch)
    plan[FIRST_ROW * rows + row], plan[LAST_ROW * rows + row] = first, last
    if ring.stack:
        stacks, length = int64s(ring.stacks), ring.frame_length
        plan[OBS_FRAMES * rows + row] = remainder(stacks[2 * first], length) * ring.envs + env if first >= 0 else -1
        plan[NEXT_FRAMES * rows + row] = remainder(stacks[2 * last + 1], length) * ring.envs + env if first >= 0 else -1


@helper
def _plan_transitions(ring: Any, read: Any, gamma: float, attributes: int) -> None:
    count, n_step, discounted = read.entries, read.n_step, read.discounted
    table, marks, slots = table_at(ring.table), int64s(ring.marks), int64s(ring.scratch)
    envs, times = int64s(_entries(ring, count, ENVS)), int64s(_entries(ring, count, TIMES))
    steps, mask = int64s(attributes + STEPS_AT * count), uint8s(attributes + MASK_AT * count)
    for i in range(count):
        slots[i] = slots[LAST_ROW * count + i] = slot_of(ring, envs[i], times[i]) if times[i] >= 0 else -1
        steps[i] = mask[i] = times[i] >= 0
    if not discounted and not ring.stack:
        return
    for i in range(count):
        if discounted:
            prefetch(ring.marks + 8 * slots[i])
        if ring.stack:
            prefetch(ring.stacks + 16 * slots[i])
    for i in range(count):
        last = slots[i]
        if n_step > 1 and last >= 0:
            for _ in range(min(n_step, cursor(ring, HEAD)[envs[i]] - times[i]) - 1):
                following = _next_slot(ring, envs[i], last)
                if marks[following] & FIRST:
                    break
                last = following
                steps[i] += 1
        _plan_row(ring, count, i, envs[i], slots[i], last)
    if not discounted:
        return
    reward = column_of(table, max(ring.reward, 0))
    returns = int64s(table.io_columns)[ring.reward] if n_step > 1 and ring.reward >= 0 else 0
    for i in range(count):
        # Pass 0 gives the discount even if the reward has no elements to sum.
        for element in range(max(1, reward.width // 4 if returns else 0)):
            slot, scale, total = slots[i], 1.0, 0.0
            summed = returns and element < reward.width // 4
            for _ in range(steps[i]):
                if summed:
                    total += scale * float32s(reward.store + slot * reward.pitch)[element]
                scale *= gamma
                if ring.discount >= 0:
                    discount = column_of(table, ring.discount)
                    scale *= float32s(discount.store + slot * discount.pitch)[0]
                slot = _next_slot(ring, envs[i], slot)
            if summed:
                float32s(returns + i * reward.width)[element] = total
            bootstraps = steps[i] and not marks[slots[LAST_ROW * count + i]] & TERMINAL
            float32s(attributes + DISCOUNTS_AT * count)[i] = scale if bootstraps else 0.0
    if returns:
        int64s(table.io_columns)[ring.reward] = 0  # the gather must not copy over the sums


@inlined
def _joined_steps(ring: Any, env: int, t: int, slot: int) -> int:
    """How many steps of a drawable window are real. Only a padded one can stop short."""
    if ring.boundary != PAD:
        return int(ring.length)
    marks, wrap = int64s(ring.marks), (env + 1) * ring.rows  # an env's slots are consecutive
    step, available = marks[slot] >> STEP_SHIFT, min(ring.length, cursor(ring, HEAD)[env] - t)
    for offset in range(1, available):
        if marks[slot + offset - (0 if slot + offset < wrap else ring.rows)] >> STEP_SHIFT != step + offset:
            return offset
    return int(available)


@inlined
def _plan_window(ring: Any, rows: int, row: int, row_step: int, slot: int, wrap: int, real: int, masks: int) -> None:
    """Inlined with a `row_step` of 1, these loops become vector stores."""
    firsts, lasts = int64s(ring.scratch + 8 * row), int64s(ring.scratch + 8 * (LAST_ROW * rows + row))
    mask, first, marks = uint8s(masks + row), uint8s(masks + rows + row), int64s(ring.marks)
    length, kept = ring.length, ring.rows
    for offset in range(length):
        at = slot + offset - (0 if slot + offset < wrap else kept)
        firsts[offset * row_step] = lasts[offset * row_step] = at if offset < real else -1
    for offset in range(length):
        mask[offset * row_step], first[offset * row_step] = offset < real, 0
    for offset in range(real if ring.boundary == CROSS else min(real, 1)):  # no other has an episode's start inside
        first[offset * row_step] = marks[firsts[offset * row_step]] & FIRST


@helper
def _plan_windows(ring: Any, count: int, time_major: bool, attributes: int) -> None:
    envs, times = int64s(_entries(ring, count, ENVS)), int64s(_entries(ring, count, TIMES))
    length, rows, masks = ring.length, count * ring.length, attributes + MASK_AT * count
    for i in range(count):
        for offset in range(0, 1 if ring.boundary == INSIDE else length + 7, 8):
            prefetch(ring.marks + 8 * (slot_of(ring, envs[i], times[i]) + offset))
    firsts, kept = int64s(ring.scratch), ring.rows
    for i in range(count):
        slot, wrap = slot_of(ring, envs[i], times[i]), (envs[i] + 1) * kept
        real = int64s(attributes + STEPS_AT * count)[i] = (
            _joined_steps(ring, envs[i], times[i], slot) if times[i] >= 0 else 0
        )
        if time_major:
            _plan_window(ring, rows, i, count, slot, wrap, real, masks)
        else:
            _plan_window(ring, rows, i * length, 1, slot, wrap, real, masks)
    for row in range(rows if ring.stack else 0):
        _plan_row(ring, rows, row, quotient(firsts[row], kept), firsts[row], firsts[row])


@helper
def _plan(ring: Any, read: Any, gamma: float, attributes: int) -> None:
    if ring.boundary == NO_WINDOWS:
        _plan_transitions(ring, read, gamma, attributes)
    else:
        _plan_windows(ring, read.entries, read.time_major != 0, attributes)


@kernel
def read_rows(
    ring_address: int, read_address: int, ids: int, id_count: int, gamma: float, beta: float, attributes: int
) -> int:
    """With nothing to draw, records the fault and leaves the output alone."""
    ring, read = ring_at(ring_address), read_at(read_address)
    table, header, rows = table_at(ring.table), int64s(ring.header), read.entries * ring.length
    total = group_sum(float64s(ring.tree)) if ring.has_tree else cursor(ring, LIVE_SUM)[ring.envs - 1]
    if read.mode == DRAW and (total == 0 or (read.distinct and total < read.entries)):
        header[FAULTS] |= NOTHING_TO_DRAW
        return int(header[FAULTS])
    thread = begin(table, rows, read.row_bytes)
    _choose(ring, read, ids, id_count, beta, attributes)
    _plan(ring, read, gamma, attributes)
    copy(table, ring.scratch, rows, False)
    end(table, thread)
    return int(header[FAULTS])


@kernel
def overwrite(ring_address: int, read_address: int, ids: int, attributes: int, start: int, steps: int) -> None:
    """Scatter over `steps` steps of what a GET would read, in order and on one thread: the last duplicate wins."""
    ring, read = ring_at(ring_address), read_at(read_address)
    _choose(ring, read, ids, read.entries, 0.0, attributes)
    _plan(ring, read, 0.0, attributes)
    slots = int64s(ring.scratch)
    for row in range(read.entries * steps if steps < ring.length else 0):
        slots[row] = slots[quotient(row, steps) * ring.length + start + remainder(row, steps)]
    copy(table_at(ring.table), ring.scratch, read.entries * steps, True)
