"""The floors: one contiguous copy or fill of the bytes that a call moves, at the bandwidth that is on offer."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bench.contenders.base import Batch, Contender
from bench.data import Fields, row_bytes


class Copy(Contender):
    def fill(self, chunks: Iterator[Fields]) -> None:
        self.pool = self._allocate(64 << 20 if self.setup.tiny else 512 << 20)  # No cache holds this much.

    def _allocate(self, size: int) -> torch.Tensor:
        return torch.ones(size, dtype=torch.uint8, device=self.device)

    def _blocks(self, size: int) -> tuple[torch.Tensor, Iterator[torch.Tensor]]:
        """A block of so many bytes on the device, and places in the pool to copy it to or from, in turn."""
        stride = -(-size // 256) * 256  # This aligns each place.
        starts = range(0, len(self.pool) - size + 1, stride)[: 2**14]
        places = [self.pool[start : start + size] for start in starts]
        return places[0].to(self.device, copy=True), itertools.cycle(places)

    def stage(self, step: Fields) -> None:
        return None

    def adder(self, variant: str) -> Callable[[Any], object]:
        block, places = self._blocks(self.workload.envs * row_bytes(self.workload))
        return lambda step: next(places).copy_(block)

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        return self._reader(batch_size * (self.workload.window or 1) * row_bytes(self.workload))

    def image_sampler(self, batch_size: int, variant: str, dtype: torch.dtype) -> Callable[[], Batch]:
        """A copy reads and writes each byte, so it takes half of the bytes that the batch reads and writes."""
        read = row_bytes(self.workload)
        written = read + self._pixels_a_row() * (dtype.itemsize - 1)
        return self._reader(batch_size * (read + written) // 2)

    def _pixels_a_row(self) -> int:
        return 2 * (self.workload.stack or 1) * math.prod(self.workload.obs)

    def _reader(self, size: int) -> Callable[[], Batch]:
        block, places = self._blocks(size)
        return lambda: {"bytes": block.copy_(next(places), non_blocking=True)}

    def nbytes(self) -> int:
        return self.pool.nbytes


class PinnedCopy(Copy):
    """Uploads a batch's stored bytes from page-locked memory."""

    def _allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self.device.type == "cuda").fill_(1)

    def image_sampler(self, batch_size: int, variant: str, dtype: torch.dtype) -> Callable[[], Batch]:
        return self.sampler(batch_size, variant)
