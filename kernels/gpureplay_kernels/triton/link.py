"""Compares stored rows with the ones before them, and counts the rows that jump and the rows that follow."""

import triton
import triton.language as tl

from .compare import linked_differs, slots_before
from .constants import COMPARED, ENVS, FIRST, FOLLOWS, HEAD, JUMP, JUMPS, OBS_DIFFERS, ROWS, TAIL
from .kernel import kernel
from .rows import cursor, size, slot_of
from .turns import wait_for_previous_kernel


@triton.jit
def _first_in_lane(start: tl.tensor, lane: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """The lane's first t from `start` >= 0 on."""
    return start + (lane + lanes - start % lanes) % lanes


@triton.jit
def _count(counter: tl.tensor, changes: tl.tensor) -> None:
    change = tl.sum(changes)
    if change != 0:
        tl.atomic_add(counter, change, sem="relaxed")


@kernel()
def link(
    votes: tl.tensor,
    link_cursors: tl.tensor,
    lanes: tl.int64,
    stores: tl.tuple,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
) -> None:
    """A program has ROW_BLOCK workers. Each has one lane of one env, and cursors of its own, so none waits for another.

    A worker first visits its rows up to the oldest live one, which lose their vote, and then its new rows.
    """
    wait_for_previous_kernel()
    envs, lanes = size(ring, ENVS), lanes.to(tl.int64)
    worker = tl.program_id(0).to(tl.int64) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    env, lane, valid = worker % envs, worker // envs % lanes, worker < envs * lanes
    head, tail = cursor(ring, HEAD, env, valid), cursor(ring, TAIL, env, valid)
    old_tail = tl.load(link_cursors + worker, mask=valid, other=0)
    first_new = _first_in_lane(tl.load(link_cursors + envs * lanes + worker, mask=valid, other=0), lane, lanes)
    t = _first_in_lane(tl.maximum(old_tail, head - size(ring, ROWS)), lane, lanes)
    t = tl.where(t > tail, tl.maximum(t, first_new), t)
    jumps, follows = t * 0, t * 0
    while tl.max(head - t) > 0:
        slot, visits = slot_of(ring, env, t, KIND), t < head
        counts = visits & (t > tail)
        mark = tl.load(ring.marks + slot, mask=counts, other=FIRST)
        earlier = tl.load(votes + slot, mask=visits, other=0)
        compares = mark & (FIRST | COMPARED) == 0
        before, as_first_stored = slots_before(ring, env, t, compares, KIND)
        differs = tl.zeros((ROW_BLOCK,), tl.int32)
        for i in tl.static_range(len(stores)):
            if COLUMNS[i].spans > 0:
                own = stores[i] + slot * (COLUMNS[i].pieces * COLUMNS[i].width)
                other = before if COLUMNS[i].successor == i else as_first_stored
                expected = stores[COLUMNS[i].successor] + other * (COLUMNS[i].pieces * COLUMNS[i].width)
                differs |= linked_differs(own, expected, compares, COLUMNS, i)
        mark |= tl.where(differs != 0, FIRST, 0) | tl.where(differs == OBS_DIFFERS, JUMP, 0)
        vote = tl.where(mark & JUMP != 0, 1, (mark & FIRST) - 1)
        jumps += (vote > 0).to(tl.int64) - (earlier > 0).to(tl.int64)
        follows += (vote < 0).to(tl.int64) - (earlier < 0).to(tl.int64)
        tl.debug_barrier()  # Several threads may hold one worker, and each must have read its mark and its vote.
        tl.store(ring.marks + slot, mark | COMPARED, mask=compares)
        tl.store(votes + slot, vote.to(tl.int8), mask=visits)
        t += lanes
        t = tl.where(t > tail, tl.maximum(t, first_new), t)
    tl.debug_barrier()
    tl.store(link_cursors + worker, tail, mask=valid)
    tl.store(link_cursors + envs * lanes + worker, head, mask=valid)
    _count(ring.header + JUMPS, jumps)
    _count(ring.header + FOLLOWS, follows)
