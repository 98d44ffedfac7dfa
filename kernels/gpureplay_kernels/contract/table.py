"""Where rows are stored."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from ..layout import (
    Column,
)
from ..streams import StreamOrder
from .values import Source


class Table(ABC):
    """Slots that each hold one row of every column, and the two copies in and out of them."""

    # A copy of more columns than this takes further launches. It is None for a backend that has no such limit.
    columns_in_a_launch: ClassVar[int | None] = None

    def __init__(
        self, columns: Sequence[Column], slots: int, frame_slots: int, device: torch.device, memory: Tensor | None
    ) -> None:
        """`memory` is uint8, of `bytes_needed`. It may be shared with tables in other processes."""
        self.columns = columns
        self.device = device
        places, size, offloaded_size = self.arrange(columns, slots, frame_slots)
        offloaded = [self.allocate_offloaded(offloaded_size, device)] if any(c.offloaded for c in columns) else []
        self.memory = self.allocate(size, device) if memory is None else memory
        blocks = [self.memory, *offloaded]
        self.streams = StreamOrder(device, [self.memory], offloaded)
        # uint8 [slots or frame slots, slot_bytes] for each column.
        self.stores = [
            blocks[c.offloaded][offset:].as_strided((frame_slots if c.framed else slots, c.slot_bytes), (pitch, 1))
            for c, (offset, pitch) in zip(columns, places, strict=True)
        ]

    @classmethod
    def bytes_needed(cls, columns: Sequence[Column], slots: int, frame_slots: int = 0) -> int:
        return sum(cls.arrange(columns, slots, frame_slots)[1:])

    @classmethod
    def arrange(cls, columns: Sequence[Column], slots: int, frame_slots: int) -> tuple[list[tuple[int, int]], int, int]:
        """Each column's byte offset and slot pitch, the bytes on the device, and the bytes that are offloaded."""
        packed = cls.packed(columns)
        record = sum(columns[index].slot_bytes for index in packed)
        places: dict[int, tuple[int, int]] = {}
        size = 0
        for index in packed:
            places[index] = (size, record)
            size += columns[index].slot_bytes
        sizes = [size * slots, 0]
        for index, column in enumerate(columns):
            if index not in places and column.frames_of < 0:
                start = sizes[column.offloaded] + -sizes[column.offloaded] % 256
                places[index] = (start, column.slot_bytes)
                sizes[column.offloaded] = start + column.slot_bytes * (frame_slots if column.framed else slots)
        return [places[i if c.frames_of < 0 else c.frames_of] for i, c in enumerate(columns)], sizes[0], sizes[1]

    @staticmethod
    def packed(columns: Sequence[Column]) -> list[int]:
        """The columns that lie side by side in one record a slot. The others have an array each."""
        return []

    @staticmethod
    def allocate(size: int, device: torch.device) -> Tensor:
        """Uninitialized bytes, aligned to at least 64."""
        return torch.empty(size, dtype=torch.uint8, device=device)

    @classmethod
    def allocate_offloaded(cls, size: int, device: torch.device) -> Tensor:
        """As `allocate`, for the columns that are offloaded."""
        return cls.allocate(size, device)

    @staticmethod  # noqa: B027
    def release_offloaded() -> None:
        """Free the host memory that dropped tables could not free at once. Not during a capture."""

    @abstractmethod
    def scatter(self, slots: Tensor, sources: Sequence[Source | None]) -> None:
        """Copy row i of each source to `slots[i]`. Slots are distinct, or -1 to skip the row.

        A column whose source is None is left alone, as frame columns must be.
        """

    @abstractmethod
    def gather(self, slots: Tensor, fields: Sequence[Tensor]) -> None:
        """Decode `slots[i]` into row i of each field, or zeros for -1. Not for tables with frames."""
