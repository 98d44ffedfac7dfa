"""Brings offloaded rows over the bus. `gpu/fetch.py` says which, and where they go."""

import triton
import triton.language as tl

from ..gpu import fetch as planned
from .constants import ENVS, FRAME_LENGTH, OBS_FRAMES
from .copy import stored_piece, tile_count, tile_parts
from .kernel import kernel
from .offsets import own_plan
from .rows import size
from .turns import wait_for_previous_kernel

STAGING_UNIT = tl.constexpr(planned.STAGING_UNIT)


@triton.jit
def staged_row(
    scratch: tl.tensor,
    staged_at: tl.tensor,
    row: tl.tensor,
    store: tl.tensor,
    FETCHES: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tensor:
    """Where a column's staged row begins, as a pointer of its store's type."""
    FETCH: tl.constexpr = FETCHES[INDEX]
    UNIT_WORDS: tl.constexpr = 8 * STAGING_UNIT // store.dtype.element_ty.primitive_bitwidth
    return scratch.to(store.dtype) + (staged_at + row * FETCH.record + FETCH.at) * UNIT_WORDS


@triton.jit
def _destinations(
    outs: tl.tuple,
    stores: tl.tuple,
    staged_at: tl.tensor,
    row: tl.tensor,
    piece: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    FETCHES: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tensor:
    """[rows, 1]: where this piece of each row goes."""
    COLUMN: tl.constexpr = COLUMNS[INDEX]
    if FETCHES[INDEX].at >= 0:
        start = staged_row(outs[INDEX], staged_at, row, stores[INDEX], FETCHES, INDEX) + piece * COLUMN.width
    else:
        start = outs[INDEX] + (piece * rows + row if COLUMN.piece_major else row * COLUMN.pieces + piece) * COLUMN.width
    return start[:, None]


@triton.jit
def _place_in_stack(frame: tl.tensor, first: tl.tensor, ring: tl.tuple, PIECES: tl.constexpr) -> tl.tuple:
    """Which piece a frame is of the stack that begins in slot `first`, and whether it is in that stack at all."""
    envs = size(ring, ENVS)
    gap = frame - first + tl.where(frame < first, envs * size(ring, FRAME_LENGTH), 0)
    return gap // envs, (first >= 0) & (gap % envs == 0) & (gap < PIECES * envs)


@triton.jit
def _fetch_tile(
    tile: tl.tensor,
    outs: tl.tuple,
    stores: tl.tuple,
    slots: tl.tensor,
    twin_slots: tl.tensor,
    rows: tl.tensor,
    staged_at: tl.tensor,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    FETCHES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    COLUMN: tl.constexpr = COLUMNS[INDEX]
    TWIN: tl.constexpr = FETCHES[INDEX].twin
    row, piece, word = tile_parts(tile, COLUMN)
    slot, own, inside = tl.load(slots + row, mask=row < rows, other=-1), row < rows, word < COLUMN.width
    stored = stored_piece(slot, piece, ring, COLUMN)
    if TWIN >= 0:
        first = tl.load(twin_slots + row, mask=slot >= 0, other=-1)
        twin_piece, shared = _place_in_stack(stored, first, ring, COLUMN.pieces)
        if COLUMN.lane != OBS_FRAMES:
            own = own & ~shared
    source = stores[INDEX] + stored[:, None] * COLUMN.width + word
    words = tl.load(source, mask=(own & (slot >= 0))[:, None] & inside, other=0)
    target = _destinations(outs, stores, staged_at, row, piece, rows, COLUMNS, FETCHES, INDEX)
    tl.store(target + word, words, mask=own[:, None] & inside)
    if TWIN >= 0 and COLUMN.lane == OBS_FRAMES:
        again = _destinations(outs, stores, staged_at, row, twin_piece, rows, COLUMNS, FETCHES, TWIN)
        tl.store(again + word, words, mask=shared[:, None] & inside)


@kernel()
def fetch(
    outs: tl.tuple,
    offsets: tl.tensor,
    plan: tl.tensor,
    count: tl.int64,
    rows: tl.int64,
    staged_at: tl.int64,
    stores: tl.tuple,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    FETCHES: tl.constexpr,
) -> None:
    """A program copies a tile, as in `gather`. For a staged column, `outs` has the scratch."""
    wait_for_previous_kernel()
    tile, count, rows = tl.program_id(0).to(tl.int64), count.to(tl.int64), rows.to(tl.int64)
    for i in tl.static_range(len(outs)):
        if COLUMNS[i].spans > 0:
            slots, own_rows = own_plan(plan, offsets, count, rows, COLUMNS, i)
            twin_slots = slots
            if FETCHES[i].twin >= 0:
                twin_slots = own_plan(plan, offsets, count, rows, COLUMNS, FETCHES[i].twin)[0]
            tiles = tile_count(own_rows, COLUMNS, i)
            if (tile >= 0) & (tile < tiles):
                _fetch_tile(tile, outs, stores, slots, twin_slots, own_rows, staged_at, ring, COLUMNS, FETCHES, i)
            tile -= tiles
