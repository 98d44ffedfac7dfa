"""Which kernels each operation launches, and on what grids."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..contract import Read, Ring, Source
from ..layout import FAULTS, GET, NO_WINDOWS, Layout
from .geometry import BLOCK, DIFFERS, FAN_BITS, MARK, ONE_PROGRAM_ROWS, PLACED_ENVS, STAGED_WORDS, blocks
from .launch import Launcher
from .read import GpuRead
from .table import GpuTable

KEPT_GRIDS = 64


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
    `scatter` commits a whole write, and what follows it only derives state, under `needs_rebuild`.
    """

    fan_bits, can_offload = FAN_BITS, True
    table: GpuTable
    program_entries: int  # that a program of `draw` takes
    _compare_rows: int  # that a program of `compare` takes

    def __init__(self, layout: Layout, device: torch.device, seed: int) -> None:
        super().__init__(layout, device, seed)
        self._stack, self._overlap = (layout.frames.stack, layout.frames.overlap) if layout.frames else (0, 0)
        self._scratch = self.table.scratch
        self._plan_at = STAGED_WORDS * layout.envs + 1
        self._grids: dict[tuple[int, bool], WriteGrids] = {}
        self._launchers: dict[tuple[Any, ...], Launcher] = {}
        # The stores that `draw` reads, or None.
        self.rewards, self.step_discounts = (
            self.table.stores[index].view(-1).view(torch.float32) if index >= 0 else None
            for index in (layout.reward, layout.discount)
        )
        self._describe()
        self._compare, self._scatter = self.launcher("compare"), self.launcher("scatter")
        self._set_few_priorities = self.launcher("set_priorities", claims=True, settles=True, repairs=True)
        self._refresh_few, self._repair = self.launcher("refresh", repairs=True), self.launcher("repair")

    @classmethod
    def _state_shapes(cls, layout: Layout) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        # It is 0 between calls. Within one, it says which duplicate of an id came last.
        return super()._state_shapes(layout) | {"last_writer": ((layout.slots,), torch.int32)}

    @abstractmethod
    def _describe(self) -> None:
        """Work out the arguments that never change, `program_entries` and `_compare_rows`."""

    @abstractmethod
    def _make_launcher(self, kernel: str, **fixed: Any) -> Launcher: ...

    def launcher(self, kernel: str, **fixed: Any) -> Launcher:
        """The kernel with these arguments fixed, besides those that describe the ring and the table.

        A copy also takes `skipped`, the columns that it leaves out.
        """
        key = (kernel, *fixed.items())
        if key not in self._launchers:
            self._launchers[key] = self._make_launcher(kernel, **fixed)
        return self._launchers[key]

    def enter(self) -> None:
        self.table.streams.follow()
        if self.needs_rebuild:
            self.rebuild()

    def known_faults(self) -> int:
        return 0 if self.defers_faults else int(self.header[FAULTS])

    def write(
        self, sources: Sequence[Source], steps: int, mask: Tensor | None, priorities: Tensor | None, ids: Tensor | None
    ) -> int:
        layout = self.layout
        rows, key = steps * layout.envs, (steps, mask is None)
        columns = self.table.on_device(sources, rows)
        scratch_words, comparers, place, placers, share, scatterers = self._grids.get(key) or self._find_grids(*key)
        scratch = self._scratch(scratch_words)
        if comparers:
            self._compare(comparers, sources=columns, mask=mask, scratch=scratch, rows=rows)
        terminated, truncated = layout.terminated, layout.truncated
        flags = (columns[terminated] if terminated >= 0 else scratch, columns[truncated] if truncated >= 0 else scratch)
        place(placers, flags=flags, mask=mask, ids=ids, scratch=scratch, steps=steps, share=share)
        self.needs_rebuild = True
        self._scatter(
            scatterers, sources=columns, priorities=priorities, scratch=scratch, rows=rows, plan_at=self._plan_at
        )
        if layout.has_tree:
            self.refresh(steps)
        self.needs_rebuild = False
        return self.known_faults()

    def _find_grids(self, steps: int, unmasked: bool) -> WriteGrids:
        """They are kept for the latest few sizes."""
        layout, rows = self.layout, steps * self.layout.envs
        env_block = BLOCK if steps == 1 else 1 if layout.envs < PLACED_ENVS else PLACED_ENVS
        step_block = BLOCK // env_block
        independent = unmasked and not self._stack and layout.boundary == NO_WINDOWS
        share = step_block if independent else steps
        lanes = DIFFERS + self._overlap if layout.frames else MARK + 1
        if len(self._grids) >= KEPT_GRIDS:
            self._grids.clear()
        grids = self._grids[steps, unmasked] = WriteGrids(
            scratch_words=self._plan_at + lanes * rows,
            comparers=blocks(rows, self._compare_rows) * self._overlap,
            place=self.launcher("place", step_block=step_block, env_block=env_block),
            placers=blocks(layout.envs, env_block) * blocks(steps, share),
            share=share,
            scatterers=blocks(layout.envs) + blocks(rows) + self.table.count_tiles(rows),
        )
        return grids

    def prepare(self, read: Read) -> GpuRead:
        return GpuRead(self, read)

    def find(self, ids: Tensor) -> Tensor:
        slots = torch.empty_like(ids)
        self.launcher("find")(blocks(ids.numel()), ids=ids, slots=slots, count=ids.numel())
        return slots

    def set_priorities(self, ids: Tensor, priorities: Tensor) -> int:
        count = ids.numel()
        slots = self._scratch(count)
        self.needs_rebuild = True
        if count <= ONE_PROGRAM_ROWS:
            self._set_few_priorities(1, ids=ids, priorities=priorities, slots=slots, count=count)
        else:
            for claims in (True, False):
                launch = self.launcher("set_priorities", claims=claims, settles=not claims, repairs=False)
                launch(blocks(count), ids=ids, priorities=priorities, slots=slots, count=count)
            self._repair_by_level(slots, count)
        self.needs_rebuild = False
        return self.known_faults()

    def refresh(self, steps: int) -> None:
        layout = self.layout
        newest = min(layout.rows, steps + layout.length - 1)
        evicted = min(layout.rows, 2 * self._stack * steps)
        count = layout.envs * (newest + evicted)
        slots = self._scratch(count)
        if count <= ONE_PROGRAM_ROWS:
            self._refresh_few(1, slots=slots, count=count, newest=newest)
            return
        self.launcher("refresh", repairs=False)(blocks(count), slots=slots, count=count, newest=newest)
        if layout.envs * newest <= ONE_PROGRAM_ROWS:  # few of the other candidates will have changed
            self._repair(1, slots=slots, count=count, lowest=1, stop=len(self.levels))
        else:
            self._repair_by_level(slots, count)

    def _repair_by_level(self, slots: Tensor, count: int) -> None:
        for height in range(1, len(self.levels)):
            self._repair(blocks(count), slots=slots, count=count, lowest=height, stop=height + 1)

    def overwrite(self, ids: Tensor, sources: Sequence[Source | None]) -> None:
        rows = ids.numel() * self.layout.length
        slots = self.prepare(Read(GET, (ids.numel(),))).plan(ids)
        self.needs_rebuild = True
        for claims in (True, False):
            self.launcher("keep_last", claims=claims)(blocks(rows), slots=slots, count=rows)
        self.needs_rebuild = False
        self.table.scatter_rows(slots, rows, sources)

    def rebuild(self) -> None:
        self.state["last_writer"].zero_()
        super().rebuild()
