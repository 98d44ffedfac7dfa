"""Warns of stacks of frames that `Frames(stacked=False)` would stack again."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpureplay_kernels.contract import Source
from gpureplay_kernels.layout import NEXT_FRAMES, OBS_FRAMES, Layout
from gpureplay_kernels.warn import warn

from .._inputs.arrays import as_array, on_host
from .._schema.leaf import Leaf

_ROWS = 16  # So many rows of the first write are compared.
_LEAST_OVERLAP = 3  # Fewer elements can match by chance.


def warn_of_stacking_twice(
    layout: Layout, leaves: Sequence[Leaf], sources: Sequence[Source], lead: tuple[int, ...], envs: int
) -> None:
    """For a first write, to `envs` envs. Values on the host show a stack by moving along their leading axis."""
    frames = layout.frames
    if frames is None or frames.stacked:
        return
    successors = {column.frames_of: index for index, column in enumerate(layout.columns) if column.lane == NEXT_FRAMES}
    for index, leaf in enumerate(leaves):
        if layout.columns[index].lane != OBS_FRAMES or leaf.shape[:1] != (frames.stack,) or 0 in lead:
            continue
        before = _first_rows(leaf, sources[index], _ROWS + envs)
        after = _first_rows(leaf, sources[successors.get(index, index)], _ROWS + envs)
        if before is None or after is None or before[0, 1:].size < _LEAST_OVERLAP:
            continue
        pairs = [*zip(before, after if index in successors else after[envs:], strict=False)][:_ROWS]
        moved = [pair for pair in pairs if not np.array_equal(*pair)]
        # A stack whose frames are all alike fits too many explanations.
        if 2 * sum(_slides(old, new) and not _slides(new, new) for old, new in moved) > len(moved):
            warn(
                f"{leaf.name}, of shape {leaf.shape}, is a stack of frames already, and Frames(stacked=False) "
                "stacks it again; pass stacked=True"
            )
            return


def _first_rows(leaf: Leaf, source: Source, count: int) -> NDArray[Any] | None:
    array = as_array(leaf.name, source)
    while array.ndim > len(leaf.shape) + 1:  # These are a few steps of all envs.
        array = array[:count].reshape(-1, *array.shape[2:])
    return on_host(array[None] if array.ndim == len(leaf.shape) else array[:count]) if array.ndim else None


def _slides(before: NDArray[Any], after: NDArray[Any]) -> bool:
    return bool(before[1:].tobytes() == after[:-1].tobytes())
