"""Slices as TorchRL's SliceSampler lays them out."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._batch import Batch
from .._inputs.arguments import whole_number
from .._options import Keys, Path, Unset, as_path
from .._schema.leaf import Leaf
from .._schema.settings import Settings, below
from .._schema.unsettled import as_name, require_known_boundaries
from ._breaks import EVIDENCE, one_a_row, union
from ._data import Step, entry, key_path, leaf_paths, map_tensors, with_entries

ENDED = "_episode_ended"  # a field of the adapter's own, so that data needs none of TorchRL's flags
FLAGS = (("next", "done"), ("next", "terminated"), ("next", "truncated"))


def count_and_length(batch_size: Any, num_slices: int | None, slice_len: int | None) -> tuple[int, int]:
    """Of the slices in a sample. One of the two is given."""
    name, given = ("slice_len", slice_len) if num_slices is None else ("num_slices", num_slices)
    given = whole_number(name, given, 1)
    other, rest = divmod(whole_number("batch_size", batch_size, 1), given)
    if rest:
        raise ValueError(f"batch_size counts steps, so it must be a multiple of {name}={given}, got {batch_size}")
    return (other, given) if num_slices is None else (given, other)


def no_flags(ids: Tensor) -> Tensor:
    return torch.zeros(ids.shape[0], 1, dtype=torch.bool, device=ids.device)


def marked(rows: Tensor | slice, flags: Tensor) -> Tensor:
    if flags.is_cpu and flags.dtype is torch.bool:  # NumPy is several times quicker at this.
        flags.numpy()[rows if isinstance(rows, slice) else rows.numpy()] = True
    else:
        flags[rows] = True
    return flags


@functools.lru_cache(16)
def _flag_paths(truncated_key: Any) -> dict[Any, Path]:
    """Those of "truncated", "done" and "terminated", under their keys."""
    path = key_path(truncated_key)
    if path[-1] in ("done", "terminated"):
        raise ValueError(f"truncated_key must name an entry apart from 'done' and 'terminated', got {truncated_key!r}")
    return {as_name(each): each for each in (path, (*path[:-1], "done"), (*path[:-1], "terminated"))}


def end_flags(
    entries: Step, ids: Tensor, lasts: Tensor | slice, truncated_key: Any, in_place: bool
) -> dict[Any, Tensor]:
    """The three flags of the rows `ids` [N], under TensorDict keys. Each slice's last row is truncated and done."""
    paths = _flag_paths(truncated_key)
    truncated, done, terminated = (entry(entries, path) for path in paths.values())
    done = no_flags(ids) if done is None else done if in_place else done.clone()
    truncated = torch.zeros_like(done if truncated is None else truncated)
    flags = marked(lasts, truncated), marked(lasts, done), torch.zeros_like(done) if terminated is None else terminated
    return dict(zip(paths, flags, strict=True))


def start_flags(entries: Step, firsts: Tensor | slice, init_key: Any, in_place: bool) -> dict[Any, Tensor]:
    """If the rows have such a flag, it is also set at each slice's first."""
    stored = None if init_key is None else entry(entries, key_path(init_key))
    return {} if stored is None else {init_key: marked(firsts, stored if in_place else stored.clone())}


# The rest is for a buffer with a capacity, whose slices are a SequenceBuffer's windows.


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


def require_known_endings(settings: Settings, leaves: Sequence[Leaf], given: Keys) -> None:
    """The buffer has ENDED, so it would not notice that only entries with other names than TorchRL's mark episodes."""
    if given.episode not in (None, Unset.UNSET) or any(leaf.path in (*FLAGS, *EVIDENCE) for leaf in leaves):
        return
    observations = settings.role("obs") or ("observation",), settings.role("next_obs") or ("next", "observation")
    others = [leaf for leaf in leaves if not any(below(leaf.path, root) for root in observations)]
    require_known_boundaries(dataclasses.replace(settings, keys=given), others)


def stored_entries(batch: Batch) -> Step:
    return {name: batch[name] for name in batch if name != ENDED}


def flattened(batch: Batch, envs: int, prioritized: bool) -> tuple[Step, dict[str, Tensor]]:
    """Windows [S, L] as entries [S * L] in which flags mark each slice's two ends, and their index and weights."""
    slices, length = batch.mask.shape
    steps = torch.arange(0, length * envs, envs, device=batch.ids.device)
    info = {"index": (batch.ids.unsqueeze(1) + steps).where(batch.mask, -1).view(-1)}
    if prioritized:
        info["priority_weight"] = batch.weights[:, None].expand(slices, length).reshape(-1).contiguous()
    entries = map_tensors(stored_entries(batch), lambda leaf: leaf.flatten(0, 1))
    flags = end_flags(entries, info["index"], slice(length - 1, None, length), ("next", "truncated"), True)
    return with_entries(entries, flags | start_flags(entries, slice(0, None, length), "is_init", True)), info
