"""The CuPy ring: binds each kernel to the arguments that never change."""

from typing import Any

from ..gpu.geometry import BLOCK
from ..gpu.ring import GpuRing
from ..layout import OBS_FRAMES
from .launch import CupyLauncher
from .structs import members, pack
from .table import CupyTable

TEAM = 8  # threads that search the tree, or plan a window, for one entry


class CupyRing(GpuRing):
    table_type = CupyTable
    table: CupyTable

    def _describe(self) -> None:
        layout, table = self.layout, self.table
        framed = [index for index, column in enumerate(layout.columns) if column.lane == OBS_FRAMES] or [0]
        self.program_entries = BLOCK // TEAM if layout.has_tree else BLOCK
        self._compare_rows = max(1, BLOCK >> max(table.tilings[index].span_bits for index in framed))
        self._arguments = table.arguments | {
            "ring": pack(members("Ring"), self.numbers() | self.state),
            "block_rows": self._compare_rows,
            "first_column": framed[0],
            "stop_column": framed[-1] + 1,
            "terminated_bytes": layout.columns[layout.terminated].stored.itemsize,
            "terminated_bits": layout.truth_bits(layout.terminated),
            "truncated_bytes": layout.columns[layout.truncated].stored.itemsize,
            "truncated_bits": layout.truth_bits(layout.truncated),
            "step_discounts": self.step_discounts,
        }

    def _make_launcher(self, kernel: str, skipped: tuple[int, ...] = (), **fixed: Any) -> CupyLauncher:
        if images := fixed.pop("images", ()):  # their columns keep their addresses, and lose their tiles instead
            fixed |= self.table.image_arguments(images)
            skipped = tuple({*skipped} - {image.column for image in images})
        return CupyLauncher(kernel, self.device, self._arguments | fixed, self.table.copy._replace(skipped=skipped))
