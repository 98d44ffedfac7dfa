"""cpprb, with `next_of` and `stack_compress` for frames."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import cpprb
import numpy as np
import torch

from bench.contenders.base import Absent, Batch, Contender, to_numpy
from bench.data import Fields
from bench.workloads import ALPHA, BETA, Setup, Workload

STACKS = ("obs", "next_obs")


class Cpprb(Contender):
    def __init__(self, workload: Workload, setup: Setup) -> None:
        super().__init__(workload, setup)
        if workload.window:
            raise Absent("has no windows")
        if setup.gpu_plan:
            self.notes.append("stores on the host, and is given host inputs")
        if workload.prioritized:
            self.notes.append("lets stale ids through")
        self.compressed = workload.stack > 0 and workload.n_step == 1
        if workload.stack and not self.compressed:
            self.store_whole_stacks()
        self.buffer: Any = None

    def _allocate(self, rows: dict[str, Any]) -> None:
        fields = {name: {"shape": value.shape[1:] or 1, "dtype": value.dtype} for name, value in rows.items()}
        self.row_bytes = sum(value[0].nbytes for value in rows.values())
        options: dict[str, Any] = {}
        if self.compressed:
            del fields["next_obs"]
            self.row_bytes -= (2 * self.workload.stack - 1) * math.prod(self.workload.obs)
            options |= {"next_of": "obs", "stack_compress": "obs"}
        if self.workload.prioritized:
            self.buffer = cpprb.PrioritizedReplayBuffer(self.rows, fields, alpha=ALPHA, **options)
        else:
            self.buffer = cpprb.ReplayBuffer(self.rows, fields, **options)

    def fill(self, chunks: Iterator[Fields]) -> None:
        for rows in map(to_numpy, self.held(chunks)):
            if self.compressed:  # It wants the stack axis last.
                rows |= {name: np.moveaxis(rows[name], 1, -1) for name in STACKS}
            if self.buffer is None:
                self._allocate(rows)
            self.buffer.add(**rows)
            self.buffer.on_episode_end()

    def stage(self, step: Fields) -> Any:
        return to_numpy(step)

    def adder(self, variant: str) -> Callable[[Any], object]:
        return lambda step: self.buffer.add(**step)

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        options = {"beta": BETA} if self.workload.prioritized else {}
        on_host = self.device.type == "cpu"

        def sample() -> Batch:
            arrays = self.buffer.sample(batch_size, **options)
            indexes = arrays.pop("indexes", None)
            if self.compressed:
                arrays |= {name: arrays[name].transpose(0, 3, 1, 2) for name in STACKS}
            batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
            if not on_host:
                batch = {name: tensor.to(self.device) for name, tensor in batch.items()}
            batch["indexes"] = indexes
            return batch

        return sample

    def updater(self, priorities: torch.Tensor) -> Callable[[Batch], object]:
        return lambda batch: self.buffer.update_priorities(batch["indexes"], priorities.cpu().numpy())

    def nbytes(self) -> int:
        """From the layout: cpprb does not show its trees, nor the stacks it keeps at episode ends."""
        return self.rows * self.row_bytes
