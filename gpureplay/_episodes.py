"""Looks up the episodes of rows, and reads whole episodes."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpureplay_kernels.compat.torch import tensor_maker
from gpureplay_kernels.contract import Scalar
from gpureplay_kernels.contract.goals import GoalCopies, GoalRule
from gpureplay_kernels.layout import FIRST, HEAD, NO_WINDOWS, TAIL

from . import _reads
from ._batch import TRANSITION, Batch
from ._checkpoint.checks import CHUNK_BYTES, CHUNK_ITEMS
from ._checkpoint.ring import row_slots, take
from ._epochs import may_change_unseen
from ._inputs.arguments import scalar
from ._read_options import STRATEGIES
from ._schema import nesting
from ._schema.selection import Choice
from ._single_rows import SingleRows
from ._store import Store, locked

_MOST_AHEAD = 256  # Each episode that is read ahead takes a tensor for every leaf.


@functools.lru_cache(64)
def maker(axes: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """The function that makes an empty tensor. Between other work, `torch.empty` takes as long as choosing goals."""
    if device.type == "cpu":
        return tensor_maker(axes, dtype, "cpu")
    return functools.partial(torch.empty, axes, dtype=dtype, device=device)


@locked()
def episode_bounds(store: Store, ids: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    first, last = (torch.empty(axes, dtype=torch.int64, device=store.device) for _ in range(2))
    ended = torch.empty(axes, dtype=torch.bool, device=store.device)
    if store.ring is None or not ids.numel():
        return first.fill_(-1), last.fill_(-1), ended.zero_()
    store.link_episodes(store.ring)
    store.ring.episode_bounds(ids, first, last, ended)
    return first, last, ended


def goal_rate(store: Store, gamma: Any) -> Scalar:
    if type(gamma) is float and 0 <= gamma <= 1:
        return gamma
    return 0.0 if gamma is None else scalar("gamma", gamma, 1, store.device)


@locked(random=True)
def choose_goals(store: Store, ids: Tensor, axes: tuple[int, ...], strategy: str, gamma: Scalar) -> Tensor:
    goals = maker(axes, torch.int64, store.device)()
    if store.ring is None or 0 in axes:
        return goals.fill_(-1)
    store.link_episodes(store.ring)
    store.ring.choose_goals(ids, goals, (STRATEGIES[strategy], gamma, 1.0, 1))
    return goals


@locked(random=True)
def relabel(store: Store, batch: Batch, copies: GoalCopies, goals: Tensor, rule: GoalRule) -> Tensor:
    """As `Ring.relabel`, for a batch that the store has just filled. Returns which entries have got a goal."""
    assert store.ring is not None and batch._output is not None
    if rule[-1]:  # One that is part of a sample has done this before it.
        store.link_episodes(store.ring)
    chosen = maker(tuple(goals.shape), torch.bool, store.device)()
    store.ring.relabel(batch._output, copies, goals, chosen, rule)
    return chosen


def episodes(store: Store, choice: Choice | None) -> Iterator[Batch]:
    """All that can be refused is refused at once. Rows are read as their turn comes."""
    single_rows = None if store.settings.boundary == NO_WINDOWS else SingleRows(store)

    def get(ids: Tensor) -> Batch:
        return single_rows.get(ids, fields=choice and choice[0]) if single_rows else _reads.get(store, ids, choice)

    with store.lock:
        if heads := _heads(store):
            get(torch.empty(0, dtype=torch.int64, device=store.device))  # This checks the names.
    return _read_up_to(heads, store, get)


@locked()
def _heads(store: Store) -> list[int]:
    """For each env, the count of rows that it has been given. There are none before the first write."""
    store.raise_faults()
    if store.ring is None:
        return []
    store.link_episodes(store.ring)
    return store.ring.cursors[HEAD].tolist()


def _read_up_to(heads: list[int], store: Store, get: Callable[[Tensor], Batch]) -> Iterator[Batch]:
    """Short episodes are read ahead: ever more at a time, until a change of the buffer makes those stale."""
    ahead = 1
    for env, head in enumerate(heads):
        t = 0
        while t < head:
            with store.lock:
                if len(bounds := _next_bounds(store, env, t, head, ahead)) == 1:
                    break
                rows = get(torch.arange(bounds[0], bounds[-1], device=store.device) * len(heads) + env)
                changes = store.writes + store.updates
            ahead = min(2 * ahead, _MOST_AHEAD)
            for episode, stop in zip(_cut(store, rows, bounds), bounds[1:], strict=True):
                yield episode
                t = stop
                if store.writes + store.updates != changes or may_change_unseen(store):
                    ahead = 1
                    break


@locked()
def _next_bounds(store: Store, env: int, start: int, head: int, count: int) -> list[int]:
    """The bounds of the env's next live episodes from `start` on: one, or up to `count` within a few megabytes."""
    ring = store.ring
    assert ring is not None
    cursors = ring.cursors[:, env].tolist()
    head = min(head, cursors[HEAD])  # `load_state_dict` can move it back.
    bounds, size = [min(head, max(start, cursors[TAIL]))], 256 + 16 * count
    at = bounds[0] + 1
    while at < head and len(bounds) == 1:
        t = np.arange(at, min(at + size, head))
        marks = take(ring.marks, row_slots(ring, np.full_like(t, env), t)).view(np.int64)[:, 0]
        bounds += t[marks & FIRST != 0].tolist()
        at, size = at + size, min(2 * size, CHUNK_ITEMS)
    bounds += [head] * (bounds[0] < head <= at)
    within = bisect.bisect(bounds, bounds[0] + CHUNK_BYTES // max(ring.layout.row_bytes, 1))
    return bounds[: max(2, min(count + 1, within))]


def _cut(store: Store, rows: Batch, bounds: list[int]) -> Iterator[Batch]:
    """Each episode owns its memory, so that keeping or saving one keeps or saves no other."""
    leaves: list[Any] = []
    nest = nesting.outline(rows, leaves)
    parts = [(leaf, store.settings.field(path).batch_dim) for path, leaf in leaves]
    parts += [(rows.ids, 0), (rows.weights, 0), (rows.mask, 0), (torch.ones_like(rows.ids), 0)]
    lengths = [stop - start for start, stop in itertools.pairwise(bounds)]
    for views in zip(*(tensor.split_with_sizes(lengths, dim) for tensor, dim in parts), strict=True):
        own = views if len(lengths) == 1 else [view.clone(memory_format=torch.contiguous_format) for view in views]
        episode = Batch(nesting.fill(nest, own), TRANSITION, None, store.owner)
        vars(episode).update(zip(TRANSITION, own[len(leaves) :], strict=True))
        yield episode
