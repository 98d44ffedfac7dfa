"""Tiles of the scatter and the gather. One launch copies every column: its programs are numbered through
the first column's tiles, then the second's, and so on. Widths are compile-time constants, so runs whose
width and address are multiples of 16 bytes move as 128-bit words.

Helpers take `COLUMNS, INDEX` because Triton 3.6 cannot pass an item of a constant tuple to a function.
"""

import triton
import triton.language as tl

from .constants import ENVS, FLOAT16, FRAME_LENGTH, LOOKUP, OBS_FRAMES, OBS_WRITTEN, SIGNED, UNSIGNED
from .encode import encode, float_of, record_misfits
from .kernel import kernel
from .offsets import own_plan
from .place import next_slots
from .rows import only_if, size
from .turns import wait_for_previous_kernel


@triton.jit
def tile_parts(tile: tl.tensor, COLUMN: tl.constexpr) -> tl.tuple:
    """The tile's rows [rows], its piece, and its words within that piece [1, span]."""
    row = tile // (COLUMN.spans * COLUMN.pieces) * COLUMN.rows + tl.arange(0, COLUMN.rows)
    word = tile % COLUMN.spans * COLUMN.span + tl.arange(0, COLUMN.span)
    return row, tile // COLUMN.spans % COLUMN.pieces, word[None, :]


@triton.jit
def stored_piece(slot: tl.tensor, piece: tl.tensor, ring: tl.tuple, COLUMN: tl.constexpr) -> tl.tensor:
    """Where a slot's piece is, counted in pieces. A stack's frames stride over the envs, and wrap."""
    if COLUMN.lane >= OBS_FRAMES:
        envs = size(ring, ENVS)
        at, frame_slots = slot + piece * envs, envs * size(ring, FRAME_LENGTH)
        at = tl.where(at < frame_slots, at, at - frame_slots)
    else:
        at = slot * COLUMN.pieces + piece
    return at


@triton.jit
def decode(words: tl.tensor, real: tl.tensor, lookup: tl.tensor, WORD: tl.constexpr, DECODE: tl.constexpr) -> tl.tensor:
    """Stored words as output words, by their bits. Zero stays zero where `real` is false."""
    if DECODE == LOOKUP:
        words = tl.load(lookup + words.to(tl.int32), mask=real, other=0)
    elif DECODE == SIGNED:
        words = words.to(WORD)
    elif DECODE == UNSIGNED:
        words = words.to(WORD) & ((1 << words.dtype.primitive_bitwidth) - 1)
    elif DECODE >= FLOAT16:
        value = float_of(words, DECODE)
        if WORD.primitive_bitwidth == 64:
            value = value.to(tl.float64)
        words = value.to(WORD, bitcast=True)
    return words


