"""The state behind a buffer, and the one way in which the rest of the package reaches it."""

from typing import Any

from .guard import inspecting, locked
from .plans import ReadInto, ReadPlan
from .store import Store

__all__ = ["ReadInto", "ReadPlan", "Store", "inspecting", "locked", "store_of"]


def store_of(buffer: Any) -> Store:
    """Of a `ReplayBuffer` or a `SequenceBuffer`. Nothing else outside those classes touches a private member of one."""
    store: Store = buffer._store  # noqa: SLF001
    return store
