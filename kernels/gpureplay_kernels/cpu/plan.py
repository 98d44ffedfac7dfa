"""Plans the copy of the entries that a read has chosen. Its two kernels choose, plan and copy."""

from typing import Any

from ..contract import Read
from ..layout import (
    AMONG,
    BY_EPISODE,
    CROSS,
    FAULTS,
    FIRST,
    FIRST_ROW,
    GET,
    HEAD,
    INSIDE,
    LAST_ROW,
    NEXT_FRAMES,
    NO_WINDOWS,
    OBS_FRAMES,
    PAD,
    STEP_SHIFT,
    TERMINAL,
    Layout,
)
from .by_episode import choose_by_episode
from .copy import begin, column_of, end
from .draw import (
    DISCOUNTS_AT,
    ENVS,
    MASK_AT,
    STEPS_AT,
    TIMES,
    choose_among,
    choose_by_mass,
    choose_distinct,
    choose_given,
    choose_uniformly,
    entry_array,
)
from .native import (
    Option,
    call,
    float32s,
    inlined,
    int64s,
    kernel,
    prefetch,
    quotient,
    remainder,
    uint8s,
)
from .records import read_at, ring_at, table_at
from .rows import cursor, slot_of


@inlined
def _next_slot(ring: Any, env: int, slot: int) -> int:
    first = env * ring.env_stride
    return int(slot + ring.time_stride if slot < first + (ring.rows - 1) * ring.time_stride else first)


@inlined
def _plan_row(ring: Any, rows: int, row: int, env: int, first: int, last: int) -> None:
    plan = int64s(ring.scratch)
    plan[FIRST_ROW * rows + row], plan[LAST_ROW * rows + row] = first, last
    if ring.stack:
        stacks, length = int64s(ring.stacks), ring.frame_length
        plan[OBS_FRAMES * rows + row] = remainder(stacks[2 * first], length) * ring.envs + env if first >= 0 else -1
        plan[NEXT_FRAMES * rows + row] = remainder(stacks[2 * last + 1], length) * ring.envs + env if first >= 0 else -1


@inlined
def _discounted(ring: Any, scale: float, gamma: float, slot: int) -> float:
    """The scale of the step after the one in `slot`. Once it is 0 it stays so, whatever later steps hold."""
    scale *= gamma
    if ring.discount >= 0 and scale != 0:
        discount = column_of(table_at(ring.table), ring.discount)
        scale *= float32s(discount.store + slot * discount.pitch)[0]
    return scale


