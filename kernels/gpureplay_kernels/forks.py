"""Locks that another thread may hold at a fork, and that the child would then wait for for ever."""

import functools
from typing import TYPE_CHECKING, Any

# A backend adds its own as it is imported. A fork takes them after every buffer's lock, as a call that compiles does.
COMPILER_LOCKS: list[Any] = []

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Takes no lock. Before Python 3.12, the standard one has a single lock for all objects of a class."""

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))
