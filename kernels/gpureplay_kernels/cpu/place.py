"""The write kernel: place incoming rows and frames, scatter them, and repair the tree."""

import math
from typing import Any

from ..layout import (
    ALWAYS,
    BAD_PRIORITY,
    COMPARED,
    CROSS,
    EVEN_ROWS,
    FAULTS,
    FIRST,
    FLOOR,
    FRAME_HEAD,
    FRAMES_SHORT,
    HEAD,
    JUMP,
    LARGEST,
    LIVE_SUM,
    NEXT_FRAMES,
    NEXT_MARK,
    OBS_FRAMES,
    STEP_SHIFT,
    TAIL,
    TERMINAL,
    WARNED_OF_SPARE,
)
from .copy import begin, column_of, end
from .native import (
    Option,
    call,
    float32s,
    float64s,
    helper,
    inlined,
    int32s,
    int64s,
    kernel,
    memcpy,
    most,
    same_bytes,
    uint8s,
    uint16s,
    zero,
)
from .records import ring_at, table_at
from .rows import cursor, slot_of
from .tree import refresh_masses


@inlined
def _flag(table: Any, index: int, truth_bits: int, row: int) -> Any:
    if index < 0:
        return False
    values, size = int64s(table.io_columns)[index], column_of(table, index).size
    if size == 1:
        return uint8s(values)[row] & truth_bits != 0
    if size == 2:
        return uint16s(values)[row] & truth_bits != 0
    return (int32s(values)[row] if size == 4 else int64s(values)[row]) & truth_bits != 0


@inlined
def _stored_frame(ring: Any, column: Any, env: int, position: int) -> int:
    return int(column.store + (position % ring.frame_length * ring.envs + env) * column.pitch)


@inlined
def _given_frame(ring: Any, index: int, row: int, frame: int) -> int:
    table = table_at(ring.table)
    offset = row * ring.stack + frame if ring.stacked else row
    return int(int64s(table.io_columns)[index] + offset * column_of(table, index).width)


@helper
def _repeats_newest(ring: Any, env: int, row: int) -> bool:
    """Whether the row's obs begins with the env's newest frames."""
    table, start = table_at(ring.table), cursor(ring, FRAME_HEAD)[env] - ring.overlap
    for index in range(table.count):
        column = column_of(table, index)
        for frame in range(ring.overlap if column.lane == OBS_FRAMES else 0):
            stored = _stored_frame(ring, column, env, start + frame)
            if not same_bytes(stored, _given_frame(ring, index, row, frame), column.width):
                return False
    return True


@helper
def _next_moves_on(ring: Any, env: int, row: int) -> bool:
    """Whether all but the last frame of the row's next_obs are the env's newest frames."""
    table, kept = table_at(ring.table), ring.stack - 1
    for index in range(table.count):
        column = column_of(table, index)
        for frame in range(kept if column.lane == NEXT_FRAMES and ring.stacked else 0):
            stored = _stored_frame(ring, column, env, cursor(ring, FRAME_HEAD)[env] - kept + frame)
            if not same_bytes(stored, _given_frame(ring, index, row, frame), column.width):
                return False
    return True


@helper
def _append_frames(ring: Any, env: int, row: int, lane: int, count: int) -> int:
    """Append the last `count` frames of the row's stack in `lane`, and return that stack's position."""
    table = table_at(ring.table)
    cursor(ring, FRAME_HEAD)[env] += count
    position: int = cursor(ring, FRAME_HEAD)[env] - ring.stack
    for index in range(table.count):
        column = column_of(table, index)
        for frame in range(ring.stack - count, ring.stack if column.lane == lane else 0):
            stored = _stored_frame(ring, column, env, position + frame)
            if ring.zero_padding and frame < ring.stack - 1:
                zero(stored, column.width)
            else:
                memcpy(stored, _given_frame(ring, index, row, frame), column.width)
    return position


@Option
def place_frames(ring_address: int, env: int, row: int, slot: int, mark: int) -> int:
    """Store the row's new frames. Returns its mark, which is a break if obs is not the last next_obs."""
    ring = ring_at(ring_address)
    stacks = int64s(ring.stacks + 16 * slot)
    follows = not mark & FIRST and _repeats_newest(ring, env, row)
    if not ring.has_next:
        stacks[0] = stacks[1] = _append_frames(ring, env, row, OBS_FRAMES, 1 if follows else ring.stack)
        return mark
    stacks[0] = _append_frames(ring, env, row, OBS_FRAMES, 0 if follows else ring.stack)
    stacks[1] = _append_frames(ring, env, row, NEXT_FRAMES, 1 if _next_moves_on(ring, env, row) else ring.stack)
    return mark if follows or mark & FIRST else FIRST | JUMP


