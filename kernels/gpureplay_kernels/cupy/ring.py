"""The CuPy ring: binds each kernel to the arguments that never change."""

import struct
from typing import Any

import torch

from ..forks import cached_property
from ..gpu.flags import flag_format
from ..gpu.geometry import BLOCK, MOST_READ_COLUMNS
from ..gpu.ring import GpuRing
from ..streams import capturing
from .launch import FEW_COLUMNS, Copy, CupyLauncher
from .structs import members, pack
from .table import CupyTable

TEAM = 8  # threads that search the tree, or plan a window or offsets, for one entry


class CupyRing(GpuRing):
    table_type = CupyTable
    table: CupyTable
    team_entries, program_threads = BLOCK // TEAM, BLOCK

    @cached_property
    def _summands(self) -> dict[str, Any]:
        """What `draw` knows of the columns that it can sum. A twin shares these, so making one uploads nothing."""
        table, sums = self.table, self.layout.sums
        described = [{"store": table.stores[index], "width": table.columns[index].piece_elements} for index in sums]
        return {
            "summands": table.keep_bytes(b"".join(pack(members("Summand"), each) for each in described) or b"\0"),
            "pointed": table.keep(torch.zeros(max(len(sums) - FEW_COLUMNS, 1), dtype=torch.int64, device="cpu")),
        }

    def _describe(self) -> None:
        layout, table = self.layout, self.table
        self.program_entries = BLOCK // TEAM if layout.has_tree else BLOCK
        self._arguments = (
            table.arguments
            | self._summands
            | {
                "ring": pack(members("Ring"), self.numbers() | self.state),
                "flag_format": pack(members("FlagFormat"), vars(flag_format(layout))),
                "step_discounts": self.step_discounts,
            }
        )

    def _rows_of_a_program(self, compared: tuple[int, ...]) -> int:
        return max(1, BLOCK >> max((self.table.tilings[index].span_bits for index in compared), default=0))

    def _make_launcher(self, kernel: str, skipped: tuple[int, ...] = (), **fixed: Any) -> CupyLauncher:
        copy = self.table.copy
        if (copied := fixed.get("copied")) is not None:
            fixed["copied"] = struct.pack(f"{len(copied)}i", *copied).ljust(4 * FEW_COLUMNS, b"\0")
            fixed["copy_count"], fixed["block_rows"] = len(copied), self._rows_of_a_program(copied)
            copy = copy._replace(carried=FEW_COLUMNS)
        if (compared := fixed.pop("compared", None)) is not None:
            fixed["block_rows"] = self._rows_of_a_program(compared)
            fixed["first_column"], fixed["stop_column"] = min(compared, default=0), max(compared, default=-1) + 1
        if summed := fixed.pop("summed", None):
            fixed["summand_count"], first = len(summed), 0
            if kernel == "draw":
                copy = Copy(FEW_COLUMNS, self._summands["pointed"])
            else:  # The returns follow the columns.
                first = fixed["column_count"] = len(self.layout.columns)
                fixed["band_tiles"] = self.table.count_tiles(BLOCK, skipped)
                copy = copy._replace(carried=FEW_COLUMNS if first + len(summed) <= FEW_COLUMNS else MOST_READ_COLUMNS)
            skipped += tuple(first + at for at, column in enumerate(summed) if column < 0)
        if fetches := fixed.get("fetches"):
            if capturing(self.device):  # The upload would not run until the graph does.
                raise RuntimeError("the first read of these offloaded fields must come before a graph is captured")
            fixed["fetches"] = self.table.keep_bytes(b"".join(pack(members("Fetch"), vars(each)) for each in fetches))
        if images := fixed.pop("images", ()):  # their columns keep their addresses, and lose their tiles instead
            fixed |= self.table.image_arguments(images)
            skipped = tuple({*skipped} - {image.column for image in images})
        return CupyLauncher(kernel, self.device, self._arguments | fixed, copy._replace(skipped=skipped))
