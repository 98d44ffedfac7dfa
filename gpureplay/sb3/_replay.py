"""The buffer that stands in for Stable-Baselines3's own."""

import contextlib
import copy
import math
import operator
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3 import her
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from gpureplay_kernels.backends import choose
from gpureplay_kernels.contract import Read
from gpureplay_kernels.layout import DRAW

from .. import _replay
from .._adapting import as_breaks, checked_cast, covered_ids, discounted_sum
from .._base import copy_to
from .._batch import Batch
from .._errors import EmptyBufferError, NoStreamError
from .._inputs.arguments import real_number, whole_number
from .._options import Frames, Keys, Name
from .._read_options import Image
from .._schema.selection import as_choice
from .._store import store_of
from .._types import Values
from . import _arrays, _convert, _hooks, _model, _normalize
from ._arrays import Integers
from ._images import offloaded_fields, shifted_images
from ._steps import Format, Observation, Observations, differ, each, timeouts_in

# "dones" is plain data: SB3's learners apply it themselves, so discounts must not.
_KEYS = Keys(terminated=None, truncated="ended", last=("next_obs", "dones"))
NO_STREAM = (
    "n-step returns and hindsight goals need each env's steps in order, but in most steps obs is not the next_obs of "
    "the add before it, though done was false. Give add one step of every env at a time, and pass the previous "
    "next_obs itself as obs; to normalize, store raw observations and pass the VecNormalize to sample"
)

_TRAINING = frozenset({"train", "learn"})


def array_property(name: str) -> Any:
    def get(self: "ReplayBuffer") -> Any:
        return _Dones(self._restart) if name == "dones" and _model.is_restart(1) else self._cached_array(name)

    return property(get, _arrays.refuse_write, doc=f"A read-only copy of SB3's `{name}`. Reading it synchronizes.")


