"""Locks that a fork waits for, so that the child gets no buffer in the middle of another thread's call."""

# Hooks run in reverse order before a fork. These modules' locks must be taken after ours, since a call that
# we wait for may need them.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import operator
import os
import threading
import weakref

from gpureplay_kernels.forks import COMPILER_LOCKS

_locks: "set[weakref.ref[threading.RLock]]" = set()
_held = threading.local()  # .locks are those that this thread took for its fork
_forking = threading.RLock()  # two threads that fork at once take turns
_acquire, _release = operator.methodcaller("acquire"), operator.methodcaller("release")


def fork_safe_lock() -> "threading.RLock":
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def _acquire_all() -> None:
    """`filter` and `map` run in C, so Ctrl-C cannot come between a lock's change and the note of it."""
    held = _held.locks = []
    held.extend(filter(_acquire, [_forking]))
    held.extend(filter(_acquire, [lock for reference in _locks.copy() if (lock := reference()) is not None]))
    held.extend(filter(_acquire, COMPILER_LOCKS))


def _release_all() -> None:
    held = getattr(_held, "locks", [])
    while held:
        any(map(_release, map(list.pop, [held])))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
    # Ctrl-C during the fork itself ends the first hook that runs after it, and Python goes on to the next.
    os.register_at_fork(after_in_parent=_release_all, after_in_child=_release_all)
