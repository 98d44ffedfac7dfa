"""Follows the episodes of an env or a vector env, and writes their transitions to a buffer."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from torch import Tensor

from .._feed.writer import FeedWriter
from .._options import ROLES, Path, Unset, as_path
from .._replay import ReplayBuffer
from .._sequence import SequenceBuffer
from .._store import store_of
from ._spaces import Values, beside, flags

Destination = ReplayBuffer | SequenceBuffer | FeedWriter

_NO_FINAL_OBS = (
    "an episode ended in SAME_STEP mode, but there is no info['final_obs']. Put Record inside wrappers that change "
    "info. In Isaac Lab, set cfg.compute_final_obs = True. If the simulator drops final observations, add rows "
    "yourself: truncated = truncated & ~terminated, then buffer.add(step, mask=~truncated), then "
    "buffer.end_episodes(truncated)"
)
_OTHER_MODE = (
    "info holds a final observation, as in SAME_STEP mode, but the env declares another mode. If it resets in the "
    "step that ends an episode, set autoreset_mode to AutoresetMode.SAME_STEP on env.unwrapped, and in the metadata "
    "of any wrapper that has its own, before calling Record. For a single env, put Record inside the wrapper that "
    "resets it. If nothing resets it so, take that entry out of info"
)


class Recorder:
    """Flags are [num_envs], or 0-d for a single env. Those that are tensors are not read on the host."""

    _has_written = _has_lacked_final = False  # Old pickles lack these.

    def __init__(
        self,
        buffer: Destination,
        observation_space: spaces.Space[Any] | None,
        action_space: spaces.Space[Any] | None,
        same_step: bool = False,
        reset_keeps_filler: bool = False,
    ) -> None:
        self._buffer = buffer
        self._observations = Values("the observation", observation_space)
        self._actions = Values("the action", action_space)
        self._same_step, self._reset_keeps_filler = same_step, reset_keeps_filler
        self._paths = _paths(buffer)
        self._shape = () if buffer.num_envs is None else (buffer.num_envs,)
        self._obs: Any = None  # None while the env's state is unknown
        # Envs whose next step is no transition: it only resets them.
        self._filler: Any = np.zeros(self._shape, bool)
        # Envs whose newest row ends an episode. The buffer may come with unfinished ones.
        self._closed: Any = np.zeros(self._shape, bool)

    def reset(self, reset: Callable[[], tuple[Any, Any]], mask: Any = None, obeyed: bool = True) -> tuple[Any, Any]:
        """Call `reset`, which restarts the envs in `mask`, or all. Unless `obeyed`, it may restart others too."""
        if mask is not None and self._obs is None:
            raise ResetNeeded("Record has not seen every env's state: call reset() without a reset_mask first")
        doubted = mask is not None and not obeyed
        mask = np.ones(self._shape, bool) if mask is None else flags("reset_mask", mask, self._shape)
        before, self._obs = self._obs, None
        obs, info = reset()
        shown = self._observations.copy(obs)
        cut = mask = beside(self._closed, mask)
        if doubted:
            for changed in self._observations.changes(before, shown):
                cut = cut | beside(cut, changed)
        self._buffer.end_episodes(cut & ~self._closed)
        self._closed = self._closed | cut
        if not self._reset_keeps_filler:
            self._filler = self._filler & ~beside(self._filler, mask)
        self._obs = shown
        return obs, info

    def step(self, step: Callable[[Any], Any], action: Any) -> Any:
        """Call `step` with `action`, and store what happened."""
        if self._obs is None:
            raise ResetNeeded("Record needs a reset() before the first step, and after a step or reset that raised")
        taken = self._actions.copy(action)
        obs, self._obs = self._obs, None
        shown, reward, *given, info = result = step(action)
        shown = self._observations.copy(shown)
        terminated, truncated = self._flags("terminated", given[0]), self._flags("truncated", given[1])
        done = terminated | beside(terminated, truncated)
        if not self._same_step and self._was_reset(shown, done, info):
            raise ValueError(_OTHER_MODE)
        values = {
            "obs": obs,
            "action": taken,
            "reward": reward,
            "next_obs": self._final(shown, done, info) if self._same_step else shown,
            "terminated": terminated,
            "truncated": truncated,
        }
        if "discount" in self._paths:
            values["discount"] = (~terminated).float() if isinstance(done, Tensor) else np.float32(~terminated)
        if isinstance(done, Tensor):
            values |= self._float_flags(*given)
        if isinstance(done, Tensor) or np.count_nonzero(self._filler):
            filler = beside(done, self._filler)
            self._buffer.add(self._named(values), mask=~filler)
            self._closed = done | filler
        else:
            self._buffer.add(self._named(values))
            self._closed = done
        for role, flag in (("terminated", terminated), ("truncated", truncated)):
            if role not in self._paths:  # the buffer cannot see this kind of ending
                self._buffer.end_episodes(flag)
        if not self._same_step:
            self._filler = done
        elif isinstance(done, Tensor):
            self._filler = beside(done, self._filler)  # all false, and uploaded once
        self._obs, self._has_written = shown, True
        return result

    def _flags(self, name: str, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype.kind == "b" and value.shape == self._shape:
            return value.copy()
        return flags(name, value, self._shape)

    def _float_flags(self, terminated: Any, truncated: Any) -> dict[str, Tensor]:
        """Those on a GPU, for the buffer to find a NaN in. The first step's are read here, to keep the field bool."""
        given = {"terminated": terminated, "truncated": truncated}
        floats = {role: flag for role, flag in given.items() if _is_float_on_a_gpu(flag)}
        if self._has_written:
            return floats
        for role, flag in floats.items():
            flags(role, flag.cpu(), self._shape)
        return {}

    def _was_reset(self, shown: Any, done: Any, info: Any) -> bool:
        """Whether `info` shows a reset within this step. Some vector envs have a final observation in every step."""
        if (final := final_obs(info)) is None:
            self._has_lacked_final = True
            return False
        if "_final_obs" in info or "_final_observation" in info:
            return True
        if (self._shape and not self._has_lacked_final) or getattr(done, "is_cuda", False) or not done.any():
            return False
        final = self._observations.merged(shown, final, done) if self._shape else self._observations.copy(final)
        return any(changed.any() for changed in self._observations.changes(shown, final))

    def _final(self, shown: Any, done: Any, info: Any) -> Any:
        """The observations that the actions led to, where `shown` has the next episodes' first."""
        if (final := final_obs(info)) is not None:
            return self._observations.merged(shown, final, done)
        if done.any():  # an env that leaves the key out at times has itself synchronized to read its flags
            raise ValueError(_NO_FINAL_OBS)
        return shown

    def _named(self, values: dict[str, Any]) -> dict[Any, Any]:
        step: dict[Any, Any] = {}
        for role, path in self._paths.items():
            parent = step
            for key in path[:-1]:
                parent = parent.setdefault(key, {})
            parent[path[-1]] = values[role]
        return step


def final_obs(info: Any) -> Any:
    return info.get("final_obs", info.get("final_observation")) if isinstance(info, Mapping) else None


def _is_float_on_a_gpu(flag: Any) -> bool:
    return isinstance(flag, Tensor) and flag.is_cuda and flag.is_floating_point()


def _paths(buffer: Destination) -> dict[str, Path]:
    """Where each value goes in a step."""
    paths: dict[str, Path] = {"action": ("action",)}
    keys = buffer.buffer_keys if isinstance(buffer, FeedWriter) else store_of(buffer).settings.keys
    for role in ROLES:
        if (name := getattr(keys, role)) is None or name is Unset.UNSET:
            continue
        path = as_path(role, name)
        for other, taken in paths.items():
            if path[: len(taken)] == taken[: len(path)]:
                raise ValueError(f"Record stores the {other} at {taken}, so Keys.{role} cannot be {path}: rename it")
        paths[role] = path
    return paths
