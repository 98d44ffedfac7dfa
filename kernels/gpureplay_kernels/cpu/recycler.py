"""Keeps the memory of a few large batches once they are dropped.

The allocator would give it back to the system, and the next batch would pay a fault for each page.
"""

import contextlib
import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

RECYCLED_BYTES = range(1 << 23, (1 << 28) + 1)  # of one array; the allocator is quicker for smaller ones
KEPT_BLOCKS, KEPT_BYTES = 16, 1 << 29


class Recycler:
    """A block comes back only when the array over it dies, and every tensor of that memory keeps the array alive.

    That may happen on any thread, in the middle of any line. So there is no lock, and each step on the deque is atomic.
    """

    def __init__(self) -> None:
        self._free: deque[NDArray[np.uint8]] = deque(maxlen=KEPT_BLOCKS)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if size not in RECYCLED_BYTES:
            return np.empty(shape, dtype)
        block = self._take(size + 64)
        array: NDArray[Any] = np.ndarray(shape, dtype, block, -block.ctypes.data % 64)
        weakref.finalize(array, _give_back, weakref.ref(self), block).atexit = False
        return array

    def _take(self, size: int) -> NDArray[np.uint8]:
        """The newest block of that size, which is the likeliest to be in the cache."""
        with contextlib.suppress(IndexError):
            for _ in range(len(self._free)):
                block = self._free.pop()
                if block.size == size:
                    return block
                self._free.appendleft(block)
        return np.empty(size, np.uint8)

    def keep(self, block: NDArray[np.uint8]) -> None:
        self._free.append(block)
        with contextlib.suppress(IndexError):
            while sum(kept.size for kept in self._free.copy()) > KEPT_BYTES:
                self._free.popleft()


def _give_back(reference: "weakref.ref[Recycler]", block: NDArray[np.uint8]) -> None:
    if (recycler := reference()) is not None:
        recycler.keep(block)
