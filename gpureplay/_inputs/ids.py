"""Ids of any shape."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .arguments import id_vector
from .arrays import as_array, is_plain


class Shaped(NamedTuple):
    """Ids that are already checked, with the axes that they stand for, even (N, 1)."""

    ids: Tensor  # int64 [N] on the device
    axes: tuple[int, ...]


def shaped_ids(name: str, ids: Any, device: torch.device) -> tuple[Tensor, tuple[int, ...]]:
    """The ids as int64 [N] on the device, and the batch axes that they stand for. [N, 1] and one id stand for [N]."""
    if type(ids) is Shaped:
        return ids
    if not isinstance(ids, Tensor | int | range | np.ndarray):
        ids = as_array(name, list(ids) if isinstance(ids, tuple) else ids)
    if getattr(ids, "ndim", 1) < 2 or getattr(ids, "is_nested", False) or ids.shape[1:] == (1,):
        vector = id_vector(name, ids, device)
        return vector, (vector.numel(),)
    if not (isinstance(ids, np.ndarray) or (type(ids) is Tensor and is_plain(ids))):
        ids = as_array(name, ids)
    return id_vector(name, ids.reshape(-1), device), tuple(ids.shape)


def ids_of_newest(next_ids: Any, steps: int, mask: Any, envs: int) -> Tensor:
    """int64 [steps, len(next_ids)] on the host: the ids of the latest write, from those of its envs' next rows."""
    shape = steps, len(next_ids)
    kept = np.ones(shape, bool) if mask is None else torch.as_tensor(mask).cpu().numpy().reshape(shape)
    from_here_on = kept[::-1].cumsum(0)[::-1]
    return torch.from_numpy(np.where(kept, np.asarray(next_ids) - from_here_on * envs, -1))
