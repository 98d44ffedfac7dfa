"""Finds out how an env resets. Simulators and releases of Gymnasium each say so in their own way."""

from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)
from torch import Tensor

_MODES = (*AutoresetMode, *(mode.value for mode in AutoresetMode))


def _layers(env: Any) -> Iterator[Any]:
    """The wrappers, outermost first, and then what they wrap."""
    yield env
    while isinstance(env, VectorWrapper | gymnasium.Wrapper):
        yield (env := env.env)


def attribute(env: Any, name: str) -> Any:
    """Of the outermost layer that has it, or None. Wrappers do not pass attributes on."""
    return next((getattr(layer, name) for layer in _layers(env) if hasattr(layer, name)), None)


def num_envs_of(env: Any) -> int | None:
    """None for a single env. Isaac Lab's are a `gymnasium.Env` with `is_vector_env`."""
    return attribute(env, "num_envs") if isinstance(env, VectorEnv) or attribute(env, "is_vector_env") else None


def autoreset_mode(env: Any) -> AutoresetMode:
    """Attributes go first: metadata is often one dict for a whole class, with the mode of the env made last."""
    *_, base = _layers(env)
    declared = env.metadata.get("autoreset_mode")
    if declared is not None and declared != base.metadata.get("autoreset_mode"):
        return AutoresetMode(declared)  # by a wrapper that changes the mode
    if (mode := getattr(base, "autoreset_mode", None)) in _MODES:
        return AutoresetMode(mode)
    if not getattr(base, "auto_reset", True):  # ManiSkill declares SAME_STEP even then
        return AutoresetMode.DISABLED
    if declared is not None and env.metadata is not VectorEnv.metadata:  # ALE writes into the base class's
        return AutoresetMode(declared)
    if isinstance(env, gymnasium.Env):  # Isaac Lab reset within `step` before it declared so
        return AutoresetMode.SAME_STEP
    raise ValueError(
        f"{env.unwrapped} does not say when it resets: set env.metadata = {{'autoreset_mode': mode}}, with a "
        "gymnasium.vector.AutoresetMode. It is SAME_STEP if the step that ends an episode returns the next one's first "
        "observation, NEXT_STEP if the step after it does, and DISABLED if only reset() does"
    )


def refuse_unchanged_final_obs(env: Any) -> None:
    """For SAME_STEP mode, in which these wrappers change the observation but not the final one in `info`."""
    for layer in _layers(env):
        if not isinstance(layer, gymnasium.ObservationWrapper | VectorObservationWrapper):
            continue
        inherits_step = type(layer).step in (gymnasium.ObservationWrapper.step, VectorObservationWrapper.step)
        if inherits_step or getattr(layer, "autoreset_mode", AutoresetMode.SAME_STEP) is not AutoresetMode.SAME_STEP:
            raise unchanged_final_obs(type(layer).__name__)


def unchanged_final_obs(wrapper: str) -> ValueError:
    return ValueError(
        f"{wrapper} changes observations but not the final one in info, so each episode's last next_obs would be "
        "wrong. Put Record inside that wrapper and apply the change to batches, or make the change in the envs "
        "themselves"
    )


def obeys_reset_mask(env: Any) -> bool:
    """Other envs may reset every copy, whatever `options` holds."""
    return isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)


def reset_mask(env: Any, options: Mapping[str, Any] | None, indices: Any = None) -> Any:
    """The envs that a reset is asked for, or None for all. ManiSkill and Isaac Lab take indices."""
    options = options or {}
    if indices is None and isinstance(env, VectorEnv) and not obeys_reset_mask(env):
        indices = options.get("env_idx")
    if indices is None:
        return options.get("reset_mask")
    if isinstance(indices, Tensor):
        mask = torch.zeros(env.num_envs, dtype=torch.bool, device=indices.device)
        return mask | indices if indices.dtype is torch.bool else mask.index_fill_(0, indices.reshape(-1).long(), True)
    chosen = np.zeros(env.num_envs, bool)
    chosen[list(indices) if isinstance(indices, tuple) else indices] = True
    return chosen
