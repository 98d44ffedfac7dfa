"""The kernel that gathers images, by the plan that a read has left.

A band of a plane is shifted into a scratch that stays in the first-level cache, and converted from there.
"""

from typing import Any

import numpy as np

from ..images import SHARED, STREAMS_AT
from ..layout import DRAWS
from .convert import convert
from .copy import GIL_FREE_BYTES, STREAMING_BYTES, column_of, look_up, stored_piece
from .draw import random_key, random_word
from .native import (
    acquire_gil,
    atomic_add,
    atomic_load,
    atomic_swap,
    helper,
    inlined,
    int64s,
    kernel,
    memcpy,
    quotient,
    release_gil,
    remainder,
    uint8s,
    zero,
)
from .records import IMAGE_BYTES, JOB_UNCLAIMED, JOB_UNFINISHED, image_at, images_at, ring_at, table_at

# A conversion reads far less than it writes, so twice as large a batch still fits the last-level cache.
IMAGE_STREAMING_BYTES = 2 * STREAMING_BYTES
MOVED, LOOKED_UP = -1, -2  # an image's `way`, if it is not one of convert.WAYS


@inlined
def _repeat(target: int, source: int, count: int, pixel: int, lines: int, line: int) -> None:
    """In each of `lines` lines, `count` copies of the pixel at `source`."""
    if pixel == 1:  # along the lines, where a loop is long, and does not become a call of memset
        for x in range(count):
            for at in range(0, lines * line, line):
                uint8s(target + x)[at] = uint8s(source)[at]
        return
    for x in range(count):
        for byte in range(pixel):
            for at in range(byte, lines * line, line):
                uint8s(target + x * pixel)[at] = uint8s(source)[at]


@inlined
def _shift_lines(target: int, source: int, lines: int, width: int, pixel: int, dx: int) -> None:
    """Move the lines as one run. That carries `|dx|` pixels over from a neighbour, where the edge belongs."""
    line, edge = width * pixel, min(abs(dx), width)
    memcpy(target + (dx < 0) * edge * pixel, source + (dx > 0) * edge * pixel, lines * line - edge * pixel)
    if dx < 0:
        _repeat(target, source, edge, pixel, lines, line)
    else:
        _repeat(target + line - edge * pixel, source + line - pixel, edge, pixel, lines, line)


@helper
def _shift_band(target: int, plane: int, image: Any, pixel: int, top: int, lines: int, dx: int) -> None:
    """`lines` lines of the plane from `top`, which may lie outside it. `pixel` is in bytes."""
    line = image.width * pixel
    first, last = min(max(top, 0), image.height - 1), min(max(top + lines - 1, 0), image.height - 1)
    above, kept = min(max(-top, 0), lines - 1), last - first + 1
    _shift_lines(target + above * line, plane + first * line, kept, image.width, pixel, dx)
    for y in range(above):
        memcpy(target + y * line, target + above * line, line)
    for y in range(above + kept, lines):
        memcpy(target + y * line, target + (above + kept - 1) * line, line)


@inlined
def _shift_of(half: Any, shift: int) -> int:
    return int(np.int64(half * np.uint64(2 * shift + 1) >> np.uint64(32)) - shift)


@inlined
def _shifts(images: Any, image: Any, length: int, row: int) -> tuple[int, int]:
    index = remainder(row, images.entries) * length + quotient(row, images.entries) if images.time_major else row
    stream = random_word(np.uint64(images.key), STREAMS_AT - image.stream)
    bits = random_word(stream, quotient(index, length) if image.stream == SHARED else index)
    return _shift_of(bits >> np.uint64(32), image.shift), _shift_of(bits & np.uint64(0xFFFFFFFF), image.shift)


@helper
def _gather_row(images: Any, image: Any, row: int, scratch: int) -> None:
    ring = ring_at(images.ring)
    table, rows = table_at(ring.table), images.entries * images.length
    column, line = column_of(table, image.column), image.width * image.channels
    slots, plane = int64s(ring.scratch + 8 * (images.plan_at + column.lane * rows)), image.height * line
    streaming = table.may_stream & (rows * images.row_bytes >= IMAGE_STREAMING_BYTES)
    piece_bytes = image.planes * plane * image.out_size
    dy, dx = _shifts(images, image, images.length, row)
    for piece in range(column.pieces):
        target = image.out + (piece * rows + row if column.piece_major else row * column.pieces + piece) * piece_bytes
        if slots[row] < 0:
            zero(target, piece_bytes)
            continue
        stored = stored_piece(table, column, slots[row], piece)
        last = piece + 1 == column.pieces
        following = stored_piece(table, column, slots[min(row + last, rows - 1)], 0 if last else piece + 1)
        for within in range(image.planes):
            for y in range(0, image.height, image.lines):
                lines, done = min(image.lines, image.height - y), within * plane + y * line
                band, count, to = stored + done * column.size, lines * line, target + done * image.out_size
                upcoming = band + count * column.size if done + count < image.planes * plane else following
                if dy or dx:
                    band = to if image.way == MOVED else scratch
                    source = stored + within * plane * column.size
                    _shift_band(band, source, image, image.channels * column.size, y + dy, lines, dx)
                elif image.way == MOVED:
                    memcpy(to, band, count * column.size)
                if image.way == LOOKED_UP:
                    look_up(to, band, count, image.lookup, column.size, image.out_size)
                elif image.way != MOVED:
                    convert(image.way, to, band, count, image.terms, image.affine, upcoming, streaming)


@inlined
def _shares(images: Any) -> int:
    return int(quotient(images.entries * images.length + images.share - 1, images.share))


@helper
def _gather_shares(images: Any, scratch: int) -> None:
    """Claim shares until none is left. The atomic that ends each also orders its stores around the cache."""
    left = atomic_add(images.job + JOB_UNCLAIMED, -1)
    while left > 0:
        start = (_shares(images) - left) * images.share
        for row in range(start, min(start + images.share, images.entries * images.length)):
            for index in range(images.count):
                _gather_row(images, image_at(images.images + index * IMAGE_BYTES), row, scratch)
        atomic_add(images.job + JOB_UNFINISHED, -1)
        left = atomic_add(images.job + JOB_UNCLAIMED, -1)


@kernel
def gather_images(images_address: int, scratch: int, assisting: bool) -> None:
    """The caller does the work, with whichever threads come to assist it. One that comes late finds no share."""
    images = images_at(images_address)
    ring = ring_at(images.ring)
    if assisting:
        thread = release_gil()
        _gather_shares(images, scratch)
        acquire_gil(thread)
        return
    int64s(ring.header)[DRAWS] += images.advance
    images.key = np.int64(random_key(ring, int64s(ring.header)[DRAWS]))
    atomic_swap(images.job + JOB_UNFINISHED, _shares(images))
    atomic_swap(images.job + JOB_UNCLAIMED, _shares(images))
    thread = release_gil() if images.entries * images.length * images.row_bytes >= GIL_FREE_BYTES else 0
    _gather_shares(images, scratch)
    while atomic_load(images.job + JOB_UNFINISHED):
        pass
    if thread:
        acquire_gil(thread)
