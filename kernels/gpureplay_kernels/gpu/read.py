"""A read on a GPU: the memory of its batches, and its launches."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from ..compat.torch import gpu_getter, tensor_maker
from ..contract import Output, PreparedRead, Read, Scalar
from ..contract.offsets import count_places
from ..layout import AMONG, BY_EPISODE, DRAW, GET, NO_WINDOWS, READ_LANES, Layout
from .fetch import Fetching
from .geometry import BLOCK, MOST_MINIMA, blocks, listed_band
from .launch import BoundLaunch, Late, Launcher, Packed
from .table import GpuTable

# The attributes end an output's tensors. The last is the discounts of rows, or the `first` of windows.
# Only a read with offsets has `valid`, which comes before the others.
_PLACES = {"valid": -6, "ids": -5, "steps": -4, "weights": -3, "mask": -2, "discounts": -1, "first": -1}
# What each call brings to the launches, ahead of its output's tensors.
_PLAN, _GIVEN, _GIVEN_COUNT, _GAMMA, _GAMMA_BITS, _BETA, _BETA_BITS, _OUTPUT = map(Late, range(8))
KEPT_LAUNCHES = 16

_FLOAT64, _INT64 = struct.Struct("d"), struct.Struct("q")
_address = Tensor.data_ptr


def address_and_bits(scalar: Scalar) -> tuple[int, int]:
    """A scalar as kernels take it: a tensor's address and itemsize, or else 0 and the bits of a float64."""
    if type(scalar) is float:
        return 0, _INT64.unpack(_FLOAT64.pack(scalar))[0]
    return scalar.data_ptr(), scalar.itemsize  # type: ignore[union-attr]


class GpuOutput(Output):
    """Rows that were read without a gamma have no discounts yet, and their mask stands in that place."""

    __slots__ = ("key", "make_last")
    key: bytes  # These are the addresses again, in a form that keeps its hash.
    make_last: Callable[[], Tensor] | None

    def attribute(self, name: str) -> Tensor:
        if self.make_last is not None and name == "discounts":
            with torch.inference_mode(self.tensors[-1].is_inference()):
                last = self.make_last()
            addresses, sizes = [*self.addresses[:-1], last.data_ptr()], [*self.sizes[:-1], last.nbytes]
            key = self.key[: -_INT64.size] + _INT64.pack(addresses[-1])
            self.tensors[-1], self.addresses, self.sizes, self.key, self.make_last = last, addresses, sizes, key, None
        return self.tensors[_PLACES[name]]


class ReadSource(Protocol):
    """What a read uses of the ring that prepared it."""

    layout: Layout
    table: GpuTable
    device: torch.device
    program_entries: int
    team_entries: ClassVar[int]

    def launcher(self, kernel: str, **fixed: Any) -> Launcher: ...

    def known_faults(self) -> int: ...

    def episode_list(self) -> Tensor: ...

    def bind_listing(self) -> BoundLaunch: ...


