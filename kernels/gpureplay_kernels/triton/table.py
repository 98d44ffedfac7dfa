"""The Triton table: cuts each column into tiles, and launches copies by a list of slots."""

import dataclasses
import struct
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from ..contract import Source
from ..gpu.encoding import Encoding
from ..gpu.table import GpuTable, successor_of
from ..images import NUMBER_KINDS, ImageCopy
from ..layout import INT_OF_SIZE, LOOKUP, Column
from . import copy
from .constants import ImageTiling, Tiling
from .launch import TritonLauncher, as_words

TILE_BYTES = 8192  # four 128-bit accesses for each thread of four warps
TILE_WORDS = 1024  # for runs that move word by word, each with its own address
TILE_ROWS = 256
IMAGE_ELEMENTS = 1024  # that a program has in flight
IMAGE_ROUNDS = 12  # of that many, at most


def _tiling(index: int, columns: Sequence[Column], encoding: Encoding) -> Tiling:
    column = columns[index]
    word_bytes = min(column.stored.itemsize, 8)
    width = column.piece_elements * column.stored.itemsize // word_bytes
    words = TILE_BYTES // min(column.dtype.itemsize, 8)
    if width * word_bytes % 16 or column.decode == LOOKUP:
        words = min(words, TILE_WORDS)
    span = min(words, triton.next_power_of_2(max(width, 1)))
    return Tiling(
        index=index,
        lane=column.lane,
        pieces=column.pieces,
        width=width,
        rows=min(words // span, TILE_ROWS),
        span=span,
        spans=triton.cdiv(width, span) if column.pieces else 0,
        piece_major=column.batch_dim > 0,
        decode=column.decode,
        successor=successor_of(index, columns),
        encoding=encoding,
    )


def image_tiling(image: ImageCopy, column: Column) -> ImageTiling:
    span, planes = min(IMAGE_ELEMENTS, triton.next_power_of_2(image.plane)), image.planes * column.pieces
    block = min(IMAGE_ELEMENTS // span, triton.next_power_of_2(planes))
    depths = triton.cdiv(planes, block * IMAGE_ROUNDS)
    copied = ("column", "planes", "height", "width", "channels", "shift", "stream", "arithmetic")
    names = ("scale", "offset", "high_scale", "high_offset", "low_scale", "low_offset")
    bits = struct.unpack("2q4i", struct.pack("2d4f", image.scale, image.offset, *image.terms))
    return ImageTiling(
        **{name: getattr(image, name) for name in copied},
        **dict(zip(names, bits, strict=True)),
        kind=NUMBER_KINDS[column.dtype],
        out_kind=NUMBER_KINDS[image.dtype],
        span=span,
        spans=triton.cdiv(image.plane, span),
        block=block,
        depth=triton.cdiv(planes, depths * block) * block,
        depths=depths,
    )


def _wide(tilings: Sequence[Tiling]) -> list[int]:
    """The places of those that can move several words at once, if their rows are aligned."""
    return [place for place, tiling in enumerate(tilings) if tiling.width % 2 == 0]


def skipping(tilings: tuple[Tiling, ...], skipped: tuple[int, ...]) -> tuple[Tiling, ...]:
    """The same tilings, with no tiles for the `skipped` columns."""
    return tuple(dataclasses.replace(t, spans=0) if t.index in skipped else t for t in tilings)


class TritonTable(GpuTable):
    def __init__(
        self, columns: Sequence[Column], slots: int, frame_slots: int, device: torch.device, memory: Tensor | None
    ) -> None:
        super().__init__(columns, slots, frame_slots, device, memory)
        self.tilings = tuple(_tiling(index, columns, each) for index, each in enumerate(self.encodings))
        self.wide = _wide(self.tilings)
        self._decoded = {i: as_words(c.lookup()).to(device) for i, c in enumerate(columns) if c.decode == LOOKUP}
        self.streams.held += self._decoded.values()
        self._bind(frame_slots)

    def _bind(self, frame_slots: int) -> None:
        self.words = tuple(
            store.view(-1).view(INT_OF_SIZE[min(column.stored.itemsize, 8)])
            for store, column in zip(self.stores, self.columns, strict=True)
        )
        # A column that is not looked up repeats its store, since a tuple of pointers can have no gaps.
        lookups = tuple(self._decoded.get(index, words) for index, words in enumerate(self.words))
        self.arguments = {"stores": self.words, "lookups": lookups, "columns": self.tilings}  # of its kernels
        self._gather = TritonLauncher(copy.gather_slots, self.device, self.arguments, self.wide)
        self._scatters: dict[tuple[Tiling, ...], TritonLauncher] = {}

    def count_column_tiles(self, rows: int, index: int) -> int:
        tiling = self.tilings[index]
        return -(-rows // tiling.rows) * tiling.spans * tiling.pieces

    def count_image_tiles(self, rows: int, image: ImageCopy) -> int:
        tiling = image_tiling(image, self.columns[image.column])
        return rows * tiling.spans * tiling.depths

    def scatter_rows(self, slots: Tensor, rows: int, sources: Sequence[Source | None]) -> None:
        tensors = self.on_device(sources, rows)
        tilings = tuple(tiling for tiling in self.tilings if tensors[tiling.index] is not None)
        if tilings not in self._scatters:
            fixed = {"stores": tuple(self.words[tiling.index] for tiling in tilings), "columns": tilings}
            self._scatters[tilings] = TritonLauncher(copy.scatter_slots, self.device, fixed, _wide(tilings))
        if tiles := sum(self.count_column_tiles(rows, tiling.index) for tiling in tilings):
            given = [tensor for tensor in tensors if tensor is not None]
            self._scatters[tilings](tiles, io_columns=given, slots=slots, rows=rows)

    def gather(self, slots: Tensor, fields: Sequence[Tensor]) -> None:
        if tiles := self.count_tiles(slots.numel()):
            self._gather(tiles, io_columns=fields, slots=slots, rows=slots.numel())
