"""Ids of any shape."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._memory import MOST_BATCH_ROWS
from .arguments import id_vector, one_a_row
from .arrays import LISTS, as_array, is_plain

MOST_BATCH_AXES = 8


def _check_size(name: str, ids: Any, most: int) -> None:
    """It goes by the shape alone, since a view, a range or a repeated list takes no memory until it is converted."""
    shape: list[int] = []
    while isinstance(ids, (*LISTS, tuple)) and len(shape) <= MOST_BATCH_AXES:
        shape.append(len(ids[: most + 1] if isinstance(ids, range) else ids))
        ids = ids[0] if ids else None
    shape += () if getattr(ids, "is_nested", False) else getattr(ids, "shape", ())
    if len(shape) > MOST_BATCH_AXES:
        raise ValueError(f"{name} must have at most {MOST_BATCH_AXES} axes, got more; flatten them")
    if math.prod(shape) > most:
        raise ValueError(f"{name} must be at most {most:,} ids, got more; pass them in parts")


def shaped_ids(name: str, ids: Any, device: torch.device, rows_each: int = 1) -> tuple[Tensor, tuple[int, ...]]:
    """The ids as int64 [N] on the device, and the batch axes that they stand for. One id stands for [1]."""
    if type(ids) is not Tensor or (axes := ids.ndim) > MOST_BATCH_AXES or ids.numel() * rows_each > MOST_BATCH_ROWS:
        _check_size(name, ids, MOST_BATCH_ROWS // rows_each)
    elif axes == 1:
        return id_vector(name, ids, device), (ids.numel(),)
    if not isinstance(ids, Tensor | int | range | np.ndarray):
        ids = as_array(name, list(ids) if isinstance(ids, tuple) else ids)
    if getattr(ids, "ndim", 1) < 2 or getattr(ids, "is_nested", False):
        vector = id_vector(name, ids, device)
        return vector, (vector.numel(),)
    if not (isinstance(ids, np.ndarray) or (type(ids) is Tensor and is_plain(ids))):
        ids = as_array(name, ids)
    return id_vector(name, ids.reshape(-1), device), tuple(ids.shape)


def ids_and_priorities(ids: Any, priorities: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """int64 [N] and float32 [N] on the device. Ids [N, 1] also take the priorities of ids [N]."""
    if type(ids) is Tensor and ids.ndim == 1 and (count := ids.numel()) <= MOST_BATCH_ROWS:
        ids = id_vector("ids", ids, device)
        return ids, one_a_row("priorities", priorities, (count,), torch.float32, device)
    ids, axes = shaped_ids("ids", ids, device)
    if axes[1:] == (1,) and getattr(priorities, "ndim", 0) != 3:
        axes = axes[:1]
    return ids, one_a_row("priorities", priorities, axes, torch.float32, device).view(ids.numel())


def ids_of_newest(next_ids: Any, steps: int, mask: Any, envs: int) -> Tensor:
    """int64 [steps, len(next_ids)] on the host: the ids of the latest write, from those of its envs' next rows."""
    shape = steps, len(next_ids)
    kept = np.ones(shape, bool) if mask is None else torch.as_tensor(mask).cpu().numpy().reshape(shape)
    from_here_on = kept[::-1].cumsum(0)[::-1]
    return torch.from_numpy(np.where(kept, np.asarray(next_ids) - from_here_on * envs, -1))
