"""Hindsight replay: a sample, a kernel that writes a goal into some of its rows, and the user's functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpureplay_kernels.compat.torch import between_graphs, increment_versions
from gpureplay_kernels.contract import Read, Scalar
from gpureplay_kernels.layout import GET

from ._batch import Batch
from ._episodes import goal_rate, maker, relabel
from ._errors import EmptyBufferError
from ._inputs.arrays import as_array, dtype_of, is_plain, to_device
from ._read_options import STRATEGIES, Hindsight
from ._reads import sample
from ._schema.relabelling import Relabelling, plan_relabelling
from ._schema.selection import Choice
from ._schema.unsettled import require_known_discount
from ._store import Store, locked


def _replace(tensor: Tensor, values: Tensor, rows: Tensor, batch_dim: int = 0) -> None:
    """In place, so that a refill and a graph keep their addresses."""
    if (tensor.requires_grad or tensor.is_inference()) and not torch.is_inference_mode_enabled():
        with torch.inference_mode():  # the one mode in which torch overwrites both kinds
            return _replace(tensor, values, rows, batch_dim)
    if tensor.ndim > rows.ndim:
        rows = rows.view(*rows.shape, *[1] * (tensor.ndim - rows.ndim - batch_dim))
    torch.where(rows, values if values.dtype is tensor.dtype else values.to(tensor.dtype), tensor, out=tensor)


def _evaluate(
    name: str, function: Callable[[Any, Any], Any], achieved: Any, goal: Any, like: Tensor, axes: int
) -> Tensor:
    """The function's result, shaped like `like`, whose first `axes` axes are the batch's."""
    with torch.set_grad_enabled(False):  # the user may have made a refilled goal require grad
        result = function(achieved, goal)
    if type(result) is not Tensor or result.device != like.device:
        array = as_array(f"the result of Hindsight.{name}", result)
        result = to_device(array, dtype_of(array), like.device)
    if result.shape != like.shape:
        rows = like.shape[:axes]
        if result.shape not in (rows, (*rows, 1)) or result.numel() != like.numel():
            raise ValueError(
                f"Hindsight.{name} must return shape {tuple(like.shape)}, for each row of the batch, "
                f"got {tuple(result.shape)}; reduce over the goal's axes only, as with dim=-1"
            )
        result = result.reshape(like.shape)
    return result.detach() if result.requires_grad else result


def _unended(discount: Tensor, terminated: Tensor | None = None) -> Tensor:
    """float64: each row's multiplier, had the old goal not ended it. Where no flag is stored, 0 marks that ending."""
    return discount.double().masked_fill(discount == 0 if terminated is None else terminated != 0, 1)


@between_graphs
def sample_in_hindsight(
    store: Store,
    hindsight: Hindsight,
    read: Read,
    choice: Choice | None,
    gamma: Scalar,
    beta: Any,
    among: Any,
    out: Any,
) -> Batch:
    if not isinstance(hindsight, Hindsight):
        raise TypeError(f"hindsight must be Hindsight(...) or None, got {hindsight!r}")
    if read.n_step > 1:
        raise ValueError(f"hindsight needs n_step=1, got {read.n_step}: the later steps were taken for another goal")
    if choice is not None and choice[2]:
        raise ValueError(
            f"hindsight relabels one row, so it does not go with offsets[{choice[2][0][0]!r}]: sample without offsets, "
            "and then write buffer.get(batch.ids, offsets=...) for the rows as they are stored"
        )
    rule, axes = (STRATEGIES[hindsight.strategy], goal_rate(store, hindsight.gamma), hindsight.share, 0), len(read.axes)
    with store.lock:  # so that no write comes between the rows and their goals
        # A refusal must come before the sample, which moves the random counter on.
        plan = _prepare(store, hindsight, choice, read.discounted)
        batch = sample(store, read, choice, gamma, beta, among, out)
        if batch is out:
            goal_ids = _refilled_goal_ids(batch)
        else:
            goal_ids = batch._own_ids("goal_ids", maker(read.axes, torch.int64, store.device)())
        relabelled = relabel(store, batch, plan.copies, goal_ids, rule)
        assert batch._output is not None
        tensors = batch._output.tensors
        for each in plan.conversions:
            goals = _get(store, goal_ids, each.as_image or ((each.source,), (), ()), each.column)
            _replace(tensors[each.place], goals[each.source], relabelled, each.batch_dim)
        # Rows that are left alone show the functions their own goal, or zeros if the batch does not hold it as stored.
        pair = (
            (batch if plan.has_achieved else _get(store, batch.ids, plan.only_achieved))[plan.achieved],
            batch[plan.desired] if plan.has_desired else _get(store, goal_ids, plan.only_achieved)[plan.achieved],
        )
        multipliers = None
        if hindsight.terminated is not None and plan.endings and (read.discounted or plan.discount >= 0):
            stored = _get(store, batch.ids, (plan.endings, (), ()))
            multipliers = _unended(*(stored[path].view(read.axes) for path in plan.endings))
    if plan.reward >= 0:
        reward = tensors[plan.reward]
        _replace(reward, _evaluate("reward", hindsight.reward, *pair, reward, axes), relabelled)
    if hindsight.terminated is not None:
        ended = _evaluate("terminated", hindsight.terminated, *pair, relabelled, axes) != 0
        if plan.terminated >= 0:
            _replace(tensors[plan.terminated], ended.view_as(tensors[plan.terminated]), relabelled)
        going_on = ~ended if multipliers is None else multipliers.masked_fill(ended, 0)
        if plan.discount >= 0:
            _replace(tensors[plan.discount], going_on.view_as(tensors[plan.discount]), relabelled)
        if read.discounted:
            factor = gamma.reshape(()) if isinstance(gamma, Tensor) else gamma
            _replace(batch.discounts, (going_on * factor).view_as(batch.discounts), relabelled)
    return batch


@locked()
def _prepare(store: Store, hindsight: Hindsight, choice: Choice | None, discounted: bool) -> Relabelling:
    """Check the options against the fields, and bring the episode boundaries up to date."""
    if store.ring is None or store.schema is None:
        raise EmptyBufferError("there is nothing to read: no row has been added yet")
    key = (hindsight.achieved, hindsight.desired, choice, discounted)
    plan: Relabelling | None = store.plans.get(key)
    if plan is None:
        if discounted:
            require_known_discount(store.settings, store.schema.leaves)
        plan = store.plans[key] = plan_relabelling(*key[:3], store.settings, store.schema, store.ring.layout)
    store.link_episodes(store.ring)
    return plan


def _refilled_goal_ids(batch: Batch) -> Tensor:
    """The tensor that the batch had, unless the user has changed it in place so that no kernel can fill it."""
    kept = batch._own_ids("goal_ids")
    if not (kept.dtype is torch.int64 and kept.device == batch.ids.device and is_plain(kept)):
        kept = vars(batch)["goal_ids"] = torch.empty_like(batch.ids)
    increment_versions([kept])
    return kept


def _get(store: Store, ids: Tensor, choice: Choice, replaces: int = -1) -> Batch:
    return store.read(Read(GET, tuple(ids.shape), replaces=replaces), choice, ids, 0.0, 0.0, None)
