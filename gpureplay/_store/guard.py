"""The two decorators under which all code touches a store's ring.

`Store.lock` keeps other threads out, and lets its owner in again, so that a wrapper can make several calls one step.
`Store.in_call` keeps out a second call on the same thread, where a signal handler or a finalizer would put it. Both are
written in C, so Ctrl-C cannot cut their `with` short, as it could that of a generator.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gpureplay_kernels.compat.torch import between_graphs

from .._errors import nested_call

Call = TypeVar("Call", bound=Callable[..., Any])  # Its first argument is a store.


def refusal() -> RuntimeError:
    instead = "A handler may call save, state_dict and len; for anything else let it set a flag that your loop acts on"
    return nested_call("buffer", instead)


def locked(*, write: bool = False, random: bool = False) -> Callable[[Call], Call]:
    """Runs a function alone on its store, with the ring repaired and ordered after the previous call's stream.

    Args:
        write: The function changes rows, priorities or episodes.
        random: The function may use the seed, which a copy in another process must first make its own.
    """

    def decorate(function: Call) -> Call:
        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            store = arguments[0]
            with store.lock:
                if store.in_call.locked():
                    raise refusal()
                if write and (store.snapshots or store.fork.inherited_from):
                    store.before_change()
                with store.in_call:
                    if (ring := store.ring) is not None:
                        ring.enter()
                    if random and store.fork.lineage is not None:
                        store.take_own_seed()
                    try:
                        return function(*arguments)
                    finally:
                        if store.prefetchers and store.ring is not None:
                            store.ring.table.streams.mark_end()

        return cast(Call, between_graphs(call))

    return decorate


def inspecting(function: Call) -> Call:
    """As `locked`, for a function that only copies the state out, and so may run inside another call."""
    alone = locked()(function)

    @functools.wraps(function)
    def call(store: Any, *arguments: Any) -> Any:
        with store.lock:
            if not store.in_call.locked():
                return alone(store, *arguments)
            if store.ring is not None:  # What `enter` would repair is the other call's work in progress.
                store.ring.finish_resize()
                store.ring.table.streams.follow()
            return function(store, *arguments)

    return cast(Call, between_graphs(call))
