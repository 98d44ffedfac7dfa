"""The forms in which values reach kernels."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# The rows of one column, already of its stored dtype: a contiguous tensor on the buffer's device, a host
# array with any strides, or one number for every element. Only dtypes that NumPy has come from the host.
# `Ring.write` on a GPU also takes tensors that are yet to be encoded, for the columns in `Layout.encoded`.
Source: TypeAlias = Tensor | NDArray[Any] | float
# A number, or a one-element float32 or float64 tensor on the device, to be read when the kernel runs.
Scalar: TypeAlias = float | Tensor

NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
