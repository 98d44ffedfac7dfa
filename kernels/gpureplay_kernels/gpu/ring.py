"""Which kernels each operation launches, and on what grids."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..contract import Output, Read, Ring, Source
from ..contract.goals import GoalCopies, GoalRule
from ..layout import FAULTS, GET, HEAD, KEPT_AT, OBS_FRAMES, Layout
from .driver import Kernel
from .encoding import count_counters
from .geometry import (
    BLOCK,
    DIFFERS,
    FAN_BITS,
    LINKED_BYTES,
    MARK,
    MOST_LINKERS,
    ONE_PROGRAM_ROWS,
    PLACED_ENVS,
    PLAN_GAP,
    STAGED_WORDS,
    blocks,
    listed_band,
)
from .launch import BoundLaunch, Launcher
from .pinned import PinnedSteps
from .read import GpuRead, address_and_bits
from .table import GpuTable

KEPT_GRIDS = 1024
# `add` takes a step in one launch up to both of these. With more envs, its last program would take longer over their
# cursors than a second launch does. With more bytes, the copy lasts longer than the host needs for two launches.
MOST_ADDED_ENVS, MOST_ADDED_BYTES = 4096, 4 << 20
MOST_GOAL_COPIES = 32  # A launch of `choose_goals` has room for so many, which is CuPy's FEW_COLUMNS.


class WriteGrids(NamedTuple):
    """The scratch and the programs of each kernel, for a write of some size."""

    scratch_words: int
    comparers: int
    place: Launcher
    placers: int
    share: int  # the steps that each placer takes
    scatterers: int


class GpuRing(Ring):
    """A backend supplies the launchers.

    An interrupt between launches tears nothing: `compare`, `place` and `draw` change no rows or cursors,
    `add` or `scatter` commits a whole write, and what follows it only derives state, under `needs_rebuild`.
    """

    fan_bits, can_offload = FAN_BITS, True
    table: GpuTable
    program_entries: int  # that a program of `draw` takes
    program_threads: ClassVar[int]  # of `read_rows`, which has one for each entry
    team_entries: ClassVar[int]  # that it takes where several threads share each entry, as with offsets

    def __init__(self, layout: Layout, device: torch.device, seed: int) -> None:
        super().__init__(layout, device, seed)
        self._pinned = PinnedSteps(layout.columns, layout.envs, self.table.streams)
        self.staging = self._pinned.staging

    def _bind(self) -> None:
        layout = self.layout
        self._stack, overlap = (layout.frames.stack, layout.frames.overlap) if layout.frames else (0, 0)
        self._compared_lanes = overlap + layout.compares_early
        self._scratch = self.table.scratch
        self._grids: dict[tuple[int, bool, range], WriteGrids] = {}
        self._launchers: dict[tuple[Any, ...], Launcher] = {}
        self.step_discounts = self.float32_store(layout.discount) if layout.discount >= 0 else None
        self._describe()
        framed = tuple(index for index, column in enumerate(layout.columns) if column.lane == OBS_FRAMES)
        early, late = framed + layout.linked * layout.compares_early, layout.linked * layout.compares_late
        self._compare, self._compare_rows = self.launcher("compare", compared=early), self._rows_of_a_program(early)
        self._link = self.launcher("link", compared=late)
        self._linkers = blocks(self.link_lanes(layout) * layout.envs, self._rows_of_a_program(late))
        self._add, self._scatter = self.launcher("add"), self.launcher("scatter")
        self._adders: dict[int, int] = {}  # For each width of a step, it has the programs of `add`, or 0.
        self._is_verbatim = all(column.stored == column.dtype for column in layout.columns)
        self._plain_add: tuple[Kernel, list[int]] | None = None  # The words are those that follow the sources.
        self._set_few_priorities = self.launcher("set_priorities", claims=True, settles=True, repairs=True)
        self._refresh_few, self._repair = self.launcher("refresh", repairs=True), self.launcher("repair")

    def _rebind(self) -> None:
        used = [*self._launchers]
        self._bind()
        for kernel, *fixed in used:  # A call that was warmed up can still be captured.
            self.launcher(kernel, **dict(fixed))

    @classmethod
    def _state_shapes(cls, layout: Layout) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        # All are 0 between calls. Within one, `last_writer` says which duplicate of an id came last.
        own = {"last_writer": ((layout.slots,), torch.int32), "arrivals": ((2,), torch.int32)}
        return super()._state_shapes(layout) | own | {"counters": ((count_counters(layout),), torch.int64)}

    @classmethod
    def link_lanes(cls, layout: Layout) -> int:
        compared = sum(layout.columns[index].slot_bytes for index in layout.linked) if layout.compares_late else 0
        return max(1, min(layout.rows, min(MOST_LINKERS, LINKED_BYTES // max(compared, 1)) // layout.envs))

    def float32_store(self, column: int) -> Tensor:
        return self.table.stores[column].view(-1).view(torch.float32)

    @abstractmethod
    def _describe(self) -> None:
        """Work out the arguments that never change, and `program_entries`."""

    @abstractmethod
    def _rows_of_a_program(self, compared: tuple[int, ...]) -> int:
        """How many rows a program of `compare`, `link` or `choose_goals` takes, if it reads these columns."""

    @abstractmethod
    def _make_launcher(self, kernel: str, **fixed: Any) -> Launcher: ...

    def launcher(self, kernel: str, **fixed: Any) -> Launcher:
        """The kernel with these arguments fixed, besides those that describe the ring and the table.

        A copy also takes `skipped`, the columns that it leaves out, and a comparison takes `compared`. `draw` takes
        `summed`: for each of its `returns`, the column to sum there, or -1.
        """
        key = (kernel, *fixed.items())
        if key not in self._launchers:
            self._launchers[key] = self._make_launcher(kernel, **fixed)
        return self._launchers[key]

    def enter(self) -> None:
        streams = self.table.streams
        streams.follow()
        if streams.was_captured:  # A replay may have written rows since, and a graph must link whatever it reads.
            self.is_linked = False
        if self.needs_rebuild:
            self.rebuild()

    def known_faults(self) -> int:
        return 0 if self.defers_faults else int(self.header[FAULTS])

    def write(
        self,
        sources: Sequence[Source],
        steps: int,
        mask: Tensor | None,
        priorities: Tensor | None,
        ids: Tensor | None,
        envs: range,
        breaks: Tensor | None = None,
    ) -> int:
        self.is_linked, layout, width = False, self.layout, len(envs)
        if sources is self.staging:
            _, columns, addresses = self._pinned.pin()
        else:
            columns, addresses = self._readable(sources, steps * width), None
        if (adders := self._adders.get(width)) is None:
            adders = self._count_adders(width)
        if steps > 1 or priorities is not None or not adders:
            self._place_and_scatter(columns, steps, mask, priorities, ids, envs, breaks)
        else:
            self.needs_rebuild = layout.has_tree
            if mask is ids is breaks is None and width == layout.envs and self._is_verbatim:
                self._add_plainly(adders, columns, addresses or [*map(Tensor.data_ptr, columns)])
            else:
                first = envs.start
                self._add.run(adders, sources=columns, mask=mask, breaks=breaks, ids=ids, first_env=first, width=width)
        if layout.has_tree:
            self.refresh(steps, envs)
        self.needs_rebuild = False
        return self.known_faults()

    def _add_plainly(self, adders: int, columns: Sequence[Tensor], addresses: list[int]) -> None:
        """The commonest write goes straight to the driver, since aligned columns always take the same kernel."""
        is_aligned = not reduce(or_, addresses) & 15
        if is_aligned and self._plain_add is not None:
            kernel, settled = self._plain_add
            kernel.launch(adders, addresses + settled)
            return
        step = {"mask": None, "breaks": None, "ids": None, "first_env": 0, "width": self.layout.envs}
        if (launched := self._add.run(adders, sources=columns, **step)) is not None and is_aligned:
            self._plain_add = launched, self._add.words_by_name(sources=columns, **step)[len(columns) :]

    def _readable(self, sources: Sequence[Source], rows: int) -> Sequence[Any]:
        """The sources as tensors that kernels can read. Host values are pinned if they fit, or else uploaded."""
        for source in sources:
            if type(source) is not Tensor:
                staged = self._pinned.stage(sources, rows) if rows <= self.layout.envs else sources
                return self.table.on_device(staged, rows)
        return sources

    def _count_adders(self, width: int) -> int:
        """The programs of `add` for a step of so many envs, or 0 if that takes `place` and `scatter`."""
        layout = self.layout
        size = width * sum(math.prod(column.shape) * column.stored.itemsize for column in layout.columns)
        fits = layout.envs <= MOST_ADDED_ENVS and size <= MOST_ADDED_BYTES
        is_plain = not (layout.frames or layout.counts_steps)
        adders = self._adders[width] = blocks(layout.envs) + self.table.count_tiles(width) if fits and is_plain else 0
        return adders

    def _place_and_scatter(
        self,
        columns: Sequence[Tensor],
        steps: int,
        mask: Tensor | None,
        priorities: Tensor | None,
        ids: Tensor | None,
        envs: range,
        breaks: Tensor | None,
    ) -> None:
        layout, first, width = self.layout, envs.start, len(envs)
        rows, key = steps * width, (steps, mask is None, envs)
        words, comparers, place, placers, share, scatterers = self._grids.get(key) or self._find_grids(*key)
        scratch = self._scratch(words)
        if comparers:
            self._compare.run(
                comparers, sources=columns, mask=mask, scratch=scratch, rows=rows, first_env=first, width=width
            )
        terminated, truncated = layout.terminated, layout.truncated
        flags = (columns[terminated] if terminated >= 0 else scratch, columns[truncated] if truncated >= 0 else scratch)
        place.run(
            placers,
            flags=flags,
            mask=mask,
            breaks=breaks,
            ids=ids,
            scratch=scratch,
            steps=steps,
            share=share,
            first_env=first,
            width=width,
        )
        self.needs_rebuild = True
        self._scatter.run(
            scatterers, sources=columns, priorities=priorities, scratch=scratch, rows=rows, first_env=first, width=width
        )

    def _find_grids(self, steps: int, unmasked: bool, envs: range) -> WriteGrids:
        """They are kept for the latest few sizes."""
        layout, width, rows = self.layout, len(envs), steps * len(envs)
        env_block = BLOCK if steps == 1 else 1 if width < PLACED_ENVS else PLACED_ENVS
        step_block = BLOCK // env_block
        independent = unmasked and not self._stack and not layout.counts_steps
        share = step_block if independent else steps
        lanes = DIFFERS + self._compared_lanes if layout.frames or layout.compares_early else MARK + 1
        if len(self._grids) >= KEPT_GRIDS:
            self._grids.clear()
        grids = self._grids[steps, unmasked, envs] = WriteGrids(
            scratch_words=STAGED_WORDS * width + PLAN_GAP + lanes * rows,
            comparers=blocks(rows, self._compare_rows) * self._compared_lanes,
            place=self.launcher("place", step_block=step_block, env_block=env_block),
            placers=blocks(width, env_block) * blocks(steps, share),
            share=share,
            scatterers=blocks(width) + blocks(layout.envs - envs.stop) + blocks(rows) + self.table.count_tiles(rows),
        )
        return grids

    def link(self) -> int:
        cursors = self.state["link_cursors"]
        lanes = cursors.shape[1] // self.layout.envs
        self._link.run(self._linkers, votes=self.state["votes"], link_cursors=cursors, lanes=lanes)
        return 0 if self.defers_faults else self.excess_jumps()

    def _set_newest_aside(self, ids: Tensor) -> None:
        layout, heads = self.layout, self.cursors[HEAD]
        envs = torch.arange(layout.envs, device=self.device)
        newest = envs * layout.strides[0] + (heads - 1) % layout.rows * layout.strides[1]
        sources = newest.where(self.cursors[KEPT_AT] != heads, envs + layout.slots)
        for index in layout.repeated:
            store = self.table.stores[index]
            store[layout.slots :].copy_(store.index_select(0, sources))
        self.cursors[KEPT_AT].copy_(heads)

    def _prepare(self, read: Read) -> GpuRead:
        return GpuRead(self, read)

    def find(self, ids: Tensor, only_drawable: bool) -> Tensor:
        slots, count = torch.empty_like(ids), ids.numel()
        self.launcher("find")(blocks(count), ids=ids, slots=slots, count=count, only_drawable=int(only_drawable))
        return slots

    def set_priorities(self, ids: Tensor, priorities: Tensor) -> int:
        if not (count := ids.numel()):
            return 0
        slots = self._scratch(count)
        self.needs_rebuild = True
        if count <= ONE_PROGRAM_ROWS:
            self._set_few_priorities.run(1, ids=ids, priorities=priorities, slots=slots, count=count)
        else:
            for claims in (True, False):
                launch = self.launcher("set_priorities", claims=claims, settles=not claims, repairs=False)
                launch(blocks(count), ids=ids, priorities=priorities, slots=slots, count=count)
            self._repair_by_level(slots, count)
        self.needs_rebuild = False
        return self.known_faults()

    def _refresh(self, steps: int, envs: range, dropped: int) -> None:
        layout, first, width = self.layout, envs.start, len(envs)
        newest = min(layout.rows, steps + layout.span - 1)
        count = width * (newest + min(layout.rows, 2 * self._stack * steps + dropped))
        slots = self._scratch(count)
        if count <= ONE_PROGRAM_ROWS:
            self._refresh_few.run(1, slots=slots, count=count, newest=newest, first_env=first, width=width)
            return
        launch = self.launcher("refresh", repairs=False)
        launch(blocks(count), slots=slots, count=count, newest=newest, first_env=first, width=width)
        if width * (newest + dropped) <= ONE_PROGRAM_ROWS:  # few of the other candidates will have changed
            self._repair(1, slots=slots, count=count, lowest=1, stop=len(self.levels))
        else:
            self._repair_by_level(slots, count)

    def _repair_by_level(self, slots: Tensor, count: int) -> None:
        for height in range(1, len(self.levels)):
            self._repair(blocks(count), slots=slots, count=count, lowest=height, stop=height + 1)

    def overwrite(self, ids: Tensor, sources: Sequence[Source | None], steps: range) -> None:
        count, length = ids.numel(), self.layout.length
        slots, rows = self._prepare(Read(GET, (count,), columns=())).plan(ids), count * len(steps)
        if len(steps) < length:
            slots = slots[: count * length].view(count, length)[:, steps.start : steps.stop].contiguous()
        self.needs_rebuild = True
        for claims in (True, False):
            self.launcher("keep_last", claims=claims)(blocks(rows), slots=slots, count=rows)
        self.needs_rebuild = False
        self.table.scatter_rows(slots, rows, sources)

    def bind_listing(self) -> BoundLaunch:
        band = listed_band(self.layout.envs)
        launcher = self.launcher("list_episodes", step_block=BLOCK // band, env_block=band)
        bands = blocks(self.layout.envs, band)
        return BoundLaunch(launcher, bands, listed=self.episode_list(), bands=bands)

    def list_episodes(self) -> None:
        self.bind_listing()([], [])

    def _numbered_episodes(self, advance: int) -> Tensor:
        """Brings the index up to date, and moves DRAWS on by `advance`."""
        (numbers, indexed), envs = self.episode_index(), self.layout.envs
        env_block = 1 if envs < PLACED_ENVS else PLACED_ENVS
        launch = self.launcher("number_episodes", step_block=BLOCK // env_block, env_block=env_block)
        launch(blocks(envs, env_block), numbers=numbers, indexed=indexed, advance=advance)
        return numbers

    def episode_bounds(self, ids: Tensor, first: Tensor, last: Tensor, ended: Tensor) -> None:
        numbers, count = self._numbered_episodes(0), ids.numel()
        launch = self.launcher("episode_bounds")
        launch(blocks(count), ids=ids, first=first, last=last, ended=ended, numbers=numbers, count=count)

    def choose_goals(self, ids: Tensor, goals: Tensor, rule: GoalRule) -> None:
        self._find_goals(ids, goals, None, (), [], rule)

    def relabel(self, output: Output, copies: GoalCopies, goals: Tensor, chosen: Tensor, rule: GoalRule) -> None:
        ids, targets = output.attribute("ids"), [output.tensors[place] for place in copies.places]
        if copies.start:
            ids, *targets = (tensor[copies.start :] for tensor in (ids, *targets))
        self._find_goals(ids, goals, chosen, copies.columns, targets, rule)

    def _find_goals(
        self,
        ids: Tensor,
        goals: Tensor,
        chosen: Tensor | None,
        columns: tuple[int, ...],
        targets: list[Tensor],
        rule: GoalRule,
    ) -> None:
        strategy, gamma, share, advance = rule
        numbers, count = self._numbered_episodes(advance), ids.numel()
        for start in range(0, len(columns) or 1, MOST_GOAL_COPIES):  # Every launch chooses the same goals.
            copied = columns[start : start + MOST_GOAL_COPIES]
            parts = max([1, *(self.table.count_column_tiles(1, index) for index in copied)])
            self.launcher("choose_goals", copied=copied).run(
                blocks(count, self._rows_of_a_program(copied)) * parts,
                targets=targets[start : start + MOST_GOAL_COPIES] or [goals],  # Any tensor stands in for none.
                ids=ids,
                goals=goals,
                chosen=chosen,
                numbers=numbers,
                gamma=gamma if isinstance(gamma, Tensor) else None,
                gamma_bits=address_and_bits(gamma)[1],
                share_bits=address_and_bits(share)[1],
                count=count,
                parts=parts,
                strategy=strategy,
            )

    def rebuild(self) -> None:
        self.state["last_writer"].zero_()
        self.state["arrivals"].zero_()
        super().rebuild()
