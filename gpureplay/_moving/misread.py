"""Tells data whose first axis is not time: single transitions, stacked episodes, and rows sampled from a buffer."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._batch import Batch
from .._checkpoint.evidence import Flags
from .._inputs.arrays import from_tensor, on_host
from .._options import Path
from .._schema.known_names import OF_THE_LAST_STEP, meaning_of
from .._schema.leaf import NUMBERS
from .._schema.nesting import label
from .._schema.settings import Settings, below

Named: TypeAlias = tuple[Path, Any, int]  # A leaf's path, its array or number, and its batch_dim.

ADD_TRANSITIONS = "Write single transitions with buffer.add(transition), or stack each episode's on a first axis"
_ACTIONS = ("action", "actions")


def refuse_a_transition(named: Sequence[Named], settings: Settings) -> None:
    """For an item that is to fix the fields. A number stands for every step, so a transition would pass for an episode.

    That is in doubt where an action, a reward or a flag is a number, and nothing shows that the first axis is time.
    """
    arrays = {path: value for path, value, _ in named if hasattr(value, "shape") and not isinstance(value, NUMBERS)}
    numbers = [path for path, value, _ in named if isinstance(value, NUMBERS)]
    actions = [path for path in numbers if path[-1] in _ACTIONS]
    constant = actions + [path for path in numbers if _is_an_outcome(path, settings)]
    if not constant or any(_is_an_outcome(path, settings) for path in arrays):
        return
    if all(value.shape[:1] in ((), (0,), (1,)) for value in arrays.values()):
        return
    # Two fields do not share a first axis by chance, unless both are vectors or one is the other's next value.
    fields = {_field(settings.present_of(path) or path, settings) for path in arrays}
    if len(fields) > 1 and any(len(value.shape) > 1 for value in arrays.values()):
        return
    pairs = [(arrays[now], value) for path, value in arrays.items() if (now := settings.present_of(path)) in arrays]
    if not actions and pairs and all(_moves_on(*pair) for pair in pairs):
        return
    raise ValueError(
        f"{label(constant[0])} is one number, so this may be a single transition, whose {label(next(iter(arrays)))} "
        f"would be split into rows. {ADD_TRANSITIONS}. If it is an episode of T steps, write that field as "
        "numpy.full(T, value)"
    )


def _is_an_outcome(path: Path, settings: Settings) -> bool:
    """Whether the field is a reward or a flag, by its role or its name."""
    has_role = path in map(settings.role, ("reward", "terminated", "truncated", "discount"))
    return has_role or path[-1] in ("reward", "rewards") or meaning_of(path, ()) in OF_THE_LAST_STEP


def _field(path: Path, settings: Settings) -> Path:
    obs = settings.role("obs")
    return obs if obs and below(path, obs) else path


def _moves_on(obs: Any, next_obs: Any) -> bool:
    """Whether `next_obs` is `obs` one place later along the first axis, and differs from it."""
    now, later = (np.asarray(on_host(from_tensor(x.cpu())) if isinstance(x, Tensor) else x) for x in (obs, next_obs))
    return bool(now.ndim and later.ndim) and np.array_equal(now[1:], later[:-1]) and not np.array_equal(now, later)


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
