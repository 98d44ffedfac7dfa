"""A ring of NumPy arrays on the host, which uploads each batch field by field, as SB3's and CleanRL's buffers do."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from bench.contenders.base import Batch, Contender, to_numpy
from bench.data import Fields


class NumpyRing(Contender):
    on_host = True

    def fill(self, chunks: Iterator[Fields]) -> None:
        self.notes.append("stores on the host, checks no input, and assumes that it is full")
        parts = [to_numpy(rows) for rows in self.held(chunks)]
        self.tables = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        self.cursor = 0

    def stage(self, step: Fields) -> Any:
        return to_numpy(step)

    def adder(self, variant: str) -> Callable[[Any], object]:
        def add(step: Any) -> None:
            start, stop = self.cursor, self.cursor + self.workload.envs
            for name, value in step.items():
                self.tables[name][start:stop] = value
            self.cursor = stop % self.rows

        return add

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        rng = np.random.default_rng(0)

        def sample() -> Batch:
            ids = rng.integers(self.rows, size=batch_size)
            return {name: torch.from_numpy(table[ids]).to(self.device) for name, table in self.tables.items()}

        return sample

    def nbytes(self) -> int:
        return sum(table.nbytes for table in self.tables.values())
