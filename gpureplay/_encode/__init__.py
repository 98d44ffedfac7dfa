"""Checks the arguments of a write, and encodes them as a chunk that a ring takes.

Buffers, feeds, pools and `extend_episodes` all go through it. It changes no row, so a refused step loses nothing.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpureplay_kernels.contract import Ring, Source

from .._inputs.arguments import one_a_row
from .._inputs.arrays import CPU, from_tensor
from .._options import Path
from .._schema import nesting
from .._schema.leaf import Leaf, MisfitRecorder
from .._schema.nesting import Step
from .._schema.schema import Schema, count_steps
from .._schema.settings import Settings
from .leaves import LeafEncoder
from .nones import NoneCheck
from .stacks import refuse_written_stacks

_NUMPY_DTYPES = {torch.bool: np.dtype(bool), torch.float32: np.dtype(np.float32)}


class Chunk(NamedTuple):
    """Encoded steps. Arrays are [steps, *env axis, ...], and those of one step may lack the first axis."""

    sources: Sequence[Source]  # There is one for each of the ring's columns.
    steps: int
    rows: int  # This excludes the rows that the mask leaves out, unless the mask is a tensor.
    mask: Any  # These two are tensors on the buffer's device, NumPy arrays in a feed, or None.
    priorities: Any


def _time_axis(leaves: list[tuple[Path, Any, int]], mask: Any, priorities: Any, has_envs: bool) -> int:
    """Its length. `leaves` are as for `count_steps`."""
    count = count_steps([*leaves, (("mask",), mask, 0), (("priorities",), priorities, 0)], has_envs)
    if count is None:
        raise ValueError("extend needs an array with a time axis, got only numbers; add takes one step")
    return count


def _leave_to_the_write(leaf: Leaf, happened: Tensor) -> None:
    """The `MisfitRecorder` of a buffer that has no fault word yet. Its first write is encoded again once it has one."""


class Encoder:
    """It needs `adopt` before it can `encode`.

    Args:
        for_feed: Masks and priorities stay on the host, where a feed counts rows and queues them.
    """

    leaves: LeafEncoder

    def __init__(self, settings: Settings, device: torch.device, for_feed: bool = False) -> None:
        self._settings, self._device, self._for_feed = settings, device, for_feed
        self.schema: Schema | None = None

    def first_schema(self, step: Step, timed: bool, env_axis: tuple[int, ...], mask: Any, priorities: Any) -> Schema:
        """The schema that this write would fix as a buffer's first. It raises whatever `encode` would."""
        settings, lead = self._settings, env_axis
        if timed:
            given = nesting.first_leaves(nesting.as_step(step))
            named = [(path, value, settings.field(path).batch_dim) for path, value in given]
            lead = (_time_axis(named, mask, priorities, bool(env_axis)), *env_axis)
        self._priorities(priorities, lead, self.mask(mask, lead))
        schema = settings.first_schema(step, lead, self._device)
        layout, values, sources = settings.layout(schema.leaves), LeafEncoder(schema).values(step), []
        later = _leave_to_the_write if self._device.type == "cuda" else None
        for index, (leaf, value) in enumerate(zip(schema.leaves, values, strict=True)):
            if value is None:
                NoneCheck(settings, schema.leaves, later).in_write(index, values, lead, mask)
            # A field of whole numbers waits for a GPU here, since a value that it cannot hold calls for another schema.
            waits = not (leaf.is_flag or leaf.dtype.is_floating_point or leaf.dtype.is_complex)
            sources.append(leaf.convert(value, lead, self._device, 1, mask, None if waits else later))
        refuse_written_stacks(layout, schema.leaves, sources, lead, math.prod(env_axis))
        return schema

    def adopt(self, schema: Schema, ring: Ring | None = None, record_misfit: MisfitRecorder | None = None) -> None:
        """The other arguments are those of `LeafEncoder`."""
        self.leaves = LeafEncoder(schema, ring, self._settings, record_misfit)
        self.schema = schema

    def encode(self, step: Step, timed: bool, env_axis: tuple[int, ...], mask: Any, priorities: Any) -> Chunk:
        """Leaves are [T, *env_axis, ...] if `timed`, and otherwise lack T. The chunk may share their memory."""
        values, steps, lead, kept = None, 1, env_axis, None
        if timed:
            values = self.leaves.values(step)
            steps = self._count_steps(values, mask, priorities, bool(env_axis))
            lead = (steps, *env_axis)
        rows = steps * env_axis[0] if env_axis else steps
        if mask is not None and type(kept := self.mask(mask, lead)) is np.ndarray:
            rows = int(np.count_nonzero(kept))
        if priorities is not None:
            priorities = self._priorities(priorities, lead, kept)
        sources = (
            self.leaves.sources(step, lead, mask)
            if values is None
            else self.leaves.sources_of_steps(values, lead, mask)
        )
        # This skips the constructor, which is written in Python and would be a tenth of the time of a small add.
        return tuple.__new__(Chunk, (sources, steps, rows, kept, priorities))

    def _count_steps(self, values: Sequence[Any], mask: Any, priorities: Any, has_envs: bool) -> int:
        assert self.schema is not None
        first, leaves = values[0], self.schema.leaves
        is_array = type(first) is np.ndarray or (type(first) is Tensor and not first.is_nested)
        if is_array and first.ndim and not leaves[0].field.batch_dim:
            return int(first.shape[0])
        named = [(leaf.path, value, leaf.field.batch_dim) for leaf, value in zip(leaves, values, strict=True)]
        return _time_axis(named, mask, priorities, has_envs)

    def mask(self, mask: Any, lead: tuple[int, ...]) -> Any:
        """As a chunk holds it."""
        return None if mask is None else self._one_a_row("mask", mask, lead, torch.bool)

    def _priorities(self, given: Any, lead: tuple[int, ...], mask: Any) -> Any:
        if given is None:
            return None
        self._settings.require_priorities("priorities")
        priorities = self._one_a_row("priorities", given, lead, torch.float32)
        # In a feed, the buffer would record a fault far from the actor that caused it.
        if type(priorities) is np.ndarray and np.count_nonzero(good := np.isfinite(priorities)) < good.size:
            bad = priorities[~good if mask is None else ~good & torch.as_tensor(mask).cpu().numpy()]
            if bad.size:
                raise ValueError(f"priorities must be finite, got {bad[0]}")
        return priorities

    def _one_a_row(self, name: str, given: Any, lead: tuple[int, ...], dtype: torch.dtype) -> Any:
        if not self._for_feed:
            return one_a_row(name, given, lead, dtype, self._device)
        if type(given) is np.ndarray and given.dtype == _NUMPY_DTYPES[dtype] and given.shape == lead:
            return given
        device = self._device if getattr(given, "is_cuda", False) else CPU
        return from_tensor(one_a_row(name, given, lead, dtype, device).detach().resolve_neg())
