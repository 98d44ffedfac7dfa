"""Checks the arguments that the reads of both kinds of buffer share."""

import functools
import math
from typing import Any

import torch

from gpureplay_kernels.compat.torch import between_graphs
from gpureplay_kernels.contract import Read, Scalar
from gpureplay_kernels.layout import BY_EPISODE, GET

from ._batch import Batch
from ._inputs.arguments import scalar, whole_number
from ._inputs.ids import shaped_ids
from ._memory import MOST_BATCH_ROWS
from ._schema.selection import Choice
from ._schema.settings import Settings
from ._store import Store

MOST_BATCH_AXES = 8
# Finding a description again is quicker than making it. Its arguments must be checked already.
described = functools.lru_cache(256)(Read)
# As `among`, these very objects make a call of `sample` go with any other options, and draw nothing. With the first it
# checks those options and raises EmptyBufferError, and with the second it returns entries that are not real.
ONLY_CHECK, ONLY_ZEROS = range(0), range(-1, 0)


def batch_axes(settings: Settings, batch_size: Any) -> tuple[int, ...]:
    """Their product is checked when the read is planned."""
    sizes = batch_size if isinstance(batch_size, tuple | list) else [batch_size]
    if not 0 < len(sizes) <= MOST_BATCH_AXES:
        raise ValueError(f"batch_size must be a number, or a tuple of 1 to {MOST_BATCH_AXES}, got {batch_size!r}")
    return tuple(whole_number("batch_size", size, 1, MOST_BATCH_ROWS // settings.length) for size in sizes)


def by_episode(settings: Settings, read: Read, by: Any, among: Any) -> Read:
    """`read`, for a `by` that is not None."""
    if not isinstance(by, str) or by != "episode":
        raise ValueError(f'by must be "episode" or None, got {by!r}')
    if among is not None and among is not ONLY_CHECK and among is not ONLY_ZEROS:
        raise ValueError('by="episode" draws from all episodes: write sample(..., among=ids) without by, or drop among')
    if read.distinct:
        raise ValueError(
            'by="episode" draws with replacement: write sample(..., replace=False) without by, or drop replace'
        )
    if settings.priority is not None and not read.uniform:
        raise ValueError('by="episode" ignores priorities, so write sample(..., by="episode", uniform=True)')
    return described(BY_EPISODE, *read[1:])


@between_graphs
def sample(store: Store, read: Read, choice: Choice | None, gamma: Scalar, beta: Any, among: Any, out: Any) -> Batch:
    if type(beta) is not float or not 0 <= beta <= 1:
        beta = scalar("beta", beta, math.inf, store.device)
    if among is None:
        ids = None
    elif among is ONLY_CHECK:
        ids = torch.empty(0, dtype=torch.int64, device=store.device)
    elif among is ONLY_ZEROS:
        read, ids = read._replace(mode=GET, distinct=False), torch.full(read.axes, -1, device=store.device)
    else:
        ids = shaped_ids("among", among, store.device)[0]
    return store.read(read, choice, ids, gamma, beta, out)


@between_graphs
def get(store: Store, ids: Any, choice: Choice | None, gamma: Scalar = 0.0, out: Any = None, **options: Any) -> Batch:
    """The options are those of `Read`."""
    ids, axes = shaped_ids("ids", ids, store.device)
    return store.read(Read(GET, axes, **options), choice, ids, gamma, 0.0, out)
