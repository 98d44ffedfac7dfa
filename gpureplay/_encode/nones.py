"""Refuses a `next_*` field of None in a row that bootstraps, since it would bootstrap from the zeros stored for it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .._inputs.arrays import as_tensor
from .._schema.leaf import Leaf, MisfitRecorder
from .._schema.losses import both, refused
from .._schema.roles import Roles


class NoneCheck:
    """A buffer with neither `terminated` nor a discount refuses `gamma`, and cannot tell which rows bootstrap."""

    def __init__(self, roles: Roles, leaves: Sequence[Leaf], record_misfit: MisfitRecorder | None = None) -> None:
        paths = roles.role("terminated"), roles.role("discount")
        self._leaves, self._record_misfit = leaves, record_misfit
        self._stops = [index for index, leaf in enumerate(leaves) if leaf.path in paths]
        self._can_tell = bool(self._stops) or roles.keys.terminated is None

    def in_write(self, index: int, values: Sequence[Any], lead: tuple[int, ...], mask: Any = None) -> None:
        """For the None at `index` of a step's `values`, which are [*lead, ...]. `mask` is as the user gave it."""
        leaf = self._leaves[index]
        if not (self._can_tell and leaf.optional) or 0 in lead:
            return
        bootstraps = torch.ones((1, 1), dtype=torch.bool, device="cpu")
        for at in self._stops:
            stop = as_tensor(self._leaves[at].in_rows(values[at], lead)).reshape(-1, 1).bool()
            bootstraps = both(bootstraps, ~stop if self._leaves[at].is_flag else stop)
        record = self._record_misfit and functools.partial(self._record_misfit, leaf)
        if refused(bootstraps, mask, record) is not None:
            raise ValueError(
                f"{leaf.name} is None in a row that is not terminated, which would bootstrap from zeros. Set "
                "terminated if the episode has truly ended. After a time limit, write the real value. If nothing "
                "bootstraps from this field, write zeros yourself"
            )

    def in_update(self, index: int) -> None:
        leaf = self._leaves[index]
        if self._can_tell and leaf.optional:
            raise ValueError(
                f"{leaf.name} is None, which only a terminated row may have, and update does not look at the flags. "
                "For such rows, write zeros yourself"
            )