class GpuRead(PreparedRead):
    """`draw` picks the rows and resolves them into a plan, and `gather` copies by it.

    A draw by episode first launches `list_episodes`, and one among given ids `pick` or `pick_distinct`.
    """

    def __init__(self, ring: ReadSource, read: Read) -> None:
        layout, axes = ring.layout, read.axes
        super().__init__(layout, read)
        self._ring, self._read, self._scratch = ring, read, ring.table.scratch
        self._windows = windows = layout.boundary != NO_WINDOWS
        lead = layout.lead(axes, read.time_major)
        places = count_places(self.form.valid)
        forms = [*zip(self.form.shapes, self.form.dtypes, strict=True), *[((*axes, places), torch.bool)] * bool(places)]
        forms += [(axes, torch.int64), (axes, torch.int64), (axes, torch.float32), (lead, torch.bool)]
        forms.append((lead, torch.bool) if windows else (axes + layout.reward_axes, torch.float32))
        self._sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in forms]
        self._gpu = ring.device.index if ring.device.type == "cuda" else None
        self._current_gpu = gpu_getter()
        # A function that makes each tensor of an output; and a quicker one, for when the ring's GPU is current.
        self._makers: list[Callable[[], Tensor]] = [
            partial(torch.empty, *shape, dtype=dtype, device=ring.device) for shape, dtype in forms
        ]
        self._makers_here = [tensor_maker(shape, dtype, "cuda") for shape, dtype in forms]
        self._make_last = None
        if not (windows or read.discounted):
            self._make_last, self._sizes[-1] = self._makers.pop(), self._sizes[-2]
            self._makers_here.pop()
        self._own_rows = {index: self.entries * len(each.steps) for each in read.offsets for index in each.columns}
        # The draw writes these columns, and the gather the others.
        self._summed = {*layout.sums} & {*self.form.columns} - {*self._own_rows} if read.n_step > 1 else set()
        self._offsets = ring.table.offsets(read.offsets) if places else None
        self._weighs = read.mode == DRAW and layout.prioritized
        self._drawers = blocks(self.entries, ring.team_entries if places else ring.program_entries)
        self._minima_at = (READ_LANES * layout.length + 1) * self.entries + 1
        self._scratch_words = self._minima_at + self._drawers
        if places:
            self._scratch_words = self._minima_at + self.entries * (1 + places * (3 if layout.frames else 1))
        if read.mode == AMONG:  # Each program of `pick` borrows BLOCK words.
            self._scratch_words = max(self._scratch_words, blocks(self.entries) * BLOCK)
        self._rows = {index: self._own_rows.get(index, self.entries * layout.length) for index in self.form.columns}
        self._fetching = Fetching(layout.columns, self._rows, read.images, self._scratch_words)
        self.images, self._scratch_words = self._fetching.images, self._fetching.scratch_words
        self._given = ring.episode_list() if read.mode == BY_EPISODE else _GIVEN if read.mode == GET else None
        self._launches: dict[tuple[type, type], list[BoundLaunch]] = {}  # by the types of gamma and beta
        # The launches of the latest plain draws, by the addresses of their outputs, which torch's allocator repeats.
        self._packed: dict[bytes, list[Packed]] = {}
        self._arguments: tuple[int, float, float] | None = None  # These are the scratch, gamma and beta of them all.
        self._pack_addresses = struct.Struct(f"{len(forms)}q").pack

    def allocate(self) -> GpuOutput:
        makers = self._makers_here if self._gpu is not None and self._current_gpu() == self._gpu else self._makers
        return self._output_of([make() for make in makers])

    def allocate_around(self, fields: Mapping[int, Tensor]) -> GpuOutput:
        return self._output_of([fields[at] if at in fields else make() for at, make in enumerate(self._makers)])

    def _output_of(self, tensors: list[Tensor]) -> GpuOutput:
        output = GpuOutput()
        output.form, output.sizes, output.make_last = self.form, self._sizes, self._make_last
        if self._make_last is not None:
            tensors.append(tensors[-1])
        output.tensors, output.addresses = tensors, [*map(_address, tensors)]
        output.key = self._pack_addresses(*output.addresses)
        return output

    def run(self, output: GpuOutput, ids: Tensor | None, gamma: Scalar, beta: Scalar) -> int:  # type: ignore[override]
        plan, arguments = self._scratch(self._scratch_words), None
        if self._offsets is not None:
            self._offsets.use()
        if self._make_last is None and output.make_last is not None:
            output.attribute("discounts")
        if ids is None and type(gamma) is float and type(beta) is float:
            arguments = plan.data_ptr(), gamma, beta
            if arguments == self._arguments and (packed := self._packed.get(output.key)) is not None:
                for kernel, programs, picked in packed:
                    kernel.launch(programs, picked)
                return self._ring.known_faults()
        kinds = type(gamma), type(beta)
        launches = self._launches.get(kinds) or self._bind(*kinds)
        given, given_count = (0, 0) if ids is None else (ids.data_ptr(), ids.numel())
        gamma_at, gamma_bits = address_and_bits(gamma) if self._read.discounted else (0, 0)
        beta_at, beta_bits = address_and_bits(beta)
        values = [plan, ids, given_count, gamma, gamma_bits, beta, beta_bits, *output.tensors]
        words = [plan.data_ptr(), given, given_count, gamma_at, gamma_bits, beta_at, beta_bits]
        late = words + output.addresses
        sent: list[Any] = [launch(values, late) for launch in launches]
        if arguments is not None and None not in sent:
            if arguments != self._arguments or len(self._packed) >= KEPT_LAUNCHES:
                self._packed, self._arguments = {}, arguments
            self._packed[output.key] = sent
        return self._ring.known_faults()

    def plan(self, ids: Tensor) -> Tensor:
        """The draw of a GET alone. Returns the scratch, which begins with the slot of each row."""
        assert self._read.mode == GET
        plan, attributes = (
            self._scratch(self._scratch_words),
            [make() for make in self._makers[len(self.form.columns) :]],
        )
        self._bind_draw({}, attributes + attributes[-1:] * bool(self._make_last), float)(
            [plan, ids, ids.numel(), 0.0, 0], []
        )
        return plan

    def _bind(self, gamma_type: type, beta_type: type) -> list[BoundLaunch]:
        late = [Late(_OUTPUT.place + index) for index in range(len(self._sizes))]
        outs, attributes = dict(zip(self.form.columns, late, strict=False)), late[len(self.form.columns) :]
        launches = [*self._bind_choice(attributes[_PLACES["ids"]]), self._bind_draw(outs, attributes, gamma_type)]
        if self._weighs and self._drawers > MOST_MINIMA:
            minima = {"minima_at": self._minima_at, "count": self._drawers}
            launches.append(BoundLaunch(self._ring.launcher("fold_minima"), blocks(MOST_MINIMA), plan=_PLAN, **minima))
        if self._fetching.columns:
            launches.append(self._bind_fetch(outs))
        launches.append(self._bind_gather(outs, attributes, beta_type))
        self._launches[gamma_type, beta_type] = launches
        return launches

    def _bind_choice(self, ids: Late) -> list[BoundLaunch]:
        """What comes before `draw`."""
        ring, read = self._ring, self._read
        if read.mode != AMONG:
            return [ring.bind_listing()] if read.mode == BY_EPISODE else []
        bind = partial(BoundLaunch, ids=ids, given=_GIVEN, scratch=_PLAN, count=self.entries, given_count=_GIVEN_COUNT)
        if not read.distinct:
            return [bind(ring.launcher("pick"), blocks(self.entries))]
        if self.entries <= BLOCK:
            return [bind(ring.launcher("pick_distinct", tallies=False), 1)]
        programs = blocks(2 * self.entries)  # They have about enough places if half of the ids are live.
        return [bind(ring.launcher("pick_distinct", tallies=tallies), programs) for tallies in (True, False)]

    def _bind_draw(self, outs: dict[int, Late], attributes: Sequence[Any], gamma_type: type) -> BoundLaunch:
        ring, read = self._ring, self._read
        summed = tuple(index if index in self._summed else -1 for index in ring.layout.sums) if self._summed else (-1,)
        teams = {"entries": ring.team_entries} if self._offsets else {}
        return BoundLaunch(
            ring.launcher("draw", mode=read.mode, distinct=read.distinct and read.mode == DRAW, summed=summed, **teams),
            self._drawers,
            **{name: attributes[_PLACES[name]] for name in ("ids", "steps", "weights", "mask")},
            discounts_or_first=attributes[-1] if read.discounted or self._windows else None,
            returns=[outs.get(index, _PLAN) for index in summed],  # Any tensor stands in for a column left out.
            validity=attributes[_PLACES["valid"]] if self._offsets else None,
            offsets=self._offsets and self._offsets.words,
            given=self._given,
            band_bits=listed_band(ring.layout.envs).bit_length() - 1,
            gamma=None if gamma_type is float else _GAMMA,
            gamma_bits=_GAMMA_BITS,
            plan=_PLAN,
            count=self.entries,
            n_step=read.n_step,
            time_major=int(read.time_major),
        )

    def _bind_fetch(self, outs: dict[int, Late]) -> BoundLaunch:
        ring, fetching = self._ring, self._fetching
        columns = range(len(ring.layout.columns))
        skipped = tuple(index for index in columns if index not in fetching.columns)
        return BoundLaunch(
            ring.launcher("fetch", skipped=skipped, fetches=fetching.fetches),
            sum(ring.table.count_column_tiles(self._rows[index], index) for index in fetching.columns),
            outs=[outs[index] if index in fetching.direct else _PLAN for index in columns],
            offsets=self._offsets and self._offsets.words,
            plan=_PLAN,
            count=self.entries,
            rows=self.entries * ring.layout.length,
            staged_at=fetching.staged_at,
        )

    def _bind_gather(self, outs: dict[int, Late], attributes: list[Late], beta_type: type) -> BoundLaunch:
        ring, read = self._ring, self._read
        rows, weighs = self.entries * ring.layout.length, self._weighs
        columns = range(len(ring.layout.columns))
        copied = outs.keys() - {image.column for image in self.images} - self._summed - self._fetching.direct
        skipped = tuple(index for index in columns if index not in copied)
        programs = blocks(self.entries) if weighs else 1
        programs += sum(ring.table.count_column_tiles(self._own_rows.get(index, rows), index) for index in copied)
        arguments: dict[str, Any] = {
            "outs": [outs.get(index, _PLAN) for index in columns],  # any tensor stands in for a column left out
            "weights": attributes[_PLACES["weights"]] if weighs else None,
            "beta": _BETA if weighs and beta_type is not float else None,
            "beta_bits": _BETA_BITS if weighs else 0,
            "offsets": self._offsets and self._offsets.words,
            "plan": _PLAN,
            "count": self.entries,
            "rows": rows,
        }
        if not self.images:
            return BoundLaunch(ring.launcher("gather", skipped=skipped), programs, **arguments)
        return BoundLaunch(
            ring.launcher("gather_images", skipped=skipped, images=self.images, fetches=self._fetching.fetches),
            programs + sum(ring.table.count_image_tiles(self._own_rows.get(x.column, rows), x) for x in self.images),
            time_major=int(read.time_major),
            advance=self.advance,
            staged_at=self._fetching.staged_at,
            **arguments,
        )
