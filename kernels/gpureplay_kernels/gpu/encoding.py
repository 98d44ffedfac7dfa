"""What a write's kernels know of the columns that they narrow or quantize.

They find the same misfits as the facade's rules do on the host. One of those is for a row of a quantized column in
which most values are far outside the range, so it needs counts over a row that several programs may share. Each adds
its part to one int64 counter, which holds the elements seen, those that are far, and those that are not zero. The
addition that completes the row returns all three, and is followed by a reset to 0. No program waits for another.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..layout import ENOUGH_ROWS, FLOAT_KINDS, LOOKUP, MISFIT, SIGNED, UNSIGNED, VERBATIM, Column, Layout, misfit_bit

UNSHARED_ELEMENTS = 32  # So short a piece is within one warp, or one tile, on either backend.


@dataclass(frozen=True)
class Encoding:
    """The default is for a column whose sources always have the stored dtype."""

    encode: int = VERBATIM  # as `Column.encode`
    given: int = VERBATIM  # the kind of float that a source has before it is encoded
    given_bytes: int = 0
    stored_bytes: int = 8
    fault: int = 0
    # Integers fit from `lowest` to `highest`. Quantized values beyond those are far.
    lowest: float = 0
    highest: float = 0
    low: float = 0  # A value's level is `(value - low) * scale`, rounded and clamped.
    scale: float = 0
    elements: int = 0  # in a row. Where that is 1, all rows of a write are counted together.
    least_far: int = 0  # Fewer far values are outliers, even if they are the majority.
    counter: int = 0  # Row i of a write has counter `counter + i * counter_step`, if it needs one.
    counter_step: int = 0


def _counted(columns: Sequence[Column]) -> tuple[list[int], list[int]]:
    """The columns that have one counter for a write, and those that have one for each row."""
    quantized = {index: column for index, column in enumerate(columns) if column.encode == LOOKUP}
    by_write = [index for index, column in quantized.items() if column.is_judged_across_rows]
    shared = [index for index, c in quantized.items() if c.pieces > 1 or c.piece_elements > UNSHARED_ELEMENTS]
    return by_write, [index for index in shared if index not in by_write]


def count_counters(layout: Layout) -> int:
    by_write, by_row = _counted(layout.columns)
    return max(1, len(by_write) + len(by_row) * layout.most_rows)


def encodings_of(columns: Sequence[Column]) -> list[Encoding]:
    by_write, by_row = _counted(columns)
    counters = {index: at for at, index in enumerate(by_write + by_row)}
    return [_encoding(index, column, counters.get(index, 0), len(by_row)) for index, column in enumerate(columns)]


def _encoding(index: int, column: Column, counter: int, row_counters: int) -> Encoding:
    if column.encode == VERBATIM:
        return Encoding()
    own: dict[str, Any] = {}
    if column.encode in (SIGNED, UNSIGNED):
        own = {"lowest": torch.iinfo(column.stored).min, "highest": torch.iinfo(column.stored).max}
    if column.quantize:
        low, high = map(float, column.quantize)
        own = {
            "lowest": low - (high - low),
            "highest": high + (high - low),
            "low": low,
            "scale": 255 / (high - low),
            "elements": math.prod(column.shape),
            "least_far": ENOUGH_ROWS if column.is_judged_across_rows else 2,
            "counter": counter,
            "counter_step": 0 if column.is_judged_across_rows else row_counters,
        }
    given, fault = FLOAT_KINDS.get(column.dtype, VERBATIM), MISFIT | misfit_bit(index)
    return Encoding(column.encode, given, column.dtype.itemsize, column.stored.itemsize, fault, **own)
