"""Streams and events that only keep track of who waits for whom, so that ordering is tested without a GPU."""

import contextlib
import itertools
import threading

import torch


class Stream:
    handles = itertools.count()

    def __init__(self, device):
        self.device, self.cuda_stream = torch.device(device), next(self.handles)
        self.done_before = set()  # the work that anything queued now would come after
        self.waits = 0

    def record_event(self):
        return frozenset(self.done_before)

    def wait_event(self, event):
        self.waits += 1
        self.done_before |= event

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class FakeCuda(threading.local):
    """As in torch, each thread has a current device, and a current stream on each device."""

    def __init__(self, defaults):
        self.current, self.index, self.capturing = dict(defaults), 0, set()

    @classmethod
    def install(cls, monkeypatch):
        fake = cls({index: Stream(f"cuda:{index}") for index in range(2)})
        monkeypatch.setattr(torch.cuda, "Stream", Stream)
        for name in ("current_stream", "stream", "device", "is_current_stream_capturing"):
            monkeypatch.setattr(torch.cuda, name, getattr(fake, name))
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda i: fake.current[i].cuda_stream, raising=False)
        return fake

    def current_stream(self, device):
        return self.current[device.index]

    def is_current_stream_capturing(self):
        return self.current[self.index] in self.capturing

    @contextlib.contextmanager
    def device(self, device):
        previous, self.index = self.index, device.index
        try:
            yield
        finally:
            self.index = previous

    @contextlib.contextmanager
    def stream(self, stream):
        index = stream.device.index
        previous, self.current[index] = self.current[index], stream
        try:
            yield stream
        finally:
            self.current[index] = previous


class FakeTensor:
    """Making one is work on the current stream of its GPU."""

    def __init__(self, cuda, device, pinned=False, origin=None):
        self.cuda, self.device, self.pinned, self.origin = cuda, torch.device(device), pinned, origin
        self.recorded, self.non_blocking = [], False
        self.stream = cuda.current_stream(self.device) if self.device.type == "cuda" else None
        if self.stream:
            self.stream.done_before.add(self)

    def pin_memory(self):
        return FakeTensor(self.cuda, "cpu", pinned=True, origin=self)

    def to(self, device, non_blocking=False):
        if device == self.device:
            return self
        moved = FakeTensor(self.cuda, device, origin=self)
        moved.non_blocking = non_blocking
        return moved

    def record_stream(self, stream):
        self.recorded.append(stream)
