"""Hindsight replay for Stable-Baselines3, with rewards from the env's `compute_reward`."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import her
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from gpureplay_kernels.warn import warn

from .. import _replay
from .._batch import Batch
from .._inputs.arguments import real_number
from .._read_options import Hindsight
from .._types import Values
from ._replay import ReplayBuffer
from ._steps import Observation

_GOALS = ("achieved_goal", "desired_goal")


# SB3 tells by the second base which buffers get the env. That base also gives `set_env`, and pickles without the env.
class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):  # type: ignore[misc]
    """Stands in for SB3's HerReplayBuffer. It also samples from episodes that have not ended yet.

    The model passes the arguments up to `optimize_memory_usage`. The others go in its `replay_buffer_kwargs`.
    The env computes rewards in NumPy, so on a GPU every `sample` synchronizes.

    Args:
        env: Its first copy's `compute_reward(achieved_goals, desired_goals, infos)` gives the new rewards.
        n_sampled_goal: The mean number of relabelled transitions for each one that is left alone.
        goal_selection_strategy: "future", "final" or "episode", or SB3's `GoalSelectionStrategy`.
        copy_info_dict: Keep each step's info, on the host, for `compute_reward`. Otherwise it gets empty ones.
        options: The other options of `gpureplay.sb3.ReplayBuffer`, but for `n_steps`.

    Raises:
        ValueError: The observations are no Dict with "achieved_goal" and "desired_goal" of one shape.
    """

    _follows_episodes = True  # a goal must not come from beyond a reset
    _relabelling: tuple[Any, Hindsight] | None = None  # the latest, after the settings that it was made from

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space[Any],
        env: VecEnv | None,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: her.GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        _check_goals(observation_space)
        if options.get("n_steps", 1) != 1:
            raise ValueError(f"n_steps must be 1, got {options['n_steps']!r}: hindsight relabels single steps")
        self.env, self.n_sampled_goal, self.copy_info_dict = env, n_sampled_goal, copy_info_dict
        self.her_ratio = 1 - 1 / (real_number("n_sampled_goal", n_sampled_goal, 0) + 1)
        self.goal_selection_strategy = _as_strategy(goal_selection_strategy)
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            **options,
        )
        self._infos: dict[int, dict[str, Any]] = {}  # by id modulo the capacity, so a new row's evicts an old one's

    def add(
        self,
        obs: Observation,
        next_obs: Observation,
        action: Values,
        reward: Values,
        done: Values,
        infos: list[dict[str, Any]],
    ) -> None:
        """Append one transition for each env, as `ReplayBuffer.add` does. With `copy_info_dict` it synchronizes."""
        if not self.copy_info_dict:
            return super().add(obs, next_obs, action, reward, done, infos)
        if self._just_loaded:
            self._follow_envs_of(obs, done)
        if not isinstance(infos, list | tuple | np.ndarray) or len(infos) != self.n_envs:
            raise ValueError(f"copy_info_dict=True needs infos to be a list with a dict for each of {self.n_envs} envs")
        copies = copy.deepcopy(infos)  # first, since it can fail
        super().add(obs, next_obs, action, reward, done, infos)
        self._infos.update(zip(self._slots(self._buffer.ids(newest=1)), copies, strict=True))

    def set_env(self, env: VecEnv) -> None:
        """Set the env that computes rewards, as `load_replay_buffer` does. Transitions stay if `num_envs` differs."""
        super().set_env(env)
        self.set_n_envs(env.num_envs)

    def _move_rows(self, new: _replay.ReplayBuffer) -> None:
        if not self._infos:
            return super()._move_rows(new)
        rewards: list[Tensor] = []
        slots: list[Tensor] = []

        def with_slots(episode: Batch) -> Batch:
            """Infos go by slot. So each row travels with its old slot, in the bits of its reward."""
            rewards.append(episode["reward"])
            slots.append(episode.ids % self._buffer.capacity)
            episode["reward"] = slots[-1].int().view(torch.float32)[:, None]
            return episode

        new.extend_episodes(map(with_slots, self._buffer.episodes()), overflow="newest")
        by_slot = rewards[0].new_empty(self._buffer.capacity, 1).index_copy_(0, torch.cat(slots), torch.cat(rewards))
        ids = new.ids()
        old_slots = new.get(ids, fields=["reward"])["reward"].view(torch.int32).view(-1)
        new.update(ids, {"reward": by_slot[old_slots]})
        pairs = zip((ids % new.capacity).tolist(), old_slots.tolist(), strict=True)
        self._infos = {slot: self._infos[old] for slot, old in pairs if old in self._infos}

    def _slots(self, ids: Tensor) -> list[int]:
        return (ids % self._buffer.capacity).tolist()

    def _draw(self, batch_size: int, **options: Any) -> Batch:
        if (env := self.env) is None:
            raise RuntimeError(
                "there is no env to compute rewards with, since a pickle or a copy leaves it out: call set_env(env), "
                "or load the buffer with model.load_replay_buffer"
            )
        settings = env, self.her_ratio, self.goal_selection_strategy  # SB3's users set these on a buffer that exists
        if self._relabelling is None or self._relabelling[0] != settings:
            strategy: Any = _as_strategy(self.goal_selection_strategy).name.lower()
            self._relabelling = settings, Hindsight(partial(_rewards, env), share=self.her_ratio, strategy=strategy)
        hindsight = self._relabelling[1]
        if not self.copy_info_dict:
            return super()._draw(batch_size, hindsight=hindsight, **options)

        goals: list[Tensor] = []  # as stored, which the batch's own are not if they are shifted

        def put_off(achieved: Tensor, desired: Tensor) -> Tensor:
            """Infos go by id, and the ids are known only once the batch is there."""
            goals.extend((achieved, desired))
            return torch.zeros(len(achieved), device=achieved.device)

        batch = super()._draw(batch_size, hindsight=replace(hindsight, reward=put_off), **options)
        if len(rows := (batch.goal_ids >= 0).nonzero()[:, 0]):
            infos = np.array([copy.deepcopy(self._infos.get(slot, {})) for slot in self._slots(batch.ids[rows])])
            batch["reward"][rows] = _rewards(env, goals[0][rows], goals[1][rows], infos).to(rows.device)
        return batch

    def truncate_last_trajectory(self) -> None:
        """End unfinished episodes as a time limit would, with a warning. It synchronizes."""
        newest = self._buffer.ids(newest=1)
        if not len(newest) or not len(running := newest[~self._buffer.episode_bounds(newest)[2]]):
            return
        warn(
            f"the unfinished episodes of {len(running)} envs now end at their newest rows. If the envs go on from "
            "where they were, pass truncate_last_traj=False to load_replay_buffer"
        )
        if not self.handle_timeout_termination:
            self._buffer.update(running, {"dones": np.ones((len(running), 1), np.float32)})
        self.end_episodes()

    def reset(self) -> None:
        """Remove every transition and info."""
        super().reset()
        self._infos.clear()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_relabelling": None}  # it holds the env too


def _rewards(env: VecEnv, achieved: Tensor, desired: Tensor, infos: Any = None) -> Tensor:
    """float32 [B, 1], on the host. The env works in NumPy, so on a GPU this synchronizes."""
    goals = achieved.numpy(force=True), desired.numpy(force=True)
    count = len(goals[0])
    infos = [{} for _ in range(count)] if infos is None else infos
    rewards = np.array(env.env_method("compute_reward", *goals, infos, indices=[0])[0], np.float32)
    if rewards.size != count:
        raise ValueError(
            f"the env's compute_reward must return a reward for each of {count} pairs of goals, got shape "
            f"{rewards.shape}: it is given whole batches, so reduce over the goal's own axes only"
        )
    return torch.from_numpy(rewards.reshape(count, 1))


def _as_strategy(strategy: Any) -> her.GoalSelectionStrategy:
    if isinstance(strategy, her.GoalSelectionStrategy):
        return strategy
    if isinstance(strategy, str) and strategy.upper() in her.GoalSelectionStrategy.__members__:
        return her.GoalSelectionStrategy[strategy.upper()]
    raise ValueError(f"goal_selection_strategy must be 'future', 'final' or 'episode', got {strategy!r}")


def _check_goals(space: spaces.Space[Any]) -> None:
    if not isinstance(space, spaces.Dict) or not all(key in space.spaces for key in _GOALS):
        raise ValueError(
            f"hindsight needs a Dict observation space with 'achieved_goal' and 'desired_goal', got {space}"
        )
    achieved, desired = (space[key].shape for key in _GOALS)
    if achieved != desired:
        raise ValueError(f"'achieved_goal' of shape {achieved} cannot take the place of 'desired_goal' of {desired}")
