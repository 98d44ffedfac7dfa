"""What the adapters share."""

import dataclasses
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpureplay_kernels.layout import FIRST, INT_OF_SIZE, JUMP

from ._base import Buffer
from ._batch import Batch
from ._checkpoint.state import DictState, State
from ._errors import refusing
from ._inputs.arrays import as_array, to_device
from ._options import Keys, Path
from ._saving import differing_roles, load_state, with_roles_of
from ._schema.leaf import Leaf
from ._store import Store

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_ROLES_FROM_THE_DATA = {"obs", "next_obs", "episode", "sums", "last"}


def compared_paths(store: Store) -> set[Path]:
    """The leaves that the buffer itself compares with the previous row's."""
    if (ring := store.ring) is None:
        return set()
    frames = {column.frames_of for column in ring.layout.columns} - {-1}
    return {store.leaves[index].path for index in (*ring.layout.linked, *frames)}


def set_keys(store: Store, keys: Keys) -> None:
    """Once there are rows, the keys may only settle roles that no field has."""
    store.change_settings(dataclasses.replace(store.settings, keys=keys))


def load_state_dict(store: Store, state_dict: Mapping[str, Any], settle: Callable[[Sequence[Leaf]], None]) -> None:
    """For an adapter that takes some roles from the data. `settle` gets the leaves if the buffer has none yet.

    The state's rows keep their boundaries, since the adapter has compared whatever its buffer did not.
    """
    with refusing("cannot load the state"):
        state: State = DictState(state_dict)
        if store.ring is None:
            settle(state.description.leaves)
        if (differing := differing_roles(store, state.description)) and differing <= _ROLES_FROM_THE_DATA:
            state = with_roles_of(store, state, compares=False)
        load_state(store, state)


def as_breaks(cuts: Tensor, jumps: Tensor, device: torch.device) -> Tensor:
    """The `breaks` of a write, from two bool tensors with an element for each row.

    Args:
        cuts: The rows that come after a break, as from `end_episodes`.
        jumps: The rows that do not start where the one before stopped, by evidence that the buffer lacks.
    """
    return to_device((jumps.to(cuts.device) * (FIRST | JUMP)).masked_fill_(cuts, FIRST), torch.uint8, device)


def checked_cast(name: str, value: Any, dtype: Any) -> NDArray[Any]:
    """`np.asarray(value, dtype)`. It is refused if it would do more than round a float to a narrower one."""
    if type(value) is not np.ndarray and np.ma.is_masked(value):
        raise ValueError(f"{name} is a masked array, and its mask cannot be stored: pass array.filled(...)")
    given = np.asarray(value)
    if given.dtype == dtype:
        return given
    if given.dtype == _FLOAT64 and dtype == _FLOAT32 and np.vdot(given, given) < 1e76:  # the usual cast, in range
        return given.astype(dtype)
    if given.dtype == object:
        given = np.array(given.tolist())
    if given.dtype.kind not in "bfiu":
        raise TypeError(f"{name} must hold real numbers, got {reprlib.repr(value)}")
    is_rounded = given.dtype.kind in "iu" and np.dtype(dtype).kind == "f"  # NumPy calls some of these casts safe.
    if np.can_cast(given.dtype, dtype) and not is_rounded:
        return given.astype(dtype, copy=False)
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
        if is_rounded:
            changed = np.isinf(array) | (array.astype(given.dtype) != given)
        else:
            changed = np.isinf(array) & np.isfinite(given) if array.dtype.kind == "f" else array != given
    if changed.any():
        remedy = "pass 0 or 1" if array.dtype == bool else "scale or round the values, or give the space a wider dtype"
        raise ValueError(
            f"{name} holds {given[changed][0]}, which its dtype {array.dtype} would store as {array[changed][0]}: "
            + remedy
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


def covered_ids(buffer: Buffer, batch: Batch, n_step: int) -> Tensor:
    """int64 [B, at most n_step]: the rows that each n-step row covers, then -1, which `get` reads as zeros."""
    envs = buffer.num_envs or 1
    ahead = torch.arange(min(n_step, buffer.capacity // envs), device=buffer.device)
    return (batch.ids[:, None] + ahead * envs).where(ahead < batch.steps[:, None], -1)


def discounted_sum(rewards: Tensor, ids: Tensor, gamma: float) -> Tensor:
    """[B, ...], from the rewards [B * n, ...] of the `covered_ids` [B, n]."""
    rewards = rewards.view(ids.shape + rewards.shape[1:]).movedim((0, 1), (-2, -1)).where(ids >= 0, 0)
    dtype = torch.promote_types(rewards.dtype, torch.float32)
    factors = gamma ** torch.arange(ids.shape[1], dtype=dtype, device=ids.device)
    rewards = rewards.where(factors != 0, 0)  # A step that does not count may hold NaN.
    total: Tensor = (rewards * factors).sum(-1).movedim(-1, 0).contiguous()
    return total.to(rewards.dtype) if rewards.is_floating_point() else total
