"""Refuses a `next_*` field of None where the zeros stored for it would be used: to bootstrap, or as a goal."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .._inputs.arrays import as_tensor
from .._options import as_path
from .._read_options import Hindsight
from .._schema.known_names import Meaning, meaning_of
from .._schema.leaf import Leaf, MisfitRecorder
from .._schema.losses import both, refused
from .._schema.roles import Roles, below

_STOPS_WHEN_SET = {Meaning.TERMINAL: True, Meaning.ENDING: True, Meaning.GOING_ON: False}
_BOOTSTRAPS = (
    " in a row that is not terminated, which would bootstrap from zeros. Set its flag if the episode has truly ended. "
    "After a time limit, write the real value. If nothing bootstraps from this field, write zeros yourself"
)
_AS_A_GOAL = (
    ", and hindsight would take the zeros stored for it as a goal that was reached. Write the real value, also in a "
    "terminated row. If nothing relabels goals, write zeros yourself"
)


def _stops(roles: Roles, leaves: Sequence[Leaf]) -> dict[int, bool]:
    """By their index, the leaves that stop bootstrapping, and whether they do so when they are set or when they are 0.

    Where no field has such a role, the known names count. A "mask" does not, since it may also mark valid rows.
    """
    paths = roles.role("terminated"), roles.role("discount")
    stops = {index: leaf.is_flag for index, leaf in enumerate(leaves) if leaf.path in paths}
    if stops or roles.keys.terminated is None:
        return stops
    for index, leaf in enumerate(leaves):
        meaning = meaning_of(roles.present_of(leaf.path) or leaf.path, leaf.shape)
        if meaning in _STOPS_WHEN_SET and not str(leaf.path[-1]).lower().startswith("mask"):
            stops[index] = _STOPS_WHEN_SET[meaning]
    return stops


class NoneCheck:
    """A buffer with no flag or discount, by role or by name, refuses `gamma`, and cannot tell which rows bootstrap."""

    def __init__(self, roles: Roles, leaves: Sequence[Leaf], record_misfit: MisfitRecorder | None = None) -> None:
        self._leaves, self._record_misfit, self._stops = leaves, record_misfit, _stops(roles, leaves)
        self._can_tell = bool(self._stops) or roles.keys.terminated is None
        next_obs = roles.role("next_obs")
        self._achieved = next_obs and next_obs + as_path("achieved", Hindsight.achieved)

    def in_write(self, index: int, values: Sequence[Any], lead: tuple[int, ...], mask: Any = None) -> None:
        """For the None at `index` of a step's `values`, which are [*lead, ...]. `mask` is as the user gave it."""
        leaf = self._leaves[index]
        is_a_goal = below(leaf.path, self._achieved)
        if not (is_a_goal or (self._can_tell and leaf.optional)) or 0 in lead:
            return
        is_read = torch.ones((1, 1), dtype=torch.bool, device="cpu")
        for at, when_set in () if is_a_goal else self._stops.items():
            stop = as_tensor(self._leaves[at].in_rows(values[at], lead)).reshape(-1, 1).bool()
            is_read = both(is_read, ~stop if when_set else stop)
        record = self._record_misfit and functools.partial(self._record_misfit, leaf)
        if refused(is_read, mask, record) is not None:
            raise ValueError(f"{leaf.name} is None{_AS_A_GOAL if is_a_goal else _BOOTSTRAPS}")

    def in_update(self, index: int) -> None:
        leaf = self._leaves[index]
        if below(leaf.path, self._achieved):
            raise ValueError(f"{leaf.name} is None{_AS_A_GOAL}")
        if self._can_tell and leaf.optional:
            raise ValueError(
                f"{leaf.name} is None, which only a terminated row may have, and update does not look at the flags. "
                "For such rows, write zeros yourself"
            )
