"""Page-locked host memory that a GPU's kernels read and write directly.

The driver locks it, since torch's pinned allocator rounds sizes up to a power of two and keeps what is freed.
"""

import ctypes
import mmap
import os
import weakref

import torch
from torch import Tensor

from ..contract.frame_memory import HostBytes
from ..streams import capturing
from . import driver

_PORTABLE, _DEVICE_MAP = 1, 2  # These are flags of both cuMemHostAlloc and cuMemHostRegister.
_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91  # This is a CUdevice_attribute.
_unreleased: list[tuple[int, torch.device, HostBytes | None]] = []  # These were dropped during a capture.


def can_lock_in_place(device: torch.device) -> bool:
    """Whether kernels can use the host's own address of memory that is locked after it was allocated."""
    if torch.version.hip:
        return False
    handle = driver.ask("cuDeviceGet", device.index, kind=ctypes.c_int)
    attribute = _CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
    return bool(driver.ask("cuDeviceGetAttribute", attribute, handle, kind=ctypes.c_int).value)


class LockedBlock:
    """New memory from the driver, or the given `host` bytes. The host and the GPU know it by the same address.

    It is released with the last view of its tensor, or earlier by `release`.
    """

    def __init__(self, size: int, device: torch.device, host: HostBytes | None = None) -> None:
        if torch.version.hip:
            raise RuntimeError(
                "offload needs an NVIDIA GPU; keep the buffer on device='cpu' and read it with batches()"
            )
        try:
            with driver.selected(device):
                if host is None:
                    address = driver.ask("cuMemHostAlloc", ctypes.c_size_t(size), _PORTABLE | _DEVICE_MAP).value
                else:
                    address, pages = host.array.ctypes.data, ctypes.c_size_t(size + -size % mmap.PAGESIZE)
                    driver.call("cuMemHostRegister_v2", ctypes.c_void_p(address), pages, _PORTABLE | _DEVICE_MAP)
        except RuntimeError as error:
            raise MemoryError(
                f"offload needs {size:,} bytes of page-locked host memory, and the driver could not lock them "
                f"({error}). Offload fewer fields, or lower capacity"
            ) from error
        self._device, self.release = device, weakref.finalize(self, _release, address, device, host, os.getpid())
        self.release.atexit = False
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}

    def tensor(self) -> Tensor:
        """uint8 [size], which torch takes for a tensor on the device."""
        return torch.as_tensor(self, device=self._device)


def _release(address: int, device: torch.device, host: HostBytes | None, owner: int) -> None:
    if os.getpid() == owner:  # a forked child cannot call the driver
        _unreleased.append((address, device, host))
        # Waiting for the GPU would spoil a capture, also one on another GPU.
        if not (capturing(device) or torch.cuda.is_current_stream_capturing()):
            release_dropped()


def release_dropped() -> None:
    while _unreleased:
        address, device, host = _unreleased.pop()
        with driver.selected(device):
            library = driver.library()
            library.cuCtxSynchronize()  # queued kernels may still use it
            (library.cuMemFreeHost if host is None else library.cuMemHostUnregister)(ctypes.c_void_p(address))
