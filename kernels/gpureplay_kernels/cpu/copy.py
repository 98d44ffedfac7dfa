"""Scatter and gather: copy every column of a call by its plan, a cache-sized group of rows at a time."""

from typing import Any

import numpy as np

from ..layout import FIRST_ROW, FLOAT32, LOOKUP, OBS_FRAMES, SIGNED, VERBATIM
from .native import (
    acquire_gil,
    atomic_add,
    atomic_load,
    atomic_swap,
    float32s,
    float64s,
    helper,
    inlined,
    int32s,
    int64s,
    kernel,
    memcpy,
    prefetch,
    release_gil,
    uint8s,
    uint16s,
    zero,
)
from .records import COLUMN_BYTES, JOB_OPEN, JOB_UNCLAIMED, JOB_UNFINISHED, column_at, table_at

GROUP_BYTES = 8192  # with the next group prefetched and the outputs, this stays in L1
SHARE_BYTES = 65536  # what a thread claims at a time
# Giving up the GIL can cost a whole switch interval to get it back, so small calls keep it.
GIL_FREE_BYTES = 262144


@inlined
def move(target: int, source: int, size: int) -> None:
    """memcpy, without a call for short runs: two fixed-size copies that overlap cover a range of sizes."""
    if size > 512:
        memcpy(target, source, size)
    elif size >= 32:
        for offset in range(0, size - 32, 32):
            memcpy(target + offset, source + offset, 32)
        memcpy(target + size - 32, source + size - 32, 32)
    elif size >= 16:
        memcpy(target, source, 16)
        memcpy(target + size - 16, source + size - 16, 16)
    elif size >= 8:
        memcpy(target, source, 8)
        memcpy(target + size - 8, source + size - 8, 8)
    elif size >= 4:
        memcpy(target, source, 4)
        memcpy(target + size - 4, source + size - 4, 4)
    elif size >= 2:
        memcpy(target, source, 2)
        memcpy(target + size - 2, source + size - 2, 2)
    elif size:
        memcpy(target, source, 1)


@inlined
def column_of(table: Any, index: int) -> Any:
    return column_at(table.columns + index * COLUMN_BYTES)


@helper
def _decode(column: Any, target: int, source: int) -> None:
    size, out_size, lookup, count = column.size, column.out_size, column.lookup, column.width // column.size
    if column.decode == LOOKUP:
        for i in range(count):
            code = uint8s(source)[i] if size == 1 else uint16s(source)[i]
            move(target + i * out_size, lookup + code * out_size, out_size)
    elif column.decode == FLOAT32:
        for i in range(count):
            float64s(target)[i] = float32s(source)[i]
    else:
        kept_bits = -1 if column.decode == SIGNED else 0xFFFFFFFF
        for i in range(count):
            int64s(target)[i] = int32s(source)[i] & kept_bits


@inlined
def _gather_column(table: Any, column: Any, dense: int, start: int, stop: int) -> None:
    slots = int64s(table.plan + 8 * column.lane * table.rows)
    store, pitch, width, out_width, pieces = (column.store, column.pitch, column.width, column.out_width, column.pieces)
    if pieces == 1 and column.decode == VERBATIM:
        for row in range(start, stop):
            if slots[row] < 0:
                zero(dense + row * width, width)
            else:
                move(dense + row * width, store + slots[row] * pitch, width)
        return
    for row in range(start, stop):
        for piece in range(pieces):
            target = dense + (piece * table.rows + row if column.piece_major else row * pieces + piece) * out_width
            if slots[row] < 0:
                zero(target, out_width)
                continue
            if column.lane >= OBS_FRAMES:
                slot = slots[row] + piece * table.frame_step
                source = store + (slot if slot < table.frame_slots else slot - table.frame_slots) * pitch
            else:
                source = store + slots[row] * pitch + piece * width
            if column.decode == VERBATIM:
                memcpy(target, source, width)
            else:
                _decode(column, target, source)


