"""Scatter and gather: copy every column of a call by its plan, a cache-sized share of the rows at a time."""

from typing import Any

from ..layout import FLOAT32, LAST_ROW, LOOKUP, OBS_FRAMES, SIGNED
from .generated import OUTPUT_AHEAD_BYTES
from .native import (
    Option,
    acquire_gil,
    atomic_add,
    atomic_load,
    atomic_swap,
    call,
    call_record_copy,
    float32s,
    float64s,
    helper,
    inlined,
    int32s,
    int64s,
    kernel,
    least,
    memcpy,
    most,
    prefetch,
    quotient,
    release_gil,
    stream_line,
    uint8s,
    uint16s,
    zero,
)
from .records import COLUMN_BYTES, JOB_OPEN, JOB_UNCLAIMED, JOB_UNFINISHED, column_at, table_at

# Giving up the GIL can cost a whole switch interval to get it back, so small calls keep it.
GIL_FREE_BYTES = 262144
SHARE_BYTES = 131072  # what a thread copies at a time; it stays in L2
# An output this large would not stay in cache, so its long pieces bypass it, which saves reading each line
# before it is written. The atomic that ends each share also orders such stores.
STREAMING_BYTES, STREAMING_PIECE_BYTES = 1 << 23, 2048


@inlined
def column_of(table: Any, index: int) -> Any:
    return column_at(table.columns + index * COLUMN_BYTES)


@inlined
def look_up(target: int, source: int, count: int, lookup: int, size: int, out_size: int) -> None:
    """Elements of one or two bytes, as what the table `lookup` has for each."""
    for i in range(count):
        code = uint8s(source)[i] if size == 1 else uint16s(source)[i]
        if out_size == 4:
            int32s(target)[i] = int32s(lookup)[code]
        elif out_size == 8:
            int64s(target)[i] = int64s(lookup)[code]
        elif out_size == 2:
            uint16s(target)[i] = uint16s(lookup)[code]
        else:
            memcpy(target + i * out_size, lookup + code * out_size, out_size)


@inlined
def decode_piece(column: Any, target: int, source: int) -> None:
    count = quotient(column.width, column.size)
    if column.decode == LOOKUP:
        look_up(target, source, count, column.lookup, column.size, column.out_size)
    elif column.decode == FLOAT32:
        for i in range(count):
            float64s(target)[i] = float32s(source)[i]
    else:
        kept_bits = -1 if column.decode == SIGNED else 0xFFFFFFFF
        for i in range(count):
            int64s(target)[i] = int32s(source)[i] & kept_bits


@inlined
def stored_piece(table: Any, column: Any, slot: int, piece: int) -> Any:
    """A stack's frames stride over the envs, and wrap."""
    if column.lane < OBS_FRAMES:
        return column.store + slot * column.pitch + piece * column.width
    slot += piece * table.frame_step
    return column.store + (slot if slot < table.frame_slots else slot - table.frame_slots) * column.pitch


@inlined
def _move_piece(target: int, source: int, size: int, upcoming: int, streaming: bool) -> None:
    """Copy a line at a time while fetching the piece at `upcoming`, which the hardware cannot foresee."""
    if size < 128:
        prefetch(upcoming)
        memcpy(target, source, size)
        return
    start = -target & 63
    stop = size - (size - start & 63)
    for offset in range(start, stop, 64):
        prefetch(upcoming + offset)
        if streaming:
            stream_line(target + offset, source + offset)
        else:
            prefetch(target + offset + OUTPUT_AHEAD_BYTES)
            memcpy(target + offset, source + offset, 64)
    memcpy(target, source, start)
    memcpy(target + stop, source + stop, size - stop)


@inlined
def _output_piece(table: Any, column: Any, io_columns: int, row: int, piece: int) -> Any:
    place = piece * table.rows + row if column.piece_major else row * column.pieces + piece
    return io_columns + place * column.out_width


@Option
def gather_column(table_address: int, index: int, start: int, stop: int) -> int:
    table = table_at(table_address)
    column, io_columns = column_of(table, index), int64s(table.io_columns)[index]
    slots, pieces, out_width = int64s(table.plan + 8 * column.lane * table.rows), column.pieces, column.out_width
    streaming = table.streaming and out_width >= STREAMING_PIECE_BYTES
    for row in range(start, stop):
        for piece in range(pieces):
            upcoming = stored_piece(table, column, slots[least(row + 1, table.rows - 1)], piece)
            target = _output_piece(table, column, io_columns, row, piece)
            if slots[row] < 0:
                zero(target, out_width)
            else:
                _move_piece(target, stored_piece(table, column, slots[row], piece), out_width, upcoming, streaming)
    return 0


