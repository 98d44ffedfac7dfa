"""Envs whose observations say where they come from, so that any stored row can be checked."""

import gymnasium
import numpy as np
from gymnasium import spaces

NUMBER = spaces.Box(0, 10_000, (1,), np.float32)
NESTED = spaces.Dict(
    {"at": NUMBER, "more": spaces.Tuple((spaces.Discrete(7), spaces.MultiBinary(2), spaces.MultiDiscrete([3, 5])))}
)


def nested(number):
    return {
        "at": np.array([number], np.float32),
        "more": (number % 7, np.array([number % 2, 1], np.int8), np.array([number % 3, number % 5])),
    }


class Counter(gymnasium.Env):
    """Shows `1000 * index + 10 * episode + t`, which is also the reward. Odd episodes are truncated."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, index=0, lengths=(3, 1, 4, 2), space=NUMBER):
        self.index, self.lengths, self.observation_space = index, lengths, space
        self.episode = -1

    def _show(self):
        self.number = 1000 * self.index + 10 * self.episode + self.t
        return nested(self.number) if self.observation_space == NESTED else np.array([self.number], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self._show(), {}

    def step(self, action):
        self.t += 1
        done, odd = self.t >= self.lengths[(self.episode + self.index) % len(self.lengths)], self.episode % 2 == 1
        return self._show(), float(self.number), done and not odd, done and odd, {}


def transitions(index, count, lengths=(3, 1, 4, 2)):
    """The first (obs, next_obs, terminated, truncated) of a Counter."""
    rows = []
    for episode in range(count):
        length, start = lengths[(episode + index) % len(lengths)], 1000 * index + 10 * episode
        for t in range(1, length + 1):
            rows.append((start + t - 1, start + t, t == length and episode % 2 == 0, t == length and episode % 2 == 1))
    return rows[:count]
