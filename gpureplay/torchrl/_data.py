"""Converts between TensorDicts and steps, and finds TorchRL's names in them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_non_tensor
from torch import Tensor

from .._options import Keys, Name, Path, as_path, is_default

# The axes that each nested TensorDict adds to its parent's batch size (one for agents, say), where it adds any.
Groups = dict[Path, tuple[int, ...]]
Step = dict[Any, Any]  # nested dicts of tensors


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


def batch_size_of(data: Any) -> torch.Size:
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"data must be a TensorDict, got {type(data).__name__}; gpureplay.ReplayBuffer takes dicts")
    size: torch.Size = data.batch_size
    return size


def is_key(index: Any) -> bool:
    return isinstance(index, str) or (isinstance(index, tuple) and any(isinstance(part, str) for part in index))


@functools.lru_cache(256)
def key_path(key: Any) -> Path:
    """From a TensorDict's key, whose tuples may be nested."""
    return (key,) if isinstance(key, str) else tuple(name for part in key for name in key_path(part))


def to_step(data: TensorDictBase, groups: Groups, without: tuple[Any, ...] = (), path: Path = ()) -> Step:
    """`data` as nested dicts of tensors, less the keys `without`. Its `groups` are noted on the way."""
    if without and (isinstance(data, LazyStackedTensorDict) or tuple in map(type, without)):
        data = data.exclude(*without)  # This is slow, and the loop below can skip plain keys.
    if isinstance(data, LazyStackedTensorDict):
        _refuse_ragged(data, path)
    step: Step = {}
    for key, value in data.items():
        if key in without:
            continue
        if isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested:
            step[key] = value
        elif isinstance(value, TensorDictBase) and not is_non_tensor(value):
            below = (*path, key)
            if value.ndim > data.ndim:
                groups[below] = tuple(value.batch_size[data.ndim :])
            step[key] = to_step(value, groups, (), below)
        elif isinstance(value, Tensor):
            raise TypeError(
                f"entry {(*path, key)} is a sparse or nested tensor, but rows have one shape: store a dense or a "
                "padded one, or write trajectories of different lengths one by one"
            )
        else:
            raise TypeError(
                f"entry {(*path, key)} is a {type(value).__name__}, but only tensors and TensorDicts can be "
                f"stored: leave it out with data.exclude({(*path, key)})"
            )
    return step


def _members(data: TensorDictBase) -> list[TensorDictBase]:
    """Of a lazy stack, and of those that it stacks."""
    if not isinstance(data, LazyStackedTensorDict):
        return [data]
    return [member for part in data.tensordicts for member in _members(part)]


def _row_shapes(data: TensorDictBase, path: Path) -> Iterator[tuple[Path, tuple[int, ...]]]:
    """Each tensor's path, and its shape past the batch axes."""
    for key, value in data.items():
        if isinstance(value, Tensor) and not value.is_nested:
            yield (*path, key), tuple(value.shape[data.ndim :])
        elif isinstance(value, TensorDictBase) and not is_non_tensor(value):
            for member in _members(value):
                yield from _row_shapes(member, (*path, key))


def _refuse_ragged(stack: LazyStackedTensorDict, path: Path) -> None:
    """A lazy stack lists only the keys that all its members have, so the others would vanish."""
    members = [set(_row_shapes(member, path)) for member in _members(stack)]
    uneven = set().union(*members) - set.intersection(*members) if members else set()
    if uneven:
        raise ValueError(
            f"the entries {sorted({path for path, _ in uneven})} are missing from some members of a lazy stack, or "
            "differ in shape, but every row needs the same entries. Put agents that differ in a TensorDict each, "
            "pad them to be alike, or leave those entries out with data.exclude(...)"
        )


def padding_mask(step: Step, size: torch.Size) -> Tensor | None:
    """False for the padding that `split_trajectories` adds. It writes this beside the trajectory ids."""
    mask = entry(step, ("collector", "mask"))
    if mask is None and "traj_ids" in step and (beside := entry(step, ("mask",))) is not None:
        return beside if beside.dtype is torch.bool and beside.shape == size else None
    return mask


def to_tensordict(step: Any, size: torch.Size, device: torch.device, groups: Groups, path: Path = ()) -> TensorDict:
    entries = dict(step)
    for key, value in entries.items():
        if type(value) is dict:
            below = (*path, key)
            entries[key] = to_tensordict(
                value, size + groups[below] if below in groups else size, device, groups, below
            )
    # Shapes and devices are right by construction, and checking them costs more than the sample. The
    # constructor that does not check is private, so a release of TensorDict may drop or change it.
    try:
        return TensorDict._new_unsafe(entries, batch_size=size, device=device, nested=False)  # noqa: SLF001
    except (AttributeError, TypeError):
        return TensorDict(entries, batch_size=size, device=device)


def map_tensors(step: Step, function: Callable[[Tensor], Tensor]) -> Step:
    return {
        key: map_tensors(value, function) if type(value) is dict else function(value) for key, value in step.items()
    }


def entry(step: Mapping[Any, Any], path: Path) -> Tensor | None:
    node: Any = step.get(path[0]) if path else None
    for key in path[1:]:
        node = node.get(key) if type(node) is dict else None
    return node if isinstance(node, Tensor) else None


def with_entry(step: Step, path: Path, value: Tensor) -> Step:
    return step | {path[0]: with_entry(step.get(path[0], {}), path[1:], value) if path[1:] else value}


def with_entries(step: Step, entries: Mapping[Any, Tensor]) -> Step:
    """`entries` are under a TensorDict's keys."""
    for key, value in entries.items():
        step = with_entry(step, key_path(key), value)
    return step


def expanded(tensor: Tensor, size: torch.Size) -> Tensor:
    """Repeated along the last axes of a batch size, if it lacks them."""
    lacking = len(size) - tensor.ndim
    return tensor.reshape(*tensor.shape, *[1] * lacking).expand(size) if lacking > 0 else tensor


def leaf_paths(step: Mapping[Any, Any], path: Path = ()) -> Iterator[Path]:
    for key, value in step.items():
        if type(value) is dict:
            yield from leaf_paths(value, (*path, key))
        else:
            yield (*path, key)
