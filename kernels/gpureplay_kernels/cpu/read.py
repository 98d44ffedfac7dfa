"""A read on the CPU: the memory of its batches, and its kernel calls."""

import ctypes
import math
import struct
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..contract import NUMPY_DTYPES, Output, PreparedRead, Read, Scalar
from ..contract.offsets import offset_lead
from ..contract.read import Index, behind
from ..contract.section import SectionOutput
from ..layout import AMONG, BY_EPISODE, NO_WINDOWS, NOTHING_TO_DRAW, READ_LANES, Layout
from . import draw, plan, records
from .native import direct
from .recycler import Recycler
from .runs import SOURCES, Runs
from .table import CpuTable
from .threads import THREADED_BYTES

_UINT8 = np.dtype(np.uint8)
_address = Tensor.data_ptr


class Place(NamedTuple):
    """The bytes that an attribute takes in an output's block, and what they hold."""

    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def _places(layout: Layout, read: Read, entries: int) -> dict[Any, Place]:
    """The parts of `valid` also have a place each, under their own number."""
    lead, valid_at = layout.lead(read.axes, read.time_major), draw.MASK_AT + 2 * layout.length
    attributes: dict[Any, tuple[int, tuple[int, ...], torch.dtype]] = {
        "ids": (draw.IDS_AT, read.axes, torch.int64),
        "steps": (draw.STEPS_AT, read.axes, torch.int64),
        "weights": (draw.WEIGHTS_AT, read.axes, torch.float32),
        "discounts": (draw.DISCOUNTS_AT, read.axes + layout.reward_axes, torch.float32),
        "mask": (draw.MASK_AT, lead, torch.bool),
        "first": (draw.MASK_AT + layout.length, lead, torch.bool),
        "valid": (valid_at, (*read.axes, sum(len(each.steps) for each in read.offsets)), torch.bool),
    }
    for number, each in enumerate(read.offsets):
        attributes[number] = valid_at, offset_lead(read.axes, each.axis, read.time_major), torch.bool
        valid_at += len(each.steps)
    if read.source >= 0:
        attributes["source"] = valid_at + -valid_at % 8, read.axes, torch.int64
    return {
        name: Place(at * entries, at * entries + math.prod(shape) * dtype.itemsize, shape, dtype)
        for name, (at, shape, dtype) in attributes.items()
    }


def _columns_by_steps(read: Read, columns: tuple[int, ...]) -> dict[tuple[int, ...], set[int]]:
    """The columns without offsets come first, under (). Keys with the same steps share a plan."""
    found: dict[tuple[int, ...], set[int]] = {(): {*columns}}
    for each in read.offsets:
        found.setdefault(each.steps, set()).update(each.columns)
        found[()].difference_update(each.columns)
    return found


@cache
def _read_rows() -> Any:
    return direct(plan.read_rows, int, int, int, int, float, float, int)


class CpuOutput(Output):
    """Attributes share one block, and become tensors only when asked for: a tensor costs as much as 50 rows."""

    __slots__ = ("address", "block", "made", "places", "pointers")
    addresses: list[int]
    address: int  # of the block
    pointers: bytes  # for every column of the table, its tensor's address or 0
    block: NDArray[np.uint8]
    places: dict[Any, Place]
    made: dict[Any, Tensor]

    def attribute(self, name: str | int) -> Tensor:
        if name in self.made:
            return self.made[name]
        if torch.is_inference_mode_enabled():  # A loss may use it later, wherever it is first read.
            with torch.inference_mode(False):
                return self.attribute(name)
        start, stop, shape, dtype = self.places[name]
        tensor = self.made[name] = torch.from_numpy(np.ndarray(shape, NUMPY_DTYPES[dtype], self.block, start))
        self.tensors.append(tensor)
        self.addresses.append(tensor.data_ptr())
        self.sizes = [*self.sizes, stop - start]
        return tensor

    def valid(self) -> dict[Any, Tensor]:
        return {key: self.attribute(number) for number, (key, _) in enumerate(self.form.valid)}

    def array(self, name: str | int) -> NDArray[Any]:
        start, _, shape, dtype = self.places[name]
        array: NDArray[Any] = np.ndarray(shape, NUMPY_DTYPES[dtype], self.block, start)
        return array

    def traced_attribute(self, name: str) -> Tensor:
        start, stop, shape, dtype = self.places[name]
        data = torch.from_numpy(self.block)[start:stop]
        return (data != 0 if dtype is torch.bool else data.clone().view(dtype)).view(shape)


class CpuSectionOutput(SectionOutput, CpuOutput):
    """Kernels find each attribute by the number of entries. So a section has its own block, inside the larger one."""

    whole: CpuOutput

    @property
    def block(self) -> NDArray[np.uint8]:  # type: ignore[override]
        return self.whole.block[self.address - self.whole.address :]


class ReadSource(Protocol):
    """What a read uses of the ring that prepared it."""

    layout: Layout
    table: CpuTable
    recycler: Recycler
    address: int
    scratch_words: int

    def reserve(self, words: int) -> None: ...

    def episode_list(self) -> Tensor: ...