class ReplayBuffer(buffers.ReplayBuffer):
    """Stands in for SB3's ReplayBuffer, DictReplayBuffer and NStepReplayBuffer.

    The model passes the arguments up to `optimize_memory_usage`, which stores each observation once.
    The others go in its `replay_buffer_kwargs`.

    Args:
        handle_timeout_termination: Bootstrap through time limits, which `infos` report as "TimeLimit.truncated".
        n_steps: The number of steps in a return. By default it is the model's, or 1 without a model.
        gamma: The discount rate of n-step returns. It is the model's, and is needed only without one.
        frames: `Frames(k)` for `VecFrameStack(env, k)`, to store each frame once.
        storage_device: Where transitions are stored, if not on the model's GPU. Batches go to the model's device.
        backend: The backend whose kernels run. By default it is the best for the device.
        shift: Move each sampled image by up to this many pixels each way, with its edges repeated, as DrQ does.
        offload: True keeps the observations of a GPU buffer in host memory. A list names fields, or keys of a Dict.

    Attributes:
        observations, next_observations, actions, rewards, dones, timeouts: Read-only NumPy copies in SB3's layout,
            [buffer_size, n_envs, ...]. Each is made when it is first read after a write.

    Raises:
        ValueError: `n_steps` or `gamma` is not the model's, `n_steps > 1` comes with neither a model nor `gamma`, or
            `frames` has `stacked=False`.
        TypeError: A subclass overrides a method of SB3's that would never be called.
    """

    observations, next_observations = array_property("observations"), array_property("next_observations")
    actions, rewards = array_property("actions"), array_property("rewards")
    dones, timeouts = array_property("dones"), array_property("timeouts")

    _CONTENTS: ClassVar[tuple[str, ...]] = (
        *("observations", "next_observations", "actions"),
        *("rewards", "dones", "timeouts"),
    )
    _relabels: ClassVar[bool] = False
    _hindsight_class: ClassVar[type["ReplayBuffer"]]  # It derives from this class, so its own module sets this.
    _cursor: int  # `pos + full * buffer_size` as of the last call. It tells whether a user has assigned either.
    _copies: dict[str, Any]  # The arrays that have been read since the last write.
    # By position, the `dones` and `timeouts`, [2, n_envs], of the few steps whose stored flags do not tell them.
    _odd_flags: dict[int, NDArray[np.bool_]]
    # These defaults also serve pickles that lack the attribute.
    _images: dict[Name, Image] | None = None
    _just_loaded = False  # SB3 tells a loaded buffer nothing, so the first step shows how many envs the model has.
    _taken: _model.Horizon = (1, None)  # The values of `n_steps` and `gamma` that were not set on the buffer itself.
    _user: Callable[[], Any] | None = None  # A weak reference to the model that last made, loaded or sampled it.
    _last_reset: Any = None  # That model's, as of the newest step.
    _checked: tuple[Any, tuple[Any, ...]] | None = None  # The last sample's options, and its arguments for the store.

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
        n_steps: int | None = None,
        gamma: float | None = None,
        frames: Frames | None = None,
        storage_device: torch.device | str | None = None,
        backend: str | None = None,
        shift: int = 0,
        offload: bool | Iterable[Name] | None = None,
    ) -> None:
        n_envs = whole_number("n_envs", n_envs, 1)
        _hooks.require_honoured(self)
        self._settle_horizon(n_steps, gamma)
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
        self._move_to(0, False)

    def _settle_horizon(self, n_steps: int | None, gamma: float | None) -> None:
        self.n_steps = 1 if n_steps is None else whole_number("n_steps", n_steps, 1)
        self.gamma = None if gamma is None else real_number("gamma", gamma, 0, 1)
        model = _model.calling_model(("_setup_model",), 2, 16)
        if model is None or model.replay_buffer is not None or model.replay_buffer_class is not type(self):
            self._check_horizon()
        elif _model.is_loading(model):
            self._meet(model)
        elif n_steps == 1 != model.n_steps:
            raise _model.mismatch("n_steps", 1, model.n_steps)
        else:
            self._follow(model)

    def _check_horizon(self) -> None:
        if self.n_steps > 1 and self.gamma is None:
            raise ValueError(
                f"n_steps={self.n_steps} needs gamma too, since no model makes this buffer: pass gamma=..."
            )

    def _follow(self, model: Any) -> None:
        """Take the model's `n_steps` and `gamma`, or refuse a mismatch."""
        if self._user is None or self._user() is not model:
            self._user, self._last_reset = weakref.ref(model), _model.last_reset(model)
        (self.n_steps, self.gamma), self._taken = _model.agree(model, (self.n_steps, self.gamma), self._taken)
        self._check_horizon()

    def _meet(self, model: Any) -> None:
        """What was saved always opens. A mismatch is refused by the first sample, so that it can be mended before."""
        with contextlib.suppress(ValueError):
            self._follow(model)

    def _meet_caller(self, methods: Container[str]) -> None:
        model = _model.calling_model(methods, 2, 10)
        if model is not None and getattr(model, "replay_buffer", None) is self:
            self._meet(model)

    @staticmethod
    def _maybe_cast_dtype(dtype: Any) -> Any:
        return np.float32 if dtype == np.float64 else dtype

    def _expect_steps(self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any], n_envs: int) -> None:
        self._observations = Observations(observation_space, n_envs)
        action_dtype = np.dtype(self._maybe_cast_dtype(action_space.dtype))
        self._action = Format("the action", (n_envs, get_action_dim(action_space)), action_dtype)
        self._reward = Format("the reward", (n_envs, 1), np.dtype(np.float32))
        self._done = Format("done", (n_envs, 1), np.dtype(bool))
        self._no_dones = np.zeros((n_envs, 1), np.float32)
        # The bytes of the last next_obs, and that step's `done`. They are kept only if `_watches_for_resets`.
        self._previous: tuple[list[bytes], NDArray[np.bool_]] | None = None

    def _place_of_rows(self, device: torch.device) -> torch.device | str:
        return self._storage_device or (device if device.type == "cuda" else "cpu")

    @property
    def _watches_for_resets(self) -> bool:
        """The buffer compares each env's observations, but cannot know that `learn` resets all envs together.

        With `Frames(leaves=...)` it also compares only those leaves.
        """
        sees_more = self.n_envs > 1 or (self._frames is not None and self._frames.leaves is not None)
        return sees_more and (self.n_steps > 1 or self._relabels)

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
        self._meet_caller(("load_replay_buffer",))

    # Writing.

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
            ValueError, TypeError: A value does not fit the shape or dtype of its space, or the number of envs. Nothing
                is changed.
        """
        if self.pos + self.full * self.buffer_size != self._cursor:
            self._follow_cursor()
        if self._just_loaded or not self._cursor:
            self._before_first_step(obs, next_obs, action, reward, done, infos)
        step, flags = self._conformed(obs, next_obs, action, reward, done, infos)
        obs, next_obs, ended = step["obs"], step["next_obs"], step["ended"]
        if self._stacking_unchecked and self._frames:
            self._observations.check_stacking(self._frames, obs, next_obs, ~ended[:, 0])
            self._stacking_unchecked = bool(ended.all())
        if self._user is not None and (reset := _model.last_reset(self._user())) is not self._last_reset:
            self._last_reset = reset
            if reset is not None:  # Otherwise the model is gone.
                self.end_episodes()
        watches = self._watches_for_resets
        if watches and self._was_reset(obs):
            every_env = torch.ones(self.n_envs, dtype=torch.bool, device="cpu")
            breaks = as_breaks(~every_env, every_env, self._buffer.device)
            store_of(self._buffer).append(step, False, None, None, None, False, breaks)
        else:
            self._buffer.add(step)
        self._previous = (self._observations.as_bytes(next_obs), ended.copy()) if watches else None
        if self._copies:
            self._copies = {}
        if flags is not None:
            self._odd_flags[self.pos] = flags
        elif self._odd_flags:
            self._odd_flags.pop(self.pos, None)
        self.pos += 1
        if self.pos == self.buffer_size:
            self.pos, self.full = 0, True
        self._cursor = self.pos + self.full * self.buffer_size

    def _conformed(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any
    ) -> tuple[dict[str, Any], NDArray[np.bool_] | None]:
        """The row to store, and its item of `_odd_flags` if it needs one."""
        done = self._done.conform(done)
        step = {
            "obs": self._observations.conform(obs),
            "next_obs": self._observations.conform(next_obs),
            "action": self._action.conform(action),
            "reward": self._reward.conform(reward),
            "dones": done.astype(np.float32) if done.tobytes().lstrip(b"\0") else self._no_dones,
            "ended": done,
        }
        if not self.handle_timeout_termination or (timeouts := timeouts_in(infos, self.n_envs)) is None:
            return step, None
        step |= self._stored_flags(done, timeouts)
        return step, np.stack([done, timeouts])[..., 0] if (timeouts > done).any() else None

    def _stored_flags(self, dones: NDArray[np.bool_], timeouts: NDArray[np.bool_]) -> dict[str, Any]:
        """A timeout without `done` stops SB3's n-step returns, but not its hindsight goals."""
        return {"dones": (dones > timeouts).astype(np.float32), "ended": dones if self._relabels else dones | timeouts}

    @property
    def _stored_steps(self) -> int:
        """What `size` returns, which a subclass may override."""
        return min(self._cursor, self.buffer_size)

    def _move_to(self, pos: int, full: bool) -> None:
        """Call when the rows have been replaced."""
        self.pos, self.full, self._cursor = pos, full, pos + full * self.buffer_size
        self._copies, self._odd_flags, self._previous = {}, {}, None

    def _follow_cursor(self) -> None:
        """If `pos` or `full` has been assigned, rewrite the buffer to hold the rows that SB3's then would."""
        pos, full = self.pos, bool(self.full)
        if pos + full * self.buffer_size == self._cursor:
            return
        self.pos, self.full = self._cursor % self.buffer_size, self._cursor >= self.buffer_size
        if not 0 <= pos < self.buffer_size:
            raise ValueError(f"pos must be from 0 to {self.buffer_size - 1}, got {pos}, so it is {self.pos} again")
        steps = self.buffer_size if full else pos
        if steps > self._stored_steps and self._buffer.added > len(self._buffer):
            raise ValueError(f"pos={pos} and full={full} need transitions that are gone, so both are set back")
        arrays = {name: self._copy_array(name) for name in self._CONTENTS} if steps else {}
        self._fill_from(arrays, steps, pos, pos, full)

    def _fill_from(self, arrays: Mapping[str, Any], steps: int, stop: int, pos: int, full: bool) -> None:
        """Replace the rows by the `steps` before position `stop` of SB3's arrays, and then take `pos` and `full`.

        Without "next_observations", each is the observation at the next position.
        """
        self._buffer.clear()
        self._move_to(pos, full)
        step_bytes = 2 * sum(map(_arrays.bytes_of, self._observations.formats.values()))
        for block in _arrays.blocks(steps, step_bytes + _arrays.bytes_of(self._action)):
            ages = np.arange(block.start, block.stop) - steps
            self._fill_block(arrays, (stop + ages) % len(arrays["dones"]), (pos + ages) % self.buffer_size)

    def _fill_block(self, arrays: Mapping[str, Any], sources: Integers, positions: Integers) -> Tensor:
        """Returns the new rows' ids, [steps, n_envs]."""

        def rows(name: str, at: Integers = sources) -> Any:
            return each(lambda array: array[at], arrays[name])

        following = (sources + 1) % len(arrays["dones"])
        obs = rows("observations")
        next_obs = rows("next_observations") if "next_observations" in arrays else rows("observations", following)
        dones, timeouts = (checked_cast(name, rows(name), np.dtype(bool)) for name in ("dones", "timeouts"))
        timeouts &= bool(self.handle_timeout_termination)
        if self._stacking_unchecked and self._frames and not dones.all():
            first = dones.all(1).argmin()
            one, other = (each(operator.itemgetter(first), part) for part in (obs, next_obs))
            self._observations.check_stacking(self._frames, one, other, ~dones[first])
            self._stacking_unchecked = False
        for step in np.flatnonzero((timeouts > dones).any(1)):
            self._odd_flags[int(positions[step])] = np.stack([dones[step], timeouts[step]])
        steps = {
            "obs": self._observations.cast(obs),
            "next_obs": self._observations.cast(next_obs),
            "action": checked_cast("actions", rows("actions"), self._action.dtype),
            "reward": checked_cast("rewards", rows("rewards"), self._reward.dtype)[..., None],
        }
        return self._buffer.extend(steps | self._stored_flags(dones[..., None], timeouts[..., None]), return_ids=True)

    @classmethod
    def from_sb3(cls, buffer: buffers.ReplayBuffer, **options: Any) -> "ReplayBuffer":
        """Copy one of SB3's own buffers, such as `load_from_pkl` returns. It synchronizes.

        Args:
            buffer: A `ReplayBuffer`, `DictReplayBuffer`, `NStepReplayBuffer` or `HerReplayBuffer`. It is not changed.
            **options: Arguments of the constructor, other than the spaces. The rest are as in `buffer`.

        Returns:
            A buffer with the same transitions, and with the same `pos` and `full` unless its size or `n_envs` is new.
            It is a `HerReplayBuffer` if `buffer` is one.

        Raises:
            TypeError: `buffer` is of another class, or of a subclass whose overrides the result would lack.
            ValueError: `buffer_size` is too small for the transitions, or another option is bad.
        """
        if isinstance(buffer, her.HerReplayBuffer) and not cls._relabels:
            if cls is not ReplayBuffer:
                raise TypeError(f"{cls.__name__} does not relabel goals: derive it from gpureplay.sb3.HerReplayBuffer")
            return cls._hindsight_class.from_sb3(buffer, **options)
        _convert.check_source(buffer, cls)
        n_envs, steps = options.pop("n_envs", buffer.n_envs), _convert.steps_in(buffer)
        settings = _convert.settings_of(buffer, cls._relabels) | options
        if whole_number("buffer_size", settings["buffer_size"], 1) < (rows := steps * buffer.n_envs):
            raise ValueError(f"buffer_size={settings['buffer_size']} would lose transitions: pass at least {rows}")
        self: Any = cls(**settings)
        if hasattr(buffer, "her_ratio") and "n_sampled_goal" not in options:  # SB3's users anneal this attribute.
            self.her_ratio = buffer.her_ratio
        pos, full = buffer.pos, buffer.full
        if self.buffer_size != buffer.buffer_size or self.optimize_memory_usage < buffer.optimize_memory_usage:
            pos, full = steps % self.buffer_size, steps == self.buffer_size
        self._fill_from(_convert.arrays_of(buffer, cls._CONTENTS), steps, buffer.pos, pos, full)
        self.set_n_envs(n_envs)
        self._just_loaded = True
        return self  # type: ignore[no-any-return]

    def set_n_envs(self, n_envs: int) -> None:
        """Take steps of `n_envs` envs from now on. It copies the transitions, ends every episode, and synchronizes."""
        if (n_envs := whole_number("n_envs", n_envs, 1)) == self.n_envs:
            return
        store_of(self._buffer).fork.require_original()
        self._follow_cursor()
        rows = -(-self._buffer.capacity // n_envs)
        new = self._empty_buffer(rows * n_envs, n_envs, int(np.random.randint(2**62, dtype=np.int64)))
        self._move_rows(new)
        self._buffer, self.n_envs, self.buffer_size = new, n_envs, rows
        steps = -(-len(new) // n_envs)
        self._move_to(steps % rows, steps == rows)
        self._expect_steps(self.observation_space, self.action_space, n_envs)

    def _empty_buffer(self, capacity: int, n_envs: int, seed: int) -> _replay.ReplayBuffer:
        """One that keeps its rows where the present one does."""
        old = self._buffer
        return _replay.ReplayBuffer(
            capacity,
            num_envs=n_envs,
            device=old.device,
            frames=self._frames,
            keys=_KEYS,
            backend=old.backend,
            seed=seed,
            offload=store_of(old).offload,
        )

    def _move_rows(self, new: _replay.ReplayBuffer) -> None:
        new.extend_episodes(self._buffer, overflow="newest")

    def _before_first_step(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Meet the model that adds it. Loaded rows are regrouped for its envs, if the step will then be taken."""
        self._meet_caller(_TRAINING)
        if not self._just_loaded:
            return
        if (n_envs := math.prod(np.shape(done))) not in (0, self.n_envs):
            trial = copy.copy(self)
            trial.n_envs = n_envs
            ReplayBuffer._expect_steps(trial, self.observation_space, self.action_space, n_envs)
            ReplayBuffer._conformed(trial, obs, next_obs, action, reward, done, infos)
            self.set_n_envs(n_envs)
        self._just_loaded = n_envs != self.n_envs

    def _was_reset(self, obs: Any) -> bool:
        """Whether any env's observations jump. Another's may come out of the same reset as they were."""
        if self._previous is None:
            return False
        (expected, ended), given = self._previous, self._observations.as_bytes(obs)
        return given != expected and differ(given, expected, ~ended[:, 0])

    def end_episodes(self) -> None:
        """End every env's episode. Call it after a reset of your own, if that can leave observations as they were."""
        self._buffer.end_episodes()
        self._copies = {}

    def _cut_episodes(self, envs: NDArray[np.bool_], bootstraps: bool) -> None:
        """End every episode. The newest step of these envs becomes `done`, and a timeout if it `bootstraps`."""
        newest = (self.pos - 1) % self.buffer_size
        ids = self._ids_at(np.array([[newest]]), np.arange(self.n_envs))
        flags = self._flags_of(ids, newest)[:, 0]
        flags[0, envs], flags[1, envs] = True, bootstraps
        if not bootstraps:
            self._buffer.update(ids[0, envs], {"dones": np.ones((np.count_nonzero(envs), 1), np.float32)})
        self._odd_flags[newest] = flags
        self.end_episodes()

    def _restart(self) -> None:
        """SB3 makes the newest step terminal, since it will lose that next_obs. Here it stays, and bootstraps."""
        self._follow_cursor()
        ids = self._ids_at(np.array([[self.pos - 1]]), np.arange(self.n_envs))
        self._cut_episodes(~self._flags_of(ids, (self.pos - 1) % self.buffer_size)[0, 0], bootstraps=True)

    def reset(self) -> None:
        """Remove every transition."""
        self._buffer.clear()
        self._move_to(0, False)

    # Sampling.

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        """Sample uniformly. It synchronizes as `gpureplay.ReplayBuffer.sample` does, for a hook, or to reach the host.

        Args:
            batch_size: The number B of transitions.
            env: Observations and rewards are normalized by its present statistics.

        Returns:
            `ReplayBufferSamples` on `device`, or `DictReplayBufferSamples` for Dict observations. `rewards` and `dones`
            are [B, 1], and so is `discounts` if there is a `gamma`.

        Raises:
            EmptyBufferError: Nothing has been added.
            ValueError: The sample depends on episodes, and the steps were not added in order. Or the buffer was given
                an `n_steps` or a `gamma` that is not its model's.
        """
        hooks = self._before_sampling()
        if "_get_samples" in hooks:
            if not self._stored_steps:
                raise EmptyBufferError("there is nothing to sample: no transition has been added yet")
            return buffers.ReplayBuffer.sample(self, batch_size, env)
        return self._as_samples(self._draw(batch_size), env, hooks)

    def _get_samples(self, batch_inds: NDArray[Any], env: VecNormalize | None = None) -> ReplayBufferSamples:
        """SB3's hook: the transitions at these positions, each of a random env. It synchronizes."""
        hooks = self._before_sampling()
        envs = np.random.randint(0, self.n_envs, size=len(batch_inds))
        return self._as_samples(self._rows_at(batch_inds, envs), env, hooks)

    def _before_sampling(self) -> frozenset[str]:
        """Catch up with the model and with assignments. Returns the hooks that are overridden."""
        if self.pos + self.full * self.buffer_size != self._cursor:
            self._follow_cursor()
        model = _model.calling_model(_TRAINING, 2, 6) or (self._user and self._user())
        if model is not None and getattr(model, "replay_buffer", None) is self:
            self._follow(model)
        elif self._relabels:
            self._check_horizon()
        return _hooks.overridden(self)

    def _draw(self, batch_size: int) -> Batch:
        """The buffer checks each set of options once. Its checks would otherwise be a tenth of a sample's time."""
        options = batch_size, type(batch_size), self.n_steps, self.gamma
        try:
            if self._checked is not None and self._checked[0] == options:
                return store_of(self._buffer).read(*self._checked[1])
            batch = self._buffer.sample(batch_size, images=self._images, n_step=self.n_steps, gamma=self.gamma)
        except NoStreamError:
            raise ValueError(NO_STREAM) from None
        if type(batch_size) is type(self.n_steps) is int and isinstance(self.gamma, float | None):
            read = Read(DRAW, (batch_size,), n_step=min(self.n_steps, 2**31), discounted=self.gamma is not None)
            choice = as_choice(None, self._images)
            self._checked = options, (read, choice, None, float(self.gamma or 0), 0.0, None)
        return batch

    def _rows_at(self, positions: Any, envs: Any) -> Batch:
        positions = _arrays.checked_indices("batch_inds", positions, self.buffer_size)
        envs = _arrays.checked_indices("env_indices", envs, self.n_envs)
        if len(positions) and positions.max() >= self._stored_steps:
            raise IndexError(f"position {positions.max()} holds no transition: size() is {self._stored_steps}")
        ids = self._ids_at(positions, envs)
        try:
            batch = self._buffer.get(ids, images=self._images, n_step=self.n_steps, gamma=self.gamma)
        except NoStreamError:
            raise ValueError(NO_STREAM) from None
        if not batch.mask.all():
            raise self._gaps()
        return batch

    def _as_samples(self, batch: Batch, env: VecNormalize | None, hooks: frozenset[str]) -> ReplayBufferSamples:
        obs, next_obs, reward = batch["obs"], batch["next_obs"], batch["reward"]
        on_host = hooks and not hooks.isdisjoint(_hooks.ON_HOST)
        if on_host:
            obs, next_obs = (self._normalize_obs(each(_as_array, part), env) for part in (obs, next_obs))
            reward = self._normalized_returns(
                batch, lambda raw: torch.as_tensor(self._normalize_reward(_as_array(raw), env))
            )
        elif env is not None:
            obs, next_obs = _normalize.observations(obs, env), _normalize.observations(next_obs, env)
            if _normalize.changes_rewards(env):
                reward = self._normalized_returns(batch, lambda raw: _normalize.rewards(raw, env))
        parts = [obs, batch["action"], next_obs, batch["dones"], reward]
        if self.gamma is not None:
            parts.append(batch.discounts)
        if on_host:
            parts = [each(lambda leaf: self.to_torch(_as_array(leaf)), part) for part in parts]
        elif self._transfers:
            parts = [each(lambda leaf: leaf.to(self._device), part) for part in parts]
        samples: Any = DictReplayBufferSamples if self._observations.is_dict else ReplayBufferSamples
        return samples(*parts)  # type: ignore[no-any-return]

    def _normalized_returns(self, batch: Batch, normalize: Callable[[Tensor], Tensor]) -> Tensor:
        """[B, 1]. Clipping is not linear, so the windows' rewards are read again and normalized as [B, n_steps]."""
        if self.n_steps == 1 or self.gamma is None:
            return normalize(batch["reward"])
        ids = covered_ids(self._buffer, batch, self.n_steps)
        rewards = normalize(self._buffer.get(ids, fields=["reward"])["reward"][..., 0])
        return discounted_sum(rewards.to(ids.device).reshape(-1, 1), ids, self.gamma)

    # SB3's arrays.

    def _ids_at(self, positions: Any, envs: Any) -> Integers:
        return _arrays.ids_at(self._buffer, self.pos, positions, envs)

    def _held_ids(self) -> Integers:
        """[size, n_envs], by position. It is refused unless each is a live row's."""
        ids = self._ids_at(np.arange(self._stored_steps)[:, None], np.arange(self.n_envs))
        # SB3 has no transition at `pos` where it stores observations once, so neither has a converted buffer.
        if needed := len(ids) - bool(self.full and self.optimize_memory_usage):
            oldest = ids[(self.pos - needed) % self.buffer_size]
            if not self._buffer.get(oldest, fields=["ended"]).mask.all():
                raise self._gaps()
        return ids

    def _gaps(self) -> ValueError:
        cause = "If n_envs has changed, or they were saved so, that lasts until every env's share is full"
        if self._frames is not None and self._frames.spare is not None:
            cause += f". Frames has spare={self._frames.spare}, which evicts rows early: leave spare out"
        return ValueError(
            f"SB3's arrays and positions need {self._stored_steps:,} steps of every env, and some have fewer. {cause}. "
            "sample() works meanwhile, unless a hook that takes positions is overridden"
        )

    def _flags_of(self, ids: Integers, start: int) -> NDArray[np.bool_]:
        """`dones` and `timeouts`, [2, steps, n_envs], of the rows `ids` at the positions from `start` on."""
        rows = self._buffer.get(ids, fields=["dones", "ended"])
        ended, terminal = (_as_array(rows[name])[..., 0] != 0 for name in ("ended", "dones"))
        flags = np.stack([ended | terminal, ended > terminal])
        for position, odd in self._odd_flags.items():
            if 0 <= position - start < len(ids):
                flags[:, position - start] = odd
        return flags

    def _cached_array(self, name: str) -> Any:
        self._follow_cursor()
        if name not in self._copies:
            array = self._copy_array(name)
            is_shared = name == "observations" and self.optimize_memory_usage and not isinstance(array, dict)
            if is_shared and self._stored_steps:
                newest = self._ids_at(self.pos - 1, np.arange(self.n_envs))  # SB3 keeps their next_obs at `pos`.
                array[self.pos] = _as_array(self._buffer.get(newest, fields=["next_obs"])["next_obs"])
            self._copies[name] = _arrays.read_only(array)
        return self._copies[name]

    def _copy_array(self, name: str) -> Any:
        ids = self._held_ids()
        if name in ("dones", "timeouts"):
            flags = np.zeros((self.buffer_size, self.n_envs), np.float32)
            for block in _arrays.blocks(len(ids), 8 * self.n_envs):
                flags[block] = self._flags_of(ids[block], block.start)[int(name == "timeouts")]
            return flags
        if name == "actions":
            return _arrays.copied(self._buffer, ids, ("action",), self._action)
        if name == "rewards":
            return _arrays.copied(self._buffer, ids, ("reward",), self._reward).squeeze(2).copy()
        field = "obs" if name == "observations" else "next_obs"
        if not self._observations.is_dict:
            return _arrays.copied(self._buffer, ids, (field,), self._observations.formats[None])
        formats = self._observations.formats
        return {key: _arrays.copied(self._buffer, ids, (field, key), leaf) for key, leaf in formats.items()}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_copies": {}, "_user": None, "_last_reset": None, "_checked": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        cursor = state["pos"] + state["full"] * state["buffer_size"]
        vars(self).update({"_cursor": cursor, "_odd_flags": {}} | state, _copies={}, _just_loaded=True)
        # In 0.2.0, which had no `_cursor`, optimize_memory_usage came with a spare that nobody had asked for.
        if "_cursor" not in state and self.optimize_memory_usage and self._frames == Frames(1, spare=0.03):
            old, self._frames = self._buffer, Frames(1)
            self._buffer = self._empty_buffer(old.capacity, self.n_envs, seed=0)  # The state brings its own seed.
            self._buffer.load_state_dict(old.state_dict())


class _Dones:
    """What `learn` gets for `dones`. With `optimize_memory_usage`, it sets the newest step's to end the episodes."""

    def __init__(self, restart: Callable[[], None]) -> None:
        self._restart = restart

    def __setitem__(self, position: int, value: bool) -> None:
        self._restart()


def _as_array(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, Tensor) else value
