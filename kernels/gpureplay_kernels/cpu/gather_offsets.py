"""The kernel that plans and copies the places of one list of offsets, for the entries that a read has left."""

from typing import Any

from ..layout import FIRST, HEAD, LAST_ROW, NEXT_FRAMES, NO_WINDOWS, OBS_FRAMES, TAIL
from .copy import begin, end
from .draw import ENVS, STEPS_AT, TIMES, entry_array
from .native import call, inlined, int64s, kernel, least, most, prefetch, quotient, remainder, uint8s
from .records import offsets_at, ring_at, table_at
from .rows import cursor, slot_of

PREFETCHED_LINES = 64  # of marks, which are on their way at any time


@inlined
def _wrapped(slot: int, first: int, lap: int) -> int:
    """For a slot less than a lap outside its env's, which begin at `first`."""
    return slot + (lap if slot < first else 0) - (lap if slot >= first + lap else 0)


@inlined
def _rows_beside(ring: Any, env: int, slot: int, direction: int, reach: int) -> int:
    """How many of the `reach` live rows on that side of a row are of its episode. FIRST parts a row from the last."""
    marks, first, stride = int64s(ring.marks), env * ring.env_stride, ring.time_stride
    lap, later = ring.rows * stride, slot + stride * (direction > 0)
    for count in range(reach):
        if marks[_wrapped(later + direction * count * stride, first, lap)] & FIRST:
            return count
    return reach


@inlined
def _plan_places(ring: Any, offsets: Any, valid: int, row: int, step: int, env: int, slot: int, reach: Any) -> None:
    """Inlined with a `step` of 1, these loops become vector code. `reach` has the least and most valid distance."""
    plan, rows = ring.scratch + 8 * offsets.plan_at, offsets.entries * offsets.count
    firsts, lasts, flags = int64s(plan + 8 * row), int64s(plan + 8 * (LAST_ROW * rows + row)), uint8s(valid + row)
    distances, count, zeros = int64s(offsets.distances), offsets.count, offsets.zeros
    first, lap, (low, high) = env * ring.env_stride, ring.rows * ring.time_stride, reach
    for k in range(count):
        nearest = least(most(distances[k], low), high)
        is_zero = (slot < 0) | ((zeros != 0) & (nearest != distances[k]))
        firsts[k * step] = lasts[k * step] = -1 if is_zero else _wrapped(slot + nearest, first, lap)
    for k in range(count):
        flags[k * step] = (slot >= 0) & (low <= distances[k]) & (distances[k] <= high)
    for k in range(count if offsets.framed else 0):
        for lane in range(OBS_FRAMES, NEXT_FRAMES + 1):
            position = int64s(ring.stacks)[2 * most(firsts[k * step], 0) + lane - OBS_FRAMES]
            frame = remainder(position, ring.frame_length) * ring.envs + env
            firsts[lane * rows + k * step] = frame if firsts[k * step] >= 0 else -1


@inlined
def _plan(ring: Any, offsets: Any, attributes: int) -> None:
    count, stride, valid = offsets.entries, ring.time_stride, attributes + offsets.valid_at
    envs, times = int64s(entry_array(ring, count, ENVS)), int64s(entry_array(ring, count, TIMES))
    skip = most(1, quotient(8, stride))  # rows whose marks share a cache line
    lines = least(quotient(offsets.back + offsets.ahead, skip) + 2, PREFETCHED_LINES) * (ring.boundary == NO_WINDOWS)
    early = quotient(PREFETCHED_LINES, most(lines, 1))
    for i in range(-early, count):
        if i + early < count:
            oldest = slot_of(ring, envs[i + early], most(times[i + early] - offsets.back, 0))
            for line in range(lines):
                prefetch(ring.marks + 8 * (oldest + line * skip * stride))
        if i < 0:
            continue
        env, t = envs[i], times[i]
        slot, back, ahead = slot_of(ring, env, t) if t >= 0 else -1, 0, int64s(attributes + STEPS_AT * count)[i] - 1
        if ring.boundary == NO_WINDOWS and t >= 0:
            back = _rows_beside(ring, env, slot, -1, least(offsets.back, t - cursor(ring, TAIL)[env]))
            ahead = _rows_beside(ring, env, slot, 1, least(offsets.ahead, cursor(ring, HEAD)[env] - 1 - t))
        reach = -back * stride, ahead * stride
        if offsets.time_major:
            _plan_places(ring, offsets, valid, i, count, env, slot, reach)
        else:
            _plan_places(ring, offsets, valid, i * offsets.count, 1, env, slot, reach)


@kernel
def gather_offsets(ring_address: int, offsets_address: int, attributes: int) -> None:
    """It copies the table's `io_columns`, and leaves its plan for the images."""
    ring, offsets = ring_at(ring_address), offsets_at(offsets_address)
    table, rows = table_at(ring.table), offsets.entries * offsets.count
    thread = begin(table, rows, most(offsets.row_bytes, 1))
    _plan(ring, offsets, attributes)
    if offsets.row_bytes:
        call(table.copy, (ring.table, ring.scratch + 8 * offsets.plan_at, rows, 0))
    end(table, thread)
