"""Finds episode boundaries in consecutive rows on the host, by the rules that the kernels follow."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpureplay_kernels.layout import Layout

from .state import Bytes

Flags: TypeAlias = NDArray[np.bool_]


def raised(columns: Mapping[int, Bytes], layout: Layout, *flags: int) -> Flags:
    """The rows in which any of these flag columns is set. A column of -1 never is."""
    result = np.zeros(len(next(iter(columns.values()))) if columns else 1, bool)
    for flag in flags:
        if flag >= 0:
            bits = np.ascontiguousarray(columns[flag]).view(f"i{layout.columns[flag].stored.itemsize}")[:, 0]
            result |= (bits.astype(np.int64) & layout.truth_bits(flag)).astype(bool)
    return result


def alike(rows: int, pairs: list[tuple[Any, Any]]) -> Flags:
    """For each row of [rows, ..., bytes], whether both sides of every pair are the same."""
    same = np.ones(rows, bool)
    for left, right in pairs:
        word = next((f"u{size}" for size in (8, 4, 2) if left.shape[-1] % size == 0 and left.size), "u1")
        differs = left.view(word) != right.view(word)
        # Nearly all rows follow, and finding the few that do not is several times quicker than reducing each row.
        if 8 * np.count_nonzero(differs) < differs.size:
            same[np.flatnonzero(differs) // (differs.size // rows)] = False
        else:
            same &= ~differs.any(tuple(range(1, differs.ndim)))
    return same


def apply_evidence(
    columns: Mapping[int, Bytes], layout: Layout, linked: Iterable[int], first: Flags, jumps: Flags
) -> None:
    """Update `first` and `jumps`, from row 1 on, by the flags and by these linked columns."""
    after_flag = np.zeros_like(first)
    if columns:
        after_flag[1:] = raised(columns, layout, layout.terminated, layout.truncated)[:-1]
    new_id, new_obs = np.zeros_like(first), np.zeros_like(first)
    for index in linked:
        repeats = layout.columns[index].repeats
        own, expected = np.ascontiguousarray(columns[index]), np.ascontiguousarray(columns[repeats])
        (new_id if repeats == index else new_obs)[1:] |= ~alike(len(first) - 1, [(own[1:], expected[:-1])])
    jumps |= new_obs & ~first
    jumps &= ~(after_flag | new_id)
    first |= after_flag | new_id | new_obs
