"""Overwrites some fields of live rows or windows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gpureplay_kernels.contract import Read, Ring
from gpureplay_kernels.layout import GET, NO_WINDOWS

from ._inputs.arrays import as_array
from ._schema.leaf import NUMBERS, Leaf
from ._schema.nesting import Step
from ._store import Store, locked


@locked(write=True)
def update(store: Store, ids: Tensor, axes: tuple[int, ...], values: Step, start: int) -> None:
    """`ids` is int64 [N], and stands for the batch `axes`. A window's values are for its steps from `start` on."""
    ring, leaves = store.ring, store.leaves
    if ring is None:
        raise ValueError("update needs fields that exist, and nothing has been written yet")
    given = store.encoder.leaves.some_values(values)
    for index in given:
        leaf = leaves[index]
        cuts_episodes = leaf.is_flag or leaf.path == store.settings.role("episode")
        if cuts_episodes or ring.layout.columns[index].framed:
            reason = "episodes are cut by it" if cuts_episodes else "rows share its frames"
            raise ValueError(f"{leaf.name} cannot be updated, since {reason}")
    steps, lead = range(1), ring.layout.lead(len(ids), time_major=False)
    if ring.layout.boundary != NO_WINDOWS:
        steps = range(start, start + _steps_given(given, leaves, len(ids), ring.layout.length, start))
        lead = (len(ids), len(steps))
    # A value that is skipped may be anything. The host waits to know which those are only if one is in doubt.
    written = functools.cache(lambda device: _written(ring, ids, steps).to(device))
    sources = store.encoder.leaves.some_sources(given, lead, axes, written)
    if given and len(ids) and steps:
        store.updates += 1
        ring.prepare_overwrite(ids, given)
        ring.overwrite(ids, sources, steps)


def _written(ring: Ring, ids: Tensor, steps: range) -> Tensor:
    """bool [N] or [N, steps]: the rows that are live, and the steps of windows that are real. It does not wait."""
    if ring.layout.boundary == NO_WINDOWS:
        return ring.find(ids, False) >= 0
    read = ring.prepare(Read(GET, (len(ids),), columns=()))
    output = read.allocate()
    read.run(output, ids, 0.0, 0.0)
    return output.attribute("mask")[:, steps.start : steps.stop]


def _steps_given(values: dict[int, Any], leaves: Sequence[Leaf], windows: int, length: int, start: int) -> int:
    """The steps of each window, by the size of the first array. If that says nothing, all from `start` on."""
    left = length - start
    for index, value in values.items():
        leaf = leaves[index]
        if value is not None and not isinstance(value, NUMBERS) and (size := windows * math.prod(leaf.shape)):
            steps, rest = divmod(math.prod(as_array(leaf.name, value).shape), size)
            if steps > left and not rest:
                raise ValueError(
                    f"{leaf.name} has {steps} steps a window, but windows of {length} have only {left} from "
                    f"start={start}"
                )
            return left if rest else steps
    return left
