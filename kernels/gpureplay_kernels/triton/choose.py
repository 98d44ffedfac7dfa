"""Counter-based random numbers, and the rows that they pick."""

import triton
import triton.language as tl

from .constants import (
    ENVS,
    EVEN_ROWS,
    FAN,
    GOLDEN,
    HEAD,
    LEAVES_AT,
    LIVE_SUM,
    MIX_A,
    MIX_B,
    NO_WINDOWS,
    ROWS,
    SCRAMBLE_ODD,
    SCRAMBLE_ROUNDS,
    SEED,
    SHUFFLE_ROUNDS,
    TAIL,
)
from .rows import cursor, only_if, size
from .tree import search


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 30)) * MIX_A
    word = (word ^ (word >> 27)) * MIX_B
    return word ^ (word >> 31)


@triton.jit
def random_key(ring: tl.tuple, draws: tl.tensor) -> tl.tensor:
    return _mix(_mix(tl.load(ring.header + SEED).to(tl.uint64)) + draws.to(tl.uint64) * GOLDEN)


@triton.jit
def random_word(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    return _mix(key + (index + 2).to(tl.uint64) * GOLDEN)


@triton.jit
def random_unit(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Uniform in [0, 1)."""
    return (random_word(key, index) >> 11).to(tl.float64) * 2.0**-53


@triton.jit
def random_below(key: tl.tensor, index: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.minimum((random_unit(key, index) * bound.to(tl.float64)).to(tl.int64), bound - 1)


@triton.jit
def random_rank(key: tl.tensor, index: tl.tensor, total: tl.tensor, DISTINCT: tl.constexpr) -> tl.tensor:
    """Uniform below `total`. With DISTINCT, place `index` of a shuffle, whose rounds each swap random mirror images."""
    if DISTINCT:
        total = tl.maximum(total, 1)
        rank = tl.minimum(index, total - 1)
        for round_ in tl.range(SHUFFLE_ROUNDS, loop_unroll_factor=4):
            partner = random_below(key, total * 0 + round_, total) - rank
            partner = tl.where(partner < 0, partner + total, partner)
            swaps = random_word(random_word(key, total * 0 + round_), tl.maximum(rank, partner)) >> 63
            rank = tl.where(swaps != 0, partner, rank)
    else:
        rank = random_below(key, index, total)
    return rank


@triton.jit
def choose_uniform(
    ring: tl.tuple, key: tl.tensor, index: tl.tensor, valid: tl.tensor, count: tl.tensor, DISTINCT: tl.constexpr
) -> tl.tuple:
    """Each entry's env and t, and whether there were rows to draw."""
    envs, even = size(ring, ENVS), tl.load(ring.header + EVEN_ROWS)
    total = tl.load(ring.cursors + envs * (LIVE_SUM + 1) - 1)
    valid = only_if(valid, total >= count if DISTINCT else total > 0)
    rank = random_rank(key, index, tl.maximum(total, 1), DISTINCT)
    env = tl.where(even > 0, rank // tl.maximum(even, 1), 0)
    span = tl.where(even > 0, 1, envs)
    while span > 1:
        half = span // 2
        env += tl.where(cursor(ring, LIVE_SUM, env + half - 1, valid) <= rank, half, 0)
        span -= half
    return env, cursor(ring, HEAD, env, valid) - cursor(ring, LIVE_SUM, env, valid) + rank, valid


@triton.jit
def _stratum(key: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A keyed permutation of [0, count): a bijection of the next power of two, walked until it is in range.

    The turn after it makes every position exactly equally likely to hold each stratum.
    """
    one = count * 0 + 1
    bits = one
    while (one << bits) < count:
        bits += 1
    salt = (random_word(key, one - 3) >> 1).to(tl.int64)
    stratum, walking = index, index < count
    while tl.max(walking.to(tl.int32)) > 0:
        walked = stratum
        for round_ in tl.static_range(SCRAMBLE_ROUNDS):
            walked = (walked * SCRAMBLE_ODD + ((salt >> (20 * round_)) & 0x7FFFFFFF)) & ((one << bits) - 1)
            walked ^= walked >> ((bits + 1) // 2)
        stratum = tl.where(walking, walked, stratum)
        walking = walking & (stratum >= count)
    stratum += random_below(key, one - 2, count)
    return tl.where(stratum < count, stratum, stratum - count)


@triton.jit
def choose_by_mass(
    ring: tl.tuple, key: tl.tensor, index: tl.tensor, count: tl.tensor, KIND: tl.constexpr, DISTINCT: tl.constexpr
) -> tl.tuple:
    """Each entry's env, t and mass. The mass is 0 only if there were too few to draw."""
    total = tl.sum(tl.load(ring.tree + tl.arange(0, FAN)))
    if KIND.prioritized:
        target = (_stratum(key, index, count).to(tl.float64) + random_unit(key, index)) * (total / count.to(tl.float64))
    else:
        target = random_rank(key, index, total.to(tl.int64), DISTINCT).to(tl.float64)
    slot, envs, rows = search(ring, target), size(ring, ENVS), size(ring, ROWS)
    if KIND.boundary == NO_WINDOWS:
        env, phase = slot % envs, slot // envs
    else:
        env, phase = slot // rows, slot % rows
    tail = cursor(ring, TAIL, env, index < count)
    t = tail + (phase + rows - tail % rows) % rows
    mass = tl.load(ring.tree + size(ring, LEAVES_AT) + slot)
    if DISTINCT:
        mass *= (total >= count.to(tl.float64)).to(tl.float64)
    return env, t, mass
