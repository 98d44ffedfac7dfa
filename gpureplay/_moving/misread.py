"""Tells data whose first axis is not time: single transitions, stacked episodes, and rows sampled from a buffer."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._batch import Batch
from .._checkpoint.evidence import Flags
from .._inputs.arrays import from_tensor, on_host
from .._options import Path
from .._schema.known_names import OF_THE_LAST_STEP, meaning_of
from .._schema.nesting import label
from .._schema.settings import Settings, below

Named: TypeAlias = tuple[Path, Any, int]  # A leaf's path, its array or number, and its batch_dim.

ADD_TRANSITIONS = "Write single transitions with buffer.add(transition), or stack each episode's on a first axis"
_ACTIONS, _REWARDS = ("action", "actions", "act"), ("reward", "rewards", "rew")
_MOST_CHANNELS = 16  # A longer first axis is not that of one image or one stack.


def refuse_a_transition(named: Sequence[Named], settings: Settings) -> None:
    """For an item that is to fix the fields. A number stands for every step, so a transition would pass for an episode.

    That is in doubt where nothing shows that the first axis is time, and either an action, a reward or a flag is a
    number, or no place of next_obs leads to the next place of obs.
    """
    arrays = {path: value for path, value, _ in named if getattr(value, "shape", ())}
    if any(_is_an_outcome(path, settings) for path in arrays) or _is_one_step(arrays, settings):
        return
    numbers = [path for path, value, _ in named if value is not None and path not in arrays]
    actions = [path for path in numbers if path[-1] in _ACTIONS]
    constant = actions + [path for path in numbers if _is_an_outcome(path, settings)]
    fields = {path: _field(settings.present_of(path) or path, settings) for path in arrays}
    wide = {path: value for path, value in arrays.items() if len(value.shape) > 1}
    if len({fields[path] for path in wide}) > 1:  # Two such fields do not share a first axis by chance.
        return
    pairs = [
        (arrays[now], arrays[path])
        for path, _, dim in named
        if path in arrays and not dim
        if (now := settings.present_of(path)) in arrays
    ]
    is_short = all(value.shape[0] <= _MOST_CHANNELS for value in wide.values())
    may_be_an_image = is_short and any(len(value.shape) > 2 for value in wide.values())
    if not constant:
        is_in_doubt = (may_be_an_image or not wide) and len({*fields.values()}) < 3 and settings.role("next_obs")
        if is_in_doubt and _never_follow(pairs):
            raise ValueError(
                "no place along the first axis starts where the one before it stopped, so this may be a single "
                f"transition, which would be split into rows. {ADD_TRANSITIONS}. If these are rows, add them with "
                "extend, or give each a reward or a flag"
            )
        return
    # Beside an image, a vector of floats is as likely to be one action as a number for each step.
    vectors = [arrays[path] for path in arrays if fields[path] not in map(fields.get, wide)]
    shows_time = wide and any(not (may_be_an_image and _is_float(vector)) for vector in vectors)
    if shows_time and not (is_short and settings.role("next_obs") and _never_follow(pairs)):
        return
    if not actions and pairs and all(_moves_on(*pair) for pair in pairs) and not (may_be_an_image and vectors):
        return
    raise ValueError(
        f"{label(constant[0])} is one number, so this may be a single transition, whose {label(next(iter(arrays)))} "
        f"would be split into rows. {ADD_TRANSITIONS}. If it is an episode of T steps, write that field as "
        "numpy.full(T, value)"
    )


def _is_one_step(arrays: dict[Path, Any], settings: Settings) -> bool:
    """Whether no array would be split. Two observations may come with one step, but two floats are one observation."""
    longer = {path: value for path, value in arrays.items() if value.shape[0] > 1}
    return all(
        len(longer) < len(arrays)
        and below(path, settings.role("obs"))
        and value.shape[0] == 2
        and (len(value.shape) > 1 or not _is_float(value))
        for path, value in longer.items()
    )


def _is_an_outcome(path: Path, settings: Settings) -> bool:
    """Whether the field is a reward or a flag, by its role or its name."""
    has_role = path in map(settings.role, ("reward", "terminated", "truncated", "discount"))
    return has_role or path[-1] in _REWARDS or meaning_of(path, ()) in OF_THE_LAST_STEP


def _field(path: Path, settings: Settings) -> Path:
    obs = settings.role("obs")
    return obs if obs and below(path, obs) else path


def _values(array: Any) -> NDArray[Any]:
    return np.asarray(on_host(from_tensor(array.cpu())) if isinstance(array, Tensor) else array)


def _is_float(vector: Any) -> bool:
    return _values(vector).dtype.kind == "f"


def _moves_on(obs: Any, next_obs: Any) -> bool:
    """Whether `next_obs` is `obs` one place later along the first axis, and differs from it."""
    now, later = _values(obs), _values(next_obs)
    return np.array_equal(now[1:], later[:-1]) and not np.array_equal(now, later)


def _never_follow(pairs: Sequence[tuple[Any, Any]]) -> bool:
    """Whether in some pair of obs and next_obs, no place of obs is the place of next_obs before it, even if rounded."""
    for obs, next_obs in pairs:
        now, later = _values(obs)[1:], _values(next_obs)[:-1]
        if now.size and now.shape == later.shape and {now.dtype.kind, later.dtype.kind} <= {*"biuf"}:
            follows = np.isclose(now, later, rtol=1e-3 * (now.dtype != later.dtype), atol=0, equal_nan=True)
            if not follows.reshape(len(now), -1).all(1).any():
                return True
    return False


def advice_for_stacked_episodes(named: Sequence[Named], settings: Settings) -> str:
    """A sentence to append to an error if the leaves could be [episodes, T, ...], and otherwise nothing.

    They could if the reward, or all leaves where there is none, have the second axis of the others.
    """
    shapes = {path: value.shape[dim:] for path, value, dim in named if getattr(value, "shape", ())}
    reward, obs = settings.role("reward"), settings.role("obs")
    if reward in shapes:
        shapes = {path: shape for path, shape in shapes.items() if len(shape) > 1 or path == reward}
    sizes = {path: shape[1] if len(shape) > 1 else 0 for path, shape in shapes.items()}
    steps = min(sizes.values(), default=0)
    if steps < 2 or any(size - steps not in (0, below(path, obs)) for path, size in sizes.items()):
        return ""
    return (
        f".\nIf its leaves are [episodes, {steps}, ...], pass the episodes one by one: "
        "[{name: leaf[k] for name, leaf in data.items()} for k in range(episodes)]"
    )


def gaps_in_ids(batch: Batch, envs: int, must_be_a_stream: bool) -> Flags:
    """[N - 1]: where a row of a batch of N did not follow the one before it in the buffer that they were read from."""
    gaps: Flags = np.diff(torch.as_tensor(batch.ids).cpu().numpy()) != envs
    if must_be_a_stream and 2 * gaps.sum() > len(gaps):
        raise ValueError(
            "by its ids, most of the batch's rows do not follow one another: pass the buffer that it was read from, or "
            f"ends=[{len(gaps) + 1}] to add each run of rows as an episode"
        )
    return gaps
