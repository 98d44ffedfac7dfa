"""Finds stacks of frames that are not oldest first on the leading axis, or that would be stacked twice."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpureplay_kernels.contract import Source
from gpureplay_kernels.layout import NEXT_FRAMES, OBS_FRAMES, Layout
from gpureplay_kernels.warn import warn

from .._inputs.arrays import as_array, on_host
from .leaf import Leaf

_ROWS = 16  # of the first write that are compared
_LEAST_HEIGHT = 32  # of an image; a leading axis that long is seldom frames times channels
_LEAST_OVERLAP = 3  # elements, since fewer can match by chance


def likely_axis(shape: tuple[int, ...], stack: int) -> int | None:
    """From an image's shape alone: the axis, other than the first, that holds `stack` grey or colour frames."""
    if len(shape) < 3 or shape[0] == stack:
        return None
    last = len(shape) - 1
    if shape[0] == shape[1] != shape[last] or shape[0] > 4 * stack:
        sizes = [(last, stack), (last, 3 * stack), *((axis, stack) for axis in range(1, last))]
        return next((axis for axis, size in sizes if shape[axis] == size), None)
    return None


def move_axis(axis: int, shape: tuple[int, ...]) -> str:
    """Advice that holds with or without time and env axes."""
    return f"move that axis to the front of each obs and next_obs: np.moveaxis(x, {axis - len(shape)}, {-len(shape)})"


def warn_of_misplaced_stacks(
    layout: Layout, leaves: Sequence[Leaf], sources: Sequence[Source], lead: tuple[int, ...], envs: int
) -> None:
    """For a first write, to `envs` envs. Host values show how frames move; of others there is only the shape."""
    frames = layout.frames
    if frames is None or frames.stack == 1:
        return
    successors = {column.frames_of: index for index, column in enumerate(layout.columns) if column.lane == NEXT_FRAMES}
    for index, leaf in enumerate(leaves):
        if layout.columns[index].lane != OBS_FRAMES or 0 in (*leaf.shape, *lead):
            continue
        before = _first_rows(leaf, sources[index], _ROWS + envs)
        if index in successors:
            after = _first_rows(leaf, sources[successors[index]], _ROWS + envs)
        else:
            after = None if before is None else before[envs:]
        pairs = [] if before is None or after is None else list(zip(before, after, strict=False))[:_ROWS]
        pairs = [pair for pair in pairs if not np.array_equal(*pair)]
        if not frames.stacked:
            if leaf.shape[:1] == (frames.stack,) and _mostly_slide(pairs, leaf.shape, 0, frames.stack):
                warn(
                    f"{leaf.name}, of shape {leaf.shape}, is a stack of frames already, and Frames(stacked=False) "
                    "stacks it again; pass stacked=True"
                )
                return
        elif problem := _problem(pairs, leaf.shape, frames.stack):
            warn(
                f"{leaf.name}, of shape {leaf.shape}, {problem}. As it is, Frames({frames.stack}) stores every stack "
                f"whole, and the buffer holds about 1/{frames.stack} of its capacity"
            )
            return


def _first_rows(leaf: Leaf, source: Source, count: int) -> NDArray[Any] | None:
    array = as_array(leaf.name, source)
    while array.ndim > len(leaf.shape) + 1:  # a few steps of all envs
        array = array[:count].reshape(-1, *array.shape[2:])
    return on_host(array[None] if array.ndim == len(leaf.shape) else array[:count])


def _problem(pairs: list[tuple[Any, Any]], shape: tuple[int, ...], stack: int) -> str | None:
    """`pairs` are stacks, each with the different one that followed it."""
    if any(_slides(before, after, 0, stack) for before, after in pairs):
        return None

    def mostly(axis: int, backwards: bool) -> bool:
        return _mostly_slide(pairs, shape, axis, stack, backwards)

    likely = likely_axis(shape, stack)
    others = sorted(range(1, len(shape)), key=lambda axis: (axis != likely, -axis))
    for axis in others:
        if mostly(axis, backwards=False):
            return f"stacks its frames on {_named(axis, shape)}; {move_axis(axis, shape)}"
    if mostly(0, backwards=True):
        return "has its newest frame first on axis 0; put the oldest first"
    for axis in others:
        if mostly(axis, backwards=True):
            return (
                f"stacks its frames newest first on {_named(axis, shape)}; reverse them, and {move_axis(axis, shape)}"
            )
    if likely is not None:
        return f"seems to stack its frames on {_named(likely, shape)}; {move_axis(likely, shape)}"
    is_image = shape[1:] == shape[:1] or (len(shape) == 3 and shape[2] in (1, 3))
    if pairs and is_image and shape[0] >= _LEAST_HEIGHT:
        return "seems to be one frame, since nothing moves along its leading axis; pass Frames(..., stacked=False)"
    return None


def _mostly_slide(
    pairs: list[tuple[Any, Any]], shape: tuple[int, ...], axis: int, stack: int, backwards: bool = False
) -> bool:
    if shape[axis] % stack or np.prod(shape) // stack * (stack - 1) < _LEAST_OVERLAP:
        return False
    # A stack whose frames are all alike fits too many explanations.
    telling = [pair for pair in pairs if not _slides(pair[1], pair[1], axis, stack)]
    return 2 * sum(_slides(*(pair[::-1] if backwards else pair), axis, stack) for pair in telling) > len(pairs)


def _named(axis: int, shape: tuple[int, ...]) -> str:
    return f"axis {axis}{', the last axis' * (axis == len(shape) - 1)}, and not on the leading axis"


def _slides(before: NDArray[Any], after: NDArray[Any], axis: int, stack: int) -> bool:
    frame = before.shape[axis] // stack
    return bool(before.swapaxes(0, axis)[frame:].tobytes() == after.swapaxes(0, axis)[:-frame].tobytes())
