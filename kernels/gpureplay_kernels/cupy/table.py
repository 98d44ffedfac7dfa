"""The CuPy table: describes each column to the kernels, and launches copies by a list of slots."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..contract import Source
from ..gpu.geometry import blocks
from ..gpu.table import GpuTable, successor_of
from ..layout import LOOKUP, Column
from .launch import FEW_COLUMNS, MANY_COLUMNS, Copy, CupyLauncher
from .structs import members, pack

TILE_BITS = 10
SPAN_BITS_WIDTH = 4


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

    def tiles(self, rows: int) -> int:
        return blocks(rows, 1 << TILE_BITS - self.span_bits) * self.spans * self.pieces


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


class CupyTable(GpuTable):
    def __init__(
        self, columns: Sequence[Column], slots: int, frame_slots: int, device: torch.device, memory: Tensor | None
    ) -> None:
        super().__init__(columns, slots, frame_slots, device, memory)
        self.tilings = [_tiling(index, columns) for index in range(len(columns))]
        lookups = [self._keep(c.lookup()).data_ptr() if c.decode == LOOKUP else 0 for c in columns]
        records = b"".join(
            pack(members("Column"), {"store": store, "lookup": lookup, **tiling._asdict()})
            for store, lookup, tiling in zip(self.stores, lookups, self.tilings, strict=True)
        )
        cuts = struct.pack(f"{len(columns)}I{4 * FEW_COLUMNS}x", *(tiling.cut for tiling in self.tilings))
        described = [self._keep(torch.frombuffer(bytearray(data), dtype=torch.uint8)) for data in (records, cuts)]
        carried = FEW_COLUMNS if len(columns) <= FEW_COLUMNS else MANY_COLUMNS
        pointed = self._keep(torch.zeros(max(len(columns) - carried, 1), dtype=torch.int64, device="cpu"))
        self.copy = Copy(carried, pointed)
        table = {"columns": described[0], "cuts": described[1], "pointed": pointed}
        self.arguments = {"table": pack(members("Table"), table | {"first_cuts": cuts[: 4 * FEW_COLUMNS]})}
        self._scatter = CupyLauncher("scatter_slots", device, self.arguments, self.copy)
        self._gather = CupyLauncher("gather_slots", device, self.arguments, self.copy)

    def count_tiles(self, rows: int, skipped: tuple[int, ...] = ()) -> int:
        return sum(tiling.tiles(rows) for index, tiling in enumerate(self.tilings) if index not in skipped)

    def _keep(self, tensor: Tensor) -> Tensor:
        """On the device, for as long as the table lives."""
        self.streams.held.append(tensor.to(self.device))
        return self.streams.held[-1]

    def scatter_rows(self, slots: Tensor, rows: int, sources: Sequence[Source | None]) -> None:
        tensors = self.on_device(sources, rows)
        if tiles := self.count_tiles(rows, tuple(index for index, tensor in enumerate(tensors) if tensor is None)):
            self._scatter(tiles, io_columns=tensors, slots=slots, rows=rows)

    def gather(self, slots: Tensor, fields: Sequence[Tensor]) -> None:
        if tiles := self.count_tiles(slots.numel()):
            self._gather(tiles, io_columns=fields, slots=slots, rows=slots.numel())
