"""Finds the rewards of n-step rows. The buffer sums the one that `Keys.reward` names, and this module the others."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from gpureplay_kernels.warn import warn

from .._batch import Batch
from .._buffer.adapting import AdapterHandle, covered_ids, discounted_sum
from .._options import Path
from .._replay import ReplayBuffer
from ._data import entry, leaf_paths

STEPS = "steps_to_next_obs"
_LIKE_A_REWARD = re.compile(r"(^|_)(rew|rewards?|costs?)\d*(_|$)", re.IGNORECASE)
_LIKE_A_TOTAL = re.compile(
    r"^(episode|episodic|total|cumulative|running|prev|previous|last|original|pred|predicted)_|_(to_go|sum)$"
)


def other_rewards(handle: AdapterHandle, row: Mapping[Any, Any]) -> list[Path]:
    """The entries of "next" that are named as TorchRL names rewards, or as the role's is. Warns of doubtful ones."""
    role = handle.role("reward")
    paths = [path for path in leaf_paths(row) if path != role]
    if not any(fnmatchcase("next", pattern) for pattern in handle.keys.last) and "next" in row:
        warn("Keys.last leaves out 'next', so n-step rows take it from their first step: add 'next' to Keys(last=...)")
    ahead = paths if role and role[0] != "next" else [path for path in paths if path[0] == "next"]
    rewards = [path for path in ahead if role and ("reward" in path or path[-1] == role[-1])]
    for path in paths:
        name = str(path[-1])
        twin = path[1:] if path[0] == "next" else ("next", *path)
        # What stands both at the root and in "next" is an observation, as RewardSum's total is.
        if path in rewards or _LIKE_A_TOTAL.search(name) or (name != "reward" and entry(row, twin) is not None):
            continue
        # The root also holds what the policy made, such as a predicted reward, so less is suspect there.
        if ("reward" in path or _LIKE_A_REWARD.search(name)) if path in ahead else name.endswith("_reward"):
            place = path if path[0] == "next" else twin
            remedy = f"store it as {(*place, 'reward')}" if role else f"pass Keys(reward={path})"
            warn(f"entry {path} looks like a reward, but n-step rows hold one step's value. To sum it, {remedy}")
    return rewards


def sum_rewards(
    data: TensorDict, buffer: ReplayBuffer, batch: Batch, paths: list[Path], n_step: int, gamma: float
) -> None:
    """Put the sums of these entries into `data`, and the steps beside each group's reward, since shapes differ."""
    ids = covered_ids(buffer, batch, n_step)
    rows = buffer.get(ids.view(-1), fields=paths)
    for path in paths:
        rewards: Any = entry(rows, path)
        data.set(path, discounted_sum(rewards, ids, gamma))
    for path in (*paths, AdapterHandle(buffer).role("reward") or ()):
        if len(path) > 2:
            data.set((*path[:-1], STEPS), steps_like(entry(batch, path), batch.steps))


def steps_like(reward: Tensor | None, steps: Tensor) -> Tensor:
    """`steps` [B], repeated for a reward of several numbers a row: TorchRL's estimators view one as the other."""
    if reward is None or reward.shape[1:].numel() == 1:
        return steps
    return steps.view(-1, *[1] * (reward.ndim - 1)).expand(reward.shape).contiguous()
