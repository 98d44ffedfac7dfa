"""Packs a launch's arguments into the one struct that its kernel takes."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..gpu import BLOCK, gpu_to_select
from . import program

# A launch has room for 4,096 bytes of arguments, and is quicker with fewer. So copies are compiled to carry
# the addresses of FEW_COLUMNS or of MANY_COLUMNS. Any more go ahead, POINTED in each launch of `point`.
FEW_COLUMNS, MANY_COLUMNS, POINTED = 32, 448, 500

_THREADS = (BLOCK,)


def pack(*values: Tensor | int | None) -> bytes:
    """Eight bytes each: a tensor's address, a number, or null."""
    return struct.pack(f"{len(values)}q", *(x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in values))


class Copy(NamedTuple):
    """How a kernel that copies columns gets their addresses."""

    carried: int
    pointed: Tensor  # int64, room for those that are not carried
    skipped: int = -1  # a column to leave out


class Launcher:
    """Calls the kernel `name` with the struct `{*dense, *tensors, *numbers, fixed}`.

    The struct's memory is reused, since a launch has copied its arguments when it returns.
    """

    def __init__(self, name: str, device: torch.device, fixed: bytes, copy: Copy | None = None) -> None:
        self.name, self._device, self._fixed, self._copy = name, device, fixed, copy
        self._gpu, self._stream = gpu_to_select(device), program.CurrentStream(device)
        self._bound: tuple[Any, Any, bytearray, tuple[Any]] | None = None
        self._point: Launcher | None = None

    def _bind(self, dense: int, others: int) -> tuple[Any, Any, bytearray, tuple[Any]]:
        carried = self._copy.carried if self._copy else FEW_COLUMNS
        head = struct.Struct(f"{dense}q{8 * (carried - dense) if self._copy else 0}x{others}q")
        memory = bytearray(head.size) + self._fixed
        by_value = np.frombuffer(memory, f"V{len(memory)}")  # CuPy passes an array of one element by value
        self._bound = program.load(self.name, self._device, carried), head.pack_into, memory, (by_value,)
        return self._bound

    def __call__(
        self, programs: int, dense: Sequence[Tensor | None] | None, tensors: Sequence[Tensor | None], *numbers: int
    ) -> None:
        if self._gpu is not None and torch.cuda.current_device() != self._gpu:
            with torch.cuda.device(self._gpu):
                return self(programs, dense, tensors, *numbers)
        copy = self._copy
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*(dense or ()), *tensors)]
        if copy and dense:
            if copy.skipped >= 0:
                addresses[copy.skipped] = 0
            if len(dense) > copy.carried:
                self._send_ahead(addresses[copy.carried : len(dense)], copy.pointed)
                del addresses[copy.carried : len(dense)]
        bound = self._bound or self._bind(len(addresses) - len(tensors), len(tensors) + len(numbers))
        kernel, pack_into, memory, arguments = bound
        pack_into(memory, 0, *addresses, *numbers)
        kernel((programs,), _THREADS, arguments, 0, self._stream)
        return None

    def _send_ahead(self, addresses: list[int], pointed: Tensor) -> None:
        self._point = self._point or Launcher("point", self._device, b"")
        for start in range(0, len(addresses), POINTED):
            part = addresses[start : start + POINTED]
            self._point(1, None, (pointed[start:],), len(part), *part, *[0] * (POINTED - len(part)))
