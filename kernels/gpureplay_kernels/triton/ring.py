"""The Triton ring: binds each kernel to what it is compiled for."""

import dataclasses
from typing import Any

import torch
import triton

from ..gpu.ring import GpuRing
from ..layout import OBS_FRAMES, Layout
from . import compare, draw, episodes, place, rows, scatter, tree
from .constants import SIZES, Kind, State
from .images import gather_images
from .launch import TritonLauncher
from .table import TritonTable, image_tiling, skipping

# Planning is bound by latency, not occupancy. Left to itself, ptxas spills a few bytes to fit one more program.
PLANNING: dict[str, Any] = {} if torch.version.hip else {"maxnreg": 255}
# Five programs fit a multiprocessor, with no spills.
COPYING: dict[str, Any] = {} if torch.version.hip else {"maxnreg": 96}
TREE = PLANNING | {"num_warps": 8}  # a thread for each entry of a BLOCK
SEARCHED_ENTRIES = 8  # of a draw's program, two to a warp. On an H100, 32 plan windows at half the speed.

# Each kernel, and its compiler's options.
KERNELS: dict[str, tuple[Any, dict[str, Any]]] = {
    "compare": (compare.compare, {}),
    "place": (place.place, PLANNING),
    "scatter": (scatter.scatter, COPYING),
    "draw": (draw.draw, PLANNING),
    "fold_minima": (draw.fold_minima, TREE),
    "gather": (draw.gather, {}),
    "gather_images": (gather_images, {"enable_fp_fusion": False}),
    "find": (rows.find, {}),
    **{name: (getattr(tree, name), TREE) for name in ("set_priorities", "refresh", "repair", "keep_last")},
    **{name: (getattr(episodes, name), TREE) for name in ("number_episodes", "episode_bounds", "choose_goals")},
}


class TritonRing(GpuRing):
    table_type = TritonTable
    table: TritonTable

    def __init__(self, layout: Layout, device: torch.device, seed: int) -> None:
        super().__init__(layout, device, seed)
        self._write_sizes()

    def _write_sizes(self) -> None:
        self.state["sizes"].copy_(torch.tensor([self.numbers()[name] for name in SIZES], device="cpu"))

    def _own_sizes(self) -> None:
        self.state = self.state | {"sizes": self.allocate_late("read of single rows", len(SIZES), torch.int64)}
        self._write_sizes()

    @classmethod
    def _state_shapes(cls, layout: Layout) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        return super()._state_shapes(layout) | {"sizes": ((len(SIZES),), torch.int64)}

    def _describe(self) -> None:
        layout, numbers = self.layout, self.numbers()
        self.program_entries = SEARCHED_ENTRIES if layout.has_tree else 128
        self._compare_rows = min((t.rows for t in self.table.tilings if t.lane == OBS_FRAMES), default=1)
        self._arguments = self.table.arguments | {
            "ring": State(**self.state),
            "kind": Kind(**{field.name: numbers[field.name] for field in dataclasses.fields(Kind)}),
            "entries": self.program_entries,
            "row_block": self._compare_rows,
            "terminated_bits": layout.truth_bits(layout.terminated),
            "truncated_bits": layout.truth_bits(layout.truncated),
            "step_discounts": self.step_discounts,
        }

    def _make_launcher(self, kernel: str, skipped: tuple[int, ...] = (), **fixed: Any) -> TritonLauncher:
        function, options = KERNELS[kernel]
        fixed["columns"] = skipping(self.table.tilings, skipped)
        fixed["reward_span"] = min(8, triton.next_power_of_2(max(fixed.get("reward_width", 0), 1)))
        fixed["images"] = tuple(
            image_tiling(each, self.layout.columns[each.column]) for each in fixed.get("images", ())
        )
        wide = self.table.wide if "COLUMNS" in function.parameters else ()
        return TritonLauncher(function, self.device, self._arguments | fixed, wide, **options)
