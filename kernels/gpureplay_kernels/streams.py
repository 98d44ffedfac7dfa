"""Orders the work that different CUDA streams do on one buffer."""

import torch
from torch import Tensor

from .compat.torch import stream_getter


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device) -> None:
    """Call before an upload: a graph would replay it from host memory that is gone."""
    if capturing(device):
        raise ValueError("while a CUDA graph is captured, arrays must already be on the buffer's device")


class StreamOrder:
    def __init__(self, device: torch.device, held: list[Tensor]) -> None:
        self.device = device
        # Everything that kernels touch. It is never freed early, since a captured graph may point into it.
        self.held = held
        self._latest = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._stream_of = stream_getter()
        self._recorded: dict[int, int] = {}  # for each stream's handle, how much of `held` is known to be used on it

    def follow(self) -> None:
        """Make the current stream wait for the previous call's. The host does not wait.

        It waits for all that is queued there by now, so calls that stay on one stream need no event.
        """
        latest = self._latest
        if latest is None or self._stream_of(self.device.index) == latest.cuda_stream:
            return
        with torch.cuda.device(self.device):  # torch only tells whether the current device is capturing
            if capturing(self.device):  # a graph cannot wait for work outside it; who replays it orders it
                return
        current = torch.cuda.current_stream(self.device)
        current.wait_stream(latest)
        for tensor in self.held[self._recorded.get(current.cuda_stream, 0) :]:
            tensor.record_stream(current)  # lasts until the tensor is freed, and delays its reuse
        self._recorded[current.cuda_stream] = len(self.held)
        self._latest = current
