"""Finds wrappers of a SAME_STEP env that change observations in a `step` of their own, but not the final ones."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from torch import Tensor

from gpureplay_kernels.contract import NUMPY_DTYPES

from ._envs import unchanged_final_obs
from ._recorder import final_obs


class FinalObsCheck:
    """Compares what the wrappers return with what the env inside them did, until that settles the matter.

    They are at fault if they changed the running envs' observations at every step, and then pass on the very arrays of
    a final observation, with the values that they had. Tensors on a GPU settle it at once, since a look would wait.
    """

    def __init__(self, env: VectorEnv) -> None:
        self._env, self._has_changed = env, False
        self.is_settled = env is env.unwrapped

    def step(self, actions: Any) -> Any:
        with _watched(self._env.unwrapped) as seen:
            result = self._env.step(actions)
        shown, _, terminated, truncated, info = result
        inner, inner_final, final_values = seen or ([], [], [])
        outer, final = _arrays(shown), _arrays(final_obs(info))
        is_readable = all(map(_is_on_host, [*inner, *outer, *final, *final_values, terminated, truncated]))
        if not is_readable or [*map(np.shape, inner)] != [*map(np.shape, outer)]:
            self.is_settled = True
            return result
        running = ~np.logical_or(np.asarray(terminated), np.asarray(truncated)).reshape(-1)
        if running.any() and all(np.shape(array)[:1] == running.shape for array in outer):
            self._has_changed = not _are_equal(inner, outer, running)
            self.is_settled = not self._has_changed
        # Zeros show nothing, since scaling them in place leaves them as they were.
        if self._has_changed and not running.all() and any(np.asarray(array).any() for array in final_values):
            if [*map(id, final)] == [*map(id, inner_final)] and _are_equal(final_values, final, ...):
                raise unchanged_final_obs(f"a wrapper in {self._env}")
            self.is_settled = True
        return result


@contextlib.contextmanager
def _watched(env: Any) -> Iterator[list[list[Any]]]:
    """Gives, of the env's latest step: copies of its observations, the arrays of its final ones, and their copies."""
    seen: list[list[Any]] = []
    step, is_its_own = env.step, "step" in vars(env)

    def watched_step(*arguments: Any, **options: Any) -> Any:
        result = step(*arguments, **options)
        final = _arrays(final_obs(result[-1]))
        seen[:] = [*map(_copied, _arrays(result[0]))], final, [*map(_copied, final)]
        return result

    env.step = watched_step
    try:
        yield seen
    finally:
        if is_its_own:
            env.step = step
        else:
            del env.step


def _arrays(value: Any) -> list[Any]:
    """The leaves of an observation, or of an array with an object for each env."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value.keys(), key=repr)]
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return [array for item in value for array in _arrays(item)]
    return [] if value is None else [value]


def _is_on_host(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_cpu and value.dtype in NUMPY_DTYPES and not value.requires_grad
    return isinstance(value, np.ndarray | np.generic | int | float)


def _copied(value: Any) -> Any:
    return np.asarray(value).copy() if _is_on_host(value) else value


def _are_equal(before: list[Any], after: list[Any], rows: Any) -> bool:
    """A cast is no change, since the final observation gets it when it is stored."""
    pairs = zip(map(np.asarray, before), map(np.asarray, after), strict=True)
    return all(np.array_equal(old[rows].astype(new.dtype), new[rows], equal_nan=True) for old, new in pairs)
