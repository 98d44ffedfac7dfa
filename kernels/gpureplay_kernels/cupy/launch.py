"""Packs a launch's arguments into the one struct that its kernel takes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..gpu import driver
from ..gpu.geometry import BLOCK
from ..gpu.launch import COLUMNS, NUMBER, TENSOR, Launcher, Parameter
from . import program, structs

# A launch has room for 4,096 bytes of arguments, and is quicker with fewer. So copies are compiled to carry
# the addresses of FEW_COLUMNS or of MANY_COLUMNS. Any more go ahead, POINTED in each launch of `point`.
FEW_COLUMNS, MANY_COLUMNS, POINTED = 32, 440, 500
UNENCODED = 1 << 62  # No address has this bit, so it marks that of a source which is yet to be encoded.


class Copy(NamedTuple):
    """How a kernel that copies columns gets their addresses."""

    carried: int
    pointed: Tensor  # int64, room for those that are not carried
    skipped: tuple[int, ...] = ()  # the columns to leave out
    encoded: tuple[tuple[int, torch.dtype], ...] = ()  # the columns that a write can encode, and from which dtype


class CupyLauncher(Launcher):
    """Takes from `fixed` the members of the kernel's struct that it names. They end the struct."""

    def __init__(self, name: str, device: torch.device, fixed: Mapping[str, Any], copy: Copy | None = None) -> None:
        members = structs.parameters(name)
        moving = [member for member in members if member.name not in fixed]
        kinds = [TENSOR if member.type == "*" and not member.is_array else NUMBER for member in moving]
        if moving[0].is_array or moving[0].type == "IoColumns":
            kinds[0] = COLUMNS
        super().__init__([Parameter(member.name, kind) for member, kind in zip(moving, kinds, strict=True)])
        self.name, self._device, self._fixed = name, device, structs.pack(members[len(moving) :], fixed)
        self._copy = copy if moving[0].type == "IoColumns" else None
        self._encoded = copy.encoded if copy and moving[0].name == "sources" else ()
        self._kernel: driver.Kernel | None = None
        self._point: CupyLauncher | None = None

    def _load(self, columns: int, others: int) -> driver.Kernel:
        carried = self._copy.carried if self._copy else FEW_COLUMNS
        words = f"{columns}q{8 * (carried - columns) if self._copy else 0}x{others}q"
        function = program.load(self.name, self._device, carried)
        self._kernel = driver.Kernel(function, self._device, BLOCK, 0, words, self._fixed, offsets=[0])
        return self._kernel

    def words(self, columns: Sequence[Any], tensors: Sequence[Any], numbers: Sequence[int]) -> list[int]:
        words = [0 if tensor is None else tensor.data_ptr() for tensor in (*columns, *tensors)]
        for index, dtype in self._encoded:
            if columns[index].dtype is dtype:
                words[index] |= UNENCODED
        for index in self._copy.skipped if self._copy else ():
            words[index] = 0
        words += numbers
        return words

    def launch(
        self, programs: int, columns: Sequence[Any], tensors: Sequence[Any], numbers: Sequence[int]
    ) -> driver.Kernel | None:
        words, copy, others = self.words(columns, tensors, numbers), self._copy, len(tensors) + len(numbers)
        if copy and len(columns) > copy.carried:
            self._send_ahead(words[copy.carried : len(columns)], copy.pointed)
            del words[copy.carried : len(columns)]
        kernel = self._kernel or self._load(len(words) - others, others)
        kernel.launch(programs, words)
        return None if self._point else kernel

    def _send_ahead(self, addresses: list[int], pointed: Tensor) -> None:
        self._point = self._point or CupyLauncher("point", self._device, {})
        for start in range(0, len(addresses), POINTED):
            part = addresses[start : start + POINTED]
            self._point.launch(1, (), (pointed[start:],), (len(part), *part, *[0] * (POINTED - len(part))))
