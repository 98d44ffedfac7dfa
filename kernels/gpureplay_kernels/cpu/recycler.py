"""Keeps the memory of a few large batches once they are dropped.

The allocator would give it back to the system, and the next batch would pay a fault for each page.
"""

import math
import weakref
from collections import deque
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

RECYCLED_BYTES = range(1 << 18, (1 << 28) + 1)  # of one array; the allocator is quicker for smaller ones
KEPT_BLOCKS, KEPT_BYTES = 16, 1 << 29

Block = NDArray[np.uint8]


class Recycler:
    """A block comes back only when the array over it dies, and every tensor of that memory keeps the array alive.

    That may happen on any thread, in the middle of any line. So there is no lock, and each step on the deque is atomic.
    """

    def __init__(self) -> None:
        self._free: deque[Block] = deque(maxlen=KEPT_BLOCKS)
        self._lent: dict[int, tuple[object, Block]] = {}  # a weak reference to each live array, by its own id
        self._on_death = partial(_give_back, weakref.ref(self))

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if size not in RECYCLED_BYTES:
            return np.empty(shape, dtype)
        block = self._take(size)
        array: NDArray[Any] = np.ndarray(shape, dtype, block)
        watch = weakref.ref(array, self._on_death)
        self._lent[id(watch)] = watch, block
        return array

    def _take(self, size: int) -> Block:
        """The newest block of that size, which is the likeliest to be in the cache."""
        others = []
        try:
            while len(block := self._free.pop()) != size:
                others.append(block)
        except IndexError:
            block = np.empty(size + 64, np.uint8)
            block = block[-block.ctypes.data % 64 :][:size]
        self._free.extend(reversed(others))
        return block

    def keep(self, watch: object) -> None:
        self._free.append(self._lent.pop(id(watch))[1])
        try:
            while sum(map(len, self._free.copy())) > KEPT_BYTES:
                self._free.popleft()
        except IndexError:
            pass


def _give_back(reference: "weakref.ref[Recycler]", watch: object) -> None:
    if (recycler := reference()) is not None:
        recycler.keep(watch)
