"""Page-locked host memory that a GPU's kernels read and write directly.

It comes from the driver, since torch's pinned allocator rounds sizes up to a power of two and keeps what is freed.
"""

import ctypes
import os
import weakref

import torch
from torch import Tensor

from ..streams import capturing
from . import driver

_PORTABLE, _DEVICE_MAP = 1, 2  # flags of cuMemHostAlloc
_unreleased: list[tuple[int, torch.device]] = []  # dropped while a graph was being captured


class _Block:
    """With unified addressing, the host and the GPU know the memory by the same address."""

    def __init__(self, size: int, device: torch.device) -> None:
        with driver.selected(device):
            address = driver.ask("cuMemHostAlloc", ctypes.c_size_t(size), _PORTABLE | _DEVICE_MAP).value
        weakref.finalize(self, _release, address, device, os.getpid()).atexit = False
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}


def _release(address: int, device: torch.device, owner: int) -> None:
    if os.getpid() == owner:  # a forked child cannot call the driver
        _unreleased.append((address, device))
        # Waiting for the GPU would spoil a capture, also one on another GPU.
        if not (capturing(device) or torch.cuda.is_current_stream_capturing()):
            release_dropped()


def release_dropped() -> None:
    while _unreleased:
        address, device = _unreleased.pop()
        with driver.selected(device):
            driver.library().cuCtxSynchronize()  # queued kernels may still use it
            driver.library().cuMemFreeHost(ctypes.c_void_p(address))


def allocate_on_host(size: int, device: torch.device) -> Tensor:
    """uint8 [size], which torch takes for a tensor on `device`. The memory is released with its last view."""
    if torch.version.hip:
        raise RuntimeError("offload needs an NVIDIA GPU; keep the buffer on device='cpu' and read it with batches()")
    try:
        block = _Block(size, device)
    except RuntimeError as error:
        raise MemoryError(
            f"offload needs {size:,} bytes of page-locked host memory, and the driver could not lock them ({error}). "
            "Offload fewer fields, or lower capacity"
        ) from error
    return torch.as_tensor(block, device=device)
