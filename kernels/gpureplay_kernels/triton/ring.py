"""The Triton ring: which kernels each operation launches, and on what grids."""

import dataclasses
import math
import struct
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch
import triton
from torch import Tensor

from ..contract import NO_GAMMA, Output, Query, Ring, Scalar, Source
from ..gpu import GpuOutput, Scratch, empty_notes, on_device
from ..layout import DRAW, GET, NO_WINDOWS, OBS_FRAMES, READ_LANES, Layout
from . import compare, draw, place, rows, scatter, tree, words
from .launch import Launcher
from .table import TritonTable, count_tiles, skipping

BLOCK: int = words.BLOCK.value
ONE_PROGRAM_ROWS = 1024  # up to here a repair is quicker in one program than in a launch for each level
TREE_WARPS = 8  # a thread for each entry of a BLOCK

_FLOAT64, _INT64 = struct.Struct("d"), struct.Struct("q")


def _blocks(count: int, block: int = BLOCK) -> int:
    return -(-count // block)


def _split(scalar: Scalar) -> tuple[Tensor | None, int]:
    """A scalar as the kernels take it: a tensor, or else the bits of a float64."""
    return (scalar, 0) if isinstance(scalar, Tensor) else (None, _INT64.unpack(_FLOAT64.pack(scalar))[0])


def _kind(layout: Layout) -> words.Kind:
    kind = words.Kind(layout.boundary, layout.prioritized, layout.has_tree, layout.normalize_by_buffer)
    names = ("stack", "stacked", "zero_padding", "has_next", "overlap")
    return dataclasses.replace(kind, **{name: getattr(layout.frames, name) for name in names if layout.frames})


class TritonRing(Ring):
    table_type = TritonTable
    fan_bits = words.FAN_BITS.value
    table: TritonTable

    def __init__(self, layout: Layout, device: torch.device, seed: int) -> None:
        super().__init__(layout, device, seed)
        table, frame_length = self.table, layout.frames.length if layout.frames else 0
        depth, leaves_at = len(self.levels), sum(self.levels[:-1])
        sizes = (layout.envs, layout.rows, layout.length, layout.stride, frame_length, depth, leaves_at)
        self.state["sizes"].copy_(torch.tensor(sizes, device="cpu"))
        ring, kind = words.State(**self.state), _kind(layout)
        self._ring, self._kind, self._scratch = ring, kind, Scratch(table)
        self._plan_at = words.STAGED_WORDS.value * layout.envs + 1
        self._write_lanes = words.DIFFERS.value + kind.overlap if layout.frames else words.MARK.value + 1
        self._entries = 32 if layout.has_tree else 128  # of a draw's program; a search loads 32 masses for each
        self._readers: dict[tuple[int, bool], tuple[Launcher, Launcher, Any]] = {}
        self._count_tiles = lru_cache(16)(partial(count_tiles, table.tilings))

        def launcher(kernel: Any, *fixed: Any, warps: int = 4) -> Launcher:
            return Launcher(kernel, device, *fixed, warps=warps)

        self._compare_rows = min((t.rows for t in table.tilings if t.lane == OBS_FRAMES), default=1)
        self._compare = launcher(compare.compare, table.words, ring, table.tilings, kind, self._compare_rows)
        truth_bits = layout.truth_bits(layout.terminated), layout.truth_bits(layout.truncated)
        self._place = cache(partial(launcher, place.place, ring, kind, *truth_bits))
        self._scatter = launcher(scatter.scatter, table.words, ring, table.tilings, kind)
        self._find = launcher(rows.find, ring, kind)
        self._reweigh = cache(partial(launcher, tree.reweigh, ring, kind, warps=TREE_WARPS))
        self._refresh = cache(partial(launcher, tree.refresh, ring, kind, warps=TREE_WARPS))
        self._repair = launcher(tree.repair, ring, kind, warps=TREE_WARPS)
        self._keep_last = cache(partial(launcher, tree.keep_last, ring, warps=TREE_WARPS))

    @classmethod
    def _state_shapes(cls, layout: Layout) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        return super()._state_shapes(layout) | {"sizes": ((7,), torch.int64), "stamps": ((layout.slots,), torch.int32)}

    def write(
        self, sources: Sequence[Source], steps: int, mask: Tensor | None, priorities: Tensor | None, ids: Tensor | None
    ) -> int:
        layout, kind, count = self.layout, self._kind, steps * self.layout.envs
        dense: list[Any] = on_device(self.table, sources, count)
        scratch = self._scratch(self._plan_at + self._write_lanes * count)
        if kind.overlap:
            self._compare(_blocks(count, self._compare_rows) * kind.overlap, dense, (mask, scratch), count)
        step_block, env_block = (1, 128) if steps == 1 else (256, 1) if layout.envs < 16 else (16, 16)
        independent = mask is None and not kind.stack and kind.boundary == NO_WINDOWS
        share = step_block if independent else steps
        programs = _blocks(layout.envs, env_block) * _blocks(steps, share)
        flags = [dense[index] if index >= 0 else scratch for index in (layout.terminated, layout.truncated)]
        self._place(step_block, env_block)(programs, flags, (mask, ids, scratch), steps, share)
        self.unsettled = True
        programs = 1 + _blocks(count) + self._count_tiles(count)
        self._scatter(programs, dense, (priorities, scratch), count, self._plan_at)
        if layout.has_tree:
            self.refresh(steps)
        self.unsettled = False
        return 0

    def output(self, count: int, time_major: bool) -> GpuOutput:
        return GpuOutput(self.layout, count, time_major, self.device)

    def _reader(self, mode: int, summed: bool) -> tuple[Launcher, Launcher, Any]:
        """The draw, the gather and its count of tiles. If rewards are `summed`, the draw writes them."""
        reader = self._readers.get((mode, summed))
        if reader is None:
            layout, table, ring, entries = self.layout, self.table, self._ring, self._entries
            rewards, discounts = (
                table.words[index].view(torch.float32) if index >= 0 else None
                for index in (layout.reward if summed else -1, layout.discount)
            )
            width = math.prod(layout.columns[layout.reward].shape) if summed else 0
            span = min(8, triton.next_power_of_2(max(width, 1)))
            fixed = (rewards, discounts, ring, self._kind, mode, entries, width, span)
            tilings = skipping(table.tilings, layout.reward if summed else -1)
            reader = self._readers[mode, summed] = (
                Launcher(draw.draw, self.device, *fixed, warps=TREE_WARPS if layout.has_tree else 4),
                Launcher(draw.gather, self.device, table.words, table.lookups, ring, tilings, entries),
                lru_cache(16)(partial(count_tiles, tilings)),
            )
        return reader

    def _draw(
        self, query: Query, count: int, time_major: bool, notes: list[Any], returns: Tensor | None = None
    ) -> Tensor:
        """Fill the notes, and return the plan."""
        mode, given, n_step, gamma, _ = query
        programs = _blocks(count, self._entries)
        plan = self._scratch(READ_LANES * count * self.layout.length + 1 + count + programs)
        if gamma is NO_GAMMA and self.layout.boundary == NO_WINDOWS:
            notes = [*notes[:-1], None]
        gamma_tensor, gamma_bits = _split(gamma)
        given_count = 0 if given is None else given.numel()
        launch = self._reader(mode, returns is not None)[0]
        tensors = (*notes, returns, given, gamma_tensor, plan)
        launch(programs, None, tensors, count, given_count, n_step, gamma_bits, int(time_major))
        return plan

    def read(self, query: Query, output: Output) -> int:
        layout, count = self.layout, output.count
        fields, notes = output.tensors[:-5], output.tensors[-5:]
        summed = query.n_step > 1 and layout.reward >= 0
        plan = self._draw(query, count, output.time_major, notes, fields[layout.reward] if summed else None)
        _, gather, tiles = self._reader(query.mode, summed)
        weights, beta, beta_bits, finishers = None, None, 0, 1
        if query.mode == DRAW and layout.prioritized:
            weights, (beta, beta_bits), finishers = output.note("weights"), _split(query.beta), _blocks(count)
        planned = count * layout.length
        gather(finishers + tiles(planned), fields, (weights, beta, plan), count, planned, beta_bits)
        return 0

    def find(self, ids: Tensor) -> Tensor:
        slots = torch.empty_like(ids)
        self._find(_blocks(ids.numel()), None, (ids, slots), ids.numel())
        return slots

    def reweigh(self, ids: Tensor, priorities: Tensor) -> int:
        count = ids.numel()
        slots = self._scratch(count)
        self.unsettled = True
        if count <= ONE_PROGRAM_ROWS:
            self._reweigh(True, True, True)(1, None, (ids, priorities, slots), count)
        else:
            for claim in (True, False):
                self._reweigh(claim, not claim, False)(_blocks(count), None, (ids, priorities, slots), count)
            self._repair_by_level(slots, count)
        self.unsettled = False
        return 0

    def refresh(self, steps: int) -> None:
        layout = self.layout
        newest = min(layout.rows, steps + layout.length - 1)
        evicted = min(layout.rows, 2 * self._kind.stack * steps)
        count = layout.envs * (newest + evicted)
        slots = self._scratch(count)
        if count <= ONE_PROGRAM_ROWS:
            self._refresh(True)(1, None, (slots,), count, newest)
            return
        self._refresh(False)(_blocks(count), None, (slots,), count, newest)
        if layout.envs * newest <= ONE_PROGRAM_ROWS:  # few of the other candidates will have changed
            self._repair(1, None, (slots,), count, 1, len(self.levels))
        else:
            self._repair_by_level(slots, count)

    def _repair_by_level(self, slots: Tensor, count: int) -> None:
        for height in range(1, len(self.levels)):
            self._repair(_blocks(count), None, (slots,), count, height, height + 1)

    def overwrite(self, ids: Tensor, sources: Sequence[Source | None]) -> None:
        count, planned = ids.numel(), ids.numel() * self.layout.length
        notes = empty_notes(self.layout, count, False, self.device)
        slots = self._draw(Query(GET, ids, 1, NO_GAMMA, 0.0), count, False, notes)
        self.unsettled = True
        for claim in (True, False):
            self._keep_last(claim)(_blocks(planned), None, (slots,), planned)
        self.unsettled = False
        self.table.scatter_rows(slots, planned, sources)

    def rebuild(self) -> None:
        self.state["stamps"].zero_()
        super().rebuild()
