"""CuPy arrays in and out, on the device. Each library has a current stream of its own, and they are ordered here."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from gpureplay_kernels.layout import INT_OF_SIZE
from gpureplay_kernels.streams import capturing

_UNORDERED = -1  # DLPack's stream for "the consumer sees to it"
_DEFAULT_STREAMS = (0, 1)  # both handles name the legacy default stream
# Torch's allocator will record an event on these by their handles, so CuPy must never destroy them.
_recorded_streams: dict[int, Any] = {}


def is_array(value: Any) -> bool:
    """Whoever holds a CuPy array has imported CuPy."""
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _streams(device: torch.device) -> tuple[Any, Any] | None:
    """Torch's current stream and CuPy's, or None if they need no ordering."""
    ours, handle = torch.cuda.current_stream(device), sys.modules["cupy"].cuda.get_current_stream(device.index).ptr
    if ours.cuda_stream == (0 if handle in _DEFAULT_STREAMS else handle):
        return None
    if capturing(device):  # a graph cannot wait for work outside it; who replays it orders it
        return None
    if handle in _DEFAULT_STREAMS:
        return ours, torch.cuda.default_stream(device)
    return ours, torch.cuda.ExternalStream(handle, device)  # type: ignore[no-untyped-call]


def as_tensor(name: str, array: Any) -> Tensor:
    """A tensor that torch's current stream may read, whatever CuPy's does to `array` before or after."""
    if any(stride % array.itemsize for stride in array.strides):
        raise ValueError(f"{name} has strides {array.strides}, which are not whole elements; pass a copy")
    backwards = [axis for axis, stride in enumerate(array.strides) if stride < 0]
    if backwards:  # torch has no negative strides: read it forwards, and flip that
        array = array[tuple(slice(None, None, -1 if axis in backwards else 1) for axis in range(array.ndim))]
    try:
        tensor = from_dlpack(array.__dlpack__(stream=_UNORDERED))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name} is a CuPy array whose dtype or memory torch cannot read: {error}") from None
    streams = _streams(torch.device("cuda", array.device.id))
    if streams is None:
        return _flipped(tensor, backwards) if backwards else tensor
    # The caller may overwrite or free the array before the write's kernels run, so they read a copy.
    ours, theirs = streams
    ours.wait_stream(theirs)
    copy = _flipped(tensor, backwards) if backwards else tensor.clone(memory_format=torch.contiguous_format)
    theirs.wait_stream(ours)
    return copy


def _flipped(tensor: Tensor, axes: list[int]) -> Tensor:
    """A copy. It goes by way of signed integers, since torch cannot flip the wider unsigned ones."""
    return tensor.view(INT_OF_SIZE.get(tensor.itemsize, tensor.dtype)).flip(axes).view(tensor.dtype)


def viewer(device: torch.device) -> Callable[[Tensor], Any]:
    """Makes CuPy's current stream wait for torch's, and returns what views a tensor of `device` as an array."""
    if device.type != "cuda":
        raise ValueError(f"to_cupy needs a batch on a CUDA device, got one on '{device}'; call .to('cuda') first")
    try:
        cupy = importlib.import_module("cupy")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "to_cupy needs CuPy: pip install cupy-cuda12x or cupy-cuda13x, which are gpureplay[cuda12] and [cuda13]"
        ) from error
    streams = _streams(device)
    if streams is not None:
        streams[1].wait_stream(streams[0])
        stream = cupy.cuda.get_current_stream(device.index)
        _recorded_streams[stream.ptr] = stream

    def view(tensor: Tensor) -> Any:
        if streams is not None:
            tensor.record_stream(streams[1])  # or torch could reuse the memory while CuPy still reads it
        with torch.cuda.device(device):
            return cupy.from_dlpack(tensor.detach().__dlpack__(stream=_UNORDERED))

    return view
