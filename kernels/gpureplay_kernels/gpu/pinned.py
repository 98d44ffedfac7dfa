"""Page-locked memory in which kernels read the host values of a step, so that those need no upload."""

import contextlib
import ctypes
import itertools
import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..compat.torch import stream_getter
from ..contract import NUMPY_DTYPES, Source
from ..forks import cached_property
from ..layout import Column
from ..streams import StreamOrder, capturing, refuse_capture
from . import driver

STEP_BYTES = 64 << 10  # So much crosses the bus in less time than it takes to start an upload.
MOST_COLUMNS = 64  # Each takes a tensor in every place.
MOST_PLACES, MOST_BYTES = 256, 4 << 20
GROUPS = 4  # Places are reused a group at a time, so the host can be ahead of the GPU by all groups but one.
FROZEN_BYTES = 256 << 10
LINE_BYTES = 128  # Places share no line of the GPU's caches, so no launch fetches one that the host has yet to fill.
_RELAXED = 2  # This is a CUstreamCaptureMode.


def _aligned(size: int) -> int:
    return size + -size % 16


def _allocate(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")


@contextlib.contextmanager
def _beside_captures(device: torch.device) -> Iterator[None]:
    """Lets this thread wait for an event or lock memory, which would otherwise spoil another thread's capture."""
    if device.type != "cuda" or torch.version.hip:
        yield
        return
    exchange, mode = driver.library().cuThreadExchangeStreamCaptureMode, ctypes.c_int(_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


class FrozenValues:
    """The numbers that graphs have captured. The process keeps each distinct array of them, while it has room."""

    def __init__(self) -> None:
        self._lock, self._used = threading.RLock(), 0
        self._memory: Tensor | None = None
        self._starts: dict[bytes, int] = {}

    def allocate(self, device: torch.device) -> None:
        """Call before a capture, in which no memory can be locked."""
        with self._lock:
            if self._memory is None and device.type == "cuda":
                self._memory = _allocate(FROZEN_BYTES, device)

    def find(self, data: bytes) -> Tensor | None:
        """uint8, with these bytes for good, or None if there is no room."""
        with self._lock:
            if self._memory is None:
                return None
            if (start := self._starts.get(data)) is None:
                if (start := self._used) + len(data) > FROZEN_BYTES:
                    return None
                self._used += _aligned(len(data))
                self._memory.numpy()[start : start + len(data)] = np.frombuffer(data, np.uint8)
                self._starts[data] = start
            return self._memory[start : start + len(data)]


@dataclass
class Lease:
    """Keeps a block from torch's allocator until its owner is gone, and the GPU has run all that reads it.

    It is no finalizer's job, since one may run in a capture or in a forked child, where the GPU cannot be asked.
    """

    owner: "weakref.ref[PinnedSteps]"
    memory: Tensor
    stream: torch.cuda.Stream | None = None  # The latest launch that reads the block is on it.
    end: torch.cuda.Event | None = None

    def is_over(self) -> bool:
        if self.owner() is not None:
            return False
        if self.stream is None:
            return True
        if self.end is None:
            with torch.cuda.stream(self.stream):
                if capturing(self.stream.device):
                    return False
            self.end = self.stream.record_event()
        return bool(self.end.query())


_frozen = FrozenValues()
_leases: dict[int, Lease] = {}


class Place(NamedTuple):
    """Room for one step."""

    memory: memoryview
    tensors: Sequence[Any]  # It has a view for each column that is staged, and None for the others.
    addresses: list[int]  # These are of the views.


class PinnedSteps:
    """Host values gather in `staging`. Each write copies that to the next of a ring of places, for its kernels to read.

    The narrowest columns are staged, as many as fit in STEP_BYTES.
    """

    def __init__(self, columns: Sequence[Column], envs: int, streams: StreamOrder) -> None:
        self._columns, self._streams, self._device = columns, streams, streams.device
        sizes = [envs * math.prod(column.shape) * column.stored.itemsize for column in columns]
        self._spans: dict[int, slice] = {}
        self._size = 0
        for index in sorted(range(len(columns)), key=sizes.__getitem__):
            fits = sizes[index] and self._size + sizes[index] <= STEP_BYTES and len(self._spans) < MOST_COLUMNS
            if fits and columns[index].stored in NUMPY_DTYPES:
                self._spans[index] = slice(self._size, self._size + sizes[index])
                self._size += _aligned(sizes[index])
        self._size += -self._size % LINE_BYTES
        block = np.zeros(self._size, np.uint8)
        self.staging: list[NDArray[Any] | None] = [None] * len(columns)
        for index, span in self._spans.items():
            column = columns[index]
            self.staging[index] = block[span].view(NUMPY_DTYPES[column.stored]).reshape(envs, *column.shape)
        self._block, self._next = block.data, 0
        self._group = min(MOST_PLACES, MOST_BYTES // max(self._size, 1)) // GROUPS  # It has so many places.
        self._gpu = self._device.index if self._device.type == "cuda" else None
        self._stream_of, self._stream = stream_getter(), -1

    def stage(self, sources: Sequence[Source], rows: int) -> list[Source]:
        """The sources, with pinned tensors for those host values that fit. There are no more `rows` than envs."""
        result, staged = [*sources], []
        for index, source in enumerate(sources):
            if isinstance(source, Tensor) or (array := self.staging[index]) is None:
                continue
            if self._streams.is_captured:
                result[index] = self._freeze(index, source, array[:rows])
                continue
            if source is not array:
                has_both_axes = isinstance(source, np.ndarray) and source.ndim > array.ndim  # time and env
                (array[:rows].reshape(np.shape(source)) if has_both_axes else array[:rows])[...] = source
            staged.append(index)
        if staged:
            tensors = self.pin().tensors
            for index in staged:
                result[index] = tensors[index]
        return result

    def _freeze(self, index: int, source: Source, array: NDArray[Any]) -> Source:
        if isinstance(source, np.ndarray):  # The caller would expect a replay to read it again.
            refuse_capture(self._device)
        array[...] = source
        frozen = _frozen.find(array.tobytes())
        return source if frozen is None else frozen.view(self._columns[index].stored)

    def pin(self) -> Place:
        """A copy of `staging`, for launches on the current stream that come before the next call.

        It waits only for a GPU that has yet to read the places which are due again.
        """
        if self._streams.is_captured:
            refuse_capture(self._device)
        places, at = self._places, self._next
        if self._gpu is not None:
            if (stream := self._stream_of(self._gpu)) != self._stream:
                self._lease.stream = torch.cuda.current_stream(self._device)
                self._stream = stream
            if not at % self._group:
                self._begin_group(at // self._group)
        self._next = (at + 1) % len(places)
        place = places[at]
        place.memory[:] = self._block
        return place

    def _begin_group(self, group: int) -> None:
        """The current stream follows all earlier calls, whatever their streams. After Ctrl-C, this is done again."""
        assert self._lease.stream is not None
        self._group_ends[group - 1].record(self._lease.stream)
        with _beside_captures(self._device):
            self._group_ends[group].synchronize()  # An event that was never recorded has passed.

    @cached_property
    def _group_ends(self) -> list[torch.cuda.Event]:
        return [torch.cuda.Event() for _ in range(GROUPS)]  # type: ignore[no-untyped-call]

    @cached_property
    def _lease(self) -> Lease:
        with _beside_captures(self._device):
            for key, lease in _leases.copy().items():
                if lease.is_over():
                    _leases.pop(key, None)
            _frozen.allocate(self._device)
            lease = Lease(weakref.ref(self), _allocate(GROUPS * self._group * self._size, self._device))
        if self._gpu is not None:
            _leases[id(lease)] = lease
        return lease

    @cached_property
    def _places(self) -> list[Place]:
        """They are made on first use, so a buffer that only gets device tensors locks no memory."""
        memory = self._lease.memory.view(-1, self._size)
        columns = [
            memory[:, self._spans[index]].view(column.stored).unbind()
            if index in self._spans
            else itertools.repeat(None)
            for index, column in enumerate(self._columns)
        ]
        return [
            Place(array.data, tensors, [tensor.data_ptr() for tensor in tensors if tensor is not None])
            for array, *tensors in zip(memory.numpy(), *columns, strict=False)
        ]
