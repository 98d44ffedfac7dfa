"""Ids of any shape."""

from typing import Any

import torch
from torch import Tensor

from .arguments import id_vector
from .arrays import as_array


def shaped_ids(name: str, ids: Any, device: torch.device) -> tuple[Tensor, tuple[int, ...]]:
    """The ids as int64 [N] on the device, and the batch axes that they stand for. [N, 1] and one id stand for [N]."""
    if not isinstance(ids, Tensor | int | range):
        ids = as_array(name, list(ids) if isinstance(ids, tuple) else ids)
    if getattr(ids, "ndim", 1) < 2 or getattr(ids, "is_nested", False) or ids.shape[1:] == (1,):
        vector = id_vector(name, ids, device)
        return vector, (vector.numel(),)
    flat = (ids if type(ids) is Tensor and ids.layout is torch.strided else as_array(name, ids)).reshape(-1)
    return id_vector(name, flat, device), tuple(ids.shape)
