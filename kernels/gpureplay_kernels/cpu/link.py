"""Compares each row with the one before it, and counts the rows that jump and the rows that follow."""

from typing import Any

from ..layout import COMPARED, FIRST, FOLLOWS, HEAD, JUMP, JUMPS, KEPT_AT, TAIL
from .copy import GIL_FREE_BYTES, column_of
from .native import (
    Option,
    acquire_gil,
    inlined,
    int8s,
    int64s,
    kernel,
    most,
    prefetch,
    quotient,
    release_gil,
    same_bytes,
)
from .records import ring_at, table_at
from .rows import cursor, slot_of

# The envs' rows of one step lie side by side, so those of a later env are fetched while this one's are compared.
ENVS_AHEAD, PREFETCHED_BYTES = 4, 1024


@inlined
def _slot_before(ring: Any, env: int, t: int, column: int, repeats: int) -> Any:
    """Where row t - 1 has the column `repeats` as it was first stored. An episode id never changes."""
    if column != repeats and cursor(ring, KEPT_AT)[env] == t:
        return ring.envs * ring.rows + env
    return slot_of(ring, env, t - 1)


@inlined
def _break_for(column: int, repeats: int, mark: int) -> int:
    """The mark of a row in which this column differs, given what the other columns have shown."""
    return FIRST if column == repeats or mark & (FIRST | JUMP) == FIRST else FIRST | JUMP


@inlined
def _given_piece(table: Any, index: int, row: int, piece: int) -> Any:
    column, apart = column_of(table, index), int64s(table.io_columns)[table.count + index]
    place = row + (quotient(row, apart) * (column.pieces - 1) + piece) * apart if apart else row * column.pieces + piece
    return int64s(table.io_columns)[index] + place * column.width


@Option
def compare(ring_address: int, env: int, t: int, row: int, previous: int, mark: int) -> int:
    """The mark of a row that is being written. `previous` is the env's row before it in this write, or -1."""
    ring = ring_at(ring_address)
    table, linked, at = table_at(ring.table), int64s(ring.linked), 0
    while linked[at] >= 0:
        index = linked[at]
        column = column_of(table, index)
        source = column_of(table, column.repeats)
        stored = source.store + _slot_before(ring, env, t, index, column.repeats) * source.pitch
        # Only one of the two may have a batch_dim, or each another. The smaller pieces are runs in both.
        width = min(column.width, source.width)
        for offset in range(0, column.width * column.pieces, width):
            given = _given_piece(table, index, row, offset // column.width) + offset % column.width
            expected = stored + offset
            if previous >= 0:
                expected = _given_piece(table, column.repeats, previous, offset // source.width) + offset % source.width
            if not same_bytes(given, expected, width):
                mark = _break_for(index, column.repeats, mark)
        at += 1
    return mark


@inlined
def _compared(ring: Any, env: int, t: int, slot: int, mark: int) -> int:
    """The mark of a stored row that no flag or call has cut from the one before it."""
    table, linked, at, found = table_at(ring.table), int64s(ring.linked), 0, 0
    while linked[at] >= 0:
        index = linked[at]
        column = column_of(table, index)
        source, size = column_of(table, column.repeats), column.width * column.pieces
        given = column.store + slot * column.pitch
        expected = source.store + _slot_before(ring, env, t, index, column.repeats) * source.pitch
        for offset in range(0, min(size, PREFETCHED_BYTES) * (ring.envs > 1), 64):
            prefetch(given + ENVS_AHEAD * column.pitch + offset)
            prefetch(expected + ENVS_AHEAD * source.pitch + offset)
        if not same_bytes(given, expected, size):
            found = _break_for(index, column.repeats, found)
        at += 1
    return mark | found | COMPARED


@inlined
def _vote(ring: Any, slot: int, vote: int) -> None:
    header, earlier = int64s(ring.header), int8s(ring.votes)[slot]
    header[JUMPS] += (vote > 0) - (earlier > 0)
    header[FOLLOWS] += (vote < 0) - (earlier < 0)
    int8s(ring.votes)[slot] = vote


@kernel
def link(ring_address: int, compares: int) -> Any:
    ring = ring_at(ring_address)
    tails, heads, marks = int64s(ring.link_cursors), int64s(ring.link_cursors + 8 * ring.envs), int64s(ring.marks)
    new_rows = (cursor(ring, HEAD)[0] - heads[0]) * ring.envs
    thread = release_gil() if new_rows * table_at(ring.table).row_bytes >= GIL_FREE_BYTES else 0
    for env in range(ring.envs):
        head, tail = cursor(ring, HEAD)[env], cursor(ring, TAIL)[env]
        # A row votes only while the one before it is live. A slot that has been overwritten is a new row's.
        for t in range(most(tails[env], head - ring.rows), min(tail + 1, head)):
            _vote(ring, slot_of(ring, env, t), 0)
        for t in range(most(heads[env], tail + 1), head):
            slot = slot_of(ring, env, t)
            if compares and not marks[slot] & (FIRST | COMPARED):
                marks[slot] = _compared(ring, env, t, slot, marks[slot])
            _vote(ring, slot, 1 if marks[slot] & JUMP else (marks[slot] & FIRST) - 1)
        tails[env], heads[env] = tail, head
    if thread:
        acquire_gil(thread)
    return int64s(ring.header)[JUMPS] - int64s(ring.header)[FOLLOWS]
