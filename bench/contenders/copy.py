"""One contiguous copy of the bytes that a call moves: the bandwidth that the device offers."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bench.contenders.base import Batch, Contender
from bench.data import Fields, row_bytes


class Copy(Contender):
    def fill(self, chunks: Iterator[Fields]) -> None:
        size = 64 << 20 if self.setup.tiny else 512 << 20  # beyond any cache, like a buffer
        self.pool = torch.ones(size, dtype=torch.uint8, device=self.device)

    def _blocks(self, rows: int) -> tuple[torch.Tensor, Iterator[torch.Tensor]]:
        """A block of so many rows, and places in the pool to copy it to or from, in turn."""
        size = rows * row_bytes(self.workload)
        stride = -(-size // 256) * 256  # aligned
        starts = range(0, len(self.pool) - size + 1, stride)[: 2**14]
        places = [self.pool[start : start + size] for start in starts]
        return places[0].clone(), itertools.cycle(places)

    def stage(self, step: Fields) -> None:
        return None

    def adder(self, variant: str) -> Callable[[Any], object]:
        block, places = self._blocks(self.workload.envs)
        return lambda step: next(places).copy_(block)

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        block, places = self._blocks(batch_size * (self.workload.window or 1))
        return lambda: {"bytes": block.copy_(next(places))}

    def nbytes(self) -> int:
        return self.pool.nbytes
