"""The CPU table: describes columns to the copy kernels, and points them at a call's memory."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_name
from numpy.typing import NDArray
from torch import Tensor

from ..contract import NUMPY_DTYPES, Source, Table
from ..contract.frame_memory import HostBytes
from ..layout import INT_OF_SIZE, LAST_ROW, LOOKUP, VERBATIM, Column
from . import copy, records
from .generated import Code
from .packed import Part, record_copy
from .threads import THREADED_BYTES, helpers

PACKED_BYTES = 512  # wider columns gain nothing from sharing cache lines with their neighbours
MOST_GENERATED = 32  # columns, which bounds the time that a first write spends compiling
STAGED_BYTES = 16384  # copying a smaller array is quicker than asking NumPy for its address
# On the Skylake family of servers, a core writes memory faster through its cache than around it.
MAY_STREAM = get_host_cpu_name() not in ("skylake-avx512", "cascadelake", "cooperlake")


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """Integers of the same size stand in for a dtype that NumPy lacks."""
    return NUMPY_DTYPES[dtype if dtype in NUMPY_DTYPES else INT_OF_SIZE[dtype.itemsize]]


class CpuTable(Table):
    def __init__(
        self, columns: Sequence[Column], slots: int, frame_slots: int, device: torch.device, memory: Tensor | None
    ) -> None:
        super().__init__(columns, slots, frame_slots, device, memory)
        # Numba has no 16-bit floats, so two-byte dtypes are looked up as well.
        self._lookups = [c.lookup() if c.decode != VERBATIM and c.stored.itemsize <= 2 else None for c in columns]
        self._columns = records.make_records(records.COLUMN, [self._describe(i) for i in range(len(columns))])
        self._addresses = np.zeros(2 * len(columns), np.int64)
        self.io_columns = self._addresses.data  # a memoryview is the quickest to assign to
        self.io_bytes = self.io_columns[: len(columns)].cast("B")
        self.layered = {index for index, column in enumerate(columns) if column.batch_dim == 1 and column.pieces > 1}
        self._job = np.zeros(records.JOB_WORDS, np.int64)
        self.row_bytes = max(1, sum(math.prod(c.out_shape) * c.dtype.itemsize for c in columns))
        self.threaded_rows = THREADED_BYTES // self.row_bytes
        description = {
            "columns": self._columns.ctypes.data,
            "count": len(columns),
            "io_columns": self._addresses.ctypes.data,
            "records": self.memory.data_ptr(),
            "row_bytes": self.row_bytes,
            "may_stream": MAY_STREAM,
            "share": 1,
            "job": self._job.ctypes.data,
            "copy": copy.copy.address,
        } | self._generate_loops()
        self.record = records.make_records(records.TABLE, [description])
        self.address = self.record.ctypes.data
        self._bind(frame_slots)

    def _bind(self, frame_slots: int) -> None:
        self._columns["store"] = [store.data_ptr() for store in self.stores]
        self.record["frame_slots"] = frame_slots

    def _generate_loops(self) -> dict[str, int]:
        parts: list[Part] = []
        offset = 0
        for index in self.packed(self.columns):
            column = self.columns[index]
            if column.decode == VERBATIM and column.pieces == 1 and column.slot_bytes and len(parts) < MOST_GENERATED:
                parts.append(Part(index, offset, column.slot_bytes, column.lane == LAST_ROW))
            offset += column.slot_bytes
        for index in set(range(len(self.columns))) - {part.column for part in parts}:
            column = self.columns[index]
            self._columns["gather"][index] = (copy.decode_column if column.decode else copy.gather_column).address
            self._columns["scatter"][index] = 0 if column.framed else copy.scatter_column.address
        self._parts, self._record_bytes = parts, offset
        if not parts:
            return {}
        self._loops = {name: record_copy(tuple(parts), offset, name == "pack") for name in ("pack", "unpack")}
        return {name: loop.address for name, loop in self._loops.items()}

    def unpack_only(self, columns: Collection[int]) -> Code | None:
        """The loop for those of these columns that the table's own copies, all from the FIRST_ROW lane."""
        parts = tuple(part._replace(from_last_row=False) for part in self._parts if part.column in columns)
        if not parts:
            return None
        return record_copy(parts, self._record_bytes, False, range(parts[0].offset, parts[-1].offset + parts[-1].width))

    def _describe(self, index: int) -> dict[str, int]:
        column, store, lookup = self.columns[index], self.stores[index], self._lookups[index]
        return {
            "pitch": store.stride(0),
            "lane": column.lane,
            "pieces": column.pieces,
            "piece_major": column.batch_dim > 0,
            "width": column.piece_elements * column.stored.itemsize,
            "out_width": column.piece_elements * column.dtype.itemsize,
            "size": column.stored.itemsize,
            "out_size": column.dtype.itemsize,
            "decode": column.decode if lookup is None else LOOKUP,
            "repeats": column.repeats,
            "lookup": 0 if lookup is None else lookup.data_ptr(),
        }

    @staticmethod
    def packed(columns: Sequence[Column]) -> list[int]:
        return [i for i, column in enumerate(columns) if not column.framed and column.slot_bytes <= PACKED_BYTES]

    @staticmethod
    def allocate(size: int, device: torch.device) -> Tensor:
        return torch.from_numpy(HostBytes(size).array)

    def staging(self, rows: int) -> list[NDArray[Any] | None]:
        """For each column, room to copy `rows` rows of host values into, unless that would be large."""
        return [
            np.empty((rows, *column.shape), NUMPY_DTYPES[column.stored])
            if column.stored in NUMPY_DTYPES
            and 0 < rows * math.prod(column.shape) * column.stored.itemsize <= STAGED_BYTES
            else None
            for column in self.columns
        ]

    def point_at(self, index: int, source: Source | None, rows: int) -> object:
        """Make `source` the column's input. The caller holds the result until the kernel has run."""
        if index in self.layered:
            column, apart = self.columns[index], 0
            if isinstance(source, Tensor) and not source.is_contiguous():
                apart = source.stride(-len(column.shape)) // column.piece_elements
            self.io_columns[len(self.columns) + index] = apart
        if source is None or isinstance(source, Tensor):
            self.io_columns[index] = 0 if source is None else source.data_ptr()
            return source
        if isinstance(source, np.ndarray):
            array = np.ascontiguousarray(source)
        else:
            column = self.columns[index]
            array = np.full((rows, *column.shape), source, NUMPY_DTYPES[column.stored])
        self.io_columns[index] = array.ctypes.data
        return array

    def invite_helpers(self, size: int) -> None:
        helpers.invite(self._assist, size)

    def _assist(self) -> None:
        copy.assist(self.address)

    def scatter(self, slots: Tensor, sources: Sequence[Source | None]) -> None:
        self._transfer(slots, sources, inward=True)

    def gather(self, slots: Tensor, fields: Sequence[Tensor]) -> None:
        self._transfer(slots, fields, inward=False)

    def _transfer(self, slots: Tensor, io_columns: Sequence[Source | None], inward: bool) -> None:
        rows = slots.numel()
        held = [self.point_at(index, source, rows) for index, source in enumerate(io_columns)]
        if rows >= self.threaded_rows:
            self.invite_helpers(rows * self.row_bytes)
        copy.transfer(self.address, slots.data_ptr(), rows, inward)
        del held
