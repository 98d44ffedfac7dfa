"""A read on the CPU: the memory of its batches, and its one kernel call."""

import ctypes
import math
import struct
from functools import cache
from itertools import starmap
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..contract import NUMPY_DTYPES, Output, PreparedRead, Read, Scalar
from ..layout import READ_LANES, Layout
from . import draw, records
from .native import direct
from .table import numpy_dtype

if TYPE_CHECKING:
    from .ring import CpuRing

_BOOL, _UINT8, _INT64, _FLOAT32 = (NUMPY_DTYPES[d] for d in (torch.bool, torch.uint8, torch.int64, torch.float32))
_address = Tensor.data_ptr
_ATTRIBUTES = {
    "ids": (draw.IDS_AT, _INT64),
    "steps": (draw.STEPS_AT, _INT64),
    "weights": (draw.WEIGHTS_AT, _FLOAT32),
    "discounts": (draw.DISCOUNTS_AT, _FLOAT32),
}


@cache
def _read_rows() -> Any:
    return direct(draw.read_rows, int, int, int, int, float, float, int)


class CpuOutput(Output):
    """Attributes share one block, and become tensors only when asked for: a tensor costs as much as 50 rows."""

    __slots__ = ("address", "block", "layout", "pointers")
    address: int  # of the block
    pointers: bytes  # the fields' addresses, packed
    block: NDArray[np.uint8]
    layout: Layout

    def attribute(self, name: str) -> Tensor:
        entries, layout = self.form.entries, self.layout
        if name in _ATTRIBUTES:
            offset, dtype = _ATTRIBUTES[name]
            shape = (entries, *layout.reward_axes) if name == "discounts" else (entries,)
        else:
            offset, dtype = draw.MASK_AT + (name == "first") * layout.length, _BOOL
            shape = layout.lead(entries, self.form.time_major)
        array = np.ndarray(shape, dtype, self.block, offset * entries)
        tensor = torch.from_numpy(array)
        self.tensors.append(tensor)
        self.addresses.append(tensor.data_ptr())
        self.sizes = [*self.sizes, array.nbytes]
        return tensor


class CpuRead(PreparedRead):
    def __init__(self, ring: "CpuRing", read: Read) -> None:
        layout = ring.layout
        super().__init__(layout, read)
        self._ring, self._rows = ring, read.entries * layout.length
        self._record = records.make_records(records.READ, [read._asdict()])
        self._address = self._record.ctypes.data
        self._arrays = [*zip(self.form.shapes, map(numpy_dtype, self.form.dtypes), strict=True)]
        self._sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self._arrays]
        # NumPy lacks these dtypes, so their outputs are made as integers and viewed.
        self._viewed = [(index, dtype) for index, dtype in enumerate(self.form.dtypes) if dtype not in NUMPY_DTYPES]
        self._pack_pointers = struct.Struct(f"{len(layout.columns)}q").pack
        self._block_bytes = (draw.MASK_AT + 2 * layout.length) * read.entries + 1
        self._scratch_words = (READ_LANES * layout.length + draw.ENTRY_WORDS) * read.entries

    def allocate(self) -> CpuOutput:
        output = CpuOutput()
        output.form, output.sizes, output.layout = self.form, self._sizes, self._ring.layout
        # Twice as quick as torch.empty.
        output.tensors = fields = [*map(torch.from_numpy, starmap(np.empty, self._arrays))]
        for index, dtype in self._viewed:
            fields[index] = fields[index].view(dtype)
        output.addresses = addresses = [*map(_address, fields)]
        output.pointers = self._pack_pointers(*addresses)
        output.block = block = np.empty(self._block_bytes, _UINT8)
        # Several times quicker than block.ctypes.data.
        output.address = ctypes.addressof(ctypes.c_char.from_buffer(block))  # type: ignore[arg-type]
        return output

    def run(self, output: CpuOutput, ids: Tensor | None, gamma: Scalar, beta: Scalar) -> int:  # type: ignore[override]
        ring = self._ring
        table = ring.table
        if self._scratch_words > ring.scratch_words:
            ring.reserve(self._scratch_words)
        table.io_bytes[:] = output.pointers
        if self._rows >= table.threaded_rows:
            table.invite_helpers(self._rows)
        given, given_count = (0, 0) if ids is None else (ids.data_ptr(), ids.numel())
        faults: int = _read_rows()(ring.address, self._address, given, given_count, gamma, beta, output.address)
        return faults

    def overwrite(self, ids: Tensor) -> None:
        """Scatter the table's `io_columns` over the rows that this GET would gather."""
        self._ring.reserve(self._scratch_words)
        attributes = np.empty(self._block_bytes, _UINT8)
        draw.overwrite(self._ring.address, self._address, ids.data_ptr(), attributes.ctypes.data)
