"""The gather of a read that has images: it also shifts, scales and casts them."""

import triton
import triton.language as tl

from .choose import random_key, random_word
from .constants import (
    BLOCK,
    BRAIN,
    DOUBLE,
    DRAWS,
    HALF,
    LENGTH,
    MOVE,
    READ_LANES,
    SHARED,
    SINGLE,
    SPLIT,
    STREAMS_AT,
)
from .copy import decode, gather_tiles, stored_piece
from .draw import scalar, weigh
from .fetch import staged_row
from .kernel import kernel
from .offsets import own_plan
from .rows import only_if, size
from .turns import wait_for_previous_kernel


@triton.jit
def _single(BITS: tl.constexpr) -> tl.tensor:
    return tl.full((), BITS, tl.int32).to(tl.float32, bitcast=True)


# The interpreter's cast to bfloat16 does not round to the nearest.
CASTS_RIGHTLY = tl.constexpr(isinstance(_single, triton.JITFunction))


@triton.jit
def _double(BITS: tl.constexpr) -> tl.tensor:
    return tl.full((), BITS, tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def _decoded(
    words: tl.tensor, real: tl.tensor, lookup: tl.tensor, COLUMN: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    """The bits of the elements in the column's own dtype."""
    if KIND == DOUBLE:
        words = decode(words, real, lookup, tl.int64, COLUMN.decode)
    elif KIND == SINGLE:
        words = decode(words, real, lookup, tl.int32, COLUMN.decode)
    else:
        words = decode(words, real, lookup, tl.int16, COLUMN.decode)
    return words


@triton.jit
def _widened(words: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == DOUBLE:
        value = words.to(tl.float64, bitcast=True)
    elif KIND == SINGLE:
        value = words.to(tl.float32, bitcast=True).to(tl.float64)
    elif KIND == BRAIN:
        value = (words.to(tl.int32) << 16).to(tl.float32, bitcast=True).to(tl.float64)
    elif KIND == HALF:
        value = words.to(tl.float16, bitcast=True).to(tl.float64)
    else:
        value = words.to(tl.float64)
    return value


@triton.jit
def _converted(words: tl.tensor, IMAGE: tl.constexpr) -> tl.tensor:
    """Decoded elements as outputs, both by their bits."""
    if IMAGE.arithmetic != MOVE:
        if IMAGE.arithmetic == SPLIT:
            x = words.to(tl.float32)
            value = tl.fma(x, _single(IMAGE.high_scale), _single(IMAGE.high_offset))
            if IMAGE.low_scale != 0 or IMAGE.low_offset != 0:
                value += tl.fma(x, _single(IMAGE.low_scale), _single(IMAGE.low_offset))
        else:
            value = _widened(words, IMAGE.kind) * _double(IMAGE.scale) + _double(IMAGE.offset)
        if IMAGE.out_kind == DOUBLE:
            words = value.to(tl.int64, bitcast=True)
        elif IMAGE.out_kind == HALF:
            words = value.to(tl.float32).to(tl.float16).to(tl.int16, bitcast=True)
        elif IMAGE.out_kind == BRAIN and CASTS_RIGHTLY:
            words = value.to(tl.float32).to(tl.bfloat16).to(tl.int16, bitcast=True)
        else:
            words = value.to(tl.float32).to(tl.int32, bitcast=True)
            if IMAGE.out_kind == BRAIN:
                words = tl.where(value == value, (words + 0x7FFF + ((words >> 16) & 1)) >> 16, 0x7FC0).to(tl.int16)
    return words


@triton.jit
def _shifted(element: tl.tensor, bits: tl.tensor, IMAGE: tl.constexpr) -> tl.tensor:
    """Where in its plane each element comes from, by a random word."""
    CHOICES: tl.constexpr = 2 * IMAGE.shift + 1
    dy = ((bits >> 32) * CHOICES >> 32).to(tl.int32) - IMAGE.shift
    dx = ((bits & 0xFFFFFFFF) * CHOICES >> 32).to(tl.int32) - IMAGE.shift
    pixel = element // IMAGE.channels
    y = tl.minimum(tl.maximum(pixel // IMAGE.width + dy, 0), IMAGE.height - 1)
    x = tl.minimum(tl.maximum(pixel % IMAGE.width + dx, 0), IMAGE.width - 1)
    return (y * IMAGE.width + x) * IMAGE.channels + element % IMAGE.channels


@triton.jit
def _image_tile(
    tile: tl.tensor,
    out: tl.tensor,
    store: tl.tensor,
    lookup: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    time_major: tl.tensor,
    draws: tl.tensor,
    scratch: tl.tensor,
    staged_at: tl.tensor,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    IMAGES: tl.constexpr,
    FETCHES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """All planes of a row shift alike, so the places are worked out once for `depth` of them.

    An entry has `length` rows.
    """
    IMAGE: tl.constexpr = IMAGES[INDEX]
    COLUMN: tl.constexpr = COLUMNS[IMAGE.column]
    PLANE: tl.constexpr = IMAGE.height * IMAGE.width * IMAGE.channels
    row, top = tile // (IMAGE.spans * IMAGE.depths), tile // IMAGE.spans % IMAGE.depths * IMAGE.depth
    element = ((tile % IMAGE.spans).to(tl.int32) * IMAGE.span + tl.arange(0, IMAGE.span))[None, :]
    slot, source = tl.load(slots + row), element
    if IMAGE.shift > 0:
        index = row
        if length > 1:
            index = tl.where(time_major != 0, row % count * length + row // count, row)
            if IMAGE.stream == SHARED:
                index = index // length
        stream = random_word(random_key(ring, draws), row * 0 + (STREAMS_AT - IMAGE.stream))
        source = _shifted(element, random_word(stream, index), IMAGE)
    for first in range(0, IMAGE.depth, IMAGE.block):
        plane = (top + first + tl.arange(0, IMAGE.block))[:, None]
        inside = (plane < COLUMN.pieces * IMAGE.planes) & (element < PLANE)
        real = only_if(inside, slot >= 0)
        piece, within = plane // IMAGE.planes, plane % IMAGE.planes * PLANE
        stored = store + (stored_piece(slot, piece, ring, COLUMN) * COLUMN.width + within)
        if FETCHES is not None and FETCHES[IMAGE.column].at >= 0:
            stored = staged_row(scratch, staged_at, row, store, FETCHES, IMAGE.column) + (piece * COLUMN.width + within)
        words = _decoded(tl.load(stored + source, mask=real, other=0), real, lookup, COLUMN, IMAGE.kind)
        target = piece * rows + row if COLUMN.piece_major else row * COLUMN.pieces + piece
        tl.store(
            out + (target * COLUMN.width + within) + element, tl.where(real, _converted(words, IMAGE), 0), mask=inside
        )


@kernel()
def gather_images(
    outs: tl.tuple,
    weights: tl.tensor,
    beta: tl.tensor,
    offsets: tl.tensor,
    plan: tl.tensor,
    count: tl.int64,
    rows: tl.int64,
    beta_bits: tl.int64,
    time_major: tl.int64,
    advance: tl.int64,
    staged_at: tl.int64,
    stores: tl.tuple,
    lookups: tl.tuple,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    IMAGES: tl.constexpr,
    FETCHES: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """As `gather`, with the images' tiles after those of the other columns. DRAWS moves on by `advance` more.

    FETCHES is None unless the read fetches offloaded rows.
    """
    wait_for_previous_kernel()
    program, count, rows = tl.program_id(0).to(tl.int64), count.to(tl.int64), rows.to(tl.int64)
    after_plan = plan + rows * READ_LANES
    draws = tl.load(after_plan) + advance
    finishers = 1 if weights is None else (count + (BLOCK - 1)) // BLOCK
    if program == 0:
        tl.store(ring.header + DRAWS, draws)
    if program >= finishers:
        tile = gather_tiles(program - finishers, outs, stores, lookups, plan, offsets, count, rows, ring, COLUMNS)
        for i in tl.static_range(len(IMAGES)):
            slots, own_rows = own_plan(plan, offsets, count, rows, COLUMNS, IMAGES[i].column)
            tiles = own_rows * (IMAGES[i].spans * IMAGES[i].depths)
            if (tile >= 0) & (tile < tiles):
                _image_tile(
                    tile,
                    outs[IMAGES[i].column],
                    stores[IMAGES[i].column],
                    lookups[IMAGES[i].column],
                    slots,
                    count,
                    own_rows,
                    size(ring, LENGTH) if offsets is None else own_rows // count,
                    time_major,
                    draws,
                    plan,
                    staged_at,
                    ring,
                    COLUMNS,
                    IMAGES,
                    FETCHES,
                    i,
                )
            tile -= tiles
    elif weights is not None:
        masses = (after_plan + 1).to(tl.pointer_type(tl.float64))
        weigh(weights, masses, count, scalar(beta, beta_bits), ring, ENTRIES)
