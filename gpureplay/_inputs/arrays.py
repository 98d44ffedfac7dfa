"""Reads whatever users hold as a NumPy array on the host, or as a tensor."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from gpureplay_kernels.contract import NUMPY_DTYPES
from gpureplay_kernels.streams import refuse_capture

from . import cupy_arrays

Array: TypeAlias = Tensor | NDArray[Any]

CPU = torch.device("cpu")
_MOST_AXES = 32
_TORCH_DTYPES = {numpy_dtype: dtype for dtype, numpy_dtype in NUMPY_DTYPES.items()}
_DLPACK_CPU = 1


def as_array(name: str, value: Any) -> Array:
    """A detached view of `value`: in NumPy if it is on the host and NumPy has its dtype."""
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            raise TypeError(f"{name} must be a dense tensor, got a sparse, nested or quantized one")
        tensor = value.detach().as_subclass(Tensor).resolve_conj().resolve_neg()
        return tensor.numpy() if tensor.is_cpu and tensor.dtype in NUMPY_DTYPES else tensor
    if isinstance(value, np.ndarray | np.generic | int | float | complex):
        array = np.asarray(value)
    elif isinstance(value, list):
        array = _from_list(name, value)
    elif cupy_arrays.is_array(value):
        return cupy_arrays.as_tensor(name, value)
    elif hasattr(value, "__dlpack__"):
        return as_array(name, _from_dlpack(name, value))
    elif hasattr(value, "__array__"):
        array = np.asarray(value)
    else:
        raise TypeError(f"{name} must be a tensor, an array, a number or a list of numbers, got {type(value).__name__}")
    if array.dtype in _TORCH_DTYPES:
        return array
    if array.dtype.newbyteorder() in _TORCH_DTYPES:
        return array.astype(array.dtype.newbyteorder())
    if array.dtype == object and all(isinstance(item, int) for item in array.flat):
        raise ValueError(f"{name} holds an integer that does not fit in 64 bits")
    raise TypeError(f"{name} must hold numbers of a dtype that torch has, got {array.dtype}")


def _from_list(name: str, value: list[Any]) -> NDArray[Any]:
    first: Any = value
    for _ in range(_MOST_AXES):
        if not (isinstance(first, list) and first):
            break
        first = first[0]
    else:  # it may even hold itself
        raise ValueError(f"{name} must be a list of numbers, got lists nested more than {_MOST_AXES} deep")
    if getattr(first, "ndim", 0):  # [h, c] and [row, row] would look alike
        raise TypeError(f"{name} must be a list of numbers, got a list of arrays: stack them, or nest them in a tuple")
    try:
        return np.array(value)
    except (ValueError, RuntimeError, TypeError) as error:
        raise ValueError(f"{name} must be a rectangular list of numbers: {error}") from None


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


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def holds_range(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether integer dtype `wide` has every value of `narrow`."""
    return torch.iinfo(wide).min <= torch.iinfo(narrow).min and torch.iinfo(narrow).max <= torch.iinfo(wide).max


def as_tensor(array: Array) -> Tensor:
    return array if isinstance(array, Tensor) else torch.from_numpy(np.array(array, order="C"))


def to_device(array: Array, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A contiguous tensor on `device`. The caller may change `array` as soon as this returns."""
    tensor = as_tensor(array).to(dtype)
    if tensor.is_cpu and device.type != "cpu":
        refuse_capture(device)
        # An upload from pageable memory has read its source when it returns. One from pinned memory has not.
        return tensor.contiguous().to(device, non_blocking=not isinstance(array, Tensor))
    return tensor.to(device).contiguous()


def filled(shape: tuple[int, ...], number: Array, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`number` (0-d, on the host) cast as an array would be, and repeated with no upload."""
    return torch.full(shape, as_tensor(number).to(dtype).item(), dtype=dtype, device=device)
