"""The rows of a buffer of windows, one by one."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from gpureplay_kernels.layout import INSIDE

from . import _reads
from ._batch import Batch, assemble
from ._options import Name
from ._schema import nesting
from ._schema.selection import Choice, as_choice
from ._store import Store, locked
from ._update import update


class SingleRows:
    """Reaches every live row, drawable or not, as a window of one step of a twin that shares the store's state.

    Ids are int64 [N], and leaves are [N, ...].
    """

    def __init__(self, store: Store) -> None:
        settings = dataclasses.replace(store.settings, boundary=INSIDE, length=1, stride=1)
        self._store, self._twin = store, Store(settings, store.device, store.backend, store.seed)
        self._twin.checks_roles = False  # Single rows do not depend on episodes.

    def ids(self) -> Tensor:
        """They are ascending. It synchronizes."""
        return self._store.live_ids(None, False)

    def get(self, ids: Tensor, *, fields: Iterable[Name] | None = None, images: Any = None) -> Batch:
        windows = _get(self._store, self._twin, ids, as_choice(fields, images))
        leaves: list[Any] = []
        nest, field = nesting.outline(windows, leaves), self._store.settings.field
        rows = nesting.fill(nest, [leaf.squeeze(field(path).batch_dim + 1) for path, leaf in leaves])
        return assemble(rows, {name: getattr(windows, name).view(-1) for name in windows._names})

    def update(self, ids: Tensor, values: Mapping[Any, Any]) -> None:
        leaves: list[Any] = []
        nest = nesting.outline(values, leaves)
        _update(self._store, self._twin, ids, nesting.fill(nest, [leaf.unsqueeze(1) for _, leaf in leaves]))


@locked(random=True)
def _get(store: Store, twin: Store, ids: Tensor, choice: Choice | None) -> Batch:
    return _reads.get(_following(store, twin), ids, choice)


@locked(write=True)
def _update(store: Store, twin: Store, ids: Tensor, values: Mapping[Any, Any]) -> None:
    store.updates += 1
    update(_following(store, twin), ids, (len(ids),), values, 0)


def _following(store: Store, twin: Store) -> Store:
    """The twin never samples, so it has no use for the tree, and must leave repairs to the store's own ring."""
    ring, schema = store.ring, store.schema
    if ring is not None and schema is not None:
        if twin.ring is not None and twin.ring.needs_rebuild:
            ring.needs_rebuild, twin.ring.needs_rebuild = True, False
            ring.enter()
        if twin.ring is None or twin.ring.layout.frames is not ring.layout.frames:  # The frames may have moved.
            twin.plans.clear()
            twin.attach(schema, ring.of_single_steps())
    return twin
