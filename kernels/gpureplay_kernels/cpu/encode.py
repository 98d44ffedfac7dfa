"""Encodes the floats of one staged step. For so few values, NumPy's calls would cost several times the whole write.

Each kernel returns how many values need a closer look, which the caller then gives them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .native import direct, float32s, float64s, kernel, uint8s

_LARGEST = float(np.finfo(np.float32).max)


@kernel
def _narrow(source: int, target: int, count: int) -> int:
    wide, narrow, doubtful = float64s(source), float32s(target), 0
    for i in range(count):
        narrow[i] = wide[i]
        doubtful += (wide[i] > _LARGEST) | (wide[i] < -_LARGEST)
    return doubtful


@kernel
def _quantize(source: int, target: int, count: int, low: float, high: float, single: int) -> int:
    wide, levels, doubtful = float64s(source), uint8s(target), 0
    scale, lowest, highest = 255 / (high - low), low - (high - low), high + (high - low)
    for i in range(count):
        value = np.float64(np.float32(wide[i])) if single else wide[i]
        doubtful += not ((value >= lowest) & (value <= highest))
        level = (value - low) * scale
        level = level if level > 0 else 0.0
        levels[i] = np.int32(np.rint(level if level < 255 else 255.0))
    return doubtful


def encoder(
    wide: NDArray[np.float64], target: NDArray[Any], quantize: tuple[float, float] | None, single: bool
) -> Callable[[], int]:
    places = wide.ctypes.data, target.ctypes.data, wide.size
    if quantize is None:
        return partial(direct(_narrow, int, int, int), *places)
    low, high = map(float, quantize)
    return partial(direct(_quantize, int, int, int, float, float, int), *places, low, high, int(single))
