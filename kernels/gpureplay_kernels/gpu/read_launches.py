"""Which kernels a read launches, on what grids, and with how much scratch."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from ..contract import PreparedRead
from ..contract.offsets import count_places
from ..layout import AMONG, BY_EPISODE, DRAW, GET, NO_WINDOWS, READ_LANES, Layout
from .fetch import Fetching
from .geometry import BLOCK, MOST_MINIMA, MOST_READ_COLUMNS, RESIDENT_THREADS, blocks, listed_band
from .launch import BoundLaunch, Late, Launcher
from .output import PLACES
from .table import GpuTable

# What each call brings to the launches, in this order, ahead of its output's tensors.
_PLAN, _GIVEN, _GIVEN_COUNT, _GAMMA, _GAMMA_BITS, _BETA, _BETA_BITS, _OUTPUT = map(Late, range(8))
INTERPRETED_MULTIPROCESSORS = 132  # Triton's interpreter has none, and runs what an H100 would.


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


def _multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return INTERPRETED_MULTIPROCESSORS
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count


def _in_order(outs: dict[int, Late], columns: Iterable[int]) -> list[Late]:
    """Any tensor stands in for a column that is left out."""
    return [outs.get(index, _PLAN) for index in columns]


class ReadLaunches:
    """`draw` picks the rows and resolves them into a plan, and `gather` copies by it. `read_rows` does both.

    A draw by episode first launches `list_episodes`, and one among given ids `pick` or `pick_distinct`. Offloaded rows
    may take a `fetch` before the gather.
    """

    def __init__(self, ring: ReadSource, prepared: PreparedRead) -> None:
        layout, read, entries, columns = ring.layout, prepared.read, prepared.entries, prepared.form.columns
        self._ring, self._read, self._entries, self._columns = ring, read, entries, columns
        self._advance, self._windows = prepared.advance, layout.boundary != NO_WINDOWS
        self._weighs = read.mode == DRAW and layout.prioritized
        self._given = ring.episode_list() if read.mode == BY_EPISODE else _GIVEN if read.mode == GET else None
        places = count_places(prepared.form.valid)
        self.offsets = ring.table.offsets(read.offsets) if places else None
        at_offsets = {index: entries * len(each.steps) for each in read.offsets for index in each.columns}
        self._rows = {index: at_offsets.get(index, entries * layout.length) for index in columns}
        # The draw writes these columns, and the gather the others.
        summed = {*layout.sums} & {*columns} - {*at_offsets} if read.n_step > 1 else set()
        self._summed = tuple(index if index in summed else -1 for index in layout.sums) if summed else (-1,)

        self._drawers = blocks(entries, ring.team_entries if places else ring.program_entries)
        self._minima_at = (READ_LANES * layout.length + 1) * entries + 1
        words = self._minima_at + (entries * (1 + places * (3 if layout.frames else 1)) if places else self._drawers)
        if read.mode == AMONG:  # Each program of `pick` borrows BLOCK words.
            words = max(words, blocks(entries) * BLOCK)
        self._fetching = fetching = Fetching(layout.columns, self._rows, read.images, words)
        self._copied = {*columns} - {image.column for image in fetching.images} - summed - fetching.direct
        self._skipped = self._all_but(self._copied)
        self._readers = self._count_readers()
        self.scratch_words = max(fetching.scratch_words, self._readers * ring.program_threads)

    def _all_but(self, columns: Iterable[int]) -> tuple[int, ...]:
        return tuple(sorted({*range(len(self._ring.layout.columns))} - {*columns}))

    def _count_readers(self) -> int:
        """The programs of `read_rows`, or 0 if this read takes `draw` and `gather`.

        Every one of them repeats the choice of its rows, which is mostly a wait for memory. That costs no more than one
        `draw` does as long as the GPU runs them all at once. A shuffle is arithmetic, so there none may share a
        multiprocessor. A read of offloaded columns is bound by the bus, and would gain nothing.
        """
        ring, read, layout = self._ring, self._read, self._ring.layout
        if self._windows or read.offsets or read.images or (read.mode == DRAW and layout.has_tree):
            return 0
        if any(layout.columns[index].offloaded for index in self._columns):
            return 0
        if len(layout.columns) + len(self._summed) > MOST_READ_COLUMNS:
            return 0
        # Each band of entries has a program for its attributes, and one for each of its tiles.
        bands, rest = divmod(self._entries, ring.program_threads)
        programs = bands * (1 + ring.table.count_tiles(ring.program_threads, self._skipped))
        programs += bool(rest) + ring.table.count_tiles(rest, self._skipped)
        each = 1 if read.distinct and read.mode == DRAW else RESIDENT_THREADS // ring.program_threads
        return programs if programs <= each * _multiprocessors(ring.device) else 0

    def bind(self, tensors: int, gamma_type: type, beta_type: type) -> list[BoundLaunch]:
        """For an output of so many tensors."""
        late = [Late(_OUTPUT.place + index) for index in range(tensors)]
        outs, attributes = dict(zip(self._columns, late, strict=False)), late[len(self._columns) :]
        launches = self._bind_choice(attributes[PLACES["ids"]])
        if self._readers:
            return [*launches, self._bind_read_rows(outs, attributes, gamma_type)]
        launches.append(self.bind_draw(outs, attributes, gamma_type))
        if self._weighs and self._drawers > MOST_MINIMA:
            minima = {"minima_at": self._minima_at, "count": self._drawers}
            launches.append(BoundLaunch(self._ring.launcher("fold_minima"), blocks(MOST_MINIMA), plan=_PLAN, **minima))
        if self._fetching.columns:
            launches.append(self._bind_fetch(outs))
        return [*launches, self._bind_gather(outs, attributes, beta_type)]

    def _bind_choice(self, ids: Late) -> list[BoundLaunch]:
        """What comes before `draw` or `read_rows`."""
        ring, read, entries = self._ring, self._read, self._entries
        if read.mode != AMONG:
            return [ring.bind_listing()] if read.mode == BY_EPISODE else []
        arguments = {"ids": ids, "given": _GIVEN, "scratch": _PLAN, "count": entries, "given_count": _GIVEN_COUNT}
        if not read.distinct:
            return [BoundLaunch(ring.launcher("pick"), blocks(entries), **arguments)]
        if entries <= BLOCK:
            return [BoundLaunch(ring.launcher("pick_distinct", tallies=False), 1, **arguments)]
        programs = blocks(2 * entries)  # They have about enough places if half of the ids are live.
        return [BoundLaunch(ring.launcher("pick_distinct", tallies=x), programs, **arguments) for x in (True, False)]

    def _drawing_launcher(self, kernel: str, **fixed: Any) -> Launcher:
        mode, distinct = self._read.mode, self._read.distinct
        return self._ring.launcher(kernel, mode=mode, distinct=distinct and mode == DRAW, summed=self._summed, **fixed)

    def _drawing_arguments(self, attributes: Sequence[Any], gamma_type: type) -> dict[str, Any]:
        """Those that `draw` and `read_rows` both take."""
        return {
            **{name: attributes[PLACES[name]] for name in ("ids", "steps", "weights", "mask")},
            "discounts_or_first": attributes[-1] if self._read.discounted or self._windows else None,
            "source_out": attributes[0] if self._read.source >= 0 else None,
            "source": self._read.source,
            "given": self._given,
            "band_bits": listed_band(self._ring.layout.envs).bit_length() - 1,
            "gamma": None if gamma_type is float else _GAMMA,
            "gamma_bits": _GAMMA_BITS,
            "plan": _PLAN,
            "count": self._entries,
            "n_step": self._read.n_step,
        }

    def _copying_arguments(self) -> dict[str, Any]:
        """Those that `fetch` and both gathers take."""
        return {
            "offsets": self.offsets and self.offsets.words,
            "plan": _PLAN,
            "count": self._entries,
            "rows": self._entries * self._ring.layout.length,
        }

    def _count_tiles(self, columns: Iterable[int]) -> int:
        return sum(self._ring.table.count_column_tiles(self._rows[index], index) for index in columns)

    def _bind_read_rows(self, outs: dict[int, Late], attributes: list[Late], gamma_type: type) -> BoundLaunch:
        return BoundLaunch(
            self._drawing_launcher("read_rows", skipped=self._skipped),
            self._readers,
            outs=_in_order(outs, [*range(len(self._ring.layout.columns)), *self._summed]),
            **self._drawing_arguments(attributes, gamma_type),
        )

    def bind_draw(self, outs: dict[int, Late], attributes: Sequence[Any], gamma_type: type) -> BoundLaunch:
        teams = {"entries": self._ring.team_entries} if self.offsets else {}
        return BoundLaunch(
            self._drawing_launcher("draw", **teams),
            self._drawers,
            returns=_in_order(outs, self._summed),
            validity=attributes[PLACES["valid"]] if self.offsets else None,
            offsets=self.offsets and self.offsets.words,
            time_major=int(self._read.time_major),
            **self._drawing_arguments(attributes, gamma_type),
        )

    def _bind_fetch(self, outs: dict[int, Late]) -> BoundLaunch:
        ring, fetching = self._ring, self._fetching
        return BoundLaunch(
            ring.launcher("fetch", skipped=self._all_but(fetching.columns), fetches=fetching.fetches),
            self._count_tiles(fetching.columns),
            outs=_in_order({index: outs[index] for index in fetching.direct}, range(len(ring.layout.columns))),
            staged_at=fetching.staged_at,
            **self._copying_arguments(),
        )

    def _bind_gather(self, outs: dict[int, Late], attributes: list[Late], beta_type: type) -> BoundLaunch:
        ring, fetching, weighs = self._ring, self._fetching, self._weighs
        programs = (blocks(self._entries) if weighs else 1) + self._count_tiles(self._copied)
        arguments = self._copying_arguments() | {
            "outs": _in_order(outs, range(len(ring.layout.columns))),
            "weights": attributes[PLACES["weights"]] if weighs else None,
            "beta": _BETA if weighs and beta_type is not float else None,
            "beta_bits": _BETA_BITS if weighs else 0,
        }
        if not fetching.images:
            return BoundLaunch(ring.launcher("gather", skipped=self._skipped), programs, **arguments)
        return BoundLaunch(
            ring.launcher("gather_images", skipped=self._skipped, images=fetching.images, fetches=fetching.fetches),
            programs + sum(ring.table.count_image_tiles(self._rows[image.column], image) for image in fetching.images),
            time_major=int(self._read.time_major),
            advance=self._advance,
            staged_at=fetching.staged_at,
            **arguments,
        )
