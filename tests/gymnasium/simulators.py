"""Stand-ins that reset as ManiSkill 3 and Isaac Lab do. They show `100 * env + 10 * episode + t` as tensors."""

from types import SimpleNamespace
from typing import ClassVar

import gymnasium
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from tests.envs import NUMBER, Counter


class Scene(gymnasium.Env):
    """ManiSkill's BaseEnv: two envs that only `reset` restarts. The first succeeds in 2 steps; episodes last 3."""

    metadata: ClassVar = {}
    num_envs = 2
    single_observation_space, single_action_space = spaces.Dict({"state": NUMBER}), Counter.action_space

    def __init__(self, device="cpu"):
        self.env_index = torch.arange(2, device=device)
        self.episode, self.t = torch.full((2,), -1, device=device), torch.zeros(2, dtype=torch.int64, device=device)
        self.shown = torch.zeros(2, 1, device=device)  # reused, as simulators do

    def show(self):
        return {"state": self.shown.copy_((100 * self.env_index + 10 * self.episode + self.t)[:, None])}

    def restart(self, envs):
        self.episode[envs] += 1
        self.t[envs] = 0

    def advance(self):
        self.t += 1
        return torch.ones_like(self.shown[:, 0]), (self.t >= 2) & (self.env_index == 0), self.t >= 3

    def reset(self, seed=None, options=None):
        self.restart((options or {}).get("env_idx", slice(None)))
        return self.show(), {}

    def step(self, action):
        outcome = self.advance()
        return self.show(), *outcome, {}


class ManiSkillVectorEnv(VectorEnv):
    """Not a VectorWrapper. It declares SAME_STEP in its scene's class, whatever `auto_reset` is."""

    def __init__(self, scene, auto_reset=True):
        self._env, self.auto_reset, self.num_envs = scene, auto_reset, scene.num_envs
        self.single_observation_space = scene.single_observation_space
        self.single_action_space = scene.single_action_space
        self.metadata = scene.metadata
        self.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP

    @property
    def unwrapped(self):
        return self._env

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed, options)

    def step(self, actions):
        obs, reward, terminated, truncated, info = self._env.step(actions)
        done = terminated | truncated
        if self.auto_reset and done.any():
            final = {"state": obs["state"].clone()}
            obs, info = self.reset(options={"env_idx": done.nonzero()[:, 0]})
            info |= {"final_observation": final, "_final_observation": done}
        return obs, reward, terminated, truncated, info


class IsaacEnv(Scene):
    """One `extras` dict serves every step, so a final observation stays in it. The space lacks "critic"."""

    is_vector_env = True
    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, device="cpu", compute_final_obs=True):
        super().__init__(device)
        self.cfg, self.extras = SimpleNamespace(compute_final_obs=compute_final_obs), {}
        self.observation_space = gymnasium.vector.utils.batch_space(NUMBER, 2)
        self.action_space = gymnasium.vector.utils.batch_space(self.single_action_space, 2)

    def show(self):
        obs = super().show()
        return obs | {"critic": -obs["state"]}

    def reset(self, seed=None, env_ids=None, options=None):
        self.restart(slice(None) if env_ids is None else env_ids)
        return self.show(), self.extras

    def step(self, action):
        reward, terminated, truncated = self.advance()
        ended = (terminated | truncated).nonzero()[:, 0]
        if len(ended) and self.cfg.compute_final_obs:
            self.extras["final_obs"] = {name: group.clone() for name, group in self.show().items()}
        self.restart(ended)
        return self.show(), reward, terminated, truncated, self.extras
