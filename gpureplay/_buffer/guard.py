"""Keeps a call out of another on the same thread, where a signal handler or a finalizer would put it.

`_lock` cannot: it lets its owner in again, so that a wrapper can make several calls one step. Each public call
therefore also holds what one of the methods here returns, as in `with self._lock, self._changing():`. That is a
lock written in C, whose `with` Ctrl-C cannot cut short.

A lock would be a sixth of the time of a small add, read or update of priorities. Those set `_in_quick_call`
instead, and clear it both at the end of a `try` and in its `except`, since Ctrl-C under a debugger could skip a
`finally`.
"""

import threading
import weakref
from contextlib import AbstractContextManager, nullcontext

from gpureplay_kernels.warn import Warned, warn

from .._errors import nested_call
from .copies import LOST_WRITE, Origin
from .locks import fork_safe_lock
from .snapshot import Snapshot

INSTEAD = "A handler may call save, state_dict and len; for anything else let it set a flag that your loop acts on"


class Guarded:
    __slots__ = (
        "_call_guard",
        "_copy_origin",
        "_given_warnings",
        "_in_quick_call",
        "_lock",
        "_open_snapshots",
        "_restore_guard",
    )

    def __init__(self) -> None:
        self._lock = fork_safe_lock()
        self._call_guard = threading.Lock()
        self._in_quick_call = False  # stands in for `_call_guard`
        self._restore_guard = threading.Lock()  # held while a state is copied in, when there is none to save
        self._open_snapshots: set[weakref.ref[Snapshot]] = set()  # those that still read the ring
        self._copy_origin = Origin()
        self._given_warnings = Warned()

    def _alone(self) -> AbstractContextManager[object]:
        """For a call that runs kernels, which share scratch memory and arguments."""
        if self._in_quick_call or self._call_guard.locked():
            raise nested_call("buffer", INSTEAD)
        return self._call_guard

    def _changing(self) -> AbstractContextManager[object]:
        """For a call that changes rows, priorities or episodes."""
        if self._in_quick_call or self._call_guard.locked():
            raise nested_call("buffer", INSTEAD)
        if self._copy_origin.inherited:
            self._copy_origin.inherited = False
            warn(LOST_WRITE)
        if self._open_snapshots:
            self._detach_snapshots()
        return self._call_guard

    def _looking(self) -> AbstractContextManager[bool]:
        """For a call that only copies the state out, and so may be inside another. It gives whether it is not."""
        return nullcontext(False) if self._in_quick_call or self._call_guard.locked() else self._call_guard

    def _detach_snapshots(self) -> None:
        for reference in self._open_snapshots.copy():
            if (snapshot := reference()) is not None:
                snapshot.detach()
            self._open_snapshots.discard(reference)
