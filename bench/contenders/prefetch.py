"""The other way to hold more than the card does: a buffer on the CPU, whose batches a thread uploads."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from bench.contenders import shifts
from bench.contenders.base import Batch
from bench.contenders.ours import Ours
from bench.contenders.ring import STACKS
from bench.data import Fields
from bench.workloads import Setup, Workload

AHEAD = 2


class Prefetched(Ours):
    def __init__(self, workload: Workload, setup: Setup) -> None:
        super().__init__(workload, replace(setup, device=torch.device("cpu"), backend=None))
        self.device = setup.device
        self.readers: list[Any] = []
        self.notes.append(f"gathers on {torch.get_num_threads()} of the host's threads, {AHEAD} batches ahead")

    def fill(self, chunks: Iterator[Fields]) -> None:
        super().fill({name: value.cpu() for name, value in chunk.items()} for chunk in chunks)

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        batches = self.buffer.batches(batch_size, prefetch=AHEAD, device=self.device)
        next(batches)
        self.readers.append(batches)
        return batches.__next__

    def image_sampler(self, batch_size: int, variant: str, dtype: torch.dtype) -> Callable[[], Batch]:
        """Uploads uint8 and shifts it on the device, since `Image` would upload four times the bytes."""
        sample, cast = self.sampler(batch_size, variant), shifts.caster(dtype, self.device)

        def sample_and_shift() -> Batch:
            batch = dict(sample())
            for name, corners in zip(STACKS, shifts.draw_corners(2, batch_size, self.device), strict=True):
                batch[name] = cast(shifts.by_unfold(batch[name], [(slice(None), corners)])[0], None)
            return batch

        return sample_and_shift

    def wait(self) -> None:
        """Waits for the threads too. So a round makes as many batches as it takes, and slows no other round."""
        for worker in (reader._worker for reader in self.readers):
            while worker.results.qsize() < AHEAD and worker.thread.is_alive():
                time.sleep(1e-4)
        super().wait()
