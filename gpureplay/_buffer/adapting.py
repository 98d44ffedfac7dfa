"""What the adapters share."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpureplay_kernels.layout import INT_OF_SIZE
from gpureplay_kernels.warn import warn

from .._batch import Batch
from .._inputs.arrays import as_array
from .._options import Keys, Path
from .._schema.nesting import Step
from .core import Core
from .handle import Handle

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class AdapterHandle(Handle):
    @property
    def keys(self) -> Keys:
        return self._buffer._settings.keys

    def is_framed(self, path: Path) -> bool:
        return self._buffer._settings.framed(path) is not None

    def rewrite_flags(self, ids: Tensor, flags: Step) -> None:
        """As `update`, which refuses flags: the rows show these from now on, but episodes end where they did."""
        with self.lock, self._buffer._changing():
            ring, writer = self._buffer._ring, self._buffer._step_writer
            assert ring is not None and writer is not None
            sources = writer.some_sources(writer.some_values(flags), (len(ids),))
            ring.enter()
            ring.overwrite(ids, sources, range(1))


class WarnsOnce:
    _warned: frozenset[str] = frozenset()

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned |= {topic}
            warn(message)

    def _cast(self, name: str, value: Any, dtype: Any) -> NDArray[Any]:
        """`np.asarray(value, dtype)`, with a warning if that loses more than precision."""
        if type(value) is np.ndarray:
            given = value
        else:
            if np.ma.is_masked(value):
                self._warn_once(name, f"{name} is a masked array, and its mask is not stored: pass array.filled(...)")
            given = np.asarray(value)
        if given.dtype == dtype:
            return given
        if given.dtype == _FLOAT64 and dtype == _FLOAT32 and np.vdot(given, given) < 1e76:  # the usual cast, in range
            return given.astype(dtype)
        if given.dtype.kind not in "fiu" or np.can_cast(given.dtype, dtype):
            return given.astype(dtype)
        with np.errstate(all="ignore"):
            array = given.astype(dtype)
        if array.dtype.kind == "b":
            if np.count_nonzero(given != given):
                self._warn_once(name, f"{name} holds NaN, which counts as true: pass False where nothing has ended")
            return array
        spoiled = np.isinf(array) if array.dtype.kind == "f" else array != given
        if np.count_nonzero(spoiled) and (spoiled := spoiled & (array != given)).any():
            self._warn_once(
                name,
                f"{name} holds {given[spoiled][0]}, which its space's dtype {array.dtype} stores as "
                f"{array[spoiled][0]}: scale the values, or give the space a dtype that holds them",
            )
        return array


def differ(left: Tensor, right: Tensor, axes: int) -> Tensor:
    """bool, shaped like the first `axes` axes. It compares bits, so that a NaN equals its copy."""
    if left.dtype != right.dtype:  # one may be the other, rounded
        floats = left.is_floating_point() and right.is_floating_point()
        narrower = min(left.dtype, right.dtype, key=lambda dtype: dtype.itemsize)
        dtype = narrower if floats else torch.promote_types(left.dtype, right.dtype)
        left, right = left.to(dtype), right.to(dtype)
    left, right = _bits(left), _bits(right.to(left.device))
    if left.is_cpu:  # NumPy is several times quicker at this
        changed = as_array("an entry", left) != as_array("an entry", right)
        return torch.from_numpy(np.asarray(changed).any(tuple(range(axes, left.ndim))))
    unequal = left != right
    return unequal.flatten(axes).any(axes) if unequal.ndim > axes else unequal


def _bits(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.resolve_neg().view(INT_OF_SIZE[tensor.itemsize]) if tensor.is_floating_point() else tensor


def covered_ids(buffer: Core, batch: Batch, n_step: int) -> Tensor:
    """int64 [B, at most n_step]: the rows that each n-step row covers, then -1, which `get` reads as zeros."""
    envs = buffer.num_envs or 1
    ahead = torch.arange(min(n_step, buffer.capacity // envs), device=buffer.device)
    return (batch.ids[:, None] + ahead * envs).where(ahead < batch.steps[:, None], -1)


def discounted_sum(rewards: Tensor, ids: Tensor, gamma: float) -> Tensor:
    """[B, ...], from the rewards [B * n, ...] of the `covered_ids` [B, n]."""
    rewards = rewards.view(ids.shape + rewards.shape[1:]).movedim((0, 1), (-2, -1)).where(ids >= 0, 0)
    dtype = torch.promote_types(rewards.dtype, torch.float32)
    factors = gamma ** torch.arange(ids.shape[1], dtype=dtype, device=ids.device)
    total: Tensor = (rewards * factors).sum(-1).movedim(-1, 0).contiguous()
    return total.to(rewards.dtype) if rewards.is_floating_point() else total
