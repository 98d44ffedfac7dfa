"""Checks a read's `offsets` and `pad`, and applies them to the schema."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from gpureplay_kernels.contract import Offsets
from gpureplay_kernels.contract.offsets import MOST_OFFSET, MOST_OFFSETS
from gpureplay_kernels.layout import NO_WINDOWS, Layout

from .._options import Name, as_path
from .leaf import Leaf
from .names import leaves_below
from .nesting import label

Steps: TypeAlias = int | range | tuple[int, ...]
# Each key as it was given, its steps, and whether it is padded with zeros. It can be hashed.
GivenOffsets: TypeAlias = tuple[tuple[Name, Steps, bool], ...]


def as_offsets(offsets: Any, pad: Any) -> GivenOffsets:
    """Checks the two options as far as can be done without a schema."""
    if not isinstance(pad, str) or pad not in ("edge", "zero"):
        raise ValueError(f'pad must be "edge" or "zero", got {pad!r}')
    if offsets is None:
        return ()
    if type(offsets) is not dict and not isinstance(offsets, Mapping):
        raise TypeError(f"offsets must map fields' names to steps, as in {{'action': range(16)}}, got {offsets!r}")
    return tuple([(key, _as_steps(key, steps), pad == "zero") for key, steps in offsets.items()])


def _as_steps(key: Any, given: Any) -> Steps:
    if type(key) is not str:
        as_path("a key of offsets", key)
    steps = given if type(given) in (int, range, list, tuple) else _on_host(key, given)
    if type(steps) is int:
        return steps
    if isinstance(steps, Sequence) and not isinstance(steps, str | bytes):
        if not steps:
            raise ValueError(f"offsets[{key!r}] is empty: give it at least one step, as in [0], or leave the key out")
        if type(steps) is range:
            return steps
        if {*map(type, steps)} == {int} or {*map(type, steps := [_on_host(key, step) for step in steps])} == {int}:
            return tuple(steps)
    raise TypeError(
        f"offsets[{key!r}] must be a whole number of steps, or a list or range of them, got {given!r}. For times in "
        "seconds, write [round(t * fps) for t in times]"
    )


def _on_host(key: Name, value: Any) -> Any:
    """An array or a NumPy number as Python's own numbers."""
    if isinstance(value, Tensor) and value.device.type != "cpu":
        raise TypeError(f"offsets[{key!r}] is on {value.device}, and reading it would wait: pass its .tolist()")
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def offsets_of_columns(
    given: GivenOffsets, leaves: Sequence[Leaf], copied: Collection[int], layout: Layout
) -> tuple[Offsets, ...]:
    """Where paths nest, the inner one counts. The result is ordered by key, so that the given order changes nothing."""
    paths = {key: as_path("a key of offsets", key) for key, _, _ in given}
    for key, path in paths.items():
        if key != path and path in paths:
            raise ValueError(f"offsets names {label(path)} twice, as {key!r} and as {path!r}: leave one out")
    by_depth = sorted(paths, key=lambda key: len(paths[key]))
    key_of = {index: key for key in by_depth for index in leaves_below("offsets", paths[key], leaves)}
    found = []
    for key, steps, zeros in sorted(given, key=lambda each: repr(each[0])):
        listed = (steps,) if isinstance(steps, int) else tuple(steps[: MOST_OFFSETS + 1])
        _check_range(key, listed, layout)
        columns = tuple(index for index in sorted(copied) if key_of.get(index) == key)
        found.append(Offsets(key, listed, () if isinstance(steps, int) else (len(listed),), zeros, columns))
    return tuple(found)


def _check_range(key: Name, steps: tuple[int, ...], layout: Layout) -> None:
    if len(steps) > MOST_OFFSETS:
        raise ValueError(f"offsets[{key!r}] has more than {MOST_OFFSETS:,} steps: split them among calls of get")
    for step in (min(steps), max(steps)):
        if layout.boundary != NO_WINDOWS and not 0 <= step < layout.length:
            raise ValueError(
                f"offsets[{key!r}] has {step}, which is outside the window: write steps in range({layout.length}), "
                "or read around a row with a ReplayBuffer"
            )
        if abs(step) > MOST_OFFSET:
            raise ValueError(
                f"offsets[{key!r}] has {step}, and steps may be at most {MOST_OFFSET:,} either way: for an episode's "
                "ends, write first, last, _ = buffer.episode_bounds(batch.ids), and get those"
            )
