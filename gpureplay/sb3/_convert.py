"""Reads the settings and the arrays of one of Stable-Baselines3's own buffers, of this release or an earlier one."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from stable_baselines3.common import buffers

from . import _hooks

_SETTINGS = ("observation_space", "action_space", "device", "n_envs", "optimize_memory_usage", "n_steps", "gamma")
_HINDSIGHT_SETTINGS = ("env", "n_sampled_goal", "goal_selection_strategy", "copy_info_dict")


def check_source(buffer: Any, kind: type) -> None:
    """Refuses a buffer that this class of ours cannot stand in for."""
    given = type(buffer)
    if not isinstance(buffer, buffers.ReplayBuffer) or any(map(_hooks.is_ours, given.__mro__)):
        raise TypeError(
            f"from_sb3 takes a replay buffer of Stable-Baselines3's own, got a {given.__module__}.{given.__name__}. "
            "To convert a file, read it with stable_baselines3.common.save_util.load_from_pkl first"
        )
    if _hooks.is_ours(kind) and (hooks := _hooks.overridden(buffer)):
        raise TypeError(
            f"{given.__name__} overrides {', '.join(sorted(hooks))}, which the result would lack. Derive a class from "
            f"gpureplay.sb3.{kind.__name__}, with the overrides that you need, and call its from_sb3"
        )


def settings_of(buffer: Any, relabels: bool) -> dict[str, Any]:
    """The constructor's arguments for a buffer like it."""
    names = _SETTINGS + _HINDSIGHT_SETTINGS if relabels else _SETTINGS
    settings = {name: getattr(buffer, name) for name in names if hasattr(buffer, name)}
    settings["buffer_size"] = buffer.buffer_size * buffer.n_envs
    settings["handle_timeout_termination"] = getattr(buffer, "handle_timeout_termination", False)
    return settings


def arrays_of(buffer: Any, names: Iterable[str]) -> dict[str, Any]:
    """Those that it has. Early releases had no timeouts, and None for next observations that they did not store."""
    arrays = {name: array for name in names if (array := getattr(buffer, name, None)) is not None}
    arrays.setdefault("timeouts", np.zeros_like(buffer.dones))
    return arrays


def steps_in(buffer: Any) -> int:
    """Where observations are stored once, the newest next_obs has overwritten the oldest step's obs."""
    return int(buffer.buffer_size - buffer.optimize_memory_usage if buffer.full else buffer.pos)
