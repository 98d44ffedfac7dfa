"""The schema that a first write fixes: the nesting of a step, and each leaf's shape and dtype."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._inputs.arrays import LISTS, as_array, dtype_of, first_item
from .._options import Path
from . import nesting
from .leaf import NUMBERS, Leaf
from .nesting import Nest, label

_PYTHON_DTYPES = {torch.float64: torch.float32, torch.complex128: torch.complex64, torch.uint64: torch.int64}


def first_row(path: Path, value: Any, lead: tuple[int, ...], batch_dim: int) -> tuple[tuple[int, ...], torch.dtype]:
    """The row shape and dtype that a leaf's first value gives it."""
    array = as_array(label(path), value, under_mask=True)
    shape, dtype = tuple(array.shape), dtype_of(array)
    if type(value) in (int, float, complex) or (type(value) in LISTS and not _holds_arrays(path, value)):
        dtype = _PYTHON_DTYPES.get(dtype, dtype)
    if isinstance(value, NUMBERS) and not batch_dim:
        return (), dtype
    outer = max(len(lead) - 1, 0)
    start, stop = outer + batch_dim, len(lead) + batch_dim
    if len(shape) < stop or shape[:outer] + shape[start:stop] != lead:
        expected = ", ".join(map(str, (*lead[:outer], *["*"] * batch_dim, *lead[outer:], "...")))
        raise ValueError(f"{label(path)} must have shape ({expected}), one row for each env and step, got {shape}")
    return shape[outer:start] + shape[stop:], dtype


def _holds_arrays(path: Path, items: Any) -> bool:
    """Arrays have chosen their dtype, and keep it when they are stacked."""
    return bool(getattr(first_item(label(path), items), "ndim", 0))


def count_steps(values: Sequence[tuple[Path, Any, int]], has_envs: bool) -> int | None:
    """The length of the time axis, from the first of (path, value, batch_dim) that is an array."""
    for path, value, batch_dim in values:
        if value is not None and not isinstance(value, NUMBERS):
            shape, axis = as_array(label(path), value, under_mask=True).shape, 0 if has_envs else batch_dim
            if len(shape) <= axis:
                raise ValueError(f"{label(path)} must have a time axis at {axis}, got shape {tuple(shape)}")
            return int(shape[axis])
    return None


class Schema:
    def __init__(self, nest: Nest, leaves: Sequence[Leaf], device: torch.device) -> None:
        self.nest = nest
        self.leaves = leaves
        self.device = device
        # The names of a step with no nesting, which is read and rebuilt without recursion.
        self.flat_names = list(nest) if all(isinstance(node, int) for node in nest.values()) else None

    def fields(self, tensors: Sequence[Tensor]) -> Mapping[Any, Any]:
        names = self.flat_names
        return nesting.fill(self.nest, tensors) if names is None else dict(zip(names, tensors))  # noqa: B905
