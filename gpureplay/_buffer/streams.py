"""Finds the rows given to `extend` or `extend_episodes` that cannot be one stream for each env."""

import collections
from typing import Any

import numpy as np
import torch

from gpureplay_kernels.layout import FIRST
from gpureplay_kernels.streams import capturing

from .._batch import Batch, Maker
from .._inputs.arrays import as_array, on_host
from .._schema import nesting
from .._schema.settings import Settings, below
from .core import Core

ADVICE = (
    "extend takes each env's rows as consecutive steps, so n-step returns, stacks, windows and goals would be wrong. "
    "Use extend_episodes, which takes another buffer, a checkpoint, episodes or flat arrays"
)
EPISODES_ADVICE = (
    "extend_episodes takes the rows between two flags as consecutive steps, so n-step returns, stacks, windows and "
    "goals would be wrong. Give it the buffer that the rows are from, or each episode as an item of a list"
)
_ROWS, _LEAST_ROWS, _MOST_BYTES = 4096, 8, 16 << 20  # of a write, that are compared


def flaw_of_batch(batch: Batch, settings: Settings, is_first_write: bool) -> str | None:
    """Only a first write waits for a GPU to tell."""
    if (maker := _maker_of_rows(batch)) is None:
        return None
    theirs, ours = maker.settings.frames, settings.frames
    if theirs and ours and not ours.stacked and is_first_write and not (theirs.stacked and theirs.stack == 1):
        return "holds stacks, which Frames(stacked=False) would stack again"
    return flaw_of_rows(batch, may_wait=is_first_write)


def flaw_of_rows(batch: Batch, may_wait: bool) -> str | None:
    """By the batch's attributes, and the buffer that it was read from. After a flag, any row may follow."""
    if (maker := _maker_of_rows(batch)) is None:
        return None
    source, ids = maker.buffer(), batch.ids
    devices = [ids.device, *([source.device] if isinstance(source, Core) else [])]
    if not all(at.type == "cpu" or (may_wait and at.type == "cuda" and not capturing(at)) for at in devices):
        return None
    if (batch.steps > 1).any():
        return "holds n-step rows"
    joined, knows_flags = batch.mask[1:] & batch.mask[:-1], True
    for role in ("terminated", "truncated"):
        if (path := maker.settings.role(role)) is not None and path in batch:
            if isinstance(flags := batch[path], torch.Tensor) and flags.numel() == ids.numel():
                joined &= flags.reshape(ids.shape)[:-1].to(ids.device) == 0
            else:
                knows_flags = False
    if (joined & (ids.diff(dim=0) != maker.settings.envs)).any():
        return "holds rows that are not consecutive steps of one env"
    if isinstance(source, Core) and knows_flags and joined.any() and _has_break(source, ids[1:][joined]):
        return "holds a break between episodes that no flag marks"
    return None


def _maker_of_rows(batch: Batch) -> Maker | None:
    """None for windows, and for a batch that cannot tell where it is from."""
    if batch._owner is None or "steps" not in batch._names:
        return None
    return batch._owner if isinstance(batch.ids, torch.Tensor) and batch.ids.ndim else None


def _has_break(source: Core, ids: torch.Tensor) -> bool:
    with source._lock, source._alone():
        if (ring := source._ring) is None:
            return False
        ring.enter()
        slots = ring.find(ids.to(ring.device))
        return bool(((slots >= 0) & (ring.marks[slots] & FIRST != 0)).any())


def flaw_of_values(steps: Any, settings: Settings, lead: tuple[int, ...]) -> str | None:
    """By host values alone: most rows' next_obs is the obs of a row that is not the next one of their env."""
    width, leaves = int(np.prod(lead[1:])), dict(nesting.first_leaves(nesting.as_step(steps)))
    obs, next_obs = [], []
    for path, value in leaves.items():
        if below(path, settings.role("next_obs")) and not settings.field(path).batch_dim:
            pair = [_first_rows(each, lead) for each in (leaves.get(settings.present_of(path) or ()), value)]
            if pair[0] is None or pair[1] is None or pair[0].shape != pair[1].shape:
                return None
            obs.append(pair[0])
            next_obs.append(pair[1])
    if not obs or (count := min(map(len, obs))) < _LEAST_ROWS or _counts_up(obs):
        return None
    before, after = ([b"".join(leaf[t].tobytes() for leaf in side) for t in range(count)] for side in (obs, next_obs))
    repeats = collections.Counter(before)
    rows = {key: row for row, key in enumerate(before) if repeats[key] == 1}
    lags = collections.Counter(rows[key] - row for row, key in enumerate(after) if key in rows)
    for lag, found in lags.most_common(1):
        if lag > 0 and lag != width and 2 * found > count - lag >= _LEAST_ROWS // 2 and 4 * lags[width] < found:
            return "runs along the env axis, as after a reshape" if lag < width else "interleaves several envs"
    return None


def _first_rows(value: Any, lead: tuple[int, ...]) -> Any:
    if not isinstance(value, np.ndarray | torch.Tensor) or tuple(value.shape[: len(lead)]) != lead:
        return None
    width, size = int(np.prod(lead[1:])), max(1, value.nbytes // int(np.prod(lead)))
    array = on_host(as_array("obs", value[: min(_ROWS, _MOST_BYTES // size) // width]))
    return None if array is None or not array.size else array.reshape(len(array) * width, -1)


def _counts_up(obs: list[Any]) -> bool:
    """Such observations are made up, as in a test, and say nothing of where they lead."""
    with np.errstate(all="ignore"):
        return all((np.diff(leaf, axis=0) == np.diff(leaf[:2], axis=0)).all() for leaf in obs)
