"""The buffer that stands in for Stable-Baselines3's own."""

import math
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from gpureplay_kernels.backends import choose

from .. import _replay
from .._adapting import WarnsOnce, as_breaks, covered_ids, discounted_sum
from .._base import copy_to
from .._batch import Batch
from .._errors import NoStreamError
from .._inputs.arguments import real_number, whole_number
from .._options import Frames, Keys, Name
from .._read_options import Image
from .._store import store_of
from .._types import Values
from . import _normalize
from ._images import offloaded_fields, shifted_images
from ._steps import Format, Observation, Observations, differ, info_of

# "dones" is plain data: SB3's learners apply it themselves, so discounts must not.
_KEYS = Keys(terminated=None, truncated="ended", last=("next_obs", "dones"))
_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
_NO_STREAM = (
    "n-step returns and hindsight goals need each env's steps in order, but in most steps obs is not the next_obs of "
    "the add before it, though done was false. Give add one step of every env at a time, and pass the previous "
    "next_obs itself as obs; to normalize, store raw observations and pass the VecNormalize to sample"
)


class ReplayBuffer(buffers.ReplayBuffer, WarnsOnce):
    """Stands in for SB3's ReplayBuffer, DictReplayBuffer and NStepReplayBuffer.

    The model passes the arguments up to `optimize_memory_usage`, which stores each observation once.
    The others go in its `replay_buffer_kwargs`.

    Args:
        handle_timeout_termination: Bootstrap through time limits, which `infos` report as "TimeLimit.truncated".
        n_steps: The number of steps in a return. SB3 does not pass the model's own on.
        gamma: The model's discount rate, needed for `n_steps > 1`.
        frames: `Frames(k)` for `VecFrameStack(env, k)`, to store each frame once.
        storage_device: Where transitions are stored, if not on the model's GPU. Batches go to the model's device.
        backend: The backend whose kernels run. By default it is the best for the device.
        shift: Move each sampled image by up to this many pixels each way, with its edges repeated, as DrQ does.
        offload: True keeps the observations of a GPU buffer in host memory. A list names fields, or keys of a Dict.

    Raises:
        ValueError: `n_steps > 1` comes without `gamma`, or `frames` has `stacked=False`.
    """

    _images: dict[Name, Image] | None = None
    _just_loaded = False  # SB3 tells a loaded buffer nothing, so the first step shows how many envs the model has

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        frames: Frames | None = None,
        storage_device: torch.device | str | None = None,
        backend: str | None = None,
        shift: int = 0,
        offload: bool | Iterable[Name] | None = None,
    ) -> None:
        n_envs = whole_number("n_envs", n_envs, 1)
        self.n_steps = whole_number("n_steps", n_steps, 1)
        self.gamma = None if gamma is None else real_number("gamma", gamma, 0, 1)
        if self.n_steps > 1 and gamma is None:
            raise ValueError(f"n_steps={n_steps} needs the model's gamma too: add 'gamma' to replay_buffer_kwargs")
        if isinstance(frames, Frames) and not frames.stacked:
            raise ValueError("the policy must act on the stacks it learns from: use VecFrameStack and stacked=True")
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self._expect_steps(observation_space, action_space, n_envs)
        self._frames = Frames(1) if frames is None and optimize_memory_usage else frames
        self._storage_device, self._backend = storage_device, backend
        self._images = shifted_images(observation_space, shift)
        rows = max(whole_number("buffer_size", buffer_size, 1) // n_envs, 1)
        self._buffer = _replay.ReplayBuffer(
            rows * n_envs,
            num_envs=n_envs,
            device=self._place_of_rows(get_device(device)),
            frames=self._frames,
            keys=_KEYS,
            backend=backend,
            # From NumPy's generator, like SB3's own draws, so that a seed gives the same initial networks.
            seed=int(np.random.randint(2**62, dtype=np.int64)),
            offload=offloaded_fields(observation_space, offload),
        )
        # This sets `device`. The direct parent would allocate NumPy storage too.
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self._stacking_unchecked = frames is not None and frames.stack > 1

    def _expect_steps(self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any], n_envs: int) -> None:
        self._observations = Observations(observation_space, n_envs)
        action_dtype = np.float32 if action_space.dtype == np.float64 else action_space.dtype  # as SB3 stores it
        self._action = Format("the action", (n_envs, get_action_dim(action_space)), action_dtype)
        self._reward = Format("the reward", (n_envs, 1), np.dtype(np.float32))
        self._done = Format("done", (n_envs, 1), np.dtype(bool))
        self._no_dones = np.zeros((n_envs, 1), np.float32)
        # The bytes of the last next_obs, and that step's `done`. They are kept only if `_watches_for_resets`.
        self._previous: tuple[list[bytes], NDArray[np.bool_]] | None = None

    def _place_of_rows(self, device: torch.device) -> torch.device | str:
        return self._storage_device or (device if device.type == "cuda" else "cpu")

    @property
    def _follows_episodes(self) -> bool:
        return self.n_steps > 1

    @property
    def _watches_for_resets(self) -> bool:
        """The buffer compares each env's observations, but cannot know that `learn` resets all envs together.

        With `Frames(leaves=...)` it also compares only those leaves.
        """
        return self._follows_episodes and (self.n_envs > 1 or bool(self._frames and self._frames.leaves))

    @property
    def device(self) -> torch.device:
        """Where batches go. Setting it, as `load_replay_buffer` does, moves the rows unless `storage_device` is set."""
        return self._device

    @device.setter
    def device(self, device: torch.device | str) -> None:
        device = get_device(device)
        if self._storage_device is None:
            place, _, _ = choose(self._place_of_rows(device), self._backend)
            if place != self._buffer.device:
                self._buffer = copy_to(self._buffer, place, self._backend)
        self._device = device
        self._transfers = torch.empty(0, device=device).device != self._buffer.device  # "cuda" gains its index

    def add(
        self,
        obs: Observation,
        next_obs: Observation,
        action: Values,
        reward: Values,
        done: Values,
        infos: list[dict[str, Any]],
    ) -> None:
        """Append one transition for each env, from arrays [n_envs, ...] and an info for each. It does not synchronize.

        Raises:
            ValueError, TypeError: A value does not fit its space or the number of envs. Nothing is changed.
        """
        if self._just_loaded:
            self._follow_envs_of(obs, done)
        cast = self._cast
        obs, next_obs = self._observations.conform(obs, cast), self._observations.conform(next_obs, cast)
        ended = self._done.conform(done, cast)
        is_usual = type(infos) is list and len(infos) == self.n_envs and type(infos[-1]) is dict
        if not is_usual and self.handle_timeout_termination:
            self._check_infos(infos)
        step = {
            "obs": obs,
            "next_obs": next_obs,
            "action": self._action.conform(action, cast),
            "reward": self._reward.conform(reward, cast),
            "dones": self._terminals(ended, infos) if np.count_nonzero(ended) else self._no_dones,
            "ended": ended,
        }
        if self._stacking_unchecked and self._frames:
            self._observations.check_stacking(self._frames, obs, next_obs, ~ended[:, 0])
            self._stacking_unchecked = bool(ended.all())
        watches = self._watches_for_resets
        if watches and self._was_reset(obs):
            every_env = torch.ones(self.n_envs, dtype=torch.bool, device="cpu")
            breaks = as_breaks(~every_env, every_env, self._buffer.device)
            store_of(self._buffer).append(step, False, None, None, None, False, breaks)
        else:
            self._buffer.add(step)
        if watches:
            self._previous = (self._observations.as_bytes(next_obs), ended.copy())
        self.pos += 1
        if self.pos == self.buffer_size:
            self.pos, self.full = 0, True

    def set_n_envs(self, n_envs: int) -> None:
        """Take steps of `n_envs` envs from now on. It copies the transitions, ends every episode, and synchronizes."""
        if (n_envs := whole_number("n_envs", n_envs, 1)) == self.n_envs:
            return
        old, rows = self._buffer, -(-self._buffer.capacity // n_envs)
        new = _replay.ReplayBuffer(
            rows * n_envs,
            num_envs=n_envs,
            device=old.device,
            frames=self._frames,
            keys=_KEYS,
            backend=old.backend,
            seed=int(np.random.randint(2**62, dtype=np.int64)),
            offload=store_of(old).offload,
        )
        self._move_rows(new)
        self._buffer, self.n_envs, self.buffer_size = new, n_envs, rows
        steps = -(-len(new) // n_envs)
        self.pos, self.full = steps % rows, steps == rows
        self._expect_steps(self.observation_space, self.action_space, n_envs)

    def _move_rows(self, new: _replay.ReplayBuffer) -> None:
        new.extend_episodes(self._buffer, overflow="newest")

    def _follow_envs_of(self, obs: Any, done: Any) -> None:
        if (n_envs := math.prod(np.shape(done))) != self.n_envs:
            try:
                Observations(self.observation_space, n_envs).conform(obs, self._cast)
            except ValueError:
                return  # `add` names the cause
            self.set_n_envs(n_envs)
        self._just_loaded = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        getattr(super(), "__setstate__", vars(self).update)(state)
        self._just_loaded = True

    def _check_infos(self, infos: Any) -> None:
        """At every step, so that a mistake shows before the first ending."""
        info_of(infos, self.n_envs - 1, self.n_envs)
        if len(infos) > self.n_envs and isinstance(infos, list | tuple):
            self._warn_once("infos", f"infos has {len(infos)} entries for {self.n_envs} envs: pass one for each env")

    def _terminals(self, ended: NDArray[np.bool_], infos: list[dict[str, Any]]) -> NDArray[np.float32]:
        dones = ended.astype(np.float32)
        if self.handle_timeout_termination:
            for env in np.flatnonzero(ended).tolist():
                dones[env] = not info_of(infos, env, self.n_envs).get("TimeLimit.truncated", False)
        return dones

    def _was_reset(self, obs: Any) -> bool:
        """Whether any env's observations jump. Another's may come out of the same reset as they were."""
        if self._previous is None:
            return False
        (expected, ended), given = self._previous, self._observations.as_bytes(obs)
        return given != expected and differ(given, expected, ~ended[:, 0])

    def end_episodes(self) -> None:
        """End every env's episode. It is needed only after a reset that can leave every observation as it was."""
        self._buffer.end_episodes()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        """Sample uniformly. It synchronizes as `gpureplay.ReplayBuffer.sample` does, or to copy a batch to the host.

        Args:
            batch_size: The number B of transitions.
            env: Observations and rewards are normalized by its present statistics.

        Returns:
            `ReplayBufferSamples` on `device`, or `DictReplayBufferSamples` for Dict observations. `rewards` and `dones`
            are [B, 1], and so is `discounts` if there is a `gamma`.

        Raises:
            EmptyBufferError: Nothing has been added.
            ValueError: The sample depends on episodes, and the steps were not added in order.
        """
        try:
            batch = self._draw(batch_size)
        except NoStreamError:
            raise ValueError(_NO_STREAM) from None
        obs, next_obs, reward = batch["obs"], batch["next_obs"], batch["reward"]
        if env is not None:
            obs, next_obs = _normalize.observations(obs, env), _normalize.observations(next_obs, env)
            if _normalize.changes_rewards(env):
                reward = self._normalized_returns(batch, env)
        parts = [obs, batch["action"], next_obs, batch["dones"], reward]
        if self.gamma is not None:
            parts.append(batch.discounts)
        if self._transfers:
            parts = [_moved(part, self._device) for part in parts]
        samples: Any = DictReplayBufferSamples if self._observations.is_dict else ReplayBufferSamples
        return samples(*parts)  # type: ignore[no-any-return]

    def _draw(self, batch_size: int, **options: Any) -> Batch:
        return self._buffer.sample(batch_size, images=self._images, n_step=self.n_steps, gamma=self.gamma, **options)

    def _normalized_returns(self, batch: Batch, env: VecNormalize) -> Tensor:
        """[B, 1]. Clipping is not linear, so the windows' rewards are read again one by one."""
        if self.n_steps == 1 or self.gamma is None:
            return _normalize.rewards(batch["reward"], env)
        ids = covered_ids(self._buffer, batch, self.n_steps)
        rewards = self._buffer.get(ids.view(-1), fields=["reward"])["reward"]
        return discounted_sum(_normalize.rewards(rewards, env), ids, self.gamma)

    def reset(self) -> None:
        """Remove every transition."""
        self._buffer.clear()
        self._previous = None
        super().reset()

    def __getattr__(self, name: str) -> Any:
        if name == "dones":
            return _Dones(self)
        if name in _ARRAYS:
            raise _no_array(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


class _Dones:
    """With `optimize_memory_usage`, a second `learn` sets the newest row of `dones` to end its episodes."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer = buffer

    def __setitem__(self, position: Any, value: Any) -> None:
        newest = (self._buffer.pos - 1) % self._buffer.buffer_size
        if value is not True or not isinstance(position, int) or position != newest:
            raise _no_array("dones")
        self._buffer.end_episodes()  # the row keeps its next_obs, so it still bootstraps

    def __getitem__(self, position: Any) -> NoReturn:
        raise _no_array("dones")


def _no_array(name: str) -> AttributeError:
    return AttributeError(f"gpureplay keeps no NumPy array {name!r}: read with sample(), and write with add()")


def _moved(part: Any, device: torch.device) -> Any:
    return {key: leaf.to(device) for key, leaf in part.items()} if isinstance(part, dict) else part.to(device)