@inlined
def _scatter_column(table: Any, column: Any, dense: int, start: int, stop: int) -> None:
    slots = int64s(table.plan + 8 * FIRST_ROW * table.rows)
    store, pitch, width = column.store, column.pitch, column.width * column.pieces
    for row in range(start, stop):
        if slots[row] >= 0:
            move(store + slots[row] * pitch, dense + row * width, width)


@inlined
def _prefetch_records(table: Any, start: int, stop: int) -> None:
    record, size = table.record, table.record_bytes
    slots, lasts = int64s(table.plan), int64s(table.plan + 8 * table.rows)
    both = table.record_lanes > 1 and not table.inward
    for row in range(start, stop):
        at = record + slots[row] * size
        for line in range(at & -64, at + size, 64):
            prefetch(line)
        if both and lasts[row] != slots[row]:
            at = record + lasts[row] * size
            for line in range(at & -64, at + size, 64):
                prefetch(line)


@helper
def _copy_rows(table: Any, start: Any, stop: int) -> None:
    group = max(1, min(64, GROUP_BYTES // table.row_bytes))
    _prefetch_records(table, start, min(start + group, stop))
    for low in range(start, stop, group):
        high = min(low + group, stop)
        _prefetch_records(table, high, min(high + group, stop))
        for index in range(table.count):
            column, dense = column_of(table, index), int64s(table.dense)[index]
            if not dense:
                continue
            if not table.inward:
                _gather_column(table, column, dense, low, high)
            elif column.lane < OBS_FRAMES:
                _scatter_column(table, column, dense, low, high)


@inlined
def _share_rows(table: Any) -> int:
    return int(max(1, SHARE_BYTES // table.row_bytes))


@helper
def _copy_shares(table: Any) -> None:
    """Claim and copy shares until none is left. The caller of `copy` waits for every claimed share."""
    left = atomic_add(table.job + JOB_UNCLAIMED, -1)
    while left > 0:
        share = _share_rows(table)
        stop = table.rows - (left - 1) * share
        _copy_rows(table, max(0, stop - share), stop)
        atomic_add(table.job + JOB_UNFINISHED, -1)
        left = atomic_add(table.job + JOB_UNCLAIMED, -1)


@helper
def begin(table: Any, rows: int) -> int:
    """Start a call on `rows` rows. A large one lets other threads run, and help."""
    if rows * table.row_bytes < GIL_FREE_BYTES:
        return 0
    atomic_swap(table.job + JOB_OPEN, 1)
    return int(release_gil())


@helper
def end(table: Any, thread: int) -> None:
    if thread:
        atomic_swap(table.job + JOB_OPEN, 0)
        acquire_gil(thread)


@helper
def _copy(table: Any) -> None:
    rows = table.rows
    if not atomic_load(table.job + JOB_OPEN):
        _copy_rows(table, np.int64(0), rows)  # a literal 0 would compile a second copy
        return
    shares = (rows - 1) // _share_rows(table) + 1
    atomic_swap(table.job + JOB_UNFINISHED, shares)
    atomic_swap(table.job + JOB_UNCLAIMED, shares)
    _copy_shares(table)
    atomic_swap(table.job + JOB_OPEN, 0)
    while atomic_load(table.job + JOB_UNFINISHED):
        pass


@inlined
def copy(table: Any, plan: int, rows: int, inward: bool) -> None:
    table.plan, table.rows, table.inward = plan, rows, inward
    _copy(table)


@kernel
def transfer(table_address: int, slots: int, rows: int, inward: bool) -> None:
    table = table_at(table_address)
    thread = begin(table, rows)
    copy(table, slots, rows, inward)
    end(table, thread)


@kernel
def assist(table_address: int) -> None:
    """Help with the table's copy, if one is under way. Nobody waits for a helper that comes late."""
    table = table_at(table_address)
    thread = release_gil()
    while atomic_load(table.job + JOB_OPEN):
        if atomic_load(table.job + JOB_UNCLAIMED) > 0:
            _copy_shares(table)
            break
    acquire_gil(thread)
