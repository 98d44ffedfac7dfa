"""Turns what Stable-Baselines3 passes to `add` into arrays of the shapes and dtypes that its buffers hold."""

import reprlib
from collections.abc import Callable, Mapping
from itertools import repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.preprocessing import get_obs_shape

from .._adapting import checked_cast
from .._options import Frames, as_path
from .._types import Values

_OBSERVATIONS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
Observation: TypeAlias = Values | Mapping[str, Values]
_TIMEOUT = "TimeLimit.truncated"
_TIMEOUT_KEYS = repeat(_TIMEOUT)


def each(function: Callable[[Any], Any], part: Any) -> Any:
    """The function of an array, or of each in a dict."""
    return {key: function(leaf) for key, leaf in part.items()} if isinstance(part, dict) else function(part)


class Format(NamedTuple):
    """The name, shape and dtype of one array of a step."""

    name: str
    shape: tuple[int, ...]  # [n_envs, ...]
    dtype: Any

    def conform(self, value: Any) -> NDArray[Any]:
        is_ready = type(value) is np.ndarray and value.dtype == self.dtype
        array: NDArray[Any] = value if is_ready else checked_cast(self.name, value, self.dtype)
        if array.shape == self.shape:
            return array
        # Rows of scalars and actions are flattened. Reshaping an image would scramble it.
        if len(self.shape) == 2 and array.size == self.shape[0] * self.shape[1]:
            if self.shape[0] == 1 or array.shape[0] == self.shape[0]:
                return array.reshape(self.shape)
        elif (1, *array.shape) == self.shape:
            return array[None]
        raise ValueError(
            f"{self.name} must have shape {self.shape}, got {array.shape}: the buffer was made for "
            f"n_envs={self.shape[0]}, and needs an env with that many copies and the same spaces. "
            "For another number of copies, call model.replay_buffer.set_n_envs(model.n_envs), which keeps the rows"
        )


class Observations:
    """The format of an array of observations, or of each in a dict."""

    def __init__(self, space: spaces.Space[Any], n_envs: int) -> None:
        self.is_dict = isinstance(space, spaces.Dict)
        self.formats: dict[Any, Format] = {}
        for key, leaf in space.spaces.items() if isinstance(space, spaces.Dict) else [(None, space)]:
            name = f"observation {key!r}" if self.is_dict else "the observation"
            if not isinstance(leaf, _OBSERVATIONS):
                raise TypeError(
                    f"{name} has the space {leaf}, but Stable-Baselines3 takes Box, Discrete, MultiDiscrete, "
                    "MultiBinary or one Dict of those; wrap the env in gymnasium.wrappers.FlattenObservation"
                )
            shape: Any = get_obs_shape(leaf)
            self.formats[key] = Format(name, (n_envs, *shape), leaf.dtype)

    def conform(self, obs: Any) -> Any:
        if not self.is_dict:
            return self.formats[None].conform(obs)
        try:
            values = [obs[key] for key in self.formats]
        except (KeyError, IndexError, TypeError):
            given = list(obs) if isinstance(obs, dict) else f"a {type(obs).__name__}"
            raise ValueError(f"observations must be a dict of the arrays {list(self.formats)}, got {given}") from None
        return {key: leaf.conform(value) for (key, leaf), value in zip(self.formats.items(), values, strict=True)}

    def cast(self, obs: Any) -> Any:
        """For arrays that have the right shape but for their leading axes."""
        if not self.is_dict:
            return checked_cast(self.formats[None].name, obs, self.formats[None].dtype)
        return {key: checked_cast(leaf.name, obs[key], leaf.dtype) for key, leaf in self.formats.items()}

    def as_bytes(self, obs: Any) -> list[bytes]:
        return [leaf.tobytes() for leaf in obs.values()] if self.is_dict else [obs.tobytes()]

    def check_stacking(self, frames: Frames, obs: Any, next_obs: Any, running: NDArray[np.bool_]) -> None:
        """Stacks that do not slide would be stored whole, and crowd most rows out of the buffer."""
        if not self.is_dict:
            obs, next_obs = {None: obs}, {None: next_obs}
        covered = None if frames.leaves is None else {as_path("leaves", name)[0] for name in frames.leaves}
        for key, leaf in self.formats.items():
            if len(leaf.shape) < 2 or (covered is not None and key not in covered):
                continue
            frame, odd = divmod(leaf.shape[1], frames.stack)
            if odd or obs[key][running, frame:].tobytes() != next_obs[key][running, :-frame].tobytes():
                raise ValueError(
                    f"{leaf.name}, of shape {leaf.shape[1:]}, is not {frames.stack} frames sliding along its first "
                    f"axis. Frames({frames.stack}) goes with VecFrameStack(env, {frames.stack}). For arrays other than "
                    "uint8 images, move the channels to the front and pass it channels_order='first'. Name the stacked "
                    "keys of a Dict in Frames(leaves=...). Or leave frames out"
                )


def timeouts_in(infos: Any, n_envs: int) -> NDArray[np.bool_] | None:
    """bool [n_envs, 1], or None if no env has met a time limit."""
    try:
        if type(infos) is list and len(infos) == n_envs and not any(map(dict.get, infos, _TIMEOUT_KEYS)):
            return None
    except TypeError:  # An info may be another kind of mapping.
        pass
    try:
        flags = [infos[env].get(_TIMEOUT, False) for env in range(n_envs)] if len(infos) == n_envs else None
    except (AttributeError, KeyError, TypeError):
        flags = None
    if flags is None:
        raise TypeError(
            f"infos must be a list with a dict for each of the {n_envs} envs, got {reprlib.repr(infos)}. Timeouts are "
            "read from it: with Gymnasium's flags, pass done = terminated | truncated and, for each env, "
            "{'TimeLimit.truncated': truncated and not terminated}. If done holds no timeouts, make the buffer with "
            "handle_timeout_termination=False"
        )
    return np.array([[bool(flag)] for flag in flags])


def differ(left: list[bytes], right: list[bytes], running: NDArray[np.bool_]) -> bool:
    """Whether two results of `as_bytes` differ for any running env."""
    for one, other in zip(left, right, strict=True):
        rows = [np.frombuffer(data, np.uint8).reshape(len(running), -1)[running] for data in (one, other)]
        if not np.array_equal(rows[0], rows[1]):
            return True
    return False
