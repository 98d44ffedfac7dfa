"""The kernel that plans and copies the places of one list of offsets, for the entries that a read has left."""

from typing import Any

from ..layout import FIRST, HEAD, LAST_ROW, NEXT_FRAMES, NO_WINDOWS, OBS_FRAMES, TAIL
from .copy import begin, end
from .draw import ENVS, STEPS_AT, TIMES, entry_array
from .native import call, inlined, int64s, kernel, least, most, prefetch, quotient, remainder, uint8s
from .records import offsets_at, ring_at, table_at
from .rows import cursor, slot_of

PREFETCHED_LINES = 64  # of marks, which are on their way at any time
MARKS_AT_ONCE = 8  # that one branch passes over


@inlined
def _wrapped(slot: int, first: int, lap: int) -> int:
    """For a slot less than a lap outside its env's, which begin at `first`."""
    return slot + (lap if slot < first else 0) - (lap if slot >= first + lap else 0)


@inlined
def _rows_beside(ring: Any, env: int, slot: int, direction: int, reach: int) -> int:
    """How many of the `reach` live rows on that side of a row are of its episode. FIRST parts a row from the last."""
    marks, first, stride = int64s(ring.marks), env * ring.env_stride, ring.time_stride
    lap, later, count = ring.rows * stride, slot + stride * (direction > 0), 0
    while count + MARKS_AT_ONCE <= reach:
        lowest, bits = later + (count if direction > 0 else 1 - count - MARKS_AT_ONCE) * stride, 0
        if lowest < first or lowest + (MARKS_AT_ONCE - 1) * stride >= first + lap:
            break
        for at in range(MARKS_AT_ONCE):
            bits |= marks[lowest + at * stride]
        if bits & FIRST:
            break
        count += MARKS_AT_ONCE
    while count < reach and not marks[_wrapped(later + direction * count * stride, first, lap)] & FIRST:
        count += 1
    return count


@inlined
def _plan_places(ring: Any, offsets: Any, valid: int, row: int, step: int, env: int, slot: int, reach: Any) -> None:
    """Inlined with a `step` of 1, these loops become vector code. `reach` has the least and most valid distance."""
    plan, rows = ring.scratch + 8 * offsets.plan_at, offsets.entries * offsets.count
    firsts, lasts, flags = int64s(plan + 8 * row), int64s(plan + 8 * (LAST_ROW * rows + row)), uint8s(valid + row)
    distances, count, zeros = int64s(offsets.distances), offsets.count, offsets.zeros
    first, lap, (low, high) = env * ring.env_stride, ring.rows * ring.time_stride, reach
    is_whole = slot >= 0 and -low >= offsets.back * ring.time_stride and high >= offsets.ahead * ring.time_stride
    if is_whole and first <= slot + low and slot + high < first + lap:  # Most are neither padded nor wrapped.
        for k in range(count):
            firsts[k * step] = lasts[k * step] = slot + distances[k]
        for k in range(count):
            flags[k * step] = 1
    else:
        for k in range(count):
            nearest = least(most(distances[k], low), high)
            is_valid = flags[k * step] = (slot >= 0) & (nearest == distances[k])
            is_filled = is_valid | ((slot >= 0) & (zeros == 0))
            firsts[k * step] = lasts[k * step] = _wrapped(slot + nearest, first, lap) if is_filled else -1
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
        unpack, table.unpack = table.unpack, offsets.unpack
        call(table.copy, (ring.table, ring.scratch + 8 * offsets.plan_at, rows, 0))
        table.unpack = unpack
    end(table, thread)
