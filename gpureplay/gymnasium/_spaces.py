"""Copies and merges the values of Gymnasium spaces, leaving tensors on their device."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from .._inputs.arrays import Array, as_array, dtype_of, to_device

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Values:
    """The values of one env's space, alone or batched: dicts and tuples around arrays."""

    def __init__(self, name: str, space: spaces.Space[Any]) -> None:
        self._name = name
        self._dtype: Any = space.dtype
        self._is_tuple = isinstance(space, spaces.Tuple)
        self._parts: dict[Any, Values] | None = None
        if isinstance(space, spaces.Dict | spaces.Tuple):
            items = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
            self._parts = {key: Values(f"{name}[{key!r}]", part) for key, part in items}
        elif not isinstance(space, _ARRAYS):
            raise TypeError(
                f"{name} has the space {space}, but a buffer holds arrays of a fixed shape: wrap the env so that "
                "it uses Box, Discrete, MultiDiscrete or MultiBinary, or Dicts and Tuples of those"
            )

    def _nested(self, parts: dict[Any, Any]) -> Any:
        return tuple(parts.values()) if self._is_tuple else parts

    def copy(self, value: Any) -> Any:
        """Envs and callers reuse their arrays. Host data takes the space's dtype, if that is of its kind."""
        if self._parts is not None:
            return self._nested({key: part.copy(value[key]) for key, part in self._parts.items()})
        if not isinstance(value, np.ndarray | Tensor):
            value = as_array(self._name, list(value) if isinstance(value, tuple) else value)
        if isinstance(value, Tensor):
            return value.detach().clone()
        if value.dtype is self._dtype:
            return value.copy()
        return value.astype(self._dtype if np.can_cast(value.dtype, self._dtype, "same_kind") else value.dtype)

    def merged(self, batch: Any, final: Any, done: Array) -> Any:
        """`batch`, with the rows of `final` where `done`. `final` is batched alike, or holds an object an env."""
        if not (isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)):
            return self._merged_batch(batch, final, done)
        merged = self.copy(batch)
        for env in np.flatnonzero(done.cpu() if isinstance(done, Tensor) else done).tolist():
            if final[env] is None:
                raise ValueError(f"env {env} ended its episode, but its entry in info['final_obs'] is None")
            self._set_row(merged, env, final[env])
        return merged

    def _merged_batch(self, batch: Any, final: Any, done: Array) -> Any:
        if self._parts is not None:
            return self._nested({key: p._merged_batch(batch[key], final[key], done) for key, p in self._parts.items()})
        final = beside(batch, final)
        if final.shape != batch.shape:
            raise ValueError(
                f"info['final_obs'] must have a row for every env, like {self._name}: "
                f"expected shape {tuple(batch.shape)}, got {tuple(final.shape)}"
            )
        rows: Any = beside(batch, done).reshape(-1, *[1] * (batch.ndim - 1))
        if isinstance(batch, Tensor):
            return torch.where(rows, final.to(batch.dtype), batch)
        return np.where(rows, self.copy(final), batch)

    def _set_row(self, batch: Any, env: int, value: Any) -> None:
        if self._parts is None:
            batch[env] = beside(batch, value)
        else:
            for key, part in self._parts.items():
                part._set_row(batch[key], env, value[key])


def beside(array: Array, value: Any) -> Any:
    """`value` as a tensor on the device of `array`, or in NumPy if `array` is."""
    if not isinstance(array, Tensor):
        return np.asarray(value.cpu() if isinstance(value, Tensor) else value)
    if isinstance(value, Tensor):
        return value.to(array.device)
    value = as_array("a value from the env", value)
    return to_device(value, dtype_of(value), array.device)


def flags(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    """A bool copy of `value`, with one flag for each env."""
    array = value if isinstance(value, np.ndarray | Tensor) else as_array(name, value)
    if array.shape != shape:
        if tuple(array.shape) != (*shape, 1):
            raise ValueError(f"{name} must have shape {shape}, one flag for each env, got {tuple(array.shape)}")
        array = array.reshape(shape)
    return array != 0 if isinstance(array, Tensor) else array.astype(bool)
