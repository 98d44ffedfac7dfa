"""Turns what Stable-Baselines3 passes to `add` into arrays of the shapes and dtypes that its buffers hold."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.preprocessing import get_obs_shape

from .._options import Frames, as_path
from .._types import Values

_OBSERVATIONS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
Observation: TypeAlias = Values | Mapping[str, Values]
Cast: TypeAlias = Callable[[str, Any, Any], NDArray[Any]]  # (name, value, dtype)


class Format(NamedTuple):
    """The name, shape and dtype of one array of a step."""

    name: str
    shape: tuple[int, ...]  # [n_envs, ...]
    dtype: Any

    def conform(self, value: Any, cast: Cast) -> NDArray[Any]:
        is_ready = type(value) is np.ndarray and value.dtype == self.dtype
        array: NDArray[Any] = value if is_ready else cast(self.name, value, self.dtype)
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

    def conform(self, obs: Any, cast: Cast) -> Any:
        if not self.is_dict:
            return self.formats[None].conform(obs, cast)
        try:
            values = [obs[key] for key in self.formats]
        except (KeyError, IndexError, TypeError):
            given = list(obs) if isinstance(obs, dict) else f"a {type(obs).__name__}"
            raise ValueError(f"observations must be a dict of the arrays {list(self.formats)}, got {given}") from None
        return {key: leaf.conform(value, cast) for (key, leaf), value in zip(self.formats.items(), values, strict=True)}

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


def info_of(infos: Any, env: int, n_envs: int) -> Any:
    try:
        if hasattr(info := infos[env], "get"):
            return info
    except (KeyError, IndexError, TypeError):
        pass
    raise TypeError(
        f"infos must be a list with a dict for each of the {n_envs} envs, got {reprlib.repr(infos)}. Timeouts are read "
        "from it: with Gymnasium's flags, pass done = terminated | truncated and, for each env, "
        "{'TimeLimit.truncated': truncated and not terminated}. If done holds no timeouts, make the buffer with "
        "handle_timeout_termination=False"
    )


def differ(left: list[bytes], right: list[bytes], running: NDArray[np.bool_]) -> bool:
    """Whether two results of `as_bytes` differ for any running env."""
    for one, other in zip(left, right, strict=True):
        rows = [np.frombuffer(data, np.uint8).reshape(len(running), -1)[running] for data in (one, other)]
        if not np.array_equal(rows[0], rows[1]):
            return True
    return False
