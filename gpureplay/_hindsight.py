"""Hindsight replay, written over ids: a draw, a goal for each row, a read of the goals, and the user's functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpureplay_kernels.compat.torch import between_graphs
from gpureplay_kernels.contract import Read, Scalar
from gpureplay_kernels.layout import GET

from ._batch import Batch
from ._episodes import choose_goals, goal_rate
from ._errors import EmptyBufferError
from ._inputs.arrays import as_array, dtype_of, to_device
from ._read_options import Hindsight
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
    with torch.no_grad():  # the user may have made a refilled goal require grad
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
    rate, rows = goal_rate(store, hindsight.gamma), Read(GET, read.axes)
    with store.lock:  # so that no write comes between the rows and their goals
        plan = _relabelling(store, hindsight, choice, read.discounted)
        _link_episodes(store)  # A refusal must come before the sample, which moves the random counter on.
        batch = sample(store, read, choice, gamma, beta, among, out)
        ids = batch.ids
        goal_ids = choose_goals(store, ids, read.axes, hindsight.strategy, rate, hindsight.share, 0)
        goals = store.read(rows, plan.only_achieved, goal_ids, 0.0, 0.0, None)
        own = batch if plan.has_achieved else store.read(rows, plan.only_achieved, ids, 0.0, 0.0, None)
        pictured = {
            each.place: store.read(rows._replace(replaces=each.column), each.as_image, goal_ids, 0.0, 0.0, None)
            for each in plan.replacements
            if each.as_image
        }
        multipliers = None
        if hindsight.terminated is not None and plan.endings and (read.discounted or plan.discount >= 0):
            stored = store.read(rows, (plan.endings, (), ()), ids, 0.0, 0.0, None)
            multipliers = _unended(*(stored[path].view(read.axes) for path in plan.endings))
    assert batch._output is not None
    tensors, relabelled, axes = batch._output.tensors, goals.mask, len(read.axes)
    for each in plan.replacements:
        _replace(tensors[each.place], pictured.get(each.place, goals)[each.source], relabelled, each.batch_dim)
    # Rows that are left alone show the functions their own goal, or zeros if the batch does not hold it as stored.
    pair = own[plan.achieved], batch[plan.desired] if plan.has_desired else goals[plan.achieved]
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
    batch._own_ids("goal_ids", goal_ids)
    return batch


def _relabelling(store: Store, hindsight: Hindsight, choice: Choice | None, discounted: bool) -> Relabelling:
    key = (hindsight.achieved, hindsight.desired, choice, discounted)
    if key not in store.plans:
        if store.ring is None or store.schema is None:
            raise EmptyBufferError("there is nothing to read: no row has been added yet")
        if discounted:
            require_known_discount(store.settings, store.schema.leaves)
        store.plans[key] = plan_relabelling(*key[:3], store.settings, store.schema, store.ring.layout)
    plan: Relabelling = store.plans[key]
    return plan


@locked()
def _link_episodes(store: Store) -> None:
    assert store.ring is not None
    store.link_episodes(store.ring)
