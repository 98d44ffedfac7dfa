"""What `place` knows of the flags, which it reads as integers."""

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


def flag_arguments(layout: Layout) -> dict[str, int]:
    """For each flag: its truth bits, the largest of them that is no NaN, and the fault for one that is, or 0."""
    arguments = {}
    for name, column in (("terminated", layout.terminated), ("truncated", layout.truncated)):
        largest = _LARGEST_NUMBER.get(layout.columns[column].stored, 0) if column >= 0 else 0
        arguments[f"{name}_bits"], arguments[f"{name}_largest"] = layout.truth_bits(column), largest
        arguments[f"{name}_fault"] = MISFIT | misfit_bit(column) if largest else 0
    return arguments
