"""Applies a VecNormalize's current statistics to a batch, on the batch's device."""

import math
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor


def _overrides(env: VecNormalize, *methods: str) -> bool:
    """A subclass's own arithmetic is NumPy's, so the batch has to visit the host for it."""
    for name in methods:
        own = getattr(VecNormalize, name, None)
        if own is None:  # a private method that this release of SB3 lacks: any subclass may override its successor
            if type(env) is not VecNormalize:
                return True
        elif getattr(getattr(env, name), "__func__", None) is not own:
            return True
    return False


def changes_rewards(env: VecNormalize) -> bool:
    return env.norm_reward or _overrides(env, "normalize_reward")


def rewards(reward: Tensor, env: VecNormalize) -> Tensor:
    if _overrides(env, "normalize_reward"):
        return torch.as_tensor(env.normalize_reward(reward.cpu().numpy()), dtype=torch.float32, device=reward.device)
    scaled = reward.double() / math.sqrt(env.ret_rms.var + env.epsilon)
    return scaled.clamp_(-env.clip_reward, env.clip_reward).float()


def observations(obs: Any, env: VecNormalize) -> Any:
    """`obs` is a tensor, or a dict of them."""
    if _overrides(env, "normalize_obs", "_normalize_obs"):
        return _on_host(obs, env)
    if not env.norm_obs:
        return obs
    statistics = env.obs_rms
    if not isinstance(statistics, dict):
        return _standardized(obs, statistics, env)
    return obs | {key: _standardized(obs[key], statistics[key], env) for key in env.norm_obs_keys or ()}


def _standardized(obs: Tensor, statistics: RunningMeanStd, env: VecNormalize) -> Tensor:
    # In float64, as the actor's were: a large mean would cancel badly in float32.
    moments = np.array([statistics.mean, np.sqrt(statistics.var + env.epsilon)], np.float64)
    mean, deviation = torch.from_numpy(moments).to(obs.device, non_blocking=True).unbind()
    return (obs.double() - mean).div_(deviation).clamp_(-env.clip_obs, env.clip_obs).float()


def _on_host(obs: Any, env: VecNormalize) -> Any:
    if isinstance(obs, Tensor):
        return torch.as_tensor(env.normalize_obs(obs.cpu().numpy()), device=obs.device)
    arrays = env.normalize_obs({key: leaf.cpu().numpy() for key, leaf in obs.items()})
    return {key: torch.as_tensor(arrays[key], device=leaf.device) for key, leaf in obs.items()}
