"""Picks the ids of a draw among given ones, as layout.py says. `draw` then plans them as it would those of a GET."""

import triton
import triton.language as tl

from .choose import random_below, random_key, random_rank
from .constants import AMONG_TRIES, BLOCK, DRAWS
from .kernel import kernel
from .rows import is_drawable, only_if
from .turns import wait_for_previous_kernel


@triton.jit
def _if_drawable(given: tl.tensor, place: tl.tensor, valid: tl.tensor, ring: tl.tuple, KIND: tl.constexpr) -> tl.tensor:
    """The id at each place, or -1."""
    tried = tl.load(given + place, mask=valid, other=-1)
    return tl.where(is_drawable(ring, tried, valid, KIND), tried, -1)


@triton.jit
def _pick_by_rank(
    given: tl.tensor,
    kept: tl.tensor,
    given_count: tl.tensor,
    key: tl.tensor,
    word: tl.tensor,
    ring: tl.tuple,
    KIND: tl.constexpr,
) -> tl.tensor:
    """One pass counts the drawable ids, and a second finds each entry's. `kept` is the program's own BLOCK words."""
    total, start = given_count * 0, given_count * 0
    while start < given_count:
        place = start + tl.arange(0, BLOCK)
        total += tl.sum((_if_drawable(given, place, place < given_count, ring, KIND) >= 0).to(tl.int32))
        start += BLOCK
    rank, picked = random_below(key, word, tl.maximum(total, 1)), word * 0 - 1
    start = tl.where(total > 0, 0, given_count)
    while start < given_count:
        place = start + tl.arange(0, BLOCK)
        tried = _if_drawable(given, place, place < given_count, ring, KIND)
        live = (tried >= 0).to(tl.int32)
        tl.store(kept + tl.cumsum(live, 0) - 1, tried, mask=tried >= 0)
        tl.debug_barrier()
        is_here = (rank >= 0) & (rank < tl.sum(live))
        picked = tl.where(is_here, tl.load(kept + rank, mask=is_here, other=-1), picked)
        tl.debug_barrier()
        rank -= tl.sum(live)
        start += BLOCK
    return picked


@kernel()
def pick(
    ids: tl.tensor,
    given: tl.tensor,
    scratch: tl.tensor,
    count: tl.int64,
    given_count: tl.int64,
    ring: tl.tuple,
    KIND: tl.constexpr,
) -> None:
    """A program fills BLOCK of the `count` ids, with -1 if none of the given is drawable."""
    wait_for_previous_kernel()
    count, given_count, own = count.to(tl.int64), given_count.to(tl.int64), tl.program_id(0).to(tl.int64) * BLOCK
    key, index = random_key(ring, tl.load(ring.header + DRAWS)), own + tl.arange(0, BLOCK)
    picked, trying, tries = index * 0 - 1, index < count, count * 0
    while tl.max(trying.to(tl.int32)) > 0:
        place = random_below(key, tries * count + index, given_count)
        picked = tl.maximum(picked, _if_drawable(given, place, trying, ring, KIND))
        tries += 1
        trying = only_if(trying & (picked < 0), tries < AMONG_TRIES)
    if tl.max(((index < count) & (picked < 0)).to(tl.int32)) > 0:
        by_rank = _pick_by_rank(given, scratch + own, given_count, key, count * AMONG_TRIES + index, ring, KIND)
        picked = tl.where(picked < 0, by_rank, picked)
    tl.store(ids + index, picked, mask=index < count)


@triton.jit
def _shuffled(
    given: tl.tensor, given_count: tl.tensor, key: tl.tensor, start: tl.tensor, ring: tl.tuple, KIND: tl.constexpr
) -> tl.tensor:
    """The ids at BLOCK places of the shuffle, or -1."""
    place = start + tl.arange(0, BLOCK)
    return _if_drawable(given, random_rank(key, place, given_count, True), place < given_count, ring, KIND)


@kernel()
def pick_distinct(
    ids: tl.tensor,
    given: tl.tensor,
    scratch: tl.tensor,
    count: tl.int64,
    given_count: tl.int64,
    ring: tl.tuple,
    KIND: tl.constexpr,
    TALLIES: tl.constexpr,
) -> None:
    """A program has BLOCK places of the shuffle, and the last all the rest. It ends `ids` with -1 if too few are live.

    If there are several programs, a launch with TALLIES first leaves in `scratch` how many drawable ids each has.
    """
    wait_for_previous_kernel()
    program, count, given_count = tl.program_id(0).to(tl.int64), count.to(tl.int64), given_count.to(tl.int64)
    key, start = random_key(ring, tl.load(ring.header + DRAWS)), program * BLOCK
    if TALLIES:
        tl.store(scratch + program, tl.sum((_shuffled(given, given_count, key, start, ring, KIND) >= 0).to(tl.int64)))
    else:
        found, summed = count * 0, count * 0
        while summed < program:
            other = summed + tl.arange(0, BLOCK)
            found += tl.sum(tl.load(scratch + other, mask=other < program, other=0))
            summed += BLOCK
        is_last = program + 1 == tl.num_programs(0)
        stop = tl.where(is_last, given_count, start + BLOCK)
        while start < tl.where(found < count, stop, 0):
            tried = _shuffled(given, given_count, key, start, ring, KIND)
            live = (tried >= 0).to(tl.int32)
            index = found + tl.cumsum(live, 0) - 1
            tl.store(ids + index, tried, mask=(tried >= 0) & (index < count))
            found += tl.sum(live)
            start += BLOCK
        if tl.where(is_last, found, count) < count:
            tl.store(ids + count - 1, count * 0 - 1)