@triton.jit
def _gather_tile(
    tile: tl.tensor,
    out: tl.tensor,
    store: tl.tensor,
    lookup: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    COLUMN: tl.constexpr = COLUMNS[INDEX]
    row, piece, word = tile_parts(tile, COLUMN)
    slot = tl.load(slots + row, mask=row < rows, other=-1)
    real = (slot >= 0)[:, None] & (word < COLUMN.width)
    source = stored_piece(slot, piece, ring, COLUMN)[:, None] * COLUMN.width + word
    words = decode(tl.load(store + source, mask=real, other=0), real, lookup, out.dtype.element_ty, COLUMN.decode)
    target = piece * rows + row if COLUMN.piece_major else row * COLUMN.pieces + piece
    tl.store(out + target[:, None] * COLUMN.width + word, words, mask=(row < rows)[:, None] & (word < COLUMN.width))


@triton.jit
def _scatter_tile(
    tile: tl.tensor,
    source: tl.tensor,
    store: tl.tensor,
    plan: tl.tensor,
    rows: tl.tensor,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    KIND: tl.constexpr,
    mask: tl.tensor,
    first_env: tl.tensor,
) -> None:
    COLUMN: tl.constexpr = COLUMNS[INDEX]
    row, piece, word = tile_parts(tile, COLUMN)
    given = row * COLUMN.pieces + piece
    if COLUMN.lane >= OBS_FRAMES:
        count = tl.load(plan + rows * (OBS_WRITTEN + COLUMN.lane - OBS_FRAMES) + row, mask=row < rows, other=0)
        slot = tl.load(plan + rows * COLUMN.lane + row, mask=row < rows, other=0)
        written = (piece >= COLUMN.pieces - count)[:, None] & (word < COLUMN.width)
        read = only_if(written, piece == COLUMN.pieces - 1) if KIND.zero_padding else written
        if not KIND.stacked:
            given = row
    else:
        if plan is None:
            slot = next_slots(ring, row, rows, mask, first_env, KIND)
        else:
            slot = tl.load(plan + row, mask=row < rows, other=-1)
        written = (slot >= 0)[:, None] & (word < COLUMN.width)
        read = written
    source += given[:, None] * COLUMN.width + word
    ENCODING: tl.constexpr = COLUMN.encoding
    if source.dtype.element_ty == store.dtype.element_ty:
        words = tl.load(source, mask=read, other=0)
    elif COLUMN.lane < OBS_FRAMES:
        words = tl.load(source, mask=read, other=0)
        record_misfits(words, (row < rows)[:, None] & (word < COLUMN.width), row, rows, ring, COLUMN)
        words = encode(words, ENCODING)
    else:
        # Frames that are stored already are checked too. A single frame is checked by the tiles of the last piece.
        inside = (row < rows)[:, None] & (word < COLUMN.width)
        if not KIND.stacked:
            inside = only_if(inside, piece == COLUMN.pieces - 1)
        checked = inside & (tl.load(plan + row, mask=row < rows, other=-1) >= 0)[:, None]
        words = tl.load(source, mask=read | checked, other=0)
        record_misfits(tl.where(checked, words, 0), inside, row, rows, ring, COLUMN)
        words = tl.where(read, encode(words, ENCODING), 0)
    tl.store(store + stored_piece(slot, piece, ring, COLUMN)[:, None] * COLUMN.width + word, words, mask=written)


@triton.jit
def tile_count(rows: tl.tensor, COLUMNS: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    COLUMN: tl.constexpr = COLUMNS[INDEX]
    return (rows + (COLUMN.rows - 1)) // COLUMN.rows * (COLUMN.spans * COLUMN.pieces)


@triton.jit
def gather_tiles(
    tile: tl.tensor,
    outs: tl.tuple,
    stores: tl.tuple,
    lookups: tl.tuple,
    plan: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Returns how far `tile` lies beyond the last of them."""
    for i in tl.static_range(len(outs)):
        if COLUMNS[i].spans > 0:
            slots, own_rows = own_plan(plan, offsets, count, rows, COLUMNS, i)
            tiles = tile_count(own_rows, COLUMNS, i)
            if (tile >= 0) & (tile < tiles):
                _gather_tile(tile, outs[i], stores[i], lookups[i], slots, own_rows, ring, COLUMNS, i)
            tile -= tiles
    return tile


@triton.jit
def scatter_tiles(
    tile: tl.tensor,
    sources: tl.tuple,
    stores: tl.tuple,
    plan: tl.tensor,
    rows: tl.tensor,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    mask: tl.tensor = None,
    first_env: tl.tensor = None,
) -> None:
    """Without a `plan`, the rows are one step of the envs from `first_env`, with its `mask`."""
    for i in tl.static_range(len(sources)):
        if COLUMNS[i].spans > 0:
            count = tile_count(rows, COLUMNS, i)
            if (tile >= 0) & (tile < count):
                _scatter_tile(tile, sources[i], stores[i], plan, rows, ring, COLUMNS, i, KIND, mask, first_env)
            tile -= count


@kernel()
def gather_slots(
    io_columns: tl.tuple, slots: tl.tensor, rows: tl.int64, stores: tl.tuple, lookups: tl.tuple, COLUMNS: tl.constexpr
) -> None:
    """Row i of each of `io_columns` is slot slots[i], or zeros for -1."""
    wait_for_previous_kernel()
    tile, rows = tl.program_id(0).to(tl.int64), rows.to(tl.int64)
    gather_tiles(tile, io_columns, stores, lookups, slots, None, rows, rows, None, COLUMNS)


@kernel()
def scatter_slots(
    io_columns: tl.tuple, slots: tl.tensor, rows: tl.int64, stores: tl.tuple, COLUMNS: tl.constexpr
) -> None:
    """Row i of each of `io_columns` goes to slot slots[i], or nowhere for -1."""
    wait_for_previous_kernel()
    scatter_tiles(tl.program_id(0).to(tl.int64), io_columns, stores, slots, rows.to(tl.int64), None, COLUMNS, None)
