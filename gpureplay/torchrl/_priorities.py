"""Makes one priority of several, and looks up the largest and the least of a buffer."""

import torch
from torch import Tensor

from .._store import Store, locked


def reduced(priorities: Tensor, size: torch.Size, reduction: str | None = None) -> Tensor:
    """One priority a row, from [*size, ...]: by one of TorchRL's reductions, or else the largest magnitude."""
    if priorities.shape[: len(size)] != size:
        raise ValueError(f"priorities must have shape {tuple(size)}, one for each row, got {tuple(priorities.shape)}")
    if priorities.numel() == size.numel():
        return priorities.reshape(size)
    rows = priorities.detach().reshape(*size, -1)
    result = rows.abs().amax(-1) if reduction is None else getattr(rows, reduction)(-1)
    return result if isinstance(result, Tensor) else result.values


@locked()
def float_state(store: Store, word: int) -> Tensor:
    """A 0-d view of a word of `Ring.float_state`, such as LARGEST. It is 1 before the first write."""
    return torch.ones(()) if store.ring is None else store.ring.float_state[word]
