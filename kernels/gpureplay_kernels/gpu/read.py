"""A read on a GPU: the memory of its batches, and its launches."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from ..compat.torch import gpu_getter, tensor_maker
from ..contract import Output, PreparedRead, Read, Scalar
from ..contract.offsets import count_places
from ..contract.read import Index, behind
from ..contract.section import SectionOutput
from ..layout import AMONG, BY_EPISODE, DRAW, GET, NO_WINDOWS, READ_LANES, Layout
from .geometry import BLOCK, MOST_MINIMA, MOST_READ_COLUMNS, RESIDENT_THREADS, blocks, listed_band
from .launch import BoundLaunch, Late, Launcher, Packed
from .table import GpuTable

# The attributes end an output's tensors. The last is the discounts of rows, or the `first` of windows.
# Only a read with offsets has `valid`, which comes before the others. A section's `source` comes before that.
_PLACES = {"valid": -6, "ids": -5, "steps": -4, "weights": -3, "mask": -2, "discounts": -1, "first": -1}
# What each call brings to the launches, ahead of its output's tensors.
_PLAN, _GIVEN, _GIVEN_COUNT, _GAMMA, _GAMMA_BITS, _BETA, _BETA_BITS, _OUTPUT = map(Late, range(8))
KEPT_LAUNCHES = 16
INTERPRETED_MULTIPROCESSORS = 132  # Triton's interpreter has none, and runs what an H100 would.

_FLOAT64, _INT64 = struct.Struct("d"), struct.Struct("q")
_address = Tensor.data_ptr


def address_and_bits(scalar: Scalar) -> tuple[int, int]:
    """A scalar as kernels take it: a tensor's address and itemsize, or else 0 and the bits of a float64."""
    if type(scalar) is float:
        return 0, _INT64.unpack(_FLOAT64.pack(scalar))[0]
    return scalar.data_ptr(), scalar.itemsize  # type: ignore[union-attr]


def _multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return INTERPRETED_MULTIPROCESSORS
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count


def _in_order(outs: dict[int, Late], columns: Sequence[int]) -> list[Late]:
    """Any tensor stands in for a column that is left out."""
    return [outs.get(index, _PLAN) for index in columns]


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
        return self.tensors[len(self.form.columns) if name == "source" else _PLACES[name]]


class GpuSectionOutput(SectionOutput, GpuOutput):
    __slots__ = SectionOutput.SLOTS

    @property
    def tensors(self) -> list[Tensor]:  # type: ignore[override]
        views = super().tensors
        return views if self.make_last is None else [*views, views[-1]]


def _copy_valid(index: Index, output: Output, whole: Output) -> None:
    with torch.inference_mode():  # This is the one mode in which torch overwrites every kind of tensor.
        for (_, axis), own, all_entries in zip(
            whole.form.valid, output.valid().values(), whole.valid().values(), strict=True
        ):
            all_entries[behind(len(axis) * whole.form.time_major, index)] = own


class ReadSource(Protocol):
    """What a read uses of the ring that prepared it."""

    layout: Layout
    table: GpuTable
    device: torch.device
    program_entries: int
    program_threads: ClassVar[int]
    team_entries: ClassVar[int]

    def launcher(self, kernel: str, **fixed: Any) -> Launcher: ...

    def known_faults(self) -> int: ...

    def episode_list(self) -> Tensor: ...

    def bind_listing(self) -> BoundLaunch: ...


