"""The CuPy table: describes each column to the kernels, and launches copies by a list of slots."""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..contract import Source
from ..gpu.geometry import blocks
from ..gpu.table import GpuTable, successor_of
from ..images import NUMBER_KINDS, ImageCopy
from ..layout import LOOKUP, VERBATIM, Column
from ..streams import capturing
from .launch import FEW_COLUMNS, MANY_COLUMNS, Copy, CupyLauncher
from .structs import members, pack

TILE_BITS = 10
SPAN_BITS_WIDTH = 4
IMAGE_DEPTH = 12  # planes that a thread takes


class Tiling(NamedTuple):
    """The rest of copy.cuh's Column, which explains it."""

    width: int
    word_bytes: int
    out_word_bytes: int
    element_bytes: int
    lane: int
    pieces: int
    spans: int
    span_bits: int
    piece_major: bool
    decode: int
    successor: int

    @property
    def cut(self) -> int:
        return self.spans * self.pieces << SPAN_BITS_WIDTH | self.span_bits


def _tiling(index: int, columns: Sequence[Column]) -> Tiling:
    column = columns[index]
    word_elements = math.gcd(column.piece_elements, 16 // column.dtype.itemsize)
    width = column.piece_elements // word_elements
    span_bits = min(TILE_BITS, max(width - 1, 0).bit_length())
    return Tiling(
        width=width,
        word_bytes=word_elements * column.stored.itemsize,
        out_word_bytes=word_elements * column.dtype.itemsize,
        element_bytes=column.stored.itemsize,
        lane=column.lane,
        pieces=column.pieces,
        spans=blocks(width, 1 << span_bits),
        span_bits=span_bits,
        piece_major=column.batch_dim > 0,
        decode=column.decode,
        successor=successor_of(index, columns),
    )


def _image_members(image: ImageCopy, column: Column) -> dict[str, Any]:
    """The values of images.cuh's Image."""
    return {
        **image._asdict(),
        **dict(zip(("high_scale", "high_offset", "low_scale", "low_offset"), image.terms, strict=True)),
        "kind": NUMBER_KINDS[column.dtype],
        "out_kind": NUMBER_KINDS[image.dtype],
        "out_bytes": image.dtype.itemsize,
        "depths": blocks(image.planes * column.pieces, IMAGE_DEPTH),
        "groups": blocks(image.plane * image.dtype.itemsize, 16),
    }


class CupyTable(GpuTable):
    columns_in_a_launch = MANY_COLUMNS

    def __init__(
        self, columns: Sequence[Column], slots: int, frame_slots: int, device: torch.device, memory: Tensor | None
    ) -> None:
        super().__init__(columns, slots, frame_slots, device, memory)
        self.tilings = [_tiling(index, columns) for index in range(len(columns))]
        self._lookups = [self.keep(c.lookup()).data_ptr() if c.decode == LOOKUP else 0 for c in columns]
        carried = FEW_COLUMNS if len(columns) <= FEW_COLUMNS else MANY_COLUMNS
        self._cuts = self.keep_bytes(self._packed_cuts(()))
        self._encodings = self.keep_bytes(b"".join(pack(members("Encoding"), vars(each)) for each in self.encodings))
        pointed = self.keep(torch.zeros(max(len(columns) - carried, 1), dtype=torch.int64, device="cpu"))
        encoded = tuple((index, column.dtype) for index, column in enumerate(columns) if column.encode != VERBATIM)
        self.copy = Copy(carried, pointed, encoded=encoded)
        self._bind(frame_slots)

    def _bind(self, frame_slots: int) -> None:
        records = b"".join(
            pack(members("Column"), {"store": store, "lookup": lookup, **tiling._asdict()})
            for store, lookup, tiling in zip(self.stores, self._lookups, self.tilings, strict=True)
        )
        self._records = self.keep_bytes(records)
        self.arguments = {"table": self._packed_table(self._cuts, ())}
        self._scatter = CupyLauncher("scatter_slots", self.device, self.arguments, self.copy)
        self._gather = CupyLauncher("gather_slots", self.device, self.arguments, self.copy)

    def _packed_cuts(self, untiled: Sequence[int]) -> bytes:
        cuts = [0 if index in untiled else tiling.cut for index, tiling in enumerate(self.tilings)]
        return struct.pack(f"{len(cuts)}I{4 * FEW_COLUMNS}x", *cuts)

    def _packed_table(self, cuts: Tensor, untiled: Sequence[int]) -> bytes:
        table = {"columns": self._records, "encodings": self._encodings, "cuts": cuts, "pointed": self.copy.pointed}
        return pack(members("Table"), table | {"first_cuts": self._packed_cuts(untiled)[: 4 * FEW_COLUMNS]})

    def image_arguments(self, images: Sequence[ImageCopy]) -> dict[str, Any]:
        """What `gather_images` takes in place of `arguments`."""
        if capturing(self.device):  # the upload would not run until the graph does
            raise RuntimeError("the first read with these images must come before a graph is captured")
        untiled = [image.column for image in images]
        records = (pack(members("Image"), _image_members(image, self.columns[image.column])) for image in images)
        return {
            "images": self.keep_bytes(b"".join(records)),
            "image_count": len(images),
            "table": self._packed_table(self.keep_bytes(self._packed_cuts(untiled)), untiled),
        }

    def count_image_tiles(self, rows: int, image: ImageCopy) -> int:
        described = _image_members(image, self.columns[image.column])
        return blocks(rows * described["depths"] * described["groups"])

    def count_column_tiles(self, rows: int, index: int) -> int:
        tiling = self.tilings[index]
        return blocks(rows, 1 << TILE_BITS - tiling.span_bits) * tiling.spans * tiling.pieces

    def keep_bytes(self, data: bytes) -> Tensor:
        return self.keep(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def keep(self, tensor: Tensor) -> Tensor:
        """On the device, for as long as the table lives."""
        self.streams.held.append(tensor.to(self.device, non_blocking=True))
        return self.streams.held[-1]

    def scatter_rows(self, slots: Tensor, rows: int, sources: Sequence[Source | None]) -> None:
        tensors = self.on_device(sources, rows)
        if tiles := self.count_tiles(rows, tuple(index for index, tensor in enumerate(tensors) if tensor is None)):
            self._scatter(tiles, io_columns=tensors, slots=slots, rows=rows)

    def gather(self, slots: Tensor, fields: Sequence[Tensor]) -> None:
        if tiles := self.count_tiles(slots.numel()):
            self._gather(tiles, io_columns=fields, slots=slots, rows=slots.numel())
