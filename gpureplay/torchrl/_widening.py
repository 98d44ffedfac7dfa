"""Gives a buffer's rows further entries, as TorchRL's tensor storages do when a write has new ones."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gpureplay_kernels.layout import LARGEST

from .._options import Path
from .._replay import ReplayBuffer
from .._store import store_of
from ._data import with_entries
from ._priorities import float_state

_BLOCK_BYTES = 2**24


def copy_widened(old: ReplayBuffer, new: ReplayBuffer, ids: range, added: Mapping[Path, Tensor]) -> None:
    """Append the rows `ids`, which are whole steps, with zeros shaped like each of `added`, which is [T, (E,) ...]."""
    envs, is_prioritized = old.num_envs or 1, store_of(old).settings.priority is not None
    block = max(1, _BLOCK_BYTES * old.capacity // old.nbytes // envs) * envs
    for start in range(ids.start, ids.stop, block):
        some = torch.arange(start, min(start + block, ids.stop), device=old.device)
        some = some if old.num_envs is None else some.view(-1, envs)
        zeros = {path: some.new_zeros((len(some), *leaf.shape[1:]), dtype=leaf.dtype) for path, leaf in added.items()}
        priorities = old.priorities(some) if is_prioritized else None
        new.extend(with_entries(old.get(some)._fields, zeros), priorities=priorities)
    if len(ids):
        float_state(store_of(new), LARGEST).copy_(float_state(store_of(old), LARGEST))
    new.reseed((store_of(old).seed + 1) % 2**63)  # Its count of samples starts again.
