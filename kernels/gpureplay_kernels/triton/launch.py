"""Launches a kernel again without Triton's argument binder, which costs more than a small kernel runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..gpu import gpu_to_select
from ..layout import INT_OF_SIZE


def as_words(tensor: Tensor) -> Tensor:
    """The same bytes as flat integers: copies need no dtype, and Triton lacks some."""
    return tensor.detach().view(-1).view(INT_OF_SIZE[min(tensor.itemsize, 8)])


def _addresses(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(_addresses(item) for item in argument)
    return argument.data_ptr() if isinstance(argument, Tensor) else argument


class Launcher:
    """Calls `kernel([dense,] *tensors, *numbers, *fixed)`.

    A compiled kernel does not check its arguments, so it is reused only for the same dtypes, and the same
    alignment of `dense`. The kernel must not specialize on `numbers`, nor on the alignment of `tensors`.
    """

    def __init__(self, kernel: Any, device: torch.device, *fixed: Any, **options: int) -> None:
        self._kernel, self._fixed, self._options = kernel, fixed, options
        self._fixed_addresses = _addresses(fixed)
        self._gpu = gpu_to_select(device)
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self, programs: int, dense: Sequence[Tensor] | None, tensors: Sequence[Tensor | None], *numbers: int
    ) -> None:
        if self._gpu is not None and torch.cuda.current_device() != self._gpu:
            with torch.cuda.device(self._gpu):
                return self(programs, dense, tensors, *numbers)
        traits: list[Any] = []
        arguments: list[Any] = []
        if dense is not None:
            addresses = [tensor.data_ptr() for tensor in dense]
            arguments.append(tuple(addresses))
            traits += [tensor.dtype for tensor in dense]
            traits += [not address & 15 for address in addresses]
        for tensor in tensors:
            if tensor is None:
                traits.append(None)
                arguments.append(None)
            else:
                traits.append(tensor.dtype)
                arguments.append(tensor.data_ptr())
        key = tuple(traits)
        compiled = self._compiled.get(key)
        if compiled is not None:
            compiled[programs, 1, 1](*arguments, *numbers, *self._fixed_addresses)
            return None
        words = [] if dense is None else [tuple(as_words(tensor) for tensor in dense)]
        launch = self._kernel[(programs,)]  # returns the compiled kernel, or None when interpreted
        self._compiled[key] = launch(*words, *tensors, *numbers, *self._fixed, **self._options)
        return None
