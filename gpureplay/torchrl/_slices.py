"""Slices as TorchRL's SliceSampler lays them out, made of a SequenceBuffer's windows."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .._batch import Batch
from .._inputs.arguments import whole_number
from .._options import Keys, Path, as_path
from ._breaks import one_a_row, union
from ._data import Step, entry, leaf_paths, map_tensors, with_entry

ENDED = "_episode_ended"  # a field of the adapter's own, so that data needs none of TorchRL's flags
FLAGS = (("next", "done"), ("next", "terminated"), ("next", "truncated"))


def count(batch_size: Any, slice_len: int) -> int:
    slices, rest = divmod(whole_number("batch_size", batch_size, 1), slice_len)
    if rest:
        raise ValueError(
            f"batch_size counts steps, so it must be a multiple of slice_len={slice_len}, got {batch_size}"
        )
    return slices


def roles(keys: Keys) -> tuple[Keys, tuple[Path, ...]]:
    """The buffer's keys, and the entries that the user has named as flags."""
    named = tuple(as_path("Keys", name) for name in (keys.terminated, keys.truncated) if name is not None)
    return dataclasses.replace(keys, reward=None, terminated=None, truncated=ENDED), named


def with_endings(steps: Step, named: tuple[Path, ...], time: int) -> Step:
    """Steps [T, E] with the field ENDED. If they were flattened, each run of `time` is another env's."""
    for path in named:
        if one_a_row(steps, path) is None:
            raise ValueError(f"Keys names {path} as a flag, but the data has no such entry with one value a row")
    some = next((entry(steps, path) for path in leaf_paths(steps)), None)
    if some is None:
        raise ValueError("the data must have at least one entry")
    ended = torch.zeros(some.shape[:2], dtype=torch.bool, device=some.device)
    if time < len(ended):
        ended[time - 1 :: time] = True
    flags = (one_a_row(steps, path) for path in (*FLAGS, *named))
    return steps | {ENDED: union([ended, *(flag != 0 for flag in flags if flag is not None)])}


def stored_entries(batch: Batch) -> Step:
    return {name: batch[name] for name in batch if name != ENDED}


def flattened(batch: Batch, envs: int, prioritized: bool) -> tuple[Step, dict[str, Tensor]]:
    """Windows [S, L] as entries [S * L] in which flags mark each slice's two ends, and their index and weights."""
    slices, length = batch.mask.shape
    step = torch.arange(length, device=batch.ids.device)
    info = {"index": (batch.ids[:, None] + step * envs).where(batch.mask, -1).view(-1)}
    if prioritized:
        info["priority_weight"] = batch.weights[:, None].expand(slices, length).reshape(-1).contiguous()
    entries = map_tensors(stored_entries(batch), lambda leaf: leaf.flatten(0, 1))
    if (first := entry(entries, ("is_init",))) is not None:
        first[::length] = True
    done, terminated, truncated = (entry(entries, path) for path in FLAGS)
    if done is None:
        done = torch.zeros(slices * length, 1, dtype=torch.bool, device=step.device)
    terminated = torch.zeros_like(done) if terminated is None else terminated
    truncated = torch.zeros_like(done) if truncated is None else truncated
    done[length - 1 :: length] = truncated[length - 1 :: length] = True
    for path, flag in zip(FLAGS, (done, terminated, truncated), strict=True):
        entries = with_entry(entries, path, flag)
    return entries, info
