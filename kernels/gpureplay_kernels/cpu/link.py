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
    least,
    memcpy,
    most,
    prefetch,
    quotient,
    release_gil,
    remainder,
    same_bytes,
)
from .records import ring_at, table_at
from .rows import cursor, slot_of, split_id

# A buffer of windows keeps its envs far apart, so a write fetches a later env's row while it compares this one's.
ENVS_AHEAD, PREFETCHED_BYTES = 8, 1024


@inlined
def _as_first_stored(ring: Any, env: int, t: int, before: int, column: int, repeats: int) -> Any:
    """The slot that has the column `repeats` of row t - 1, whose own is `before`. An episode id never changes."""
    return ring.envs * ring.rows + env if column != repeats and cursor(ring, KEPT_AT)[env] == t else before


@inlined
def _break_for(column: int, repeats: int, mark: int) -> int:
    """The mark of a row in which this column differs, given what the other columns have shown."""
    return FIRST if column == repeats or mark & (FIRST | JUMP) == FIRST else FIRST | JUMP


@inlined
def _given(table: Any, index: int, row: int, offset: int) -> Any:
    """The address of a byte of a row that is being written. Its pieces may lie apart."""
    column, apart = column_of(table, index), int64s(table.io_columns)[table.count + index]
    if not apart:
        return int64s(table.io_columns)[index] + row * column.pieces * column.width + offset
    piece = quotient(row, apart) * (column.pieces - 1) + quotient(offset, column.width)
    return int64s(table.io_columns)[index] + (row + piece * apart) * column.width + remainder(offset, column.width)


@Option
def compare(ring_address: int, env: int, t: int, row: int, previous: int, mark: int) -> int:
    """The mark of a row that is being written. `previous` is the env's row before it in this write, or -1."""
    ring = ring_at(ring_address)
    table, linked, at = table_at(ring.table), int64s(ring.linked), 0
    while linked[at] >= 0:
        index, offset, stored = linked[at], 0, 0
        column = column_of(table, index)
        source = column_of(table, column.repeats)
        if previous < 0:
            slot = _as_first_stored(ring, env, t, slot_of(ring, env, t - 1), index, column.repeats)
            stored = source.store + slot * source.pitch
            for line in range(0, least(source.width * source.pieces, PREFETCHED_BYTES) * (ring.envs > 1), 64):
                prefetch(stored + ENVS_AHEAD * ring.env_stride * source.pitch + line)
        run = least(column.width, source.width)  # The two may have different batch_dims, and so different pieces.
        while offset < column.width * column.pieces:
            expected = stored + offset if previous < 0 else _given(table, column.repeats, previous, offset)
            if not same_bytes(_given(table, index, row, offset), expected, run):
                mark = _break_for(index, column.repeats, mark)
            offset += run
        at += 1
    return mark


@inlined
def _compared(ring: Any, env: int, t: int, slot: int) -> int:
    """The bits to add to the mark of a stored row that no flag or call has cut from the one before it."""
    table, linked, at, found = table_at(ring.table), int64s(ring.linked), 0, 0
    before = slot - ring.envs if slot >= ring.envs else slot + (ring.rows - 1) * ring.envs  # It has no windows.
    while linked[at] >= 0:
        index = linked[at]
        column = column_of(table, index)
        source = column_of(table, column.repeats)
        expected = source.store + _as_first_stored(ring, env, t, before, index, column.repeats) * source.pitch
        if not same_bytes(column.store + slot * column.pitch, expected, column.width * column.pieces):
            found = _break_for(index, column.repeats, found)
        at += 1
    return found | COMPARED


@inlined
def _slot_near(ring: Any, env: int, t: int, lap: int) -> Any:
    """As `slot_of`, with no division for a t within one lap of `lap`, which is a multiple of the env's rows."""
    phase = t - lap + (ring.rows & (t - lap) >> 63)
    return env * ring.env_stride + phase * ring.time_stride if 0 <= phase < ring.rows else slot_of(ring, env, t)


@kernel
def link(ring_address: int, compares: int) -> Any:
    ring = ring_at(ring_address)
    tails, heads, marks = int64s(ring.link_cursors), int64s(ring.link_cursors + 8 * ring.envs), int64s(ring.marks)
    votes, newest, jumps, follows = int8s(ring.votes), cursor(ring, HEAD)[0], 0, 0
    lap, new_rows = newest - remainder(newest, ring.rows), compares * (newest - heads[0]) * ring.envs
    thread = release_gil() if new_rows * table_at(ring.table).row_bytes >= GIL_FREE_BYTES else 0
    for env in range(ring.envs):
        head, tail, first_new = cursor(ring, HEAD)[env], cursor(ring, TAIL)[env], heads[env]
        # The rows up to the oldest live one lose their vote, and then the new ones get theirs. A slot that has been
        # overwritten is a new row's.
        t = most(tails[env], head - ring.rows)
        while t < head:
            slot, vote = _slot_near(ring, env, t, lap), 0
            if t > tail:
                if compares and not marks[slot] & (FIRST | COMPARED):
                    marks[slot] |= _compared(ring, env, t, slot)
                vote = 1 if marks[slot] & JUMP else (marks[slot] & FIRST) - 1
            jumps += (vote > 0) - (votes[slot] > 0)
            follows += (vote < 0) - (votes[slot] < 0)
            votes[slot] = vote
            t = t + 1 if t < tail else most(t + 1, first_new)
        tails[env], heads[env] = tail, head
    header = int64s(ring.header)
    header[JUMPS] += jumps
    header[FOLLOWS] += follows
    if thread:
        acquire_gil(thread)
    return header[JUMPS] - header[FOLLOWS]


@kernel
def set_newest_aside(ring_address: int, ids: int, count: int) -> None:
    ring = ring_at(ring_address)
    table, linked = table_at(ring.table), int64s(ring.linked)
    for i in range(count):
        env, t = split_id(ring, int64s(ids)[i])
        head, at = cursor(ring, HEAD)[env], 0
        if head - ring.length <= t < head and cursor(ring, KEPT_AT)[env] != head:
            while linked[at] >= 0:
                column = column_of(table, column_of(table, linked[at]).repeats)
                spare, newest = ring.envs * ring.rows + env, slot_of(ring, env, head - 1)
                size = column.width * column.pieces
                memcpy(column.store + spare * column.pitch, column.store + newest * column.pitch, size)
                at += 1
            cursor(ring, KEPT_AT)[env] = head
