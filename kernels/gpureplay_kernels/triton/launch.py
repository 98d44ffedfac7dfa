"""Launches a kernel without Triton's argument binder, which costs more than a small kernel runs."""

import re
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..compat.triton import Cubin, compile_ahead, cubin_of
from ..gpu import driver
from ..gpu.launch import COLUMNS, NUMBER, TENSOR, Launcher, Parameter
from ..layout import INT_OF_SIZE, VERBATIM

SCRATCH_PARAMETERS = 2  # addresses that Triton appends to every kernel's own; ours use neither
DEFAULT_SHARED_BYTES = 48 << 10  # more has to be asked for
# Triton parses sources as it compiles, and CPython 3.11's parser can fail if two threads use it at once.
_COMPILING = threading.RLock()
_address = Tensor.data_ptr


def as_words(tensor: Tensor) -> Tensor:
    """The same bytes as flat integers: copies need no dtype, and Triton lacks some."""
    return tensor.detach().view(-1).view(INT_OF_SIZE[min(tensor.itemsize, 8)])


def _stand_in(tensor: Tensor, aligned: bool) -> Tensor:
    """All that Triton compiles for: the dtype of the words, and whether their address is a multiple of 16.

    It is large, since on ROCm a small tensor gets a kernel with 32-bit offsets.
    """
    return torch.empty(2**32, dtype=INT_OF_SIZE[min(tensor.itemsize, 8)], device="meta")[int(not aligned) :]


def _pointers(argument: Any) -> Iterator[int]:
    if isinstance(argument, tuple):
        for item in argument:
            yield from _pointers(item)
    elif isinstance(argument, Tensor):
        yield argument.data_ptr()


def _takes_words(cubin: Cubin, count: int) -> bool:
    """Whether a kernel needs only `count` 64-bit arguments. Triton's instrumentation adds to them."""
    declared = re.search(r"\.entry \w+\(([^)]*)\)", cubin.ptx)
    widths = re.findall(r"\.param \.[a-z](\d+)", declared[1]) if declared else []
    plain = not cubin.scratch_bytes and cubin.shared_bytes <= DEFAULT_SHARED_BYTES
    return plain and widths == ["64"] * (count + SCRATCH_PARAMETERS)


class TritonLauncher(Launcher):
    """Takes from `fixed` the parameters that it names, in lower case. They end the kernel's signature.

    A compiled kernel does not check its arguments. So each tensor must keep its dtype from call to call, as the
    schema sees to, and `fixed` may hold only tensors and compile-time values. There is a variant for which
    tensors are None, for which of the columns `wide` are misaligned, and for which of a write's `sources` are yet to
    be encoded.
    """

    def __init__(
        self, kernel: Any, device: torch.device, fixed: Mapping[str, Any], wide: Sequence[int] = (), **options: Any
    ) -> None:
        types = kernel.parameters
        moving = [name for name in types if name.lower() not in fixed]
        kinds = [
            COLUMNS if types[name] is tl.tuple else TENSOR if types[name] is tl.tensor else NUMBER for name in moving
        ]
        super().__init__([*map(Parameter, moving, kinds)])
        self._fixed = tuple(fixed[name.lower()] for name in [*types][len(moving) :])
        self._kernel, self._device, self._wide = kernel, device, wide
        tilings = fixed["columns"] if "sources" in types else ()
        self._encoded = [tiling.index for tiling in tilings if tiling.encoding.encode != VERBATIM]
        self._options = {"enable_fp_fusion": True, **options}  # the default, which Triton 3.9 warns will change
        self._interpreted = not isinstance(kernel, triton.JITFunction)
        self._gpu = device.index if device.type == "cuda" else -1
        self._variants: dict[Any, Any] = {}

    def words(self, columns: Sequence[Any], tensors: Sequence[Any], numbers: Sequence[int]) -> list[int]:
        """Triton compiles a None into the kernel, so it takes no word."""
        return [*(tensor.data_ptr() for tensor in (*columns, *tensors) if tensor is not None), *numbers]

    def launch(
        self, programs: int, columns: Sequence[Any], tensors: Sequence[Any], numbers: Sequence[int]
    ) -> driver.Kernel | None:
        words = [*map(_address, columns)] if columns else []
        key: Any = 0  # It has a bit for each of the tensors that is given.
        for tensor in tensors:
            key += key
            if tensor is not None:
                key += 1
                words.append(tensor.data_ptr())
        words += numbers
        if self._encoded:
            key = key, *[columns[index].dtype for index in self._encoded]
        if self._wide and reduce(or_, words[: len(columns)]) & 15:
            key = key, *(index for index in self._wide if words[index] & 15)
        variant = self._variants.get(key)
        if variant is None and not self._interpreted:
            variant = self._variants[key] = self._compile(columns, tensors, numbers, len(words))
        if type(variant) is driver.Kernel:
            variant.launch(programs, words)
            return variant
        first = [tuple(words[: len(columns)] if variant else map(as_words, columns))] if columns else []
        launch = variant[programs, 1, 1] if variant else partial(self._kernel[(programs,)], **self._options)
        with torch.cuda.device(self._gpu):
            launch(*first, *tensors, *numbers, *self._fixed)
        return None

    def _compile(
        self, columns: Sequence[Tensor], tensors: Sequence[Tensor | None], numbers: Sequence[int], count: int
    ) -> Any:
        """A kernel for the driver, or else Triton's compiled kernel, which launches itself, or else None."""
        aligned = [index in self._wide and not column.data_ptr() & 15 for index, column in enumerate(columns)]
        first = [tuple(map(_stand_in, columns, aligned))] if columns else []
        with _COMPILING, torch.cuda.device(self._gpu):
            compiled = compile_ahead(self._kernel, *first, *tensors, *numbers, *self._fixed, **self._options)
        cubin, pointers = cubin_of(compiled), [*_pointers(self._fixed)]
        if cubin is None or not _takes_words(cubin, count + len(pointers)):
            return compiled
        fixed = struct.pack(f"{len(pointers)}q{8 * SCRATCH_PARAMETERS}x", *pointers)
        function = driver.load(cubin.image, cubin.name, self._device)
        threads, offsets = 32 * cubin.warps, range(0, 8 * count + len(fixed), 8)
        return driver.Kernel(function, self._device, threads, cubin.shared_bytes, f"{count}q", fixed, offsets)
