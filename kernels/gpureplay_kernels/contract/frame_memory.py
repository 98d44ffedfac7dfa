"""The memory behind one column of frames, which can be exchanged for a larger one without holding both."""

import mmap

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class HostBytes:
    """Uninitialized whole pages. The system commits each when it is first written."""

    def __init__(self, size: int) -> None:
        # NumPy asks the kernel for huge pages, which spare random reads most of their TLB misses.
        self._block = np.empty(size + 2 * mmap.PAGESIZE, np.uint8)
        self._start, self._size = -self._block.ctypes.data % mmap.PAGESIZE, size

    @property
    def array(self) -> NDArray[np.uint8]:
        return self._block[self._start : self._start + self._size]

    def truncate(self, size: int) -> None:
        """Give the rest back to the system. No earlier view of `array` may be used after this."""
        self._block.resize(self._start + size + 1, refcheck=False)
        self._size = size


class FrameMemory:
    """Frames in ordinary host memory. Subclasses keep them where a GPU reaches them.

    Attributes:
        tensor: uint8 [size]. Frames may be put there at once, and kernels may use it after `publish`.
    """

    def __init__(self, size: int) -> None:
        self._host = HostBytes(size)
        self.tensor: Tensor = torch.from_numpy(self._host.array)

    def publish(self) -> None:
        """Make the frames reachable by the device, for the first time or after `withdraw`. It may be called again."""

    def withdraw(self, size: int) -> HostBytes:
        """Take at least the first `size` bytes away from the device, which must be idle. It may be called again."""
        return self._host
