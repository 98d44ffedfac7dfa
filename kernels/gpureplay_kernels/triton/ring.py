"""The Triton ring: binds each kernel to what it is compiled for."""

import dataclasses
from typing import Any

import torch
import triton

from ..gpu.flags import flag_format
from ..gpu.geometry import BLOCK, REGISTERS, RESIDENT_THREADS
from ..gpu.ring import GpuRing
from ..layout import Layout
from . import add, among, by_episode, compare, draw, episodes, link, place, rows, scatter, tree
from .constants import SIZES, Kind, State, Sum
from .fetch import fetch
from .images import gather_images
from .launch import TritonLauncher
from .read_rows import read_rows
from .table import TritonTable, image_tiling, skipping

# Planning is bound by latency, not occupancy. Left to itself, ptxas spills a few bytes to fit one more program.
PLANNING: dict[str, Any] = {} if torch.version.hip else {"maxnreg": 255}
# Five programs fit a multiprocessor, with no spills.
COPYING: dict[str, Any] = {} if torch.version.hip else {"maxnreg": 96}
READING: dict[str, Any] = {} if torch.version.hip else {"maxnreg": REGISTERS // RESIDENT_THREADS}
TREE = PLANNING | {"num_warps": 8}  # a thread for each entry of a BLOCK
THREADS = 128  # of a program with Triton's default of four warps
SEARCHED_ENTRIES = 8  # of a draw's program, two to a warp. On an H100, 32 plan windows at half the speed.

# Each kernel, and its compiler's options.
KERNELS: dict[str, tuple[Any, dict[str, Any]]] = {
    "add": (add.add, PLANNING),
    "compare": (compare.compare, COPYING),
    "link": (link.link, PLANNING),
    "place": (place.place, PLANNING),
    "scatter": (scatter.scatter, COPYING),
    "draw": (draw.draw, PLANNING),
    "fold_minima": (draw.fold_minima, TREE),
    "fetch": (fetch, {}),
    "gather": (draw.gather, {}),
    "read_rows": (read_rows, READING),
    "gather_images": (gather_images, {"enable_fp_fusion": False}),
    "list_episodes": (by_episode.list_episodes, TREE),
    **{name: (getattr(among, name), TREE) for name in ("pick", "pick_distinct")},
    "find": (rows.find, {}),
    **{name: (getattr(tree, name), TREE) for name in ("set_priorities", "refresh", "repair", "keep_last")},
    **{name: (getattr(episodes, name), TREE) for name in ("number_episodes", "episode_bounds", "choose_goals")},
}


class TritonRing(GpuRing):
    table_type = TritonTable
    table: TritonTable
    team_entries, program_threads = SEARCHED_ENTRIES, THREADS

    def __init__(self, layout: Layout, device: torch.device, seed: int) -> None:
        super().__init__(layout, device, seed)
        self._write_sizes()

    def _write_sizes(self) -> None:
        self.state["sizes"].copy_(torch.tensor([self.numbers()[name] for name in SIZES], device="cpu"))

    def _rebind(self) -> None:
        self._write_sizes()
        super()._rebind()

    def _own_sizes(self) -> None:
        self.state = self.state | {"sizes": self.allocate_late("read of single rows", len(SIZES), torch.int64)}
        self._write_sizes()

    @classmethod
    def _state_shapes(cls, layout: Layout) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        return super()._state_shapes(layout) | {"sizes": ((len(SIZES),), torch.int64)}

    def _describe(self) -> None:
        layout, numbers = self.layout, self.numbers()
        self.program_entries = SEARCHED_ENTRIES if layout.has_tree else THREADS
        self._arguments = self.table.arguments | {
            "ring": State(*(self.state[name] for name in State._fields)),
            "kind": Kind(**{field.name: numbers[field.name] for field in dataclasses.fields(Kind)}),
            "entries": self.program_entries,
            "flag_format": flag_format(layout),
            "step_discounts": self.step_discounts,
        }

    def _rows_of_a_program(self, compared: tuple[int, ...]) -> int:
        return min((self.table.tilings[index].rows for index in compared), default=BLOCK)

    def _make_launcher(self, kernel: str, skipped: tuple[int, ...] = (), **fixed: Any) -> TritonLauncher:
        function, options = KERNELS[kernel]
        if (copied := fixed.get("copied")) is not None:
            own, aligned = episodes.goal_arguments(self._arguments, copied, self.table.wide)
            own["row_block"] = self._rows_of_a_program(copied)
            return TritonLauncher(function, self.device, own, aligned, **options)
        if (compared := fixed.pop("compared", None)) is not None:
            fixed["row_block"] = self._rows_of_a_program(compared)
            skipped = tuple({*range(len(self.layout.columns))} - {*compared})
            # A tile would spill if it has an address for each word of narrow observations, or encodes them.
            if not self.layout.frames or self.layout.encoded.intersection(compared):
                options = PLANNING
        fixed["columns"] = skipping(self.table.tilings, skipped)
        if kernel == "read_rows":
            fixed["entries"] = THREADS
            fixed["columns"] = tuple(dataclasses.replace(t, rows=min(t.rows, THREADS)) for t in fixed["columns"])
        if summed := fixed.pop("summed", None):
            widths = [self.layout.columns[index].piece_elements if index >= 0 else 0 for index in summed]
            fixed["sums"] = tuple(Sum(width, min(8, triton.next_power_of_2(max(width, 1)))) for width in widths)
            # A tuple of pointers can have no gaps, so any float32 tensor stands in for a column that is left out.
            fixed["summands"] = tuple(
                self.float32_store(index) if width else self.priorities
                for index, width in zip(summed, widths, strict=True)
            )
        fixed["images"] = tuple(
            image_tiling(each, self.layout.columns[each.column]) for each in fixed.get("images", ())
        )
        wide = self.table.wide if {"sources", "outs"} & function.parameters.keys() else ()
        return TritonLauncher(function, self.device, self._arguments | fixed, wide, **options)
