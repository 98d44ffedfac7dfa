"""Stable-Baselines3's `ReplayBuffer`, as its off-policy algorithms set it up."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from bench.contenders.base import Absent, Batch, Contender, to_numpy
from bench.data import Fields
from bench.workloads import Setup, Workload


class StableBaselines(Contender):
    on_host = True

    def __init__(self, workload: Workload, setup: Setup) -> None:
        super().__init__(workload, setup)
        if workload.prioritized or workload.window:
            raise Absent("has no priorities" if workload.prioritized else "has no windows")
        self.notes.append("does not return `truncated`")
        if setup.gpu_plan:
            self.notes.append("stores on the host, and is given host inputs")
        if workload.stack:
            self.store_whole_stacks()
            obs, action = spaces.Box(0, 255, (workload.stack, *workload.obs), np.uint8), spaces.Discrete(18)
        else:
            obs, action = spaces.Box(0, 1, workload.obs), spaces.Box(0, 1, (workload.action,))
        self.buffer = ReplayBuffer(self.rows, obs, action, self.device, n_envs=workload.envs)
        self.arrays = {
            "obs": self.buffer.observations,
            "next_obs": self.buffer.next_observations,
            "action": self.buffer.actions,
            "reward": self.buffer.rewards,
            "done": self.buffer.dones,
            "truncated": self.buffer.timeouts,
        }

    def fill(self, chunks: Iterator[Fields]) -> None:
        """Writes the arrays directly, since SB3 adds only a step at a time."""
        start = 0
        for rows in map(to_numpy, self.held(chunks)):
            rows["done"] = rows["terminated"] | rows["truncated"]
            stop = start + len(rows["done"]) // self.workload.envs
            for name, array in self.arrays.items():
                array[start:stop] = rows[name].reshape(array[start:stop].shape)
            start = stop
        self.buffer.full = True

    def stage(self, step: Fields) -> Any:
        rows = to_numpy(step)
        infos = [{"TimeLimit.truncated": flag} for flag in rows["truncated"].tolist()]
        done = rows["terminated"] | rows["truncated"]
        return rows["obs"], rows["next_obs"], rows["action"], rows["reward"], done, infos

    def adder(self, variant: str) -> Callable[[Any], object]:
        return lambda step: self.buffer.add(*step)

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        names = ("obs", "action", "next_obs", "terminated", "reward")  # Its named tuple has this order.
        return lambda: dict(zip(names, self.buffer.sample(batch_size), strict=False))

    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())
