"""Copies the attributes of a section to those of the whole batch, in one call."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .native import direct, int64s, kernel, memcpy

_WORDS = 5
SOURCES = -1  # As the start of a copy's values, this stands for the read's `source` in every word.


@kernel
def _copy_runs(table: int, copies: int, source: int, own: int, whole: int) -> None:
    for copy in range(copies):
        words = int64s(table + 8 * _WORDS * copy)
        start, target, runs, size, pitch = words[0], words[1], words[2], words[3], words[4]
        for run in range(runs):
            if start == SOURCES:
                for word in range(size >> 3):
                    int64s(whole + target + run * pitch)[word] = source
            else:
                memcpy(whole + target + run * pitch, own + start + run * size, size)


@cache
def _compiled() -> Any:
    return direct(_copy_runs, int, int, int, int, int)


class Runs:
    """Each copy has where its values start in the section's block, and a view of where they go in `block`."""

    def __init__(self, copies: list[tuple[int, NDArray[Any]]], block: NDArray[np.uint8], source: int) -> None:
        rows = []
        for start, view in copies:
            run, pitch = view, 0
            while not run.flags.c_contiguous:  # Only one axis is cut, so the runs are evenly spaced.
                run, pitch = run[0], run.strides[0]
            rows.append((start, view.ctypes.data - block.ctypes.data, view.size // run.size, run.nbytes, pitch))
        self._table = np.array(rows, np.int64)
        self._kernel, self._source = _compiled(), source
        self._address, self._copies = self._table.ctypes.data, len(rows)

    def copy(self, own: Any, whole: Any) -> None:
        """Both are `CpuOutput`s."""
        self._kernel(self._address, self._copies, self._source, own.address, whole.address)
