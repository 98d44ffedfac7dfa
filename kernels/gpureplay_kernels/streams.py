"""Orders the work that different CUDA streams do on one buffer."""

import torch
from torch import Tensor

from .compat.torch import keep_with_graph, stream_getter

# Up to here the driver takes its own copy of pageable memory at once, and does not wait for the stream.
SMALL_UPLOAD_BYTES = 64 << 10
_DEFAULT_STREAM = 0  # It cannot be captured.


def capturing(device: torch.device) -> bool:
    """Whether the device's current stream is capturing a CUDA graph."""
    if device.type != "cuda":
        return False
    if device.index == torch.cuda.current_device():  # Torch can only be asked about this one.
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device) -> None:
    """Call before an upload: a graph would replay it from host memory that is gone."""
    if capturing(device):
        raise ValueError("while a CUDA graph is captured, arrays must already be on the buffer's device")


class StreamOrder:
    """Orders a table's work across streams, and keeps its memory for the graphs that capture that work.

    Args:
        held: The tensors from torch's allocator that kernels touch. The list may grow, and never shrinks.
        offloaded: Likewise those in host memory, on which no stream can be recorded.
    """

    def __init__(self, device: torch.device, held: list[Tensor], offloaded: list[Tensor]) -> None:
        self.device, self.held, self.offloaded = device, held, offloaded
        self.is_captured = False  # This says whether the latest call went into a graph.
        self.was_captured = False  # This says whether any call has, after which rows can change unseen by the host.
        self._latest = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._event: torch.cuda.Event | None = None  # Each call's end reuses it, which earlier waits do not notice.
        self._ended: torch.cuda.Event | None = None  # This is that event, if it marks the end of the latest call.
        self._stream_of, self._gpu = stream_getter(), device.index
        self._recorded: dict[int, int] = {}  # for each stream's handle, how much of `held` is known to be used on it

    def follow(self) -> None:
        """Make the current stream wait for the previous call's. The host does not wait.

        Unless that call's end was marked, it waits for all that is queued there by now. So calls that stay on one
        stream need no event.
        """
        if (latest := self._latest) is None:
            return
        ended, self._ended = self._ended, None
        handle = self._stream_of(self._gpu)
        self.is_captured = handle != _DEFAULT_STREAM and capturing(self.device)
        if self.is_captured:  # A graph cannot wait for work outside it, so whoever replays it orders it.
            self.was_captured = True
            return keep_with_graph(self, self.device)
        if handle == latest.cuda_stream:
            return
        current = torch.cuda.current_stream(self.device)
        if ended is None:
            current.wait_stream(latest)
        else:
            current.wait_event(ended)
        for tensor in self.held[self._recorded.get(current.cuda_stream, 0) :]:
            tensor.record_stream(current)  # lasts until the tensor is freed, and delays its reuse
        self._recorded[current.cuda_stream] = len(self.held)
        self._latest = current

    def mark_end(self) -> None:
        """Call when all of a call's work is queued, so that the next call need not wait for what is queued later.

        Once a graph has captured a call, that later work may be a replay, so nothing is marked.
        """
        if self._latest is not None and not self.was_captured:
            self._event = self._ended = self._latest.record_event(self._event)
