"""Narrows or quantizes a write's values between their load and their store, and finds those that do not fit.

A source is known to need this by its words, which are then wider than the stored ones.
"""

import triton
import triton.language as tl

from .constants import BFLOAT16, COUNT_BITS, FAULTS, FLOAT16, FLOAT32, FLOAT64, LOOKUP, SIGNED, UNSIGNED


@triton.jit
def _double(VALUE: tl.constexpr) -> tl.tensor:
    """A plain literal could be rounded to float32."""
    return tl.full((), VALUE, tl.float64)


@triton.jit
def float_of(words: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Floats of this kind, from their bits. Those of 16 bits come as float32."""
    if KIND == FLOAT16:
        value = words.to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == BFLOAT16:
        value = (words.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif KIND == FLOAT32:
        value = words.to(tl.float32, bitcast=True)
    else:
        tl.static_assert(KIND == FLOAT64)
        value = words.to(tl.float64, bitcast=True)
    return value


@triton.jit
def _levels(value: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    level = (value.to(tl.float64) - _double(ENCODING.low)) * _double(ENCODING.scale)
    level = tl.minimum(tl.maximum(tl.where(level == level, level, 0), _double(0.0)), _double(255.0))
    # The sum has no bits left for a fraction, so it is rounded to the nearest, and ends in the level.
    return (level + _double(2.0**52)).to(tl.int64, bitcast=True).to(tl.uint8)


@triton.jit
def _narrowed(value: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """To the nearest, ties to even. A NaN becomes the usual quiet NaN, whatever its payload."""
    value = value.to(tl.float32)
    words = value.to(tl.int32, bitcast=True)
    if KIND == FLOAT16:
        nan = ((words >> 16) & 0x8000 | 0x7E00).to(tl.int16)
        words = tl.where(value == value, value.to(tl.float16).to(tl.int16, bitcast=True), nan)
    elif KIND == BFLOAT16:
        words = tl.where(value == value, (words + 0x7FFF + ((words >> 16) & 1)) >> 16, 0x7FC0).to(tl.int16)
    return words


@triton.jit
def encode(words: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """Words of a source as stored words. Those that already are stay as they are."""
    if words.dtype.primitive_bitwidth > 8 * ENCODING.stored_bytes:
        if ENCODING.encode == LOOKUP:
            words = _levels(float_of(words, ENCODING.given), ENCODING)
        elif ENCODING.encode != SIGNED and ENCODING.encode != UNSIGNED:
            words = _narrowed(float_of(words, ENCODING.given), ENCODING.encode)
        elif ENCODING.stored_bytes == 1:
            words = words.to(tl.uint8)
        elif ENCODING.stored_bytes == 2:
            words = words.to(tl.int16)
        else:
            words = words.to(tl.int32)
    return words


@triton.jit
def _is_off_scale(
    value: tl.tensor, inside: tl.tensor, row: tl.tensor, rows: tl.tensor, ring: tl.tuple, COLUMN: tl.constexpr
) -> tl.tensor:
    """Marks the rows that this tile completes, if most of their values are far. gpu/encoding.py says how."""
    ENCODING: tl.constexpr = COLUMN.encoding
    wide, shown = value.to(tl.float64), value != 0
    far = shown & ((wide < _double(ENCODING.lowest)) | (wide > _double(ENCODING.highest)))
    counts = (inside.to(tl.int64) << 2 * COUNT_BITS) + (far.to(tl.int64) << COUNT_BITS) + shown.to(tl.int64)
    counts, expected = tl.sum(counts, 1), ENCODING.elements
    if ENCODING.elements == 1:
        counts, row, expected = tl.sum(counts, 0, keep_dims=True), tl.zeros((1,), tl.int64), rows
    if ENCODING.elements == 1 or ENCODING.elements > COLUMN.width or COLUMN.spans > 1:
        counters, seen = ring.counters + ENCODING.counter + row * ENCODING.counter_step, counts >> 2 * COUNT_BITS
        shared = (seen > 0) & (seen < expected)
        counts += tl.where(shared, tl.atomic_add(counters, counts, mask=shared, sem="relaxed"), 0)
        tl.atomic_xchg(counters, counts * 0, mask=shared & (counts >> 2 * COUNT_BITS == expected), sem="relaxed")
    far_count, shown_count = (counts >> COUNT_BITS) % (1 << COUNT_BITS), counts % (1 << COUNT_BITS)
    is_complete = counts >> 2 * COUNT_BITS == expected
    return is_complete & (2 * far_count > shown_count) & (far_count >= ENCODING.least_far)


@triton.jit
def record_misfits(
    words: tl.tensor, inside: tl.tensor, row: tl.tensor, rows: tl.tensor, ring: tl.tuple, COLUMN: tl.constexpr
) -> None:
    """`words` are a tile [row, span] that is yet to be encoded, with zeros for all that the write leaves out.

    Each element of the write's `rows` must be `inside` exactly one such tile.
    """
    ENCODING: tl.constexpr = COLUMN.encoding
    if ENCODING.encode == SIGNED or ENCODING.encode == UNSIGNED:
        lost = (words < ENCODING.lowest) | (words > ENCODING.highest)
    elif ENCODING.encode == LOOKUP:
        value = float_of(words, ENCODING.given)
        lost = (value != value) | _is_off_scale(value, inside, row, rows, ring, COLUMN)[:, None]
    else:
        value, stored = float_of(words, ENCODING.given), float_of(encode(words, ENCODING), ENCODING.encode)
        lost = (tl.abs(stored) == float("inf")) & (tl.abs(value) != float("inf"))
    if tl.max(lost.to(tl.int32)) > 0:
        tl.atomic_or(ring.header + FAULTS, tl.full((), ENCODING.fault, tl.int64), sem="relaxed")
