"""Checks the arguments that the reads of both kinds of buffer share."""

import functools
import math
from typing import Any

from gpureplay_kernels.compat.torch import between_graphs
from gpureplay_kernels.contract import Read, Scalar
from gpureplay_kernels.layout import GET

from ._batch import Batch
from ._inputs.arguments import scalar, whole_number
from ._inputs.ids import MOST_BATCH_AXES, shaped_ids
from ._memory import MOST_BATCH_ROWS
from ._schema.selection import Choice
from ._schema.settings import Settings
from ._store import Store

# Finding a description again is quicker than making it. Its arguments must be checked already.
described = functools.lru_cache(256)(Read)


def batch_axes(settings: Settings, batch_size: Any) -> tuple[int, ...]:
    """Their product is checked when the read is planned."""
    sizes = batch_size if isinstance(batch_size, tuple | list) else [batch_size]
    if not 0 < len(sizes) <= MOST_BATCH_AXES:
        raise ValueError(f"batch_size must be a number, or a tuple of 1 to {MOST_BATCH_AXES}, got {batch_size!r}")
    return tuple(whole_number("batch_size", size, 1, MOST_BATCH_ROWS // settings.length) for size in sizes)


@between_graphs
def sample(store: Store, read: Read, choice: Choice | None, gamma: Scalar, beta: Any, among: Any, out: Any) -> Batch:
    if type(beta) is not float or not 0 <= beta <= 1:
        beta = scalar("beta", beta, math.inf, store.device)
    ids = None if among is None else shaped_ids("among", among, store.device)[0]
    return store.read(read, choice, ids, gamma, beta, out)


@between_graphs
def get(store: Store, ids: Any, choice: Choice | None, gamma: Scalar = 0.0, out: Any = None, **options: Any) -> Batch:
    """The options are those of `Read`."""
    ids, axes = shaped_ids("ids", ids, store.device, store.settings.length)
    return store.read(Read(GET, axes, **options), choice, ids, gamma, 0.0, out)
