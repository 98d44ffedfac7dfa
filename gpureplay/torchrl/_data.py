"""Converts between TensorDicts and steps, and finds TorchRL's names in them."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from .._options import Keys, Name, Path, as_path, is_default

# The axes that each nested TensorDict adds to its parent's batch size (one for agents, say), where it adds any.
Groups = dict[Path, tuple[int, ...]]

PADDING_MASK = ("collector", "mask")
_TRAJECTORY = ("collector", "traj_ids")


def with_torchrl_names(keys: Keys, frames: bool, episodes: bool) -> Keys:
    """Fill in the roles that the user left alone. Those not needed are off, so that any data can be stored."""
    obs = "observation" if is_default(keys.obs) else keys.obs
    names: dict[str, Name | None] = {
        "obs": obs if frames else None,
        "next_obs": ("next", *as_path("Keys.obs", obs)) if frames and obs else None,
        "reward": ("next", "reward") if episodes else None,
        "terminated": ("next", "terminated") if episodes else None,
        "truncated": ("next", "done") if episodes else None,  # set at every kind of ending
    }
    changes: dict[str, Any] = {role: name for role, name in names.items() if is_default(getattr(keys, role))}
    return dataclasses.replace(keys, **changes)


def to_step(data: TensorDictBase, groups: Groups, path: Path = ()) -> dict[str, Any]:
    """`data` as nested dicts of tensors. Its `groups` are noted on the way."""
    step: dict[str, Any] = {}
    for key, value in data.items():
        if isinstance(value, Tensor):
            step[key] = value
        elif isinstance(value, TensorDictBase) and not is_non_tensor(value):
            if value.ndim > data.ndim:
                groups[(*path, key)] = tuple(value.batch_size[data.ndim :])
            step[key] = to_step(value, groups, (*path, key))
        else:
            raise TypeError(
                f"entry {(*path, key)} is a {type(value).__name__}, but only tensors and TensorDicts can be "
                f"stored: leave it out with data.exclude({(*path, key)})"
            )
    return step


def to_tensordict(step: Any, size: torch.Size, device: torch.device, groups: Groups, path: Path = ()) -> TensorDict:
    entries = dict(step)
    for key, value in entries.items():
        if type(value) is dict:
            below = (*path, key)
            entries[key] = to_tensordict(
                value, size + groups[below] if below in groups else size, device, groups, below
            )
    # Shapes and devices are right by construction, and checking them would cost more than the sample.
    return TensorDict._new_unsafe(entries, batch_size=size, device=device, nested=False)


def map_tensors(step: dict[str, Any], function: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    return {
        key: map_tensors(value, function) if type(value) is dict else function(value) for key, value in step.items()
    }


def _carried(step: dict[str, Any], following: dict[str, Any], path: Path = ()) -> Iterator[tuple[Path, Tensor, Tensor]]:
    """The entries that a collector carries from one step's "next" to the root of the step after it."""
    for key, after in following.items():
        before = step.get(key)
        if type(before) is dict and type(after) is dict:
            yield from _carried(before, after, (*path, key))
        elif isinstance(before, Tensor) and isinstance(after, Tensor) and before.shape == after.shape:
            yield (*path, key), before, after


def edges(steps: dict[str, Any]) -> tuple[list[Tensor], list[Tensor]]:
    """For steps [T, E]: what they start from, and what the next write starts from if it continues them."""
    pairs = {path: (before, after) for path, before, after in _carried(steps, steps.get("next", {}))}
    if (ids := steps.get(_TRAJECTORY[0], {}).get(_TRAJECTORY[1])) is not None:
        pairs[_TRAJECTORY] = (ids, ids)
    ordered = [pairs[path] for path in sorted(pairs)]
    return [before[0] for before, _ in ordered], [after[-1].detach().clone() for _, after in ordered]


def jumps(start: list[Tensor], expected: list[Tensor]) -> Tensor | None:
    """bool [E]: the envs that do not start where they stopped. None, for all, if the two cannot be compared."""
    if [leaf.shape for leaf in start] != [leaf.shape for leaf in expected]:
        return None
    differences = [(a != b.to(a.device)).reshape(len(a), -1).any(1) for a, b in zip(start, expected, strict=True)]
    return torch.stack([difference.to(start[0].device) for difference in differences]).any(0)
