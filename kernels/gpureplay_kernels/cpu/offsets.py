"""Describes a read's offsets to the kernel that gathers them."""

import math
from functools import cache
from typing import Any

import numpy as np

from ..contract import Form, Read
from ..layout import Layout
from . import gather_offsets, records
from .native import direct
from .table import CpuTable
from .threads import THREADED_BYTES


@cache
def _gather_offsets() -> Any:
    return direct(gather_offsets.gather_offsets, int, int, int)


class CpuOffsets:
    """All the keys of a read that have these `steps`, which share one pass over the records."""

    def __init__(
        self,
        ring_address: int,
        table: CpuTable,
        layout: Layout,
        form: Form,
        read: Read,
        steps: tuple[int, ...],
        valid_at: list[int],
        numbers: dict[str, int],
    ) -> None:
        """`valid_at` is where an output's block has each key's validity, and `numbers` go in the OFFSETS record."""
        entries, images = numbers["entries"], {image.column for image in read.images}
        keys = {start: each for start, each in zip(valid_at, read.offsets, strict=True) if each.steps == steps}
        columns = {index: layout.columns[index] for each in keys.values() for index in each.columns}
        copied = [(index, form.columns.index(index)) for index in columns.keys() - images]
        row_bytes = sum(math.prod(columns[i].out_shape) * columns[i].dtype.itemsize for i, _ in copied)
        rows = entries * len(steps)
        self._table, self._copied, self._size = table, copied, rows * row_bytes
        self._skip_all = bytes(len(table.io_bytes))
        self._valid, *self._twins = (slice(start, start + rows) for start in keys)
        self._distances = np.array(steps, np.int64) * layout.strides[1]
        self._loop = table.unpack_only(columns.keys() - images)
        description = {
            "distances": self._distances.ctypes.data,
            "count": len(steps),
            "back": max(-min(steps), 0),
            "ahead": max(max(steps), 0),
            "zeros": read.offsets[0].zeros,
            "framed": any(column.framed for column in columns.values()),
            "row_bytes": row_bytes,
            "unpack": self._loop.address if self._loop else 0,
            "valid_at": self._valid.start,
        }
        self._record = records.make_records(records.OFFSETS, [description | numbers])
        self._addresses = ring_address, self._record.ctypes.data

    def gather(self, output: Any) -> None:
        """Into a `CpuOutput`, for the entries in the ring's scratch."""
        table = self._table
        table.io_bytes[:] = self._skip_all
        for column, place in self._copied:
            table.io_columns[column] = output.addresses[place]
        if self._size >= THREADED_BYTES:
            table.invite_helpers(self._size)
        _gather_offsets()(*self._addresses, output.address)
        for twin in self._twins:
            output.block[twin] = output.block[self._valid]
