"""Where rows are stored."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from ..layout import OBS_FRAMES, Column, frame_bytes
from ..streams import StreamOrder
from .frame_memory import FrameMemory
from .values import Source


class Table(ABC):
    """Slots that each hold one row of every column, and the two copies in and out of them."""

    # A copy of more columns than this takes further launches. It is None for a backend that has no such limit.
    columns_in_a_launch: ClassVar[int | None] = None

    def __init__(
        self, columns: Sequence[Column], slots: int, frame_slots: int, device: torch.device, memory: Tensor | None
    ) -> None:
        """`memory` is uint8, of `bytes_needed` without frames. It may be shared with tables in other processes."""
        self.columns = columns
        self.device = device
        places, size, offloaded_size = self.arrange(columns, slots)
        is_offloaded = any(column.offloaded for column in columns)
        offloaded = [self.allocate_offloaded(offloaded_size, device)] if is_offloaded else []
        self.memory = self.allocate(size, device) if memory is None else memory
        blocks = [self.memory, *offloaded]
        self.streams = StreamOrder(device, [self.memory], offloaded)
        self._row_stores = {
            index: blocks[columns[index].offloaded][offset:].as_strided((slots, columns[index].slot_bytes), (pitch, 1))
            for index, (offset, pitch) in places.items()
        }
        self.frames = self.allocate_frames(frame_slots)
        self._publish_frames(frame_slots)

    def allocate_frames(self, slots: int) -> dict[int, FrameMemory]:
        """Uninitialized memory for each column of frames that has its own."""
        framed = {index: column for index, column in enumerate(self.columns) if column.lane == OBS_FRAMES}
        return {index: self._allocate_frames(c.slot_bytes * slots, c.offloaded) for index, c in framed.items()}

    def _allocate_frames(self, size: int, offloaded: bool) -> FrameMemory:
        return FrameMemory(size)

    def _publish_frames(self, slots: int) -> None:
        stores = self._row_stores.copy()
        for index, memory in self.frames.items():
            memory.publish()
            stores[index] = memory.tensor.view(slots, self.columns[index].slot_bytes)
            (self.streams.offloaded if self.columns[index].offloaded else self.streams.held).append(memory.tensor)
        # uint8 [slots or frame slots, slot_bytes] for each column.
        self.stores = [stores[index if c.frames_of < 0 else c.frames_of] for index, c in enumerate(self.columns)]

    def rebind(self, frame_slots: int) -> None:
        """Have the kernels use `frames`, which has been replaced."""
        self._publish_frames(frame_slots)
        self._bind(frame_slots)

    @abstractmethod
    def _bind(self, frame_slots: int) -> None:
        """Describe `stores` to the kernels."""

    @classmethod
    def bytes_needed(cls, columns: Sequence[Column], slots: int, frame_slots: int = 0) -> int:
        return sum(cls.arrange(columns, slots)[1:]) + frame_slots * frame_bytes(columns)

    @classmethod
    def arrange(cls, columns: Sequence[Column], slots: int) -> tuple[dict[int, tuple[int, int]], int, int]:
        """Frames aside: each column's byte offset and slot pitch, the bytes on the device, and those offloaded."""
        packed = cls.packed(columns)
        record = sum(columns[index].slot_bytes for index in packed)
        places: dict[int, tuple[int, int]] = {}
        size = 0
        for index in packed:
            places[index] = (size, record)
            size += columns[index].slot_bytes
        sizes = [size * slots, 0]
        for index, column in enumerate(columns):
            if index not in places and not column.framed:
                start = sizes[column.offloaded] + -sizes[column.offloaded] % 256
                places[index] = (start, column.slot_bytes)
                sizes[column.offloaded] = start + column.slot_bytes * slots
        return places, sizes[0], sizes[1]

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
