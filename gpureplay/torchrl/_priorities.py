"""Makes one priority of several."""

import torch
from torch import Tensor


def reduced(priorities: Tensor, size: torch.Size, reduction: str | None = None) -> Tensor:
    """One priority a row, from [*size, ...]: by one of TorchRL's reductions, or else the largest magnitude."""
    if priorities.shape[: len(size)] != size:
        raise ValueError(f"priorities must have shape {tuple(size)}, one for each row, got {tuple(priorities.shape)}")
    if priorities.numel() == size.numel():
        return priorities.reshape(size)
    rows = priorities.detach().reshape(*size, -1)
    result = rows.abs().amax(-1) if reduction is None else getattr(rows, reduction)(-1)
    return result if isinstance(result, Tensor) else result.values
