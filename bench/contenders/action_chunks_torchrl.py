"""Action chunks from TorchRL's `SliceSampler`."""

import logging
from collections.abc import Callable, Iterator

from tensordict import TensorDict
from torchrl.data import ReplayBuffer, SliceSampler, TensorStorage

from bench.contenders.action_chunks import HISTORY, DataSet
from bench.contenders.base import Batch
from bench.contenders.ring import select
from bench.data import Fields

logging.getLogger("torchrl").setLevel(logging.WARNING)


class Slices(DataSet):
    """A slice has every stored field at every step. So the observations stay outside, and are read by its indices."""

    def fill(self, chunks: Iterator[Fields]) -> None:
        super().fill(chunks)
        self.notes.append("draws an episode first, and only chunks that need no padding")
        self.length = self.workload.chunk - HISTORY[0]
        sampler = SliceSampler(slice_len=self.length, end_key="done", truncated_key=None, cache_values=True)
        rows = TensorDict({"action": self.action, "done": self.ended}, [self.rows], device=self.device)
        self.buffer = ReplayBuffer(storage=TensorStorage(rows, device=self.device), sampler=sampler)

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        def sample() -> Batch:
            slices, info = self.buffer.sample(batch_size * self.length, return_info=True)
            rows = info["index"][0].view(batch_size, self.length)
            action = slices["action"].unflatten(0, rows.shape)[:, -HISTORY[0] :]
            return {"obs": select(self.obs, rows[:, : len(HISTORY)]), "action": action}

        return sample
