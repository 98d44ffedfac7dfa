"""Where a row is, and whether it can be drawn."""

from typing import Any

from ..layout import ALWAYS, ENDED, HEAD, NEXT_MARK, NO_WINDOWS, STEP_SHIFT, TAIL, TERMINAL, TERMINATED
from .native import helper, inlined, int64s, kernel, least, most, quotient, remainder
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
def is_live(ring: Any, env: int, t: int) -> bool:
    return bool(cursor(ring, TAIL)[env] <= t < cursor(ring, HEAD)[env])


@inlined
def _has_its_span(ring: Any, env: int, t: int) -> bool:
    """Whether a live row is on the stride, and its span is whole or, with ENDED, its episode is over."""
    head, step, rest = cursor(ring, HEAD)[env], step_of(ring, env, t), ring.span - 1
    if ring.stride > 1 and remainder(step, ring.stride):
        return False
    if ring.short_spans == ENDED:  # whole, or the row to come is not of this episode
        return bool(t + rest < head or cursor(ring, NEXT_MARK)[env] >> STEP_SHIFT != step + head - t)
    return bool(t + rest < head and step_of(ring, env, t + rest) == step + rest)


@helper
def _terminates(ring: Any, env: int, t: int) -> bool:
    """Whether the last joined row of a live row's span is terminal. That is most often the env's newest row."""
    step, inside, outside = step_of(ring, env, t), 0, least(ring.span, cursor(ring, HEAD)[env] - t)
    probe = outside - 1
    while outside - inside > 1:
        if step_of(ring, env, t + probe) == step + probe:
            inside = probe
        else:
            outside = probe
        probe = (inside + outside) >> 1
    return bool(int64s(ring.marks)[slot_of(ring, env, t + inside)] & TERMINAL)


@inlined
def readable(ring: Any, env: int, t: int) -> bool:
    """Whether a GET finds it: any live row, or a drawable window."""
    return is_live(ring, env, t) and (ring.boundary == NO_WINDOWS or _has_its_span(ring, env, t))


@inlined
def drawable(ring: Any, env: int, t: int) -> bool:
    if not is_live(ring, env, t):
        return False
    if ring.short_spans == ALWAYS or _has_its_span(ring, env, t):
        return True
    return bool(ring.short_spans == TERMINATED and _terminates(ring, env, t))


@inlined
def settled(ring: Any, env: int) -> int:
    """Rows from this t on are not drawable yet, and later writes do not change whether the live ones before it are."""
    head, waiting = cursor(ring, HEAD)[env], ring.span - 1
    if ring.short_spans == ENDED:
        waiting = least(waiting, cursor(ring, NEXT_MARK)[env] >> STEP_SHIFT)
    elif ring.short_spans == TERMINATED:  # A break settles nothing, since it may be taken back.
        newest = int64s(ring.marks)[slot_of(ring, env, head - 1)]
        waiting = 0 if newest & TERMINAL else least(waiting, (newest >> STEP_SHIFT) + 1)
    return int(most(head - waiting, cursor(ring, TAIL)[env]))


@inlined
def split_id(ring: Any, row_id: int) -> tuple[int, int]:
    """Its env and t. A negative id gets a t that is never live."""
    if row_id < 0 or ring.envs == 1:
        return 0, row_id
    return remainder(row_id, ring.envs), quotient(row_id, ring.envs)


@inlined
def slot_of_id(ring: Any, row_id: int) -> int:
    env, t = split_id(ring, row_id)
    return slot_of(ring, env, t) if readable(ring, env, t) else -1


@inlined
def is_drawable(ring: Any, row_id: int) -> bool:
    env, t = split_id(ring, row_id)
    return drawable(ring, env, t)


@kernel
def find(ring_address: int, ids: int, slots: int, count: int, only_drawable: int) -> None:
    ring = ring_at(ring_address)
    for i in range(count):
        waits = only_drawable and ring.has_horizon and not is_drawable(ring, int64s(ids)[i])
        int64s(slots)[i] = -1 if waits else slot_of_id(ring, int64s(ids)[i])
