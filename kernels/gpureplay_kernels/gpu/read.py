"""A read on a GPU: it allocates batches, and sends its launches to the driver."""

import math
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..compat.torch import gpu_getter, tensors_maker
from ..contract import Output, PreparedRead, Read, Scalar
from ..contract.offsets import count_places
from ..contract.read import Index
from ..layout import GET, NO_WINDOWS
from .launch import BoundLaunch, Packed
from .output import GpuOutput, GpuSectionOutput, copy_valid
from .read_launches import ReadLaunches, ReadSource

KEPT_LAUNCHES = 16

_FLOAT64, _INT64 = struct.Struct("d"), struct.Struct("q")
_address = Tensor.data_ptr


def address_and_bits(scalar: Scalar) -> tuple[int, int]:
    """A scalar as kernels take it: a tensor's address and itemsize, or else 0 and the bits of a float64."""
    if type(scalar) is float:
        return 0, _INT64.unpack(_FLOAT64.pack(scalar))[0]
    return scalar.data_ptr(), scalar.itemsize  # type: ignore[union-attr]


class GpuRead(PreparedRead):
    def __init__(self, ring: ReadSource, read: Read) -> None:
        layout, axes = ring.layout, read.axes
        super().__init__(layout, read)
        self._ring, self._scratch, self._launches = ring, ring.table.scratch, ReadLaunches(ring, self)
        self._scratch_words, self._offsets = self._launches.scratch_words, self._launches.offsets
        windows, lead = layout.boundary != NO_WINDOWS, layout.lead(axes, read.time_major)
        places = count_places(self.form.valid)
        forms = [*zip(self.form.shapes, self.form.dtypes, strict=True), *[(axes, torch.int64)] * (read.source >= 0)]
        forms += [((*axes, places), torch.bool)] * bool(places)
        forms += [(axes, torch.int64), (axes, torch.int64), (axes, torch.float32), (lead, torch.bool)]
        forms.append((lead, torch.bool) if windows else (axes + layout.reward_axes, torch.float32))
        self.shapes = [shape for shape, _ in forms]
        self._sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in forms]
        self._gpu = ring.device.index if ring.device.type == "cuda" else None
        self._current_gpu = gpu_getter()
        # There is a function that makes each tensor of an output, and a quicker one for when the ring's GPU is current.
        self._makers: list[Callable[[], Tensor]] = [
            partial(torch.empty, *shape, dtype=dtype, device=ring.device) for shape, dtype in forms
        ]
        self._make_last = None
        if not (windows or read.discounted):
            self._make_last = self._makers.pop()
            del forms[-1], self._sizes[-1]
        self._make_all_here = tensors_maker(forms)
        self._bound: dict[tuple[type, type], list[BoundLaunch]] = {}  # by the types of gamma and beta
        # The launches of the latest calls, by all that can differ among them. Torch's allocator repeats its addresses.
        self._packed: dict[tuple[Any, ...], list[Packed]] = {}

    def allocate(self) -> GpuOutput:
        is_here = self._gpu is not None and self._current_gpu() == self._gpu
        output, tensors = GpuOutput(), [*self._make_all_here()] if is_here else [make() for make in self._makers]
        output.form, output.sizes, output.make_last = self.form, self._sizes, self._make_last
        if self._make_last is not None:
            tensors.append(tensors[-1])
        output.tensors, output.addresses = tensors, tuple(map(_address, tensors))
        return output

    def run(self, output: GpuOutput, ids: Tensor | None, gamma: Scalar, beta: Scalar) -> int:  # type: ignore[override]
        plan, key = self._scratch(self._scratch_words), None
        if self._offsets is not None:
            self._offsets.use()
        if self._make_last is None and output.make_last is not None:
            output.attribute("discounts")
        given, given_count = (0, 0) if ids is None else (ids.data_ptr(), ids.numel())
        if type(gamma) is float and type(beta) is float:
            key = output.addresses, plan.data_ptr(), given, given_count, gamma, beta
            if (packed := self._packed.get(key)) is not None:
                for kernel, programs, picked in packed:
                    kernel.launch(programs, picked)
                return self._ring.known_faults()
        kinds = type(gamma), type(beta)
        if (launches := self._bound.get(kinds)) is None:
            launches = self._bound[kinds] = self._launches.bind(len(self.shapes), *kinds)
        gamma_at, gamma_bits = address_and_bits(gamma) if self.read.discounted else (0, 0)
        beta_at, beta_bits = address_and_bits(beta)
        # A section's tensors would have to be made, and launches that go straight to the driver need none.
        tensors = () if all(launch.is_direct for launch in launches) else output.tensors
        values = [plan, ids, given_count, gamma, gamma_bits, beta, beta_bits, *tensors]
        words = [plan.data_ptr(), given, given_count, gamma_at, gamma_bits, beta_at, beta_bits, *output.addresses]
        sent: list[Any] = [launch(values, words) for launch in launches]
        if key is not None and None not in sent:
            if len(self._packed) >= KEPT_LAUNCHES:
                self._packed.clear()
            self._packed[key] = sent
        return self._ring.known_faults()

    def plan(self, ids: Tensor) -> Tensor:
        """The draw of a GET alone. Returns the scratch, which begins with the slot of each row."""
        assert self.read.mode == GET
        plan = self._scratch(self._scratch_words)
        attributes = self.allocate().tensors[len(self.form.columns) :]
        self._launches.bind_draw({}, attributes, float)([plan, ids, ids.numel(), 0.0, 0], [])
        return plan

    # The rest is for a `Section`.

    def axes_ahead(self) -> list[int | None]:
        valid = [None if self._splits_valid() else 0] * bool(self._offsets)
        of_rows = [int(self.form.time_major)] * (1 if self._make_last else 2)
        return [*super().axes_ahead(), 0, *valid, 0, 0, 0, *of_rows]  # The zeros are source, ids, steps and weights.

    def _splits_valid(self) -> bool:
        """Whether an entry's places are apart in the memory of `valid`."""
        return len(self.form.valid) > (not self.form.time_major)

    def allocate_one(self, place: int) -> Tensor:
        return self._makers[place]()

    def output_at(self, addresses: list[int], whole: Output, first: int) -> GpuSectionOutput:
        output = GpuSectionOutput()
        output.form, output.sizes, output.make_last = self.form, self._sizes, self._make_last
        if self._make_last is not None:
            addresses.append(addresses[-1])
        output.addresses = tuple(addresses)
        return output

    def joiner(self, index: Index, whole: Output) -> Callable[[Any, Any], None] | None:
        return partial(copy_valid, index) if self._splits_valid() else None