@Option
def evict(ring_address: int, first_env: int, width: int) -> int:
    """Drop the rows whose first frame has been overwritten."""
    ring, lost = ring_at(ring_address), 0
    header, heads, tails = int64s(ring.header), cursor(ring, HEAD), cursor(ring, TAIL)
    for env in range(first_env, first_env + width):
        oldest_frame = cursor(ring, FRAME_HEAD)[env] - ring.frame_length
        while tails[env] < heads[env] and int64s(ring.stacks)[2 * slot_of(ring, env, tails[env])] < oldest_frame:
            tails[env] += 1
        lost += tails[env] - most(cursor(ring, FLOOR)[env], heads[env] - ring.rows)
    if 10 * lost >= width * ring.rows and not header[WARNED_OF_SPARE]:
        header[WARNED_OF_SPARE] = 1
        header[FAULTS] |= FRAMES_SHORT
    return 0


@inlined
def _prioritize(ring: Any, rows: int, priorities: int) -> None:
    slots, float_state = int64s(ring.scratch), float64s(ring.float_state)
    for row in range(rows):
        if slots[row] < 0:
            continue
        priority = abs(float32s(priorities)[row]) if priorities else float_state[LARGEST]
        if not math.isfinite(priority):
            int64s(ring.header)[FAULTS] |= BAD_PRIORITY
            priority = float_state[LARGEST]
        float32s(ring.priorities)[slots[row]] = priority
        float_state[LARGEST] = max(float_state[LARGEST], priority)


@Option
def update_tree(ring_address: int, steps: int, first_env: int, width: int, priorities: int) -> int:
    ring = ring_at(ring_address)
    if ring.prioritized:
        _prioritize(ring, steps * width, priorities)
    refresh_masses(ring, steps, first_env, width, 2 * ring.stack * steps)
    return 0


@kernel
def write(
    ring_address: int, steps: int, first_env: int, width: int, mask: int, priorities: int, ids: int, breaks: int
) -> Any:
    """One call, so that no signal handler runs between moving the cursors and copying the rows."""
    ring = ring_at(ring_address)
    table, rows = table_at(ring.table), steps * width
    thread = begin(table, rows, table.row_bytes)
    slots, heads, tails, marks = int64s(ring.scratch), cursor(ring, HEAD), cursor(ring, TAIL), cursor(ring, NEXT_MARK)
    stop = first_env + width
    for env in range(first_env, stop):
        head, mark, previous = heads[env], marks[env], -1
        for step in range(steps):
            row = step * width + env - first_env
            slots[row] = row_id = -1
            if not mask or uint8s(mask)[row]:
                slots[row] = slot = slot_of(ring, env, head)
                told = uint8s(breaks)[row] if breaks else 0
                if ring.compare and not mark & FIRST and not told & COMPARED:
                    mark = call(ring.compare, (ring_address, env, head, row, previous, mark))
                if told & FIRST and (told != FIRST | JUMP or not mark & FIRST):
                    mark = told
                mark |= told & COMPARED
                if ring.stack:
                    mark = call(ring.place_frames, (ring_address, env, row, slot, mark))
                terminated = _flag(table, ring.terminated, ring.terminated_bits, row)
                ended = terminated | _flag(table, ring.truncated, ring.truncated_bits, row)
                int64s(ring.marks)[slot] = mark | TERMINAL * terminated
                counts_on = (ring.boundary == CROSS) | ((ring.short_spans != ALWAYS) & (not ended))
                mark = ((mark >> STEP_SHIFT) + 1 << STEP_SHIFT) * counts_on | FIRST * ended
                row_id, head, previous = head * ring.envs + env, head + 1, row
            if ids:
                int64s(ids)[row] = row_id
        heads[env], tails[env], marks[env] = head, most(tails[env], head - ring.rows), mark
    if ring.stack:
        call(ring.evict, (ring_address, first_env, width))
    call(table.copy, (ring.table, ring.scratch, rows, 1))

    sums = cursor(ring, LIVE_SUM)
    live, before = sums[first_env - 1] if first_env else 0, sums[stop - 1]
    even = (heads[0] - tails[0]) * (width == ring.envs)
    for env in range(first_env, stop):
        live += heads[env] - tails[env]
        even = even if heads[env] - tails[env] == even else 0
        sums[env] = live
    for env in range(stop, ring.envs if live != before else stop):
        sums[env] += live - before
    int64s(ring.header)[EVEN_ROWS] = even

    if ring.has_tree:
        call(ring.update_tree, (ring_address, steps, first_env, width, priorities))
    end(table, thread)
    return int64s(ring.header)[FAULTS]
