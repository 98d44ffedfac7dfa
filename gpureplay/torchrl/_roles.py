"""Gives the buffer the roles that depend on the data, so that it compares and sums all that it can by itself."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from .._options import Keys, Path
from .._schema.columns import uncompared_pair
from .._schema.leaf import Leaf
from .._schema.settings import Settings, below
from ._breaks import IDS
from ._rewards import other_rewards


def settled_keys(settings: Settings, leaves: Sequence[Leaf], n_step: int) -> Keys:
    """The keys of a buffer whose reads depend on episodes, from those in `settings` and from its first write."""
    paths = {leaf.path for leaf in leaves}
    roles: dict[str, Any] = {}
    obs = settings.role("obs") or ("observation",)
    if settings.frames is None and settings.keys.next_obs is None:
        found = [[path for path in paths if below(path, root)] for root in (obs, ("next", *obs))]
        if all(found) and not any(settings.is_summed(path) for path in found[1]):
            pair = dataclasses.replace(settings.keys, obs=obs, next_obs=("next", *obs))
            if not uncompared_pair(dataclasses.replace(settings, keys=pair), leaves):  # Else the adapter compares.
                roles |= {"obs": pair.obs, "next_obs": pair.next_obs}
    ids = [path for path in IDS for leaf in leaves if leaf.path == path and _is_an_id(leaf, paths)]
    if ids and not settings.is_given("episode") and not settings.has_role(ids[0]):
        roles["episode"] = ids[0]
    rewards = other_rewards(settings, leaves) if n_step > 1 else []
    plain = [leaf.path for leaf in leaves if leaf.path in rewards and leaf.dtype is torch.float32 and leaf.verbatim]
    return without_doubts(dataclasses.replace(settings.keys, **roles, sums=[*settings.sums, *plain]))


def without_doubts(keys: Keys) -> Keys:
    """TorchRL's losses discount by gamma alone, and the adapter checks the names of rewards in its own way."""
    return dataclasses.replace(keys, discount=None, sums=keys.sums or [])


def _is_an_id(leaf: Leaf, paths: set[Path]) -> bool:
    """One that also stands in "next" is compared with that."""
    return math.prod(leaf.shape) == 1 and leaf.verbatim and ("next", *leaf.path) not in paths
