"""Copies and merges the values of Gymnasium spaces, leaving tensors on their device."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from .._adapting import checked_cast, differ
from .._inputs.arrays import Array, as_array, as_tensor, dtype_of, to_device
from .._schema.losses import NAN_FLAG, require_fit

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_INSIDE = ". If a wrapper changes observations, put Record inside it"


class Values:
    """The values of one env's space, alone or batched: dicts and tuples around arrays."""

    _unknown = False  # without a space, until the first value has shown the nesting

    def __init__(self, name: str, space: spaces.Space[Any] | None) -> None:
        self._name, self._unknown = name, space is None
        self._dtype: Any = None if space is None else space.dtype
        self._is_tuple = isinstance(space, spaces.Tuple)
        self._parts: dict[Any, Values] | None = None
        if isinstance(space, spaces.Dict | spaces.Tuple):
            items = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
            self._parts = {key: Values(f"{name}[{key!r}]", part) for key, part in items}
        elif space is not None and not isinstance(space, _ARRAYS):
            raise TypeError(
                f"{name} has the space {space}, but a buffer holds arrays of a fixed shape: wrap the env so that "
                "it uses Box, Discrete, MultiDiscrete or MultiBinary, or Dicts and Tuples of those"
            )

    def _nested(self, parts: dict[Any, Any]) -> Any:
        return tuple(parts.values()) if self._is_tuple else parts

    def _take_nesting(self, value: Any) -> None:
        self._unknown, self._is_tuple = False, isinstance(value, tuple)
        if isinstance(value, Mapping | tuple):
            self._parts = {}

    def _copied_parts(self, parts: dict[Any, "Values"], value: Any) -> Any:
        """Entries that the space lacks are stored too."""
        for key in (range(len(value)) if self._is_tuple else value.keys()) if len(value) != len(parts) else ():
            if key not in parts:
                parts[key] = Values(f"{self._name}[{key!r}]", None)
        try:
            entries = [value[key] for key in parts]
        except (KeyError, IndexError):
            raise ValueError(f"{self._name} must have the entries {list(parts)} at every step and reset") from None
        return self._nested({key: part.copy(entry) for (key, part), entry in zip(parts.items(), entries, strict=True)})

    def changes(self, before: Any, after: Any) -> Iterator[Tensor]:
        """For each array of two batches, the envs in which it differs."""
        if self._parts is None:
            yield differ(as_tensor(before), as_tensor(after), axes=1)
        for key, part in (self._parts or {}).items():
            yield from part.changes(before[key], after[key])

    def copy(self, value: Any) -> Any:
        """Envs and callers reuse their arrays. Host data takes the space's dtype, if that is of its kind."""
        if self._unknown:
            self._take_nesting(value)
        if self._parts is not None:
            return self._copied_parts(self._parts, value)
        if not isinstance(value, np.ndarray | Tensor):
            value = as_array(self._name, list(value) if isinstance(value, tuple) else value)
        if isinstance(value, Tensor):
            return value.detach().clone()
        if value.dtype is self._dtype and type(value) is np.ndarray:
            return value.copy()
        converts = self._dtype is not None and np.can_cast(value.dtype, self._dtype, "same_kind")
        array = checked_cast(self._name, value, self._dtype if converts else value.dtype)
        return array.copy() if array.dtype == value.dtype else array

    def merged(self, batch: Any, final: Any, done: Array) -> Any:
        """`batch`, with the rows of `final` where `done`. `final` is batched alike, or holds an object an env."""
        if not (isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)):
            return self.merged_batch(batch, final, done)
        merged = self.copy(batch)
        for env in np.flatnonzero(done.cpu() if isinstance(done, Tensor) else done).tolist():
            if final[env] is None:
                raise ValueError(f"env {env} ended its episode, but its entry in info['final_obs'] is None")
            self.set_row(merged, env, final[env])
        return merged

    def merged_batch(self, batch: Any, final: Any, done: Array) -> Any:
        if self._parts is not None:
            if not self._is_tuple and not (hasattr(final, "keys") and self._parts.keys() <= set(final.keys())):
                raise ValueError(f"info['final_obs'] must have the keys of {self._name}, {list(self._parts)}{_INSIDE}")
            return self._nested({key: p.merged_batch(batch[key], final[key], done) for key, p in self._parts.items()})
        if isinstance(final, Mapping):
            raise ValueError(f"info['final_obs'] must have one array for {self._name}, got a dict{_INSIDE}")
        final = beside(batch, final)
        if final.shape != batch.shape:
            raise ValueError(
                f"info['final_obs'] must have a row for every env, like {self._name}: "
                f"expected shape {tuple(batch.shape)}, got {tuple(final.shape)}{_INSIDE}"
            )
        rows: Any = beside(batch, done).reshape(-1, *[1] * (batch.ndim - 1))
        if isinstance(batch, Tensor):
            return torch.where(rows, final.to(batch.dtype), batch)
        return np.where(
            rows, self.copy(np.where(rows, final, np.zeros((), final.dtype))), batch
        )  # Other rows may be junk.

    def set_row(self, batch: Any, env: int, value: Any) -> None:
        if self._parts is None:
            row = beside(batch, self.copy(value))
            if math.prod(row.shape) != math.prod(batch.shape[1:]):  # which an assignment might broadcast
                raise ValueError(
                    f"info['final_obs'] must have rows like those of {self._name}: "
                    f"expected shape {tuple(batch.shape[1:])}, got {tuple(row.shape)}{_INSIDE}"
                )
            batch[env] = row
        else:
            for key, part in self._parts.items():
                part.set_row(batch[key], env, value[key])


def beside(array: Array, value: Any) -> Any:
    """`value` as a tensor on the device of `array`, or in NumPy if `array` is."""
    if not isinstance(array, Tensor):
        return np.asarray(value.cpu() if isinstance(value, Tensor) else value)
    if isinstance(value, Tensor):
        return value.to(array.device)
    value = as_array("a value from the env", value)
    return to_device(value, dtype_of(value), array.device)


def flags(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    """A bool copy of `value`, with one flag for each env. NaN is refused on the host."""
    if isinstance(value, np.ndarray | Tensor):
        array = value
    elif isinstance(value, dict):
        raise TypeError(f"{name} must be one flag for each env, got a dict{_joint_flag(name)}")
    else:
        array = as_array(name, list(value) if isinstance(value, tuple) else value)
    if array.shape != shape:
        if tuple(array.shape) != (*shape, 1):
            advice = _joint_flag(name) if array.shape[: len(shape)] == shape else ""
            raise ValueError(f"{name} must have shape {shape}, one flag for each env, got {tuple(array.shape)}{advice}")
        array = array.reshape(shape)
    if not isinstance(array, Tensor) or array.is_cpu:
        on_host = as_array(name, array)
        if dtype_of(on_host).is_floating_point:
            require_fit(name, on_host, (NAN_FLAG,), 1)
    return array != 0 if isinstance(array, Tensor) else np.array(array, bool)


def _joint_flag(name: str) -> str:
    if name == "reset_mask":
        return ""
    return (
        ". For several agents, wrap the env so that it returns joint flags: terminated once every agent has, and "
        "truncated if the episode ends otherwise. Put each agent's own flag in the observation"
    )
