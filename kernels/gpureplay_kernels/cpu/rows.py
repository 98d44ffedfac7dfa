"""Where a row is, and whether it can be drawn."""

from typing import Any

from ..layout import HEAD, NEXT_MARK, NO_WINDOWS, PAD, STEP_SHIFT, TAIL
from .native import inlined, int64s, kernel, least, most, quotient, remainder
from .records import ring_at


@inlined
def cursor(ring: Any, word: int) -> Any:
    """One word of every env's cursors."""
    return int64s(ring.cursors + 8 * word * ring.envs)


@inlined
def slot_of(ring: Any, env: int, t: int) -> Any:
    """A slot of the env even for a negative t."""
    return env * ring.env_stride + remainder(t, ring.rows) * ring.time_stride


@inlined
def step_of(ring: Any, env: int, t: int) -> int:
    return int(int64s(ring.marks)[slot_of(ring, env, t)] >> STEP_SHIFT)


@inlined
def drawable(ring: Any, env: int, t: int) -> bool:
    head = cursor(ring, HEAD)[env]
    if not cursor(ring, TAIL)[env] <= t < head:
        return False
    if ring.boundary == NO_WINDOWS:
        return True
    step, rest = step_of(ring, env, t), ring.length - 1
    if ring.stride > 1 and remainder(step, ring.stride):
        return False
    if ring.boundary == PAD:  # whole, or the row to come is not of this episode
        return bool(t + rest < head or cursor(ring, NEXT_MARK)[env] >> STEP_SHIFT != step + head - t)
    return bool(t + rest < head and step_of(ring, env, t + rest) == step + rest)


@inlined
def settled(ring: Any, env: int) -> int:
    """Rows from this t on are not drawable yet, and later writes do not change whether the live ones before it are."""
    waiting = ring.length - 1
    if ring.boundary == PAD:
        waiting = least(waiting, cursor(ring, NEXT_MARK)[env] >> STEP_SHIFT)
    return int(most(cursor(ring, HEAD)[env] - waiting, cursor(ring, TAIL)[env]))


@inlined
def split_id(ring: Any, row_id: int) -> tuple[int, int]:
    """Its env and t. A negative id gets a t that is never live."""
    if row_id < 0 or ring.envs == 1:
        return 0, row_id
    return remainder(row_id, ring.envs), quotient(row_id, ring.envs)


@inlined
def slot_of_id(ring: Any, row_id: int) -> int:
    env, t = split_id(ring, row_id)
    return slot_of(ring, env, t) if drawable(ring, env, t) else -1


@kernel
def find(ring_address: int, ids: int, slots: int, count: int) -> None:
    ring = ring_at(ring_address)
    for i in range(count):
        int64s(slots)[i] = slot_of_id(ring, int64s(ids)[i])
