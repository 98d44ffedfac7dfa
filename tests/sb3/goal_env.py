"""A goal env whose observations say where they come from, so that any relabelled row can be checked."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.envs import NUMBER, Counter

OWN_GOAL = 9999  # never achieved


class Goals(gymnasium.Wrapper):
    """A Counter that achieves its number plus a half. A new reward tells both goals, and the step's info."""

    def __init__(self, index=0, lengths=(3, 1, 4, 2)):
        super().__init__(Counter(index, lengths))
        self.observation_space = spaces.Dict(dict.fromkeys(["observation", "achieved_goal", "desired_goal"], NUMBER))

    def _show(self, number):
        return {"observation": number, "achieved_goal": number + 0.5, "desired_goal": np.full_like(number, OWN_GOAL)}

    def reset(self, **options):
        number, info = self.env.reset(**options)
        return self._show(number), info

    def step(self, action):
        number, reward, terminated, truncated, _ = self.env.step(action)
        return self._show(number), reward, terminated, truncated, {"bonus": [100 * reward]}

    def compute_reward(self, achieved, desired, infos):
        assert type(achieved) is type(desired) is np.ndarray
        bonus = np.array([info.get("bonus", [0])[0] for info in infos])
        for info in infos:  # it spoils those that it is given
            info.get("bonus", []).clear()
        return (achieved - 2 * desired)[:, 0] + bonus
