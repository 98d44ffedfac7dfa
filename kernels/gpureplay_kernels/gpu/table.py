"""What the tables of both GPU backends share."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from ..contract import Source, Table
from ..contract.frame_memory import FrameMemory
from ..images import ImageCopy
from ..layout import Column
from .encoding import encodings_of
from .frame_memory import DeviceFrames, DriverFrames, LockedFrames
from .host_memory import LockedBlock, can_lock_in_place, release_dropped
from .offsets import UploadedOffsets
from .upload import Uploader

KEPT_SCRATCH_WORDS = 1 << 20  # a larger call can afford to allocate its own


def successor_of(index: int, columns: Sequence[Column]) -> int:
    """The column of the previous row that this one repeats within an episode, or -1."""
    if not columns[index].framed:
        return columns[index].repeats
    return next((other for other, twin in enumerate(columns) if twin.frames_of == index), index)


class Scratch:
    """int64 words that one call's kernels pass to each other."""

    def __init__(self, table: Table) -> None:
        self._device, self._held = table.device, table.streams.held
        self._kept: Tensor | None = None  # it stays in place for as long as the table lives
        self._kept_words = 0

    def __call__(self, words: int) -> Tensor:
        if self._kept is not None and words <= self._kept_words:
            return self._kept
        if words > KEPT_SCRATCH_WORDS:
            return torch.empty(words, dtype=torch.int64, device=self._device)
        words = max(4096, 1 << words.bit_length())
        kept = torch.empty(words, dtype=torch.int64, device=self._device)
        self._held.append(kept)
        self._kept, self._kept_words = kept, words
        return kept


class GpuTable(Table):
    def __init__(
        self, columns: Sequence[Column], slots: int, frame_slots: int, device: torch.device, memory: Tensor | None
    ) -> None:
        super().__init__(columns, slots, frame_slots, device, memory)
        self.on_device, self.scratch = Uploader(self), Scratch(self)
        self.offsets = UploadedOffsets(columns, self.streams)
        self.encodings = encodings_of(columns)

    @classmethod
    def allocate_offloaded(cls, size: int, device: torch.device) -> Tensor:
        return LockedBlock(size, device).tensor() if device.type == "cuda" and size else cls.allocate(size, device)

    def _allocate_frames(self, size: int, offloaded: bool) -> FrameMemory:
        if self.device.type != "cuda":
            return FrameMemory(size)
        if not (offloaded and size):
            return DeviceFrames(size, self.device)
        return (LockedFrames if can_lock_in_place(self.device) else DriverFrames)(size, self.device)

    @staticmethod
    def release_offloaded() -> None:
        release_dropped()

    def scatter(self, slots: Tensor, sources: Sequence[Source | None]) -> None:
        self.scatter_rows(slots, slots.numel(), sources)

    @abstractmethod
    def scatter_rows(self, slots: Tensor, rows: int, sources: Sequence[Source | None]) -> None:
        """As `scatter`, by the first `rows` of `slots`."""

    def count_tiles(self, rows: int, skipped: tuple[int, ...] = ()) -> int:
        """The programs that copy `rows` rows of all columns but the `skipped`."""
        return sum(self.count_column_tiles(rows, index) for index in range(len(self.columns)) if index not in skipped)

    @abstractmethod
    def count_column_tiles(self, rows: int, index: int) -> int:
        """The programs that copy `rows` rows of one column."""

    @abstractmethod
    def count_image_tiles(self, rows: int, image: ImageCopy) -> int:
        """The programs that shift and convert `rows` rows of an image."""