@Option
def decode_column(table_address: int, index: int, start: int, stop: int) -> int:
    table = table_at(table_address)
    column, io_columns = column_of(table, index), int64s(table.io_columns)[index]
    slots = int64s(table.plan + 8 * column.lane * table.rows)
    for row in range(start, stop):
        for piece in range(column.pieces):
            target = _output_piece(table, column, io_columns, row, piece)
            prefetch(stored_piece(table, column, slots[least(row + 1, table.rows - 1)], piece))
            if slots[row] < 0:
                zero(target, column.out_width)
            else:
                decode_piece(column, target, stored_piece(table, column, slots[row], piece))
    return 0


@Option
def scatter_column(table_address: int, index: int, start: int, stop: int) -> int:
    table = table_at(table_address)
    column, io_columns = column_of(table, index), int64s(table.io_columns)[index]
    slots, apart = int64s(table.plan), int64s(table.io_columns)[table.count + index]
    pieces, width = (column.pieces, column.width) if apart else (1, column.width * column.pieces)
    # No one will read these rows soon. Only an open job ends its shares with an atomic.
    by_lines = width >= 1024 and atomic_load(table.job + JOB_OPEN) != 0
    for row in range(start, stop):
        first = row + quotient(row, apart) * apart * (pieces - 1) if apart else row
        for piece in range(pieces * (slots[row] >= 0)):
            target = column.store + slots[row] * column.pitch + piece * width
            source = io_columns + (first + piece * apart) * width
            if by_lines:
                _move_piece(target, source, width, source + width, table.may_stream)
            else:
                memcpy(target, source, width)
    return 0


@helper
def _copy_share(table_address: int, share: int) -> None:
    """All columns of a few rows, so that what they have in common is read from memory once."""
    table = table_at(table_address)
    start = share * table.share
    stop, loop = least(start + table.share, table.rows), table.pack if table.inward else table.unpack
    if loop:
        lasts = table.plan + 8 * LAST_ROW * table.rows
        call_record_copy(loop, table.records, table.io_columns, table.plan, lasts, start, stop)
    for index in range(table.count):
        column = column_of(table, index)
        option = column.scatter if table.inward else column.gather
        if option and int64s(table.io_columns)[index]:
            call(option, (table_address, index, start, stop))


@inlined
def begin(table: Any, rows: int, row_bytes: int) -> Any:
    """Start a call on `rows` rows. A large one lets other threads run, and help."""
    table.share = most(1, quotient(SHARE_BYTES, row_bytes))
    table.streaming = table.may_stream & (rows * row_bytes >= STREAMING_BYTES)
    if rows * row_bytes < GIL_FREE_BYTES:
        return 0
    atomic_swap(table.job + JOB_OPEN, 1)
    return release_gil()


@Option
def copy(table_address: int, plan: int, rows: int, inward: int) -> int:
    """Claim and copy shares until none is left, and wait for those that helpers have claimed.

    A helper calls it with no plan.
    """
    table = table_at(table_address)
    if plan:
        table.plan, table.rows, table.inward = plan, rows, inward
        shares = quotient(rows + table.share - 1, table.share)
        if not atomic_load(table.job + JOB_OPEN):
            for share in range(shares):
                _copy_share(table_address, share)
            return 0
        atomic_swap(table.job + JOB_UNFINISHED, shares)
        atomic_swap(table.job + JOB_UNCLAIMED, shares)
    left = atomic_add(table.job + JOB_UNCLAIMED, -1)
    while left > 0:
        _copy_share(table_address, quotient(table.rows + table.share - 1, table.share) - left)
        atomic_add(table.job + JOB_UNFINISHED, -1)
        left = atomic_add(table.job + JOB_UNCLAIMED, -1)
    if plan:
        atomic_swap(table.job + JOB_OPEN, 0)
        while atomic_load(table.job + JOB_UNFINISHED):
            pass
    return 0


@inlined
def end(table: Any, thread: int) -> None:
    if thread:
        atomic_swap(table.job + JOB_OPEN, 0)
        acquire_gil(thread)


@kernel
def transfer(table_address: int, slots: int, rows: int, inward: bool) -> None:
    table = table_at(table_address)
    thread = begin(table, rows, table.row_bytes)
    call(table.copy, (table_address, slots, rows, inward))
    end(table, thread)


@kernel
def assist(table_address: int) -> None:
    """Help with the table's copy, if one is under way. Nobody waits for a helper that comes late."""
    table = table_at(table_address)
    thread = release_gil()
    while atomic_load(table.job + JOB_OPEN):
        if atomic_load(table.job + JOB_UNCLAIMED) > 0:
            call(table.copy, (table_address, 0, 0, 0))
            break
    acquire_gil(thread)