class GpuRead(PreparedRead):
    """`draw` picks the rows and resolves them into a plan, and `gather` copies by it. `read_rows` does both.

    A draw by episode first launches `list_episodes`, and one among given ids `pick` or `pick_distinct`.
    """

    def __init__(self, ring: ReadSource, read: Read) -> None:
        layout, axes = ring.layout, read.axes
        super().__init__(layout, read)
        self._ring, self._read, self._scratch = ring, read, ring.table.scratch
        self._windows = windows = layout.boundary != NO_WINDOWS
        lead = layout.lead(axes, read.time_major)
        places = count_places(self.form.valid)
        forms = [*zip(self.form.shapes, self.form.dtypes, strict=True), *[(axes, torch.int64)] * (read.source >= 0)]
        forms += [((*axes, places), torch.bool)] * bool(places)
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
        self._returned = tuple(x if x in self._summed else -1 for x in layout.sums) if self._summed else (-1,)
        copied = {*self.form.columns} - {image.column for image in self.images} - self._summed
        self._skipped = tuple(index for index in range(len(layout.columns)) if index not in copied)
        self._offsets = ring.table.offsets(read.offsets) if places else None
        self._weighs = read.mode == DRAW and layout.prioritized
        self._drawers = blocks(self.entries, ring.team_entries if places else ring.program_entries)
        self._minima_at = (READ_LANES * layout.length + 1) * self.entries + 1
        self._scratch_words = self._minima_at + self._drawers
        if places:
            self._scratch_words = self._minima_at + self.entries * (1 + places * (3 if layout.frames else 1))
        self._readers = self._count_readers()
        self._scratch_words = max(self._scratch_words, self._readers * ring.program_threads)
        if read.mode == AMONG:  # Each program of `pick` borrows BLOCK words.
            self._scratch_words = max(self._scratch_words, blocks(self.entries) * BLOCK)
        self._given = ring.episode_list() if read.mode == BY_EPISODE else _GIVEN if read.mode == GET else None
        self._launches: dict[tuple[type, type], list[BoundLaunch]] = {}  # by the types of gamma and beta
        # The launches of the latest calls, by all that can differ among them. Torch's allocator repeats its addresses.
        self._packed: dict[tuple[bytes, int, int, int, float, float], list[Packed]] = {}
        self._pack_addresses = struct.Struct(f"{len(forms)}q").pack

    def _count_readers(self) -> int:
        """The programs of `read_rows`, or 0 if this read takes `draw` and `gather`.

        Every one of them repeats the choice of its rows, which is mostly a wait for memory. That costs no more than one
        `draw` does as long as the GPU runs them all at once. A shuffle is arithmetic, so there none may share a
        multiprocessor. A read of offloaded columns is bound by the bus, and would gain nothing.
        """
        ring, read, layout = self._ring, self._read, self._ring.layout
        if self._windows or read.offsets or read.images or (read.mode == DRAW and layout.has_tree):
            return 0
        if any(layout.columns[index].offloaded for index in self.form.columns):
            return 0
        if len(layout.columns) + len(self._returned) > MOST_READ_COLUMNS:
            return 0
        # Each band of entries has a program for its attributes, and one for each of its tiles.
        bands, rest = divmod(self.entries, ring.program_threads)
        programs = bands * (1 + ring.table.count_tiles(ring.program_threads, self._skipped))
        programs += bool(rest) + ring.table.count_tiles(rest, self._skipped)
        each = 1 if read.distinct and read.mode == DRAW else RESIDENT_THREADS // ring.program_threads
        return programs if programs <= each * _multiprocessors(ring.device) else 0

    def allocate(self) -> GpuOutput:
        makers = self._makers_here if self._gpu is not None and self._current_gpu() == self._gpu else self._makers
        output, tensors = GpuOutput(), [make() for make in makers]
        output.form, output.sizes, output.make_last = self.form, self._sizes, self._make_last
        if self._make_last is not None:
            tensors.append(tensors[-1])
        output.tensors, output.addresses = tensors, [*map(_address, tensors)]
        output.key = self._pack_addresses(*output.addresses)
        return output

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
        output.addresses, output.key = addresses, self._pack_addresses(*addresses)
        return output

    def joiner(self, index: Index, whole: Output) -> Callable[[Any, Any], None] | None:
        return partial(_copy_valid, index) if self._splits_valid() else None

    def run(self, output: GpuOutput, ids: Tensor | None, gamma: Scalar, beta: Scalar) -> int:  # type: ignore[override]
        plan, key = self._scratch(self._scratch_words), None
        if self._offsets is not None:
            self._offsets.use()
        if self._make_last is None and output.make_last is not None:
            output.attribute("discounts")
        given, given_count = (0, 0) if ids is None else (ids.data_ptr(), ids.numel())
        if type(gamma) is float and type(beta) is float:
            key = output.key, plan.data_ptr(), given, given_count, gamma, beta
            if (packed := self._packed.get(key)) is not None:
                for kernel, programs, picked in packed:
                    kernel.launch(programs, picked)
                return self._ring.known_faults()
        kinds = type(gamma), type(beta)
        launches = self._launches.get(kinds) or self._bind(*kinds)
        gamma_at, gamma_bits = address_and_bits(gamma) if self._read.discounted else (0, 0)
        beta_at, beta_bits = address_and_bits(beta)
        # A section's tensors would have to be made, and launches that go straight to the driver need none.
        tensors = () if all(launch.is_direct for launch in launches) else output.tensors
        values = [plan, ids, given_count, gamma, gamma_bits, beta, beta_bits, *tensors]
        words = [plan.data_ptr(), given, given_count, gamma_at, gamma_bits, beta_at, beta_bits]
        late = words + output.addresses
        sent: list[Any] = [launch(values, late) for launch in launches]
        if key is not None and None not in sent:
            if len(self._packed) >= KEPT_LAUNCHES:
                self._packed.clear()
            self._packed[key] = sent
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
        launches = self._bind_choice(attributes[_PLACES["ids"]])
        if self._readers:
            launches.append(self._bind_read_rows(outs, attributes, gamma_type))
        else:
            launches.append(self._bind_draw(outs, attributes, gamma_type))
            if self._weighs and self._drawers > MOST_MINIMA:
                fold, minima = (
                    self._ring.launcher("fold_minima"),
                    {"minima_at": self._minima_at, "count": self._drawers},
                )
                launches.append(BoundLaunch(fold, blocks(MOST_MINIMA), plan=_PLAN, **minima))
            launches.append(self._bind_gather(outs, attributes, beta_type))
        self._launches[gamma_type, beta_type] = launches
        return launches

    def _bind_choice(self, ids: Late) -> list[BoundLaunch]:
        """What comes before `draw` or `read_rows`."""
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

    def _drawing_launcher(self, kernel: str, **fixed: Any) -> Launcher:
        mode, distinct = self._read.mode, self._read.distinct
        return self._ring.launcher(
            kernel, mode=mode, distinct=distinct and mode == DRAW, summed=self._returned, **fixed
        )

    def _drawing_arguments(self, attributes: Sequence[Any], gamma_type: type) -> dict[str, Any]:
        """Those that `draw` and `read_rows` both take."""
        return {
            **{name: attributes[_PLACES[name]] for name in ("ids", "steps", "weights", "mask")},
            "discounts_or_first": attributes[-1] if self._read.discounted or self._windows else None,
            "sources": attributes[0] if self._read.source >= 0 else None,
            "source": self._read.source,
            "given": self._given,
            "band_bits": listed_band(self._ring.layout.envs).bit_length() - 1,
            "gamma": None if gamma_type is float else _GAMMA,
            "gamma_bits": _GAMMA_BITS,
            "plan": _PLAN,
            "count": self.entries,
            "n_step": self._read.n_step,
        }

    def _bind_read_rows(self, outs: dict[int, Late], attributes: list[Late], gamma_type: type) -> BoundLaunch:
        return BoundLaunch(
            self._drawing_launcher("read_rows", skipped=self._skipped),
            self._readers,
            outs=_in_order(outs, [*range(len(self._ring.layout.columns)), *self._returned]),
            **self._drawing_arguments(attributes, gamma_type),
        )

    def _bind_draw(self, outs: dict[int, Late], attributes: Sequence[Any], gamma_type: type) -> BoundLaunch:
        teams = {"entries": self._ring.team_entries} if self._offsets else {}
        return BoundLaunch(
            self._drawing_launcher("draw", **teams),
            self._drawers,
            returns=_in_order(outs, self._returned),
            validity=attributes[_PLACES["valid"]] if self._offsets else None,
            offsets=self._offsets and self._offsets.words,
            time_major=int(self._read.time_major),
            **self._drawing_arguments(attributes, gamma_type),
        )

    def _bind_gather(self, outs: dict[int, Late], attributes: list[Late], beta_type: type) -> BoundLaunch:
        ring, read = self._ring, self._read
        rows, weighs = self.entries * ring.layout.length, self._weighs
        columns, skipped = range(len(ring.layout.columns)), self._skipped
        copied = {*columns} - {*skipped}
        programs = blocks(self.entries) if weighs else 1
        programs += sum(ring.table.count_column_tiles(self._own_rows.get(index, rows), index) for index in copied)
        arguments: dict[str, Any] = {
            "outs": _in_order(outs, columns),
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
            ring.launcher("gather_images", skipped=skipped, images=self.images),
            programs + sum(ring.table.count_image_tiles(self._own_rows.get(x.column, rows), x) for x in self.images),
            time_major=int(read.time_major),
            advance=self.advance,
            **arguments,
        )
