"""What `place` and `add` know of the flags, which they read as integers."""

from dataclasses import dataclass

import torch

from ..layout import MISFIT, Layout, misfit_bit

# Without its sign, a NaN is any bit pattern above these.
_LARGEST_NUMBER = {
    torch.float8_e4m3fn: 0x7E,
    torch.float8_e5m2: 0x7C,
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80 << 16,
    torch.float64: 0x7FF0 << 48,
}


@dataclass(frozen=True)
class FlagFormat:
    """For each flag: its column, the bytes of a value, and its truth bits, of which a missing flag has none.

    Then come the largest of those bits that is no NaN, and the fault for one that is. Both are 0 unless it is a float.
    """

    terminated_column: int
    terminated_bytes: int
    terminated_bits: int
    terminated_largest: int
    terminated_fault: int
    truncated_column: int
    truncated_bytes: int
    truncated_bits: int
    truncated_largest: int
    truncated_fault: int


def flag_format(layout: Layout) -> FlagFormat:
    return FlagFormat(*_describe(layout, layout.terminated), *_describe(layout, layout.truncated))


def _describe(layout: Layout, column: int) -> tuple[int, int, int, int, int]:
    if column < 0:
        return 0, 0, 0, 0, 0
    stored = layout.columns[column].stored
    largest = _LARGEST_NUMBER.get(stored, 0)
    return column, stored.itemsize, layout.truth_bits(column), largest, MISFIT | misfit_bit(column) if largest else 0
