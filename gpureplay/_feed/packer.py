"""Checks and encodes a writer's steps where they are made, so that the learner only has to copy them."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpureplay_kernels.contract import Source
from gpureplay_kernels.warn import Warned

from .._checkpoint.description import Description
from .._inputs.arguments import one_a_row
from .._inputs.arrays import Array, from_tensor
from .._schema import nesting
from .._schema.as_json import encode_nest
from .._schema.leaf import MisfitRecorder
from .._schema.nesting import Step
from .._schema.schema import Schema, count_steps
from .._schema.settings import Settings
from .._schema.stacks import warn_of_stacking_twice
from .._schema.writer import Writer

_BOOL, _FLOAT32 = np.dtype(bool), np.dtype(np.float32)


class Chunk(NamedTuple):
    """Steps that are ready for a ring. Arrays are [steps, *env axis, ...]; those of one step may lack the first."""

    sources: Sequence[Source]
    steps: int
    rows: int  # This excludes those that the mask leaves out, unless the mask is on a GPU.
    mask: Array | None
    priorities: Array | None


class Packer:
    """Steps go through `propose` and `adopt` until `has_schema`, and then through `pack`."""

    def __init__(self, settings: Settings, env_axis: tuple[int, ...], device: torch.device) -> None:
        self._settings, self._env_axis, self._device = settings, env_axis, device
        self._width = math.prod(env_axis)
        self._warned = Warned()
        self.has_schema = False

    def propose(self, step: Step, timed: bool, mask: Any, priorities: Any) -> str:
        """The schema, as JSON, that `step` would fix as a buffer's first write. A bad one raises."""
        settings, lead = self._settings, self._env_axis
        if timed:
            given = nesting.first_leaves(nesting.as_step(step))
            lead = (
                self._steps([(p, value, settings.field(p).batch_dim) for p, value in given], mask, priorities),
                *lead,
            )
        self._priorities(priorities, lead, self.mask(mask, lead))
        schema = settings.first_schema(step, lead, self._device)
        sources = Writer(schema).sources(step, lead, mask)
        warn_of_stacking_twice(settings.layout(schema.leaves), schema.leaves, sources, lead, self._width)
        return json.dumps(encode_nest(schema.nest, schema.leaves))

    def adopt(self, description: Description, record_misfit: MisfitRecorder | None) -> None:
        leaves = self._leaves = description.leaves
        copied = self._settings.role("discount") if description.layout.discount == len(leaves) else None
        self._writer = Writer(Schema(description.nest, leaves, self._device), None, copied, record_misfit)
        self._time_leads = not leaves[0].field.batch_dim
        self.has_schema = True

    def pack(self, step: Step, timed: bool, mask: Any, priorities: Any) -> Chunk:
        """The leaves have a time axis if `timed`. The chunk may share their memory."""
        values, steps, lead = self._writer.values(step), 1, self._env_axis
        if timed:
            first = values[0]
            if type(first) is np.ndarray and first.ndim and self._time_leads:
                steps = len(first)
            else:
                pairs = zip(self._leaves, values, strict=True)
                steps = self._steps([(leaf.path, v, leaf.field.batch_dim) for leaf, v in pairs], mask, priorities)
            lead = (steps, *lead)
        rows, kept = steps * self._width, None
        if mask is not None:
            kept = self.mask(mask, lead)
            rows = rows if isinstance(kept, Tensor) else int(np.count_nonzero(kept))
        if priorities is not None:
            priorities = self._priorities(priorities, lead, kept)
        return Chunk(self._writer.sources(step, lead, mask, values), steps, rows, kept, priorities)

    def _steps(self, leaves: list[Any], mask: Any, priorities: Any) -> int:
        count = count_steps([*leaves, (("mask",), mask, 0), (("priorities",), priorities, 0)], bool(self._env_axis))
        if count is None:
            raise ValueError("extend needs an array with a time axis, and got only numbers; for one step, call add")
        return count

    def mask(self, mask: Any, lead: tuple[int, ...]) -> Any:
        return None if mask is None else self._one_a_row("mask", mask, lead, torch.bool, _BOOL)

    def _priorities(self, given: Any, lead: tuple[int, ...], mask: Any) -> Array | None:
        if given is None:
            return None
        if self._settings.priority is None:
            raise ValueError("priorities needs a buffer made with priority=Prioritized(...)")
        priorities = self._one_a_row("priorities", given, lead, torch.float32, _FLOAT32)
        # The buffer would record a fault, far from the actor that caused it.
        if isinstance(priorities, np.ndarray) and np.count_nonzero(good := np.isfinite(priorities)) < good.size:
            bad = priorities[~good if mask is None else ~good & torch.as_tensor(mask).cpu().numpy()]
            if bad.size:
                raise ValueError(f"priorities must be finite, got {bad[0]}")
        return priorities

    def _one_a_row(self, name: str, given: Any, lead: tuple[int, ...], dtype: torch.dtype, same: Any) -> Array:
        """On the host, unless both `given` and the rows are on a GPU."""
        if type(given) is np.ndarray and given.dtype == same and given.shape == lead:
            return given
        device = self._device if getattr(given, "is_cuda", False) else torch.device("cpu")
        return from_tensor(one_a_row(name, given, lead, dtype, device, self._warned).detach().resolve_neg())
