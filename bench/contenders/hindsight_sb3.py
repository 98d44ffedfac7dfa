"""Stable-Baselines3's `HerReplayBuffer` and gpureplay's stand-in for it, each asking one env for its rewards."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

import gpureplay.sb3
from bench.contenders.base import Absent, Batch, Contender, to_numpy
from bench.contenders.hindsight import SHARE, reward, with_goals
from bench.data import Fields
from bench.workloads import Setup, Workload


class GoalEnv(gymnasium.Env):
    """It is never stepped."""

    def __init__(self, workload: Workload) -> None:
        rest, goal = spaces.Box(0, 1, (workload.obs[0] - 2 * workload.goal,)), spaces.Box(0, 1, (workload.goal,))
        self.observation_space = spaces.Dict(observation=rest, achieved_goal=goal, desired_goal=goal)
        self.action_space = spaces.Box(0, 1, (workload.action,))

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, infos: Any) -> np.ndarray:
        return reward(achieved, desired)


class StableBaselines(Contender):
    GPU_NOTE = "stores on the host"

    def __init__(self, workload: Workload, setup: Setup) -> None:
        super().__init__(workload, setup)
        self.notes.append("does not return `truncated`")
        env = DummyVecEnv([lambda: GoalEnv(workload)])
        arguments = self.rows, env.observation_space, env.action_space, env, self.device
        self.buffer: Any = stable_baselines3.HerReplayBuffer(*arguments, n_sampled_goal=round(SHARE / (1 - SHARE)))
        if setup.gpu_plan:
            self.notes.append(self.GPU_NOTE)

    def fill(self, chunks: Iterator[Fields]) -> None:
        """Writes the arrays directly, since SB3 adds only a step at a time."""
        buffer, start = self.buffer, 0
        for chunk in chunks:
            rows, start = slice(start, start + len(chunk["reward"])), start + len(chunk["reward"])
            split, flat = with_goals(chunk, self.workload.goal), to_numpy(chunk)
            for name, arrays in [("obs", buffer.observations), ("next_obs", buffer.next_observations)]:
                for key, values in to_numpy(split[name]).items():
                    arrays[key][rows] = values
            buffer.actions[rows], buffer.rewards[rows] = flat["action"], flat["reward"]
            buffer.dones[rows], buffer.timeouts[rows] = flat["terminated"] | flat["truncated"], flat["truncated"]
        length = self.workload.episode
        buffer.ep_start[:, 0] = np.arange(self.rows) // length * length
        buffer.ep_length[: self.rows // length * length] = length
        buffer.full = True

    def stage(self, step: Fields) -> Any:
        raise Absent("is only sampled")

    adder = stage

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        names = ("obs", "action", "next_obs", "terminated", "reward")  # Its named tuple has this order.
        return lambda: dict(zip(names, self.buffer.sample(batch_size), strict=False))

    def nbytes(self) -> int:
        held = [
            *vars(self.buffer).values(),
            *self.buffer.observations.values(),
            *self.buffer.next_observations.values(),
        ]
        return sum(array.nbytes for array in held if isinstance(array, np.ndarray))


class Adapter(StableBaselines):
    GPU_NOTE = "computes rewards on the host"

    def fill(self, chunks: Iterator[Fields]) -> None:
        super().fill(chunks)
        self.buffer = gpureplay.sb3.HerReplayBuffer.from_sb3(self.buffer, backend=self.setup.backend)

    def nbytes(self) -> int:
        return self.buffer._buffer.nbytes
