"""The tree of masses: search, and repair. A group of siblings is one cache line."""

import math
from typing import Any

import numpy as np

from ..layout import ALPHA, BAD_PRIORITY, EPS, FAULTS, HEAD, LARGEST, MAX_LOG2_MASS, TAIL
from .native import float32s, float64s, helper, inlined, int64s, kernel, prefetch
from .records import ring_at
from .rows import cursor, drawable, is_drawable, slot_of, slot_of_id

FAN_BITS = 3
FAN = 1 << FAN_BITS
MOST_PENDING = 1 << 16  # changed leaves that await repair, which bounds the scratch of a rebuild


@inlined
def _level_size(ring: Any, height: int) -> int:
    return int((((ring.envs * ring.rows - 1) >> (FAN_BITS * (height + 1))) + 1) << FAN_BITS)


@inlined
def group_sum(group: Any) -> float:
    return float(((group[0] + group[1]) + (group[2] + group[3])) + ((group[4] + group[5]) + (group[6] + group[7])))


@inlined
def group_least(group: Any) -> float:
    least = math.inf
    for child in range(FAN):
        least = min(least, group[child] if group[child] > 0 else math.inf)
    return least if least < math.inf else 0.0


@inlined
def _skip(mass: float, target: float) -> tuple[int, float]:
    """1 and what is left of `target` if it lies beyond `mass`, else 0 and `target`.

    It compares bits, in which a negative rest is the larger: comparing floats would compile to a branch,
    mispredicted half the time.
    """
    rest = np.float64(target - mass).view(np.uint64)
    kept = np.uint64(min(rest, np.float64(target).view(np.uint64)))
    return 1 - int(rest >> np.uint64(63) != 0), float(kept.view(np.float64))


@helper
def search(ring: Any, targets: Any, nodes: Any, count: int) -> None:
    """Set nodes[i] to the slot whose mass covers targets[i].

    The whole batch descends a level at a time, so that its cache misses overlap.
    """
    for i in range(count):
        nodes[i] = 0
    level = ring.tree
    for height in range(ring.depth - 1, -1, -1):
        below = level + 8 * _level_size(ring, height)
        for i in range(count):
            group, target = float64s(level + 8 * FAN * nodes[i]), targets[i]
            half, target = _skip((group[0] + group[1]) + (group[2] + group[3]), target)
            quarter, target = _skip(group[4 * half] + group[4 * half + 1], target)
            eighth, targets[i] = _skip(group[4 * half + 2 * quarter], target)
            child = 4 * half + 2 * quarter + eighth
            while group[child] == 0 and child:  # rounding carried the target past the group's last mass
                child -= 1
                targets[i] = math.inf
            nodes[i] = nodes[i] * FAN + child
            if height:
                prefetch(below + 8 * FAN * nodes[i])
        level = below


@helper
def _repair(ring: Any, nodes: Any, count: int) -> None:
    """Recompute the ancestors of the leaves `nodes` from their children, so that sums never drift."""
    level = ring.leaves_at
    for height in range(1, ring.depth):
        above = level - _level_size(ring, height)
        kept, previous, parents = 0, -1, _level_size(ring, height - 1) >> FAN_BITS
        whole = parents <= count  # near the top there are fewer nodes than changes
        for i in range(parents if whole else count):
            parent = i if whole else nodes[i] >> FAN_BITS
            if parent == previous:
                continue
            children = 8 * (level + parent * FAN)
            float64s(ring.tree)[above + parent] = group_sum(float64s(ring.tree + children))
            if ring.has_min_tree:
                float64s(ring.min_tree)[above + parent] = group_least(float64s(ring.min_tree + children))
            nodes[kept] = previous = parent
            kept += 1
        level, count = above, kept


@inlined
def _mass(ring: Any, priority: float) -> float:
    float_state = float64s(ring.float_state)
    base = priority + float_state[EPS]
    if base == 0:
        return 0.0
    return float(min(max(math.pow(base, float_state[ALPHA]), 2.0**-MAX_LOG2_MASS), 2.0**MAX_LOG2_MASS))


@inlined
def _set_leaf(ring: Any, slot: int, mass: float) -> None:
    float64s(ring.tree)[ring.leaves_at + slot] = mass
    if ring.has_min_tree:
        float64s(ring.min_tree)[ring.leaves_at + slot] = mass


@inlined
def _change_leaf(ring: Any, slot: int, mass: float, pending: int) -> int:
    """Set a leaf, add it to the `pending` ones in scratch, and return how many there are now."""
    if pending == MOST_PENDING:
        _repair(ring, int64s(ring.scratch), pending)
        pending = 0
    _set_leaf(ring, slot, mass)
    int64s(ring.scratch)[pending] = slot
    return pending + 1


@helper
def refresh_masses(ring: Any, steps: int, first_env: int, width: int, left: int) -> None:
    """Revisit the new rows, the spans that reach them, and up to `left` rows that have left each env."""
    count: Any = np.int64(0)  # a literal 0 would compile the helpers twice
    leaves = float64s(ring.tree + 8 * ring.leaves_at)
    for env in range(first_env, first_env + width):
        head, tail = cursor(ring, HEAD)[env], cursor(ring, TAIL)[env]
        for t in range(max(0, head - ring.rows, tail - left), tail):
            slot = slot_of(ring, env, t)
            if leaves[slot]:
                count = _change_leaf(ring, slot, 0.0, count)
        for t in range(max(tail, head - steps - ring.span + 1), head):
            slot = slot_of(ring, env, t)
            if t < head - steps and leaves[slot]:  # A drawable row stays so while it is live.
                continue
            mass = 1.0 if drawable(ring, env, t) else 0.0
            if mass and ring.prioritized:
                mass = _mass(ring, float32s(ring.priorities)[slot])
            if mass != leaves[slot]:
                count = _change_leaf(ring, slot, mass, count)
    _repair(ring, int64s(ring.scratch), count)


@kernel
def refresh(ring_address: int, steps: int, first_env: int, width: int, left: int) -> None:
    refresh_masses(ring_at(ring_address), steps, first_env, width, left)


@kernel
def set_priorities(ring_address: int, ids: int, priorities: int, count: int) -> int:
    ring = ring_at(ring_address)
    header, float_state, stored = int64s(ring.header), float64s(ring.float_state), float32s(ring.priorities)
    slots, given, found = int64s(ring.scratch), float32s(priorities), 0
    for i in range(count):
        slots[i] = slot = slot_of_id(ring, int64s(ids)[i])
        prefetch(ring.tree + 8 * (ring.leaves_at + slot))
        prefetch(ring.priorities + 4 * slot)
    for i in range(count):
        priority, slot = abs(given[i]), slots[i]
        if not math.isfinite(priority):
            header[FAULTS] |= BAD_PRIORITY
        elif slot >= 0:
            stored[slot] = priority
            waits = ring.has_horizon and not is_drawable(ring, int64s(ids)[i])
            _set_leaf(ring, slot, 0.0 if waits else _mass(ring, priority))
            slots[found] = slot
            found += 1
    largest = float_state[LARGEST]
    for i in range(found):  # by now each slot holds its last duplicate
        largest = max(largest, stored[slots[i]])
    float_state[LARGEST] = largest
    _repair(ring, slots, found)
    return int(header[FAULTS])
