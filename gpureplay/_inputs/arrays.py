"""Reads whatever users hold as a NumPy array on the host, or as a tensor."""

import functools
from collections import deque
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from gpureplay_kernels.compat.torch import is_zero_tensor
from gpureplay_kernels.contract import NUMPY_DTYPES
from gpureplay_kernels.streams import SMALL_UPLOAD_BYTES, refuse_capture

from . import cupy_arrays

Array: TypeAlias = Tensor | NDArray[Any]

CPU = torch.device("cpu")
LISTS = (list, deque, range)  # a tuple is nesting
# A tensor without memory has its offset for an address, so one with an address above this has memory.
SURE_ADDRESS = 1 << 40
_FOR_NUMPY = (np.ndarray, np.generic, int, float, complex)
_MOST_AXES = 32
_MOST_PINNED_BYTES = 1 << 28  # Torch never gives pinned memory back, so a larger upload waits instead.
_TORCH_DTYPES = {numpy_dtype: dtype for dtype, numpy_dtype in NUMPY_DTYPES.items()}
_DLPACK_CPU = 1
_UNMASKED = {np.ndarray, *(dtype.type for dtype in _TORCH_DTYPES)}


def as_array(name: str, value: Any, under_mask: bool = False) -> Array:
    """A detached view of `value`: in NumPy if it is on the host and NumPy has its dtype.

    Masked elements of a NumPy masked array are refused, unless the caller asks for the values `under_mask`.
    """
    if isinstance(value, Tensor):
        return from_tensor(readable(name, value))
    if isinstance(value, _FOR_NUMPY):
        array = np.asarray(value)
    elif isinstance(value, LISTS):
        stacked = _from_list(name, value)
        if isinstance(stacked, Tensor):
            return stacked
        array = stacked
    elif cupy_arrays.is_array(value):
        return cupy_arrays.as_tensor(name, value)
    elif hasattr(value, "__dlpack__"):
        return as_array(name, _from_dlpack(name, value))
    elif hasattr(value, "__array__"):
        return as_array(name, np.asanyarray(value))
    else:
        raise TypeError(f"{name} must be a tensor, an array, a number or a list of those, got {type(value).__name__}")
    if array is not value and not under_mask and (hidden := hidden_by_mask(name, value)) is not None and hidden.any():
        raise masked_array(name)
    if array.dtype in _TORCH_DTYPES:
        return array
    if array.dtype.newbyteorder() in _TORCH_DTYPES:
        return array.astype(array.dtype.newbyteorder())
    if array.dtype == object and all(isinstance(item, int) for item in array.flat):
        raise ValueError(f"{name} holds an integer that does not fit in 64 bits")
    raise TypeError(f"{name} must hold numbers of a dtype that torch has, got {array.dtype}")


def from_tensor(tensor: Tensor) -> Array:
    """As `as_array`, for a tensor that is known to be `readable`."""
    return tensor.numpy() if tensor.is_cpu and tensor.dtype in NUMPY_DTYPES else tensor


