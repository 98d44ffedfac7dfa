"""Frames that a GPU reaches: in its own memory, or in the host's."""

import torch
from torch import Tensor

from ..contract.frame_memory import FrameMemory, HostBytes
from .host_memory import LockedBlock


class DeviceFrames(FrameMemory):
    """Device memory cannot be given back in parts, so these wait on the host while a new block is allocated."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._copy: HostBytes | None = None
        self._size, self.tensor = size, self._allocate(size, device)

    def _allocate(self, size: int, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=device)

    def _free(self) -> None:
        self.tensor.untyped_storage().resize_(0)  # This frees it whatever views there still are.
        torch.cuda.empty_cache()  # Otherwise torch would keep the block beside the larger one.

    def publish(self) -> None:
        if self._copy is not None:
            tensor, frames = self._allocate(self._size, self.tensor.device), torch.from_numpy(self._copy.array)
            tensor[: len(frames)].copy_(frames)
            self.tensor, self._copy = tensor, None

    def withdraw(self, size: int) -> HostBytes:
        if self._copy is None:
            copy = HostBytes(size)
            torch.from_numpy(copy.array).copy_(self.tensor[:size])
            self._copy = copy
            self._free()
        return self._copy


class DriverFrames(DeviceFrames):
    """Offloaded frames in a block from the driver, for a GPU that cannot use the host's own addresses."""

    def _allocate(self, size: int, device: torch.device) -> Tensor:
        self._block = LockedBlock(size, device)
        return self._block.tensor()

    def _free(self) -> None:
        self._block.release()


class LockedFrames(FrameMemory):
    """Offloaded frames in ordinary host memory, which is page-locked while kernels use it."""

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__(size)
        self._device = device
        self._block: LockedBlock | None = None

    def publish(self) -> None:
        if self._block is None:
            self._block = LockedBlock(len(self.tensor), self._device, self._host)
        self.tensor = self._block.tensor()

    def withdraw(self, size: int) -> HostBytes:
        if self._block is not None:
            self._block.release()
            self._block = None
        return self._host
