"""The rows of a buffer of windows, one by one."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gpureplay_kernels.layout import INSIDE

from .._batch import Batch, assemble
from .._options import Name
from .._schema import nesting
from .core import Core


class SingleRows:
    """Reaches every live row, drawable or not, as a window of one step of a twin that shares the buffer's state.

    Callers hold the buffer's lock. Ids are int64 [N], and leaves [N, ...].
    """

    def __init__(self, buffer: Core) -> None:
        self._buffer = buffer
        self._twin: Any = type(buffer).__new__(type(buffer))
        self._twin._check_roles = lambda read, layout: False  # Single rows do not depend on episodes.
        settings = dataclasses.replace(buffer._settings, boundary=INSIDE, length=1, stride=1)
        Core.__init__(self._twin, settings, buffer.device, buffer.backend, buffer._seed)

    def ids(self) -> Tensor:
        """Ascending. Waits for the device."""
        with self._buffer._alone():
            ring = self._buffer._waited_ring()
            return (
                torch.empty(0, dtype=torch.int64, device=self._buffer.device) if ring is None else ring.live_ids(None)
            )

    def get(self, ids: Tensor, *, fields: Iterable[Name] | None = None, images: Any = None) -> Batch:
        with self._buffer._reading():
            windows: Batch = self._entered().get(ids, fields=fields, images=images)
        leaves: list[Any] = []
        nest, field = nesting.outline(windows, leaves), self._buffer._settings.field
        rows = nesting.fill(nest, [leaf.squeeze(field(path).batch_dim + 1) for path, leaf in leaves])
        return assemble(rows, {name: getattr(windows, name).view(-1) for name in windows._names})

    def update(self, ids: Tensor, values: Mapping[Any, Any]) -> None:
        leaves: list[Any] = []
        nest = nesting.outline(values, leaves)
        with self._buffer._changing():
            self._entered().update(ids, nesting.fill(nest, [leaf.unsqueeze(1) for _, leaf in leaves]))

    def _entered(self) -> Any:
        """The twin never draws, so it has no use for the tree, and must leave repairs to the buffer's own ring."""
        ring, schema, twin = self._buffer._ring, self._buffer._schema, self._twin
        if ring is None or schema is None:
            return twin
        if twin._ring is not None and twin._ring.needs_rebuild:
            ring.needs_rebuild, twin._ring.needs_rebuild = True, False
        ring.enter()
        if twin._ring is None:
            twin._attach_ring(schema, ring.of_single_steps())
        return twin
