"""TorchRL's buffers over a `LazyTensorStorage` on the device, and its slices beside those of our adapter."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedReplayBuffer,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    ReplayBuffer,
    SliceSampler,
    TensorDictReplayBuffer,
)

import gpureplay.torchrl
from bench.contenders.base import Batch, Contender
from bench.data import Fields
from bench.pairs import Pair
from bench.workloads import ALPHA, BETA, Setup, Workload

logging.getLogger("torchrl").setLevel(logging.WARNING)


class TorchRL(Contender):
    stores_done = False

    def __init__(self, workload: Workload, setup: Setup) -> None:
        super().__init__(workload, setup)
        if workload.stack:
            self.store_whole_stacks()
        self.storage = LazyTensorStorage(self.rows, device=self.device, ndim=2 if workload.window else 1)
        # These two skip the bookkeeping of their TensorDict twins, and are the faster for it.
        if workload.prioritized:
            self.notes.append("does not stratify, and lets stale ids through")
            trees = self.device
            if trees.type == "cuda" and inspect.getmodule(PrioritizedSampler).CudaSumSegmentTreeFp32 is None:
                self.notes.append("keeps its trees on the host: this build has no CUDA ones")
                trees = torch.device("cpu")
            self.buffer = PrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, storage=self.storage, sampler_device=trees)
        elif workload.window:
            self.notes.append("draws an episode first, from boundaries that it caches until the next write")
            # Releases before 0.14, which torch 2.11 needs, end episodes by one field and mark no starts.
            ends = {"end_keys": ["terminated", "truncated"], "init_key": None}
            if "end_keys" not in inspect.signature(SliceSampler).parameters:
                ends, self.stores_done = {"end_key": "done"}, True
            sampler = SliceSampler(slice_len=workload.window, cache_values=True, truncated_key=None, **ends)
            self.buffer = ReplayBuffer(storage=self.storage, sampler=sampler)
        else:
            self.buffer = ReplayBuffer(storage=self.storage)

    def fill(self, chunks: Iterator[Fields]) -> None:
        if self.workload.window:
            for chunk in chunks:
                done = {"done": chunk["terminated"] | chunk["truncated"]} if self.stores_done else {}
                self.buffer.extend(TensorDict(chunk | done, chunk["reward"].shape).transpose(0, 1))
        else:
            for rows in self.held(chunks):
                self.buffer.extend(TensorDict(rows, rows["reward"].shape))

    def stage(self, step: Fields) -> Any:
        rows = TensorDict(step, [self.workload.envs]).to("cpu" if self.numpy_inputs else self.device)
        return rows if self.workload.envs > 1 else rows[0]

    def adder(self, variant: str) -> Callable[[Any], object]:
        return self.buffer.extend if self.workload.envs > 1 else self.buffer.add

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        if window := self.workload.window:
            return lambda: self.buffer.sample(batch_size * window).reshape(batch_size, window)
        if not self.workload.prioritized:
            return lambda: self.buffer.sample(batch_size)

        def sample() -> Batch:
            rows, info = self.buffer.sample(batch_size, return_info=True)
            return dict(rows.items(), index=info["index"], weights=info["priority_weight"].to(self.device))

        return sample

    def updater(self, priorities: torch.Tensor) -> Callable[[Batch], object]:
        return lambda batch: self.buffer.update_priority(batch["index"], priorities)

    def nbytes(self) -> int:
        """The fields alone: TorchRL does not show the size of its trees."""
        return self.storage[:].bytes()


def slice_pairs(setup: Setup) -> Iterator[Pair]:
    """Both buffers get the same arguments. TorchRL's caches its boundaries, and no write makes it find them again."""
    rows = 4000 if setup.tiny else 200_000
    by_ids = functools.partial(SliceSampler, traj_key="episode", cache_values=True)
    prioritized = functools.partial(PrioritizedSliceSampler, rows, ALPHA, BETA, traj_key="episode", cache_values=True)
    for name, envs, count, length, sampler in [
        ("no flags, as in TD-MPC2", 1, 256, 4, functools.partial(by_ids, truncated_key=None)),
        ("flags", 1, 32, 8, by_ids),
        ("flags, 8 envs", 8, 16, 64, by_ids),
        ("`strict_length=False`, 8 envs, as in Dreamer", 8, 50, 50, functools.partial(by_ids, strict_length=False)),
        ("priorities", 1, 32, 8, prioritized),
    ]:
        if sampler is prioritized and setup.device.type != "cpu":
            continue  # TorchRL's trees on a GPU need a build of its own.
        data, calls = _episodes(envs, rows // envs).to(setup.device), []
        for make in (functools.partial(gpureplay.torchrl.ReplayBuffer, backend=setup.backend), TensorDictReplayBuffer):
            storage = LazyTensorStorage(rows, device=setup.device, ndim=data.ndim)
            buffer = make(storage=storage, sampler=sampler(slice_len=length), batch_size=count * length)
            buffer.extend(data)
            calls.append(buffer.sample)
        yield Pair(f"{count} slices of {length}, {name}", calls[0], "TorchRL", calls[1], 0.33)


def _episodes(envs: int, steps: int) -> TensorDict:
    """[envs, steps], or [steps] for one env. Episodes have 100 steps."""
    time = torch.arange(steps).expand(envs, steps)
    done = (time % 100 == 99)[..., None]
    following = {"observation": torch.rand(envs, steps, 17), "reward": torch.rand(envs, steps, 1)}
    entries = {"observation": torch.rand(envs, steps, 17), "action": torch.rand(envs, steps, 6), "episode": time // 100}
    entries["next"] = following | {"done": done, "terminated": done, "truncated": torch.zeros_like(done)}
    data = TensorDict(entries, [envs, steps])
    return data[0] if envs == 1 else data
