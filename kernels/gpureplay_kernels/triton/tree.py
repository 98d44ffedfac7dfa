"""The tree of masses: search, and repair.

A repair has phases, each of which needs the whole of the one before. For a small batch one program runs
them all, between barriers; for a large one each is a launch.
"""

import triton
import triton.language as tl

from .constants import (
    ALPHA,
    BAD_PRIORITY,
    BLOCK,
    DEPTH,
    ENVS,
    EPS,
    FAN,
    FAN_BITS,
    FAULTS,
    HEAD,
    LARGEST,
    LEAVES_AT,
    MAX_LOG2_MASS,
    ROWS,
    TAIL,
)
from .kernel import kernel
from .rows import cursor, drawable, is_drawable, size, slot_of, slot_of_id
from .turns import wait_for_previous_kernel

FOLDED = tl.constexpr(8)


@triton.jit
def _level_size(ring: tl.tuple, height: tl.tensor) -> tl.tensor:
    return (((size(ring, ENVS) * size(ring, ROWS) - 1) >> ((height + 1) * FAN_BITS)) + 1) << FAN_BITS


@triton.jit
def least_positive(masses: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Infinity where there is none."""
    return tl.min(tl.where(masses > 0, masses, float("inf")), AXIS)


@triton.jit
def search(ring: tl.tuple, target: tl.tensor) -> tl.tensor:
    """The slot whose mass covers each target. A level is one prefix sum over each entry's siblings."""
    sibling = tl.arange(0, FAN)[None, :]
    node, height = tl.zeros(target.shape, tl.int64), size(ring, DEPTH) - 1
    level = height * 0  # in groups of siblings
    while height >= 0:
        masses = tl.load(ring.tree + (level + node[:, None]) * FAN + sibling)
        prefix = tl.cumsum(masses, 1)
        # Whatever the rounding, land on mass: the first that passes the target, or else the last.
        passing = tl.min(tl.where((masses > 0) & (prefix > target[:, None]), sibling, FAN), 1)
        child = tl.minimum(passing, tl.max(tl.where(masses > 0, sibling, 0), 1))
        target -= tl.max(tl.where(sibling < child[:, None], prefix, 0.0), 1)
        node = node * FAN + child
        level += _level_size(ring, height) >> FAN_BITS
        height -= 1
    return node


@triton.jit
def _first_index() -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * BLOCK


@triton.jit
def _index_step() -> tl.tensor:
    return tl.num_programs(0).to(tl.int64) * BLOCK


@triton.jit
def _fold_siblings(nodes: tl.tensor, group: tl.tensor, wanted: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    """The sum, or the least that is positive, of the FAN nodes from each `group`.

    A thread folds its own share of them first, since exchanges between threads are what costs.
    """
    first = nodes + group[:, None] + tl.arange(0, FOLDED)[None, :]
    folded = tl.full(first.shape, float("inf") if LEAST else 0.0, tl.float64)
    for part in tl.static_range(0, FAN, FOLDED):
        masses = tl.load(first + part, mask=wanted[:, None], other=0.0)
        folded = tl.minimum(folded, tl.where(masses > 0, masses, float("inf"))) if LEAST else folded + masses
    return tl.min(folded, 1) if LEAST else tl.sum(folded, 1)


@triton.jit
def _repair_levels(
    ring: tl.tuple, slots: tl.tensor, count: tl.tensor, lowest: tl.tensor, stop: tl.tensor, KIND: tl.constexpr
) -> None:
    """Recompute the ancestors of `slots` at heights [lowest, stop) from their children.

    Entries that share a parent store the same value to it, so their order does not matter.
    """
    children = size(ring, LEAVES_AT)
    height = children * 0 + 1
    while height < stop:
        parents = children - _level_size(ring, height)
        start = tl.where(height >= lowest, _first_index(), count)
        tl.debug_barrier()
        while start < count:
            index = start + tl.arange(0, BLOCK)
            parent = tl.load(slots + index, mask=index < count, other=-1) >> (height * FAN_BITS)
            neighbour = tl.load(slots + index - 1, mask=(index < count) & (index > 0), other=-1) >> (height * FAN_BITS)
            wanted = (parent >= 0) & (parent != neighbour)
            group = ((children >> FAN_BITS) + parent) * FAN  # so written that the compiler sees it aligned
            total = _fold_siblings(ring.tree, group, wanted, False)
            tl.store(ring.tree + parents + parent, total, mask=wanted)
            if KIND.has_min_tree:
                least = _fold_siblings(ring.min_tree, group, wanted, True)
                tl.store(ring.min_tree + parents + parent, tl.where(total > 0, least, 0.0), mask=wanted)
            start += _index_step()
        children = parents
        height += 1


@triton.jit
def _mass(ring: tl.tuple, priority: tl.tensor) -> tl.tensor:
    base = priority.to(tl.float64) + tl.load(ring.float_state + EPS)
    exponent = tl.load(ring.float_state + ALPHA) * tl.log2(tl.where(base > 0, base, 1.0))
    return tl.where(base > 0, tl.exp2(tl.minimum(tl.maximum(exponent, -MAX_LOG2_MASS), MAX_LOG2_MASS)), 0.0)


@triton.jit
def _set_leaves(ring: tl.tuple, slot: tl.tensor, mass: tl.tensor, valid: tl.tensor, KIND: tl.constexpr) -> None:
    leaf = size(ring, LEAVES_AT) + slot
    tl.store(ring.tree + leaf, mass, mask=valid)
    if KIND.has_min_tree:
        tl.store(ring.min_tree + leaf, mass, mask=valid)


@triton.jit
def checked_priorities(ring: tl.tuple, pointers: tl.tensor, valid: tl.tensor) -> tl.tuple:
    """Absolute values, with 0 for those that are not finite, and which are. Records the fault."""
    given = tl.abs(tl.load(pointers, mask=valid, other=0.0))
    finite = given < float("inf")
    if tl.min(finite.to(tl.int32)) == 0:
        tl.atomic_or(ring.header + FAULTS, BAD_PRIORITY, sem="relaxed")
    return tl.where(finite, given, 0.0), finite


@triton.jit
def record_largest(ring: tl.tuple, priorities: tl.tensor) -> None:
    # Floats that are not negative are ordered as their bits are.
    bits = tl.max(priorities).to(tl.float64).to(tl.int64, bitcast=True)
    tl.atomic_max((ring.float_state + LARGEST).to(tl.pointer_type(tl.int64)), bits, sem="relaxed")


@triton.jit
def _claim(ring: tl.tuple, slot: tl.tensor, index: tl.tensor) -> None:
    tl.atomic_max(ring.last_writer + slot, (index + 1).to(tl.int32), mask=slot >= 0, sem="relaxed")


@triton.jit
def _came_last(ring: tl.tuple, slot: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Whose claim stood. It is withdrawn: a loser sees the winner's stamp or 0, and never its own."""
    won = (slot >= 0) & (tl.atomic_or(ring.last_writer + slot, 0, mask=slot >= 0, sem="relaxed") == index + 1)
    tl.atomic_and(ring.last_writer + slot, 0, mask=won, sem="relaxed")
    return won


@kernel()
def set_priorities(
    ids: tl.tensor,
    priorities: tl.tensor,
    slots: tl.tensor,
    count: tl.int64,
    ring: tl.tuple,
    KIND: tl.constexpr,
    CLAIMS: tl.constexpr,
    SETTLES: tl.constexpr,
    REPAIRS: tl.constexpr,
) -> None:
    """Set the priority and mass of each of ids[count], and leave their slots in the scratch `slots`."""
    wait_for_previous_kernel()
    count = count.to(tl.int64)
    if CLAIMS:
        start = _first_index()
        while start < count:
            index = start + tl.arange(0, BLOCK)
            _, finite = checked_priorities(ring, priorities + index, index < count)
            slot = slot_of_id(ring, tl.load(ids + index, mask=index < count, other=-1), finite, KIND)
            tl.store(slots + index, slot, mask=index < count)
            _claim(ring, slot, index)
            start += _index_step()
        tl.debug_barrier()
    if SETTLES:
        start = _first_index()
        while start < count:
            index = start + tl.arange(0, BLOCK)
            slot = tl.load(slots + index, mask=index < count, other=-1)
            won = _came_last(ring, slot, index)
            priority = tl.abs(tl.load(priorities + index, mask=won, other=0.0))
            tl.store(ring.priorities + slot, priority, mask=won)
            mass = _mass(ring, priority)
            if KIND.has_horizon:
                mass = tl.where(is_drawable(ring, tl.load(ids + index, mask=won, other=-1), won, KIND), mass, 0.0)
            _set_leaves(ring, slot, mass, won, KIND)
            record_largest(ring, priority)
            start += _index_step()
    if REPAIRS:
        _repair_levels(ring, slots, count, 1, size(ring, DEPTH), KIND)


@kernel()
def refresh(
    slots: tl.tensor,
    count: tl.int64,
    newest: tl.int64,
    first_env: tl.int64,
    width: tl.int64,
    ring: tl.tuple,
    KIND: tl.constexpr,
    REPAIRS: tl.constexpr,
) -> None:
    """Recompute the masses of each env's `newest` rows, and of the rows that left it just before its tail.

    The `width` envs from `first_env` have count / width candidates each,
    all in distinct slots. Those that changed go into `slots`.
    """
    wait_for_previous_kernel()
    count, start = count.to(tl.int64), _first_index()
    while start < count:
        index = start + tl.arange(0, BLOCK)
        env, back, valid = first_env + index % width, index // width, index < count
        head, tail = cursor(ring, HEAD, env, valid), cursor(ring, TAIL, env, valid)
        t = tl.where(back < newest, head - back, tail - (back - newest)) - 1
        valid = valid & (t >= tl.where(back < newest, tail, tl.maximum(head - size(ring, ROWS), 0)))
        slot, live = slot_of(ring, env, t, KIND), drawable(ring, env, t, valid, KIND)
        mass = live.to(tl.float64)
        if KIND.prioritized:
            mass *= _mass(ring, tl.load(ring.priorities + slot, mask=live, other=0.0))
        changed = valid & (mass != tl.load(ring.tree + size(ring, LEAVES_AT) + slot, mask=valid, other=0.0))
        tl.store(slots + index, tl.where(changed, slot, -1), mask=index < count)
        tl.debug_barrier()
        _set_leaves(ring, slot, mass, changed, KIND)
        start += _index_step()
    if REPAIRS:
        _repair_levels(ring, slots, count, 1, size(ring, DEPTH), KIND)


@kernel()
def repair(
    slots: tl.tensor, count: tl.int64, lowest: tl.int64, stop: tl.int64, ring: tl.tuple, KIND: tl.constexpr
) -> None:
    """Heights [lowest, stop) above slots[count]. Several heights need a launch of one program."""
    wait_for_previous_kernel()
    _repair_levels(ring, slots, count.to(tl.int64), lowest, stop, KIND)


@kernel()
def keep_last(slots: tl.tensor, count: tl.int64, ring: tl.tuple, CLAIMS: tl.constexpr) -> None:
    """A launch with CLAIMS and one without turn all but the last duplicate in slots[count] into -1."""
    wait_for_previous_kernel()
    index = _first_index() + tl.arange(0, BLOCK)
    slot = tl.load(slots + index, mask=index < count, other=-1)
    if CLAIMS:
        _claim(ring, slot, index)
    else:
        lost = ~_came_last(ring, slot, index)
        tl.debug_barrier()
        tl.store(slots + index, -1, mask=lost & (index < count))