@inlined
def _sum_column(ring: Any, column: Any, returns: int, count: int, steps: Any, gamma: float) -> None:
    slots, envs = int64s(ring.scratch), int64s(entry_array(ring, count, ENVS))
    for i in range(count):
        for element in range(column.width // 4):
            slot, scale, total = slots[i], 1.0, 0.0
            for _ in range(steps[i]):
                if scale != 0:
                    total += scale * float32s(column.store + slot * column.pitch)[element]
                scale, slot = _discounted(ring, scale, gamma, slot), _next_slot(ring, envs[i], slot)
            float32s(returns + i * column.width)[element] = total


@Option
def plan_transitions(ring_address: int, read_address: int, gamma: float, attributes: int) -> int:
    """What discounts, later steps and frames add to the plan of single rows."""
    ring, read = ring_at(ring_address), read_at(read_address)
    count, n_step, discounted = read.entries, read.n_step, read.discounted
    table, marks, slots = table_at(ring.table), int64s(ring.marks), int64s(ring.scratch)
    envs, times = int64s(entry_array(ring, count, ENVS)), int64s(entry_array(ring, count, TIMES))
    steps = int64s(attributes + STEPS_AT * count)
    for i in range(count):
        if discounted:
            prefetch(ring.marks + 8 * slots[i])
        if ring.stack:
            prefetch(ring.stacks + 16 * slots[i])
    for i in range(count):
        last = slots[i]
        if n_step > 1 and last >= 0:
            for _ in range(min(n_step, cursor(ring, HEAD)[envs[i]] - times[i]) - 1):
                following = _next_slot(ring, envs[i], last)
                if marks[following] & FIRST:
                    break
                last = following
                steps[i] += 1
        _plan_row(ring, count, i, envs[i], slots[i], last)
    if not discounted:
        return 0
    for i in range(count):
        slot, scale = slots[i], 1.0
        for _ in range(steps[i]):
            scale, slot = _discounted(ring, scale, gamma, slot), _next_slot(ring, envs[i], slot)
        bootstraps = steps[i] and not marks[slots[LAST_ROW * count + i]] & TERMINAL
        float32s(attributes + DISCOUNTS_AT * count)[i] = scale if bootstraps else 0.0
    at = 0
    while n_step > 1 and int64s(ring.sums)[at] >= 0:
        index = int64s(ring.sums)[at]
        if int64s(table.io_columns)[index]:
            _sum_column(ring, column_of(table, index), int64s(table.io_columns)[index], count, steps, gamma)
            int64s(table.io_columns)[index] = 0  # The gather must not copy over the sums.
        at += 1
    return 0


@inlined
def _joined_steps(ring: Any, env: int, t: int, slot: int) -> int:
    """How many steps of a drawable window are real. Only a padded one can stop short."""
    if ring.boundary != PAD:
        return int(ring.length)
    marks, wrap = int64s(ring.marks), (env + 1) * ring.rows  # an env's slots are consecutive
    step, available = marks[slot] >> STEP_SHIFT, min(ring.length, cursor(ring, HEAD)[env] - t)
    for offset in range(1, available):
        if marks[slot + offset - (0 if slot + offset < wrap else ring.rows)] >> STEP_SHIFT != step + offset:
            return offset
    return int(available)


@inlined
def _plan_window(ring: Any, rows: int, row: int, row_step: int, slot: int, wrap: int, real: int, masks: int) -> None:
    """Inlined with a `row_step` of 1, these loops become vector stores."""
    firsts, lasts = int64s(ring.scratch + 8 * row), int64s(ring.scratch + 8 * (LAST_ROW * rows + row))
    mask, first, marks = uint8s(masks + row), uint8s(masks + rows + row), int64s(ring.marks)
    length, kept = ring.length, ring.rows
    for offset in range(length):
        at = slot + offset - (0 if slot + offset < wrap else kept)
        firsts[offset * row_step] = lasts[offset * row_step] = at if offset < real else -1
    for offset in range(length):
        mask[offset * row_step], first[offset * row_step] = offset < real, 0
    for offset in range(real if ring.boundary == CROSS else min(real, 1)):  # no other has an episode's start inside
        first[offset * row_step] = marks[firsts[offset * row_step]] & FIRST


@Option
def plan_windows(ring_address: int, read_address: int, gamma: float, attributes: int) -> int:
    ring, count, time_major = ring_at(ring_address), read_at(read_address).entries, read_at(read_address).time_major
    envs, times = int64s(entry_array(ring, count, ENVS)), int64s(entry_array(ring, count, TIMES))
    length, rows, masks = ring.length, count * ring.length, attributes + MASK_AT * count
    for i in range(count):
        for offset in range(0, 1 if ring.boundary == INSIDE else length + 7, 8):
            prefetch(ring.marks + 8 * (slot_of(ring, envs[i], times[i]) + offset))
    firsts, kept = int64s(ring.scratch), ring.rows
    for i in range(count):
        slot, wrap = slot_of(ring, envs[i], times[i]), (envs[i] + 1) * kept
        real = int64s(attributes + STEPS_AT * count)[i] = (
            _joined_steps(ring, envs[i], times[i], slot) if times[i] >= 0 else 0
        )
        if time_major:
            _plan_window(ring, rows, i, count, slot, wrap, real, masks)
        else:
            _plan_window(ring, rows, i * length, 1, slot, wrap, real, masks)
    for row in range(rows if ring.stack else 0):
        _plan_row(ring, rows, row, quotient(firsts[row], kept), firsts[row], firsts[row])
    return 0


@inlined
def _plan(ring_address: int, read_address: int, gamma: float, attributes: int) -> None:
    ring, read = ring_at(ring_address), read_at(read_address)
    count, slots = read.entries, int64s(ring.scratch)
    envs, times = int64s(entry_array(ring, count, ENVS)), int64s(entry_array(ring, count, TIMES))
    steps, mask = int64s(attributes + STEPS_AT * count), uint8s(attributes + MASK_AT * count)
    kept, env_stride, time_stride, head = ring.rows, ring.env_stride, ring.time_stride, cursor(ring, HEAD)[0]
    lap = head - remainder(head, kept)  # rows within a lap of this need no division
    for i in range(count * (ring.boundary == NO_WINDOWS)):
        t = times[i]
        phase = t - lap + (kept & ((t - lap) >> 63))  # t % kept, as in slot_of: adds `kept` to a negative offset
        if not 0 <= phase < kept:
            phase = remainder(t, kept)
        slots[i] = slots[LAST_ROW * count + i] = envs[i] * env_stride + phase * time_stride if t >= 0 else -1
        steps[i] = mask[i] = t >= 0
    if read.plan:
        call(read.plan, (ring_address, read_address, gamma, attributes))


def options_of(layout: Layout, read: Read) -> dict[str, int]:
    """For a READ record."""
    choose = choose_by_mass if layout.has_tree else choose_distinct if read.distinct else choose_uniformly
    choose = {GET: choose_given, AMONG: choose_among, BY_EPISODE: choose_by_episode}.get(read.mode, choose)
    plan = plan_transitions if read.discounted or layout.frames else None
    plan = plan if layout.boundary == NO_WINDOWS else plan_windows
    return {"choose": choose.address, "plan": plan.address if plan else 0}


@kernel
def read_rows(
    ring_address: int, read_address: int, ids: int, id_count: int, gamma: float, beta: float, attributes: int
) -> Any:
    ring, read = ring_at(ring_address), read_at(read_address)
    table, header, rows = table_at(ring.table), int64s(ring.header), read.entries * ring.length
    thread = begin(table, rows, read.row_bytes)
    fault = call(read.choose, (ring_address, read_address, ids, id_count, beta, attributes))
    header[FAULTS] |= fault
    if not fault:
        _plan(ring_address, read_address, gamma, attributes)
        call(table.copy, (ring.table, ring.scratch, rows, 0))
    end(table, thread)
    return header[FAULTS]


@kernel
def overwrite(ring_address: int, read_address: int, ids: int, attributes: int, start: int, steps: int) -> None:
    """Scatter over `steps` steps of what a GET would read, in order and on one thread: the last duplicate wins."""
    ring, read = ring_at(ring_address), read_at(read_address)
    call(read.choose, (ring_address, read_address, ids, read.entries, 0.0, attributes))
    _plan(ring_address, read_address, 0.0, attributes)
    slots = int64s(ring.scratch)
    for row in range(read.entries * steps if steps < ring.length else 0):
        slots[row] = slots[quotient(row, steps) * ring.length + start + remainder(row, steps)]
    call(table_at(ring.table).copy, (ring.table, ring.scratch, read.entries * steps, 1))
