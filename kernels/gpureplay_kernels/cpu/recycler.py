"""Keeps the memory of the latest large batches, for when they are dropped.

The allocator would give it back to the system, and the next batch would pay a fault for each page.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..compat.torch import tensor_maker
from ..contract import NUMPY_DTYPES
from .table import numpy_dtype

RECYCLED_BYTES = range(1 << 18, (1 << 28) + 1)  # of one array; the allocator is quicker for smaller ones
KEPT_BLOCKS, KEPT_BYTES = 64, 1 << 29  # those of live arrays included

Block = NDArray[np.uint8]


class Recycler:
    """A block is free once the array over it has died, and every tensor of that memory keeps the array alive.

    No code runs at that death: Python would discard a Ctrl-C that came during it. Callers hold the buffer's lock.
    """

    def __init__(self) -> None:
        self._blocks: list[tuple[weakref.ref[Any], Block]] = []  # each after its array, the newest first

    def maker(self, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
        """The function that makes an empty tensor."""
        size, kind = math.prod(shape) * dtype.itemsize, numpy_dtype(dtype)
        if size < RECYCLED_BYTES.start:
            return tensor_maker(shape, dtype, "cpu")

        def make() -> Tensor:
            if size in RECYCLED_BYTES:
                block = self._take(size)
                array: NDArray[Any] = np.ndarray(shape, kind, block)
                self._blocks.insert(0, (weakref.ref(array), block))
            else:
                array = np.empty(shape, kind)  # in huge pages, which torch does not ask for
            tensor = torch.from_numpy(array)
            return tensor if dtype in NUMPY_DTYPES else tensor.view(dtype)

        return make

    def _take(self, size: int) -> Block:
        """The newest free block of that size, which is the likeliest to be in the cache."""
        blocks = self._blocks
        for at, (array, block) in enumerate(blocks):
            if array() is None and len(block) == size:
                del blocks[at]
                return block
        total = size + sum(len(block) for _, block in blocks)
        while blocks and (len(blocks) >= KEPT_BLOCKS or total > KEPT_BYTES):
            # The oldest goes. If it is in use, its array keeps it.
            total -= len(blocks.pop()[1])
        block = np.empty(size + 64, np.uint8)
        return block[-block.ctypes.data % 64 :][:size]
