"""Ids of any shape."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpureplay_kernels.warn import Warned

from .arguments import id_vector, one_a_row
from .arrays import as_array, is_plain


def shaped_ids(name: str, ids: Any, device: torch.device) -> tuple[Tensor, tuple[int, ...]]:
    """The ids as int64 [N] on the device, and the batch axes that they stand for. One id stands for [1]."""
    if not isinstance(ids, Tensor | int | range | np.ndarray):
        ids = as_array(name, list(ids) if isinstance(ids, tuple) else ids)
    if getattr(ids, "ndim", 1) < 2 or getattr(ids, "is_nested", False):
        vector = id_vector(name, ids, device)
        return vector, (vector.numel(),)
    if not (isinstance(ids, np.ndarray) or (type(ids) is Tensor and is_plain(ids))):
        ids = as_array(name, ids)
    return id_vector(name, ids.reshape(-1), device), tuple(ids.shape)


def ids_and_priorities(ids: Any, priorities: Any, device: torch.device, warned: Warned) -> tuple[Tensor, Tensor]:
    """int64 [N] and float32 [N] on the device. Ids [N, 1] also take the priorities of ids [N]."""
    if type(ids) is Tensor and ids.ndim == 1:
        ids = id_vector("ids", ids, device)
        return ids, one_a_row("priorities", priorities, (ids.numel(),), torch.float32, device, warned)
    ids, axes = shaped_ids("ids", ids, device)
    if axes[1:] == (1,) and getattr(priorities, "ndim", 0) != 3:
        axes = axes[:1]
    return ids, one_a_row("priorities", priorities, axes, torch.float32, device, warned).view(ids.numel())


def ids_of_newest(next_ids: Any, steps: int, mask: Any, envs: int) -> Tensor:
    """int64 [steps, len(next_ids)] on the host: the ids of the latest write, from those of its envs' next rows."""
    shape = steps, len(next_ids)
    kept = np.ones(shape, bool) if mask is None else torch.as_tensor(mask).cpu().numpy().reshape(shape)
    from_here_on = kept[::-1].cumsum(0)[::-1]
    return torch.from_numpy(np.where(kept, np.asarray(next_ids) - from_here_on * envs, -1))