class CpuRead(PreparedRead):
    def __init__(self, ring: ReadSource, read: Read) -> None:
        layout = ring.layout
        super().__init__(layout, read)
        form, entries = self.form, self.entries
        self._ring, self._places = ring, _places(layout, read, entries)
        forms = [*zip(form.shapes, form.dtypes, strict=True)]
        self._sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in forms]
        self._makers = [ring.recycler.maker(shape, dtype) for shape, dtype in forms]
        copied = set(form.columns)
        self._pack_pointers = struct.Struct(
            "".join("q" if i in copied else "8x" for i in range(len(layout.columns)))
        ).pack
        self._block_bytes = self._places["valid"].stop + 1
        if read.source >= 0:  # The blocks of its sections come last, in the order of their entries.
            self._entry_bytes = self._places["source"].start // entries
            self._block_bytes = self._places["source"].stop + entries * self._entry_bytes
        self._scratch_words = (READ_LANES * layout.length + draw.ENTRY_WORDS) * entries
        self._picks = read.mode == AMONG
        # The read's own kernel leaves these columns to the gathers that follow it.
        self._left = [*{image.column for image in self.images}.union(*(each.columns for each in read.offsets))]
        self._gathers = self._later_gathers(read) if self._left or read.offsets else []
        self._copied_bytes = sum(
            n for index, n in zip(form.columns, self._sizes, strict=True) if index not in self._left
        )
        row_bytes = max(1, self._copied_bytes // max(1, entries * layout.length))
        listed = ring.episode_list().data_ptr() if read.mode == BY_EPISODE else 0
        own = {"entries": entries, "row_bytes": row_bytes, "listed": listed}
        self._record = records.make_records(records.READ, [read._asdict() | plan.options_of(layout, read) | own])
        self._address = self._record.ctypes.data

    def _later_gathers(self, read: Read) -> list[Callable[[CpuOutput], None]]:
        """Each list of offsets in turn has its plan at the end of the scratch, and its images follow it at once."""
        # Their kernels are imported, as they are compiled, only by those who use them.
        from .images import CpuImages
        from .offsets import CpuOffsets

        ring, layout, form = self._ring, self._ring.layout, self.form
        gathers: list[Callable[[CpuOutput], None]] = []
        numbers, advance = {"entries": self.entries, "time_major": read.time_major, "plan_at": 0}, self.advance
        for steps, columns in _columns_by_steps(read, form.columns).items():
            if steps:
                numbers["plan_at"] = self._scratch_words
                valid_at = [self._places[number].start for number in range(len(read.offsets))]
                gathers.append(
                    CpuOffsets(ring.address, ring.table, layout, form, read, steps, valid_at, numbers).gather
                )
            if images := [image for image in self.images if image.column in columns]:
                own = numbers | {"length": len(steps) or layout.length, "advance": advance}
                gathers.append(CpuImages(ring.address, layout, form, images, **own).gather)
                advance = 0
        self._scratch_words += READ_LANES * self.entries * max((len(each.steps) for each in read.offsets), default=0)
        return gathers

    def allocate(self) -> CpuOutput:
        output = CpuOutput()
        output.form, output.sizes, output.places, output.made = self.form, self._sizes, self._places, {}
        output.tensors = fields = [make() for make in self._makers]
        output.addresses = addresses = [*map(_address, fields)]
        output.pointers = self._pack_pointers(*addresses)
        output.block = block = np.empty(self._block_bytes, _UINT8)
        # Several times quicker than block.ctypes.data.
        output.address = ctypes.addressof(ctypes.c_char.from_buffer(block))  # type: ignore[arg-type]
        return output

    def allocate_one(self, place: int) -> Tensor:
        return self._makers[place]()

    def output_at(self, addresses: list[int], whole: CpuOutput, first: int) -> CpuSectionOutput:  # type: ignore[override]
        output = CpuSectionOutput()
        output.form, output.sizes, output.places, output.made = self.form, self._sizes, self._places, {}
        output.addresses, output.pointers = addresses, self._pack_pointers(*addresses)
        output.address = whole.address + whole.places["source"].stop + first * self._entry_bytes
        return output

    def joiner(self, index: Index, whole: CpuOutput) -> Callable[[Any, Any], None]:  # type: ignore[override]
        read, copies = self.read, [(SOURCES, whole.array("source")[index])]
        last = ["first"] if self._layout.boundary != NO_WINDOWS else ["discounts"] * read.discounted
        for name in ("ids", "steps", "weights", "mask", *last, *range(len(read.offsets))):
            start, _, shape, _ = self._places[name]
            ahead = (len(shape) - len(read.axes)) * read.time_major
            copies.append((start, whole.array(name)[behind(ahead, index)]))
        return Runs(copies, whole.block, read.source).copy

    def run(self, output: CpuOutput, ids: Tensor | None, gamma: Scalar, beta: Scalar) -> int:  # type: ignore[override]
        ring = self._ring
        table = ring.table
        given, given_count = (0, 0) if ids is None else (ids.data_ptr(), ids.numel())
        kept = given_count if self._picks else 0  # Most of these words are touched only by a pass over the ids.
        if self._scratch_words + kept > ring.scratch_words:
            ring.reserve(self._scratch_words + 2 * kept)  # The ids may grow from call to call.
        table.io_bytes[:] = output.pointers
        if self._left:
            for column in self._left:
                table.io_columns[column] = 0
        if self._copied_bytes >= THREADED_BYTES:
            table.invite_helpers(self._copied_bytes)
        faults: int = _read_rows()(ring.address, self._address, given, given_count, gamma, beta, output.address)
        if self._gathers and not faults & NOTHING_TO_DRAW:  # or else there is no plan
            for gather in self._gathers:
                gather(output)
        return faults

    def overwrite(self, ids: Tensor, steps: range) -> None:
        """Scatter the table's `io_columns` over these steps of the rows that this GET would gather."""
        self._ring.reserve(self._scratch_words)
        attributes = np.empty(self._block_bytes, _UINT8)
        plan.overwrite(
            self._ring.address, self._address, ids.data_ptr(), attributes.ctypes.data, steps.start, len(steps)
        )
