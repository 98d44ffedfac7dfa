"""Hindsight replay for Stable-Baselines3, with rewards from the env's `compute_reward`."""

import copy
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3 import her
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import Tensor

from gpureplay_kernels.contract.goals import GoalCopies

from .. import _reads, _replay
from .._batch import Batch
from .._episodes import maker, relabel
from .._errors import NoStreamError
from .._inputs.arguments import real_number
from .._read_options import STRATEGIES
from .._schema.selection import as_choice
from .._store import store_of
from .._types import Values
from . import _arrays, _hooks, _model
from ._arrays import Integers
from ._replay import NO_STREAM, ReplayBuffer, array_property
from ._steps import Observation

_GOALS = ("achieved_goal", "desired_goal")
_ACHIEVED = ("next_obs", "achieved_goal")
_DESIRED = ("obs", "desired_goal")
_GOAL_PATHS = (_ACHIEVED, _DESIRED, ("next_obs", "desired_goal"))
_ONLY_ACHIEVED = as_choice([_ACHIEVED], None)


class _TruncationWarning(UserWarning, RuntimeWarning):
    """Filters for SB3's own warning apply to it, and so do those for gpureplay's."""


# SB3 tells by the second base which buffers get the env. That base also gives `set_env`.
class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):  # type: ignore[misc]
    """Stands in for SB3's HerReplayBuffer. It also samples from episodes that have not ended yet.

    The model passes the arguments up to `optimize_memory_usage`. The others go in its `replay_buffer_kwargs`.
    The env computes rewards in NumPy, so on a GPU every `sample` synchronizes.

    Args:
        env: Its first copy's `compute_reward(achieved_goals, desired_goals, infos)` gives the new rewards.
        n_sampled_goal: The mean number of relabelled transitions for each one that is left alone. It may be inf.
        goal_selection_strategy: "future", "final" or "episode", or SB3's `GoalSelectionStrategy`.
        copy_info_dict: Keep each step's info, on the host, for `compute_reward`. Otherwise it gets empty ones.
        options: The other options of `gpureplay.sb3.ReplayBuffer`, but for `n_steps`.

    Attributes:
        infos, ep_start, ep_length: Read-only NumPy copies in SB3's layout, like `ReplayBuffer`'s other arrays.

    Raises:
        ValueError: The observations are no Dict with "achieved_goal" and "desired_goal" of one shape, or `n_steps` is
            above 1, here or in the model.
        TypeError: A subclass overrides a method of SB3's that would never be called.
    """

    infos, ep_start, ep_length = array_property("infos"), array_property("ep_start"), array_property("ep_length")
    _current_ep_start = array_property("_current_ep_start")

    _CONTENTS = (*ReplayBuffer._CONTENTS, "infos")  # noqa: SLF001
    _relabels = True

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
        n_sampled_goal: float = 4,
        goal_selection_strategy: her.GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        _check_goals(observation_space)
        self.env, self.copy_info_dict = env, copy_info_dict
        self.n_sampled_goal = n_sampled_goal  # type: ignore[assignment]
        goals = math.inf if n_sampled_goal == math.inf else real_number("n_sampled_goal", n_sampled_goal, 0)
        self.her_ratio = 1 - 1 / (goals + 1)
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
        hooks, name = _hooks.overridden(self), type(self).__name__
        if "_get_samples" in hooks and "sample" not in hooks:
            raise TypeError(
                f"{name} overrides _get_samples, which a HerReplayBuffer never calls, in SB3 or here: override "
                "_get_real_samples and _get_virtual_samples"
            )
        if "_sample_goals" in hooks and ("obs", "desired_goal") in (self._images or ()):
            raise TypeError(f"shift cannot move the goals that {name}._sample_goals returns: leave shift out")

    def _check_horizon(self) -> None:
        if self.n_steps != 1:
            raise ValueError(
                f"n_steps must be 1, in the model and in its buffer, got {self.n_steps!r}: hindsight relabels single "
                "steps"
            )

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
            self._before_first_step(obs, next_obs, action, reward, done, infos)
        if not isinstance(infos, list | tuple | np.ndarray) or len(infos) != self.n_envs:
            raise ValueError(f"copy_info_dict=True needs infos to be a list with a dict for each of {self.n_envs} envs")
        copies = copy.deepcopy(infos)  # first, since it can fail
        super().add(obs, next_obs, action, reward, done, infos)
        self._infos.update(zip(self._slots(self._buffer.ids(newest=1)), copies, strict=True))

    def _fill_block(self, arrays: Mapping[str, Any], sources: Integers, positions: Integers) -> Tensor:
        ids = super()._fill_block(arrays, sources, positions)
        if self.copy_info_dict and "infos" in arrays:
            infos = copy.deepcopy(arrays["infos"][sources].ravel().tolist())
            self._infos.update(zip(self._slots(ids.view(-1)), infos, strict=True))
        return ids

    def set_env(self, env: VecEnv) -> None:
        """Set the env that computes rewards, as `load_replay_buffer` does, whatever its number of copies."""
        super().set_env(env)
        if _model.calling_model(("load_replay_buffer",), 1, 3) is not None:  # Any other env may serve only for rewards.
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

    def _slots(self, ids: Tensor | Integers) -> list[int]:
        return (ids % self._buffer.capacity).tolist()

    def truncate_last_trajectory(self) -> None:
        """End unfinished episodes as a time limit would, with SB3's warning. It synchronizes."""
        self._follow_cursor()
        _, last, ended = self._episode_bounds(self._ids_at(self.pos - 1, np.arange(self.n_envs)))
        if (running := (last >= 0) & ~ended).any():
            warnings.warn(
                "The last trajectory in the replay buffer will be truncated. If the envs go on from where they were, "
                "pass truncate_last_traj=False to load_replay_buffer",
                _TruncationWarning,
                stacklevel=2,
            )
            self._cut_episodes(running, bootstraps=self.handle_timeout_termination)

    def reset(self) -> None:
        """Remove every transition and info."""
        super().reset()
        self._infos.clear()

    # Sampling.

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """As `ReplayBuffer.sample`, with new goals and rewards in the last `int(her_ratio * batch_size)` transitions.

        With an override of `_get_real_samples`, `_get_virtual_samples` or `_sample_goals`, the positions are sampled as
        in SB3: from whole episodes only, in a pass over the buffer.

        Raises:
            RuntimeError: The buffer has no env.
        """
        hooks = self._before_sampling()
        if not hooks.isdisjoint(_hooks.OF_HINDSIGHT):
            return her.HerReplayBuffer.sample(self, batch_size, env)
        self._require_env()
        share = real_number("her_ratio", self.her_ratio, 0, 1)
        batch = self._draw(batch_size)
        self._relabel_from(batch, batch_size - int(share * batch_size), None)
        return self._as_samples(batch, env, hooks)

    def _get_real_samples(
        self, batch_indices: NDArray[Any], env_indices: NDArray[Any], env: VecNormalize | None = None
    ) -> Any:
        """SB3's hook: these envs' transitions at these positions. It synchronizes."""
        hooks = self._before_sampling()
        return self._as_samples(self._rows_at(batch_indices, env_indices), env, hooks)

    def _get_virtual_samples(
        self, batch_indices: NDArray[Any], env_indices: NDArray[Any], env: VecNormalize | None = None
    ) -> Any:
        """SB3's hook: the same with new goals and rewards."""
        hooks = self._before_sampling()
        self._require_env()
        batch = self._rows_at(batch_indices, env_indices)
        self._relabel_from(
            batch, 0, self._sample_goals(batch_indices, env_indices) if "_sample_goals" in hooks else None
        )
        return self._as_samples(batch, env, hooks)

    def _sample_goals(self, batch_indices: NDArray[Any], env_indices: NDArray[Any]) -> NDArray[Any]:
        """SB3's hook: a new goal for each of these transitions. It synchronizes."""
        self._follow_cursor()
        return self._achieved_goals(self._goal_ids(self._rows_at(batch_indices, env_indices).ids)).numpy(force=True)

    def _require_env(self) -> None:
        if self.env is None:
            raise RuntimeError(
                "there is no env to compute rewards with, since a pickle or a copy leaves it out: call set_env(env), "
                "or load the buffer with model.load_replay_buffer"
            )

    def _strategy(self) -> Any:
        return _as_strategy(self.goal_selection_strategy).name.lower()

    def _goal_ids(self, ids: Tensor) -> Tensor:
        try:
            return self._buffer.goal_ids(ids, self._strategy())
        except NoStreamError:
            raise ValueError(NO_STREAM) from None

    def _achieved_goals(self, ids: Tensor, images: Any = None) -> Tensor:
        choice = _ONLY_ACHIEVED if images is None else as_choice([_ACHIEVED], images)
        goals: Tensor = _reads.get(store_of(self._buffer), ids, choice)["next_obs"]["achieved_goal"]
        return goals

    def _relabel_from(self, batch: Batch, start: int, chosen: NDArray[Any] | None) -> None:
        """Give the transitions from `start` on new rewards and goals, which are sampled unless they are `chosen`."""
        images, achieved = self._images or {}, batch["next_obs"]["achieved_goal"]
        count, is_plain = achieved.shape[0] - start, chosen is None and images.keys().isdisjoint(_GOAL_PATHS)
        if count and is_plain and achieved.dtype is batch[_DESIRED].dtype:
            goals = self._copy_goals(batch, start, count)
        else:
            goals = self._convert_goals(batch, start, chosen)
        if not count:
            return
        if _ACHIEVED in images:  # Rewards come from goals as they are stored.
            achieved = self._achieved_goals(batch.ids)
        infos: Any = [{} for _ in range(count)]
        if self.copy_info_dict:
            infos = np.array([copy.deepcopy(self._infos.get(slot, {})) for slot in self._slots(batch.ids[start:])])
        rewards, stored = self._rewards_from_env(achieved.numpy(force=True)[start:], goals, infos), batch["reward"]
        if stored.is_cpu:  # NumPy assigns in a fraction of torch's time.
            stored.numpy()[start:] = rewards
        else:
            stored[start:] = torch.from_numpy(rewards)

    def _copy_goals(self, batch: Batch, start: int, count: int) -> NDArray[Any]:
        """Sample new goals straight into the batch, and return them."""
        store = store_of(self._buffer)
        assert store.schema is not None
        source, *places = (store.schema.nest[root][key] for root, key in _GOAL_PATHS)
        copies = GoalCopies((source, source), tuple(places), start)
        goal_ids = maker((count,), torch.int64, store.device)()
        try:
            relabel(store, batch, copies, goal_ids, (STRATEGIES[self._strategy()], 0.0, 1.0, 1))
        except NoStreamError:
            raise ValueError(NO_STREAM) from None
        goals: NDArray[Any] = batch[_DESIRED].numpy(force=True)
        return goals[start:]

    def _convert_goals(self, batch: Batch, start: int, chosen: NDArray[Any] | None) -> NDArray[Any]:
        """The same for goals that are `chosen`, shifted, or of another dtype. They are returned as they are stored."""
        if chosen is None:
            goals = stored = self._achieved_goals(goal_ids := self._goal_ids(batch.ids[start:]))
        else:
            goals = stored = torch.tensor(np.asarray(chosen), device=batch.ids.device)
        for name in ("obs", "next_obs"):
            if chosen is None and (image := (self._images or {}).get((name, "desired_goal"))):
                goals = self._achieved_goals(goal_ids, {_ACHIEVED: image})
            obs = batch[name]  # As in SB3, goals of two dtypes are promoted.
            obs["desired_goal"] = torch.cat([obs["desired_goal"][:start], goals])
        return stored.numpy(force=True)

    def _rewards_from_env(self, achieved: NDArray[Any], desired: NDArray[Any], infos: Any) -> NDArray[np.float32]:
        """[B, 1]. The env may change its arguments, so it gets copies."""
        assert self.env is not None
        count, goals = len(infos), (achieved.copy(), desired.copy())
        rewards = np.array(self.env.env_method("compute_reward", *goals, infos, indices=[0])[0], np.float32)
        if rewards.size != count:
            raise ValueError(
                f"the env's compute_reward must return a reward for each of {count} pairs of goals, got shape "
                f"{rewards.shape}: it is given whole batches, so reduce over the goal's own axes only"
            )
        return rewards.reshape(count, 1)

    # SB3's arrays.

    def _episode_bounds(self, ids: Integers) -> list[NDArray[Any]]:
        try:
            return [part.numpy(force=True) for part in self._buffer.episode_bounds(ids)]
        except NoStreamError:
            raise ValueError(NO_STREAM) from None

    def _copy_array(self, name: str) -> Any:
        if name not in ("infos", "ep_start", "ep_length", "_current_ep_start"):
            return super()._copy_array(name)
        ids, shape = self._held_ids(), (self.buffer_size, self.n_envs)
        if name == "infos":
            infos = [copy.deepcopy(self._infos.get(slot, {})) for slot in self._slots(ids.ravel())]
            return np.array(infos + [{} for _ in range(math.prod(shape) - ids.size)]).reshape(shape).copy()
        (first, last, ended), array = self._episode_bounds(ids), np.zeros(shape, np.int64)
        if name == "ep_length":  # It is 0 for an episode that has not ended, or has lost its first step.
            is_cut = self.full and (first == ids[self.pos]) & ~_arrays.begin_episodes(self._buffer, ids[self.pos])
            array[: len(ids)] = ((last - first) // self.n_envs + 1) * (ended > is_cut)
            return array
        array[: len(ids)] = (np.arange(len(ids))[:, None] - (ids - first) // self.n_envs) % self.buffer_size
        if name == "ep_start":
            return array
        return np.where(ended[self.pos - 1], self.pos, array[self.pos - 1]) if len(ids) else array[0].copy()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"env": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"env": None})  # Those of 0.2.0 lack it.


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


ReplayBuffer._hindsight_class = HerReplayBuffer  # noqa: SLF001