def has_memory(tensor: Tensor) -> bool:
    """Whether a kernel may read at its address. Raises RuntimeError for a tensor that has no address at all."""
    return tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values, in order."""
    try:
        return (
            tensor.is_contiguous()
            and (tensor.data_ptr() > SURE_ADDRESS or has_memory(tensor))
            and not (tensor.is_neg() or tensor.is_nested)
        )
    except RuntimeError:  # `as_array` names the cause
        return False


def readable(name: str, value: Tensor) -> Tensor:
    """A detached `Tensor` whose memory holds its values."""
    if value.is_meta:
        raise ValueError(f"{name} is a tensor on the meta device, which has no values")
    if value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a nested one; pad its parts to one shape and stack them")
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or opaque one ({value.layout}); call .to_dense()")
    if value.is_quantized:
        raise TypeError(f"{name} must be a dense tensor, got a quantized one; call .dequantize()")
    try:
        tensor = value.detach() if type(value) is Tensor else value.detach().as_subclass(Tensor)
        if not (tensor.is_cpu or tensor.is_cuda) or (tensor.numel() and has_memory(tensor)):
            return tensor.resolve_conj().resolve_neg()
        if not tensor.numel() or is_zero_tensor(tensor):  # how autograd gives a gradient that it knows to be zero
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    except (RuntimeError, TypeError, ValueError) as error:
        raise TypeError(
            f"{name} is a {type(value).__name__} with no memory of its own to read values from; "
            "pass a plain tensor, from outside any torch.func transform"
        ) from error
    raise ValueError(f"{name} is a {type(value).__name__} with no values: its memory was freed, or it never had any")


def first_item(name: str, value: Any) -> Any:
    """What nested lists hold at their very start."""
    for _ in range(_MOST_AXES):
        if not (isinstance(value, LISTS) and value):
            return value
        value = value[0]
    # It may even hold itself.
    raise ValueError(f"{name} must be a list of numbers, got lists nested more than {_MOST_AXES} deep")


def _from_list(name: str, items: Any) -> Array:
    """As `np.asarray` stacks it, and likewise for tensors that NumPy cannot read."""
    first = first_item(name, items)
    foreign = not isinstance(first, _FOR_NUMPY) and hasattr(first, "__dlpack__")
    if foreign:
        items = [as_array(name, item) for item in items]
    try:
        if foreign and any(isinstance(item, Tensor) for item in items):
            return torch.stack([as_tensor(item) for item in items])
        return np.array(items)
    except (ValueError, RuntimeError, TypeError) as error:
        raise ValueError(f"{name} must be a rectangular list, of items with one shape and device: {error}") from None


def hidden_by_mask(name: str, value: Any) -> NDArray[np.bool_] | None:
    """The elements that a NumPy masked array, or a list of them, masks."""
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.getmaskarray(value)
    # Iterating over a masked vector gives NumPy's numbers, with `np.ma.masked` among them.
    if isinstance(value, LISTS) and isinstance(first_item(name, value), np.ndarray | np.generic):
        if {*map(type, value)} <= _UNMASKED:
            return None
        masks = [hidden_by_mask(name, item) for item in value]
        if shapes := [mask.shape for mask in masks if mask is not None]:
            return np.array([np.zeros(shapes[0], bool) if mask is None else mask for mask in masks])
    return None


def masked_array(name: str) -> ValueError:
    return ValueError(
        f"{name} is a masked array, and the values under its mask would be taken as they are. Pass "
        "array.filled(value), and keep the mask in a field of its own if you need it"
    )


def on_host(array: Array) -> NDArray[Any] | None:
    """The values in NumPy, or None if reading them would wait for a device. `array` is from `as_array`."""
    if not isinstance(array, Tensor):
        return array
    return array.to(torch.complex64 if array.is_complex() else torch.float32).numpy() if array.is_cpu else None


def _from_dlpack(name: str, value: Any) -> Array:
    if not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] == _DLPACK_CPU:
        try:
            return np.from_dlpack(value)  # torch cannot take negative strides
        except (BufferError, RuntimeError):
            pass  # and NumPy cannot take bfloat16
    strides = getattr(value, "strides", None)
    if isinstance(strides, tuple) and any(stride < 0 for stride in strides):
        raise ValueError(f"{name} has negative strides, which torch cannot read; pass a copy")
    return from_dlpack(value)


def dtype_of(array: Array) -> torch.dtype:
    return array.dtype if isinstance(array, Tensor) else _TORCH_DTYPES[array.dtype]


@functools.cache
def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


@functools.cache
def holds_range(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether integer dtype `wide` has every value of `narrow`."""
    return torch.iinfo(wide).min <= torch.iinfo(narrow).min and torch.iinfo(narrow).max <= torch.iinfo(wide).max


def as_tensor(array: Array) -> Tensor:
    if isinstance(array, Tensor):
        return array
    # NumPy has two equal dtypes for some integers, and torch takes only one.
    return torch.from_numpy(np.array(array, order="C").view(array.dtype.str))


def to_device(array: Array, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A contiguous tensor on `device`. The caller may change `array` as soon as this returns.

    An upload is made from a copy, which torch or the driver keeps until it has run, so the host does not wait.
    """
    tensor = as_tensor(array)
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device, dtype).contiguous()
    refuse_capture(device)
    if (size := tensor.numel() * dtype.itemsize) > _MOST_PINNED_BYTES:
        return tensor.to(dtype).contiguous().to(device)
    staged = torch.empty(tensor.shape, dtype=dtype, device=CPU, pin_memory=size > SMALL_UPLOAD_BYTES)
    return staged.copy_(tensor).to(device, non_blocking=True)


def filled(shape: tuple[int, ...], number: Array, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`number` (0-d, on the host) cast as an array would be, and repeated with no upload."""
    value = as_tensor(number).to(dtype)
    if dtype.is_floating_point and dtype.itemsize == 1:  # older torch cannot fill these
        return torch.full(shape, value.view(torch.uint8).item(), dtype=torch.uint8, device=device).view(dtype)
    return torch.full(shape, value.item(), dtype=dtype, device=device)
