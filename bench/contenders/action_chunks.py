"""Action chunks: a row's observation and the one before it, with the actions from that row on. Edges are repeated."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

import gpureplay
from bench.contenders.base import Batch, Contender
from bench.contenders.ours import Ours, OursOnCupy
from bench.contenders.ring import select
from bench.data import Fields
from bench.workloads import OUT, SCALE, Setup, Workload

HISTORY, READ = (-1, 0), ("obs", "action")


class Chunking(Ours):
    def sampler(self, batch_size: int, variant: str, **options: Any) -> Callable[[], Batch]:
        offsets = {"obs": HISTORY, "action": range(self.workload.chunk)}
        return self._sampler(batch_size, variant, {"offsets": offsets, "fields": READ, **options})

    def image_sampler(self, batch_size: int, variant: str, dtype: torch.dtype) -> Callable[[], Batch]:
        return self.sampler(batch_size, variant, images={"obs": gpureplay.Image(dtype=dtype, scale=SCALE)})


class ChunkingOnCupy(Chunking, OursOnCupy):
    pass


class Windows(Ours):
    """Our own windows of the same fields, as long as a chunk."""

    def __init__(self, workload: Workload, setup: Setup) -> None:
        super().__init__(replace(workload, window=workload.chunk), setup)

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        return self._sampler(batch_size, variant, {"fields": READ})


class DataSet(Contender):
    """Fixed tables, with the first and last row of each row's episode. Images are cast once the batch is whole."""

    def fill(self, chunks: Iterator[Fields]) -> None:
        self.notes.append("returns no padding masks")
        parts = list(self.held(chunks))
        self.obs, self.action, terminated, truncated = (
            torch.cat([part.pop(name) for part in parts]) for name in (*READ, "terminated", "truncated")
        )
        self.ended, rows = terminated | truncated, torch.arange(self.rows, device=self.device)
        self.ended[-1] = True  # Nothing follows the newest row.
        self.first = (rows * self.ended.roll(1)).cummax(0).values
        self.last = rows.where(self.ended, self.rows - 1).flip(0).cummin(0).values.flip(0)

    def image_sampler(self, batch_size: int, variant: str, dtype: torch.dtype) -> Callable[[], Batch]:
        draw = self.sampler(batch_size, variant)
        out = draw()["obs"].to(dtype) if variant == OUT else None

        def sample() -> Batch:
            batch = draw()
            return batch | {"obs": (batch["obs"].to(dtype) if out is None else out.copy_(batch["obs"])).mul_(SCALE)}

        return sample

    def nbytes(self) -> int:
        return sum(table.nbytes for table in (self.obs, self.action, self.first, self.last))


class Plain(DataSet):
    """One clamped index and one `index_select` for each field."""

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        history, chunk = torch.tensor(HISTORY).to(self.device), torch.arange(self.workload.chunk).to(self.device)

        def sample() -> Batch:
            rows = torch.randint(self.rows, (batch_size, 1), device=self.device)
            before, ahead = (rows + history).clamp_min_(self.first[rows]), (rows + chunk).clamp_max_(self.last[rows])
            return {"obs": select(self.obs, before), "action": select(self.action, ahead)}

        return sample


class Samples(Dataset):
    """Each item is sliced from its episode's arrays, and copied only where it needs padding."""

    def __init__(self, obs: np.ndarray, action: np.ndarray, first: list[int], last: list[int], chunk: int) -> None:
        self.obs, self.action, self.first, self.last, self.chunk = obs, action, first, last, chunk
        self.steps = np.arange(chunk)

    def __getitem__(self, row: int) -> Fields:
        obs = self.obs[row - 1 : row + 1] if row > self.first[row] else self.obs[[row, row]]
        action = self.action[row : min(row + self.chunk, self.last[row] + 1)]
        if len(action) < self.chunk:
            action = action.take(self.steps, 0, mode="clip")
        return {"obs": torch.from_numpy(obs), "action": torch.from_numpy(action)}


class Collated(DataSet):
    """What a DataLoader without workers does for a batch, and then the upload."""

    def fill(self, chunks: Iterator[Fields]) -> None:
        super().fill(chunks)
        self.obs, self.action = self.obs.cpu(), self.action.cpu()
        arrays = self.obs.numpy(), self.action.numpy()
        self.samples = Samples(*arrays, self.first.tolist(), self.last.tolist(), self.workload.chunk)

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        def sample() -> Batch:
            batch = default_collate([self.samples[row] for row in torch.randint(self.rows, (batch_size,)).tolist()])
            return {name: value.to(self.device) for name, value in batch.items()}

        return sample


class CollatedFloats(Collated):
    """As Diffusion Policy's own data sets do, it casts and scales each item's images before they are collated."""

    def image_sampler(self, batch_size: int, variant: str, dtype: torch.dtype) -> Callable[[], Batch]:
        def sample() -> Batch:
            items = [self.samples[row] for row in torch.randint(self.rows, (batch_size,)).tolist()]
            batch = default_collate([item | {"obs": item["obs"].to(dtype).mul_(SCALE)} for item in items])
            return {name: value.to(self.device) for name, value in batch.items()}

        return sample
