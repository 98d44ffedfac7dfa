"""Warns of host values that a leaf will not give back as they were meant. Values on a GPU are never read."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpureplay_kernels.warn import Warned

from .._inputs.arrays import Array, as_array, masked_message, on_host

_largest = functools.cache(lambda dtype: torch.finfo(dtype).max)


class Losses:
    """Of one leaf. Arrays are [*rows, ...] or one number, and `mask` is the write's own, as the user gave it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.warned = Warned()

    def masked(self, hidden: NDArray[np.bool_], mask: Any) -> None:
        if _written(hidden, mask).any():
            self.warned.once("masked", masked_message(self._name))

    def nan_flag(self, array: Array, mask: Any) -> None:
        values = None if "nan" in self.warned else on_host(array)
        if values is not None and np.count_nonzero(nans := values != values) and _written(nans, mask).any():
            self.warned.once(
                "nan",
                f"{self._name} holds NaN, which counts as true and so ends the episode there. For a row that has "
                "no flag, such as a placeholder at a reset, write 0",
            )

    def overflow(self, array: Array, dtype: torch.dtype, mask: Any) -> None:
        values = None if "overflow" in self.warned else on_host(array)
        if values is None:
            return
        largest = _largest(dtype)
        if values.dtype.kind == "c":
            sizes = np.maximum(abs(values.real), abs(values.imag))
        else:  # in a dtype that holds `largest`
            sizes = abs(values if values.dtype.kind == "f" and values.itemsize > 2 else values.astype(np.float64))
        if not np.count_nonzero(beyond := sizes > largest):
            return
        if (lost := _written(beyond & np.isfinite(sizes), mask)).any():
            self.warned.once(
                "overflow",
                f"{self._name} is stored as {dtype}, which ends at {largest:g} and cannot hold {values[lost][0]:g}. "
                "Scale the values down, or choose a dtype with more range in its Field",
            )

    def clamping(self, array: Array, low: float, high: float, mask: Any) -> None:
        """Clamping outliers is what `quantize` is for. Values on another scale altogether are a mistake."""
        values = None if "clamped" in self.warned else on_host(array)
        if values is None or values.dtype.kind == "b":
            return
        if values.dtype == np.uint8:
            if high >= 255 or not _written(values > high, mask).any():
                return
        else:
            wide, width = values if values.dtype == np.float32 else values.astype(np.float64), high - low
            lowest, highest = np.float64(low - width), np.float64(high + width)
            if np.count_nonzero(far := (wide < lowest) | (wide > highest)) < 2:
                return
            count = np.count_nonzero(_written(far, mask))
            if count < 2 or 2 * count <= np.count_nonzero(_written(wide != 0, mask)):
                return
        least, most = float(values.min()), float(values.max())
        self.warned.once(
            "clamped",
            f"{self._name} is quantized from {low:g} to {high:g}, and its values from {least:g} to {most:g} are "
            "clamped to that, not scaled. Give quantize the range of the values as they are written. Pixels need no "
            "Field: store them as uint8, and scale them as they are read, with "
            "sample(..., images={name: Image(dtype=torch.float32, scale=1 / 255)})",
        )


def _written(chosen: NDArray[np.bool_], mask: Any) -> NDArray[np.bool_]:
    """`chosen`, less the rows that a mask on the host leaves out."""
    if mask is None or (isinstance(mask, Tensor) and not mask.is_cpu):
        return chosen
    kept = on_host(as_array("mask", list(mask) if isinstance(mask, tuple) else mask))
    if kept is None:
        return chosen
    if kept.size == 1 or not chosen.ndim:
        return np.asarray(chosen & kept.any())
    return np.asarray(chosen.reshape(kept.size, -1) & kept.reshape(-1, 1)).reshape(chosen.shape)
