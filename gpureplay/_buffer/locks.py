"""Locks that a fork waits for, so that the child gets no buffer in the middle of another thread's call."""

# Hooks run in reverse order before a fork. These modules' locks must be taken after ours, since a call that
# we wait for may need them.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
import weakref

_locks: "set[weakref.ref[threading.RLock]]" = set()
_held: "list[threading.RLock]" = []
_forking = threading.RLock()  # two threads that fork at once take turns


def fork_safe_lock() -> "threading.RLock":
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def _acquire_all() -> None:
    _forking.acquire()
    for reference in _locks.copy():
        if (lock := reference()) is not None:
            lock.acquire()
            _held.append(lock)


def _release_all() -> None:
    while _held:
        _held.pop().release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
