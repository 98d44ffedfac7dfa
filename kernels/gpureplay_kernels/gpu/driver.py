"""Launches compiled kernels through the CUDA driver itself.

A small call is bound by the host, and the launchers of Triton and CuPy cost more than the driver does.
"""

import contextlib
import ctypes
import struct
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch

from ..compat.torch import stream_getter as current_stream

# CUlaunchConfig: the grid's width; the rest of the grid, the block and shared memory; the stream; attributes.
_CONFIG = "I28sQ16s"
WORDS_AT = struct.calcsize(_CONFIG)
# A CUlaunchAttribute for programmatic dependent launch: the kernel may start before the one ahead of it has ended.
_EARLY_START = ctypes.create_string_buffer(struct.pack("I4xi", 6, 1), 72)


@cache
def library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _check(status: int, name: str) -> None:
    if status:
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error {status} in {name}: {(text.value or b'unknown').decode()}")


def call(name: str, *arguments: Any) -> None:
    _check(getattr(library(), name)(*arguments), name)


def ask(name: str, *arguments: Any, kind: Any = ctypes.c_void_p) -> Any:
    """Calls a function whose first argument receives its result."""
    result = kind()
    call(name, ctypes.pointer(result), *arguments)
    return result


@cache
def _context(device: torch.device) -> ctypes.c_void_p:
    """The GPU's primary context, which is the one that torch uses."""
    context: ctypes.c_void_p = ask("cuDevicePrimaryCtxRetain", ask("cuDeviceGet", device.index, kind=ctypes.c_int))
    return context


@contextlib.contextmanager
def selected(device: torch.device) -> Iterator[None]:
    """Makes the GPU current for the driver. On a new thread none is."""
    call("cuCtxPushCurrent_v2", _context(device))
    try:
        yield
    finally:
        ask("cuCtxPopCurrent_v2")


@cache
def load(image: bytes, name: str, device: torch.device) -> int:
    """The handle of a kernel in a cubin. It is never unloaded, since a captured graph may point into it."""
    with selected(device):
        function: int = ask("cuModuleGetFunction", ask("cuModuleLoadData", image), name.encode()).value
    return function


def starts_early(device: torch.device) -> bool:
    """Kernels for 9.0 and later begin by waiting for the one ahead. Graphs can capture that since CUDA 12.3."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (9, 0):
        return False
    return bool(ask("cuDriverGetVersion", kind=ctypes.c_int).value >= 12030)


class Kernel:
    """A loaded kernel, and the memory of its arguments: words that each launch brings, then `fixed`.

    `words` is the struct format of the former, and `offsets` says where each parameter begins. The memory
    is reused, since the driver has copied it when a launch returns.
    """

    def __init__(
        self,
        function: int,
        device: torch.device,
        threads: int,
        shared_bytes: int,
        words: str,
        fixed: bytes,
        offsets: Sequence[int],
    ) -> None:
        head = struct.Struct(_CONFIG + words)
        self.pack = struct.Struct(words).pack  # Words that are launched again and again are quicker as these bytes.
        self._put_words = head.pack_into
        self._put_bytes = struct.Struct(f"{_CONFIG}{head.size - WORDS_AT}s").pack_into
        self._memory = bytearray(head.size) + fixed
        config = (ctypes.c_char * len(self._memory)).from_buffer(self._memory)
        parameters = (ctypes.c_void_p * len(offsets))(*(ctypes.addressof(config) + WORDS_AT + at for at in offsets))
        # References, which ctypes passes on without converting them.
        self._arguments = (ctypes.byref(config), ctypes.c_void_p(function), ctypes.byref(parameters), None)
        self._shape = struct.pack("6I", 1, 1, threads, 1, 1, shared_bytes)
        self._attributes = struct.pack("QI", ctypes.addressof(_EARLY_START), starts_early(device))
        self._device, self._index, self._stream = device, device.index, current_stream()
        self._context, self._current = _context(device).value, ctypes.c_void_p()
        self._into_current = ctypes.byref(self._current)
        self._find_context, self._launch = library().cuCtxGetCurrent, library().cuLaunchKernelEx

    def launch(self, programs: int, words: Sequence[int] | bytes) -> None:
        """On torch's current stream."""
        stream = self._stream(self._index)
        if type(words) is bytes:
            self._put_bytes(self._memory, 0, programs, self._shape, stream, self._attributes, words)
        else:
            self._put_words(self._memory, 0, programs, self._shape, stream, self._attributes, *words)
        self._find_context(self._into_current)
        if self._current.value == self._context:
            status = self._launch(*self._arguments)
        else:
            with selected(self._device):
                status = self._launch(*self._arguments)
        if status:
            _check(status, "cuLaunchKernelEx")
