"""Checks the arguments of calls, and puts ids, masks and priorities on the device."""

import math
import numbers
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpureplay_kernels.contract import NUMPY_DTYPES, Scalar

from .arrays import (
    CPU,
    SURE_ADDRESS,
    Array,
    as_array,
    dtype_of,
    filled,
    has_memory,
    is_integer,
    is_plain,
    to_device,
)


def whole_number(name: str, value: Any, least: int, most: int = 2**62) -> int:
    """Takes integers of any type, and floats such as 1e6."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if isinstance(value, Tensor):
        as_array(name, value)  # It refuses a tensor that has no values.
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be one integer, for the whole call, got {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    if number > most:
        raise ValueError(f"{name} must be at most {most}, got {number}")
    return number


def as_seed(seed: Any) -> int:
    """Any 64 bits, as the int64 that kernels hold."""
    return (whole_number("seed", seed, -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63


def real_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if not (math.isfinite(number) and least <= number <= most):
        raise ValueError(f"{name} must be finite and in [{least}, {most}], got {number}")
    return number


def scalar(name: str, value: Any, most: float, device: torch.device) -> Scalar:
    """A number from 0 to `most`. A GPU tensor stays one, unread and so unchecked."""
    if not isinstance(value, Tensor | np.ndarray):
        return real_number(name, value, 0, most)
    if isinstance(value, Tensor) and not (type(value) is Tensor and is_plain(value)):
        value = _argument(name, value)
    if math.prod(value.shape) != 1:
        raise ValueError(f"{name} must be one number, got shape {tuple(value.shape)}")
    if isinstance(value, Tensor) and value.device == device and not value.is_cpu:
        return value if value.dtype in (torch.float32, torch.float64) else value.float()
    return real_number(name, value.item(), 0, most)


def _argument(name: str, value: Any) -> Array:
    return as_array(name, list(value) if isinstance(value, tuple) else value)


def id_vector(name: str, ids: Any, device: torch.device) -> Tensor:
    """int64 [N], from [N], [N, 1] or one id."""
    try:  # `is_plain` is spelled out, here and below, since its call would show in the time of a small update
        vector = type(ids) is Tensor and ids.dtype is torch.int64 and ids.ndim == 1
        here = vector and (ids.is_cpu if (gpu := device.index) is None else ids.get_device() == gpu)
        if here and ids.is_contiguous() and (ids.data_ptr() > SURE_ADDRESS or has_memory(ids)):
            return ids  # type: ignore[no-any-return]
    except RuntimeError:
        pass  # `_argument` names the cause
    array = _argument(name, ids)
    if not is_integer(dtype_of(array)) and 0 not in array.shape:
        raise TypeError(f"{name} must be integers, got {dtype_of(array)}")
    if tuple(array.shape[1:]) not in ((), (1,)):
        raise ValueError(f"{name} must have shape [N] or [N, 1], got {tuple(array.shape)}")
    return to_device(array.reshape(-1), torch.int64, device)


def one_a_row(name: str, values: Any, lead: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A mask or priorities, shaped `lead`: from that shape, from [*lead, 1], or from one number for all."""
    if type(values) is np.ndarray and values.shape == lead and device == CPU and values.flags.carray:
        is_same = values.dtype == NUMPY_DTYPES[dtype]
        if is_same or (dtype is torch.float32 and values.dtype == np.float64):
            try:
                return torch.from_numpy(values) if is_same else torch.from_numpy(values).float()
            except ValueError:  # NumPy allows any stride on an axis of one element, and torch does not
                pass
    try:  # a lazy negation is no matter, since priorities lose their sign
        fits = type(values) is Tensor and values.dtype is dtype and values.shape == lead
        here = fits and (values.is_cpu if (gpu := device.index) is None else values.get_device() == gpu)
        if here and values.is_contiguous() and (values.data_ptr() > SURE_ADDRESS or has_memory(values)):
            return values  # type: ignore[no-any-return]
    except RuntimeError:
        pass
    array = _argument(name, values)
    given = dtype_of(array)
    if given.is_complex or (dtype is torch.bool and given is not torch.bool and 0 not in array.shape):
        raise TypeError(f"{name} must be {'bool' if dtype is torch.bool else 'real numbers'}, got {given}")
    if isinstance(values, int | float | np.generic):
        return filled(lead, array, dtype, device)
    if tuple(array.shape) not in (lead, (*lead, 1)) and not (lead == (1,) and array.ndim == 0):
        raise ValueError(f"{name} must have shape {lead}, one for each row, got {tuple(array.shape)}")
    return to_device(array.reshape(lead), dtype, device)
