"""A lock between the processes that share a pool, and a test of which of them still run.

Both are POSIX record locks on an empty file, because the kernel drops those when their process ends,
however it ends. A multiprocessing lock or condition stays taken if its holder is killed.
"""

import functools
import os
import secrets
import sys
import tempfile
import weakref
from multiprocessing.util import Finalize

if sys.platform != "win32":
    import fcntl

_MUTEX = 0  # a byte of the file. Each process also locks the byte at its token, for as long as it runs.


class LockFile:
    """One for each pool and process: closing any descriptor of a file drops all the process's locks on it."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.path = path
        self._descriptor = descriptor
        # It does nothing if the lock is not this process's. No line of Python precedes it for Ctrl-C to land in.
        self.unlock = functools.partial(fcntl.lockf, descriptor, fcntl.LOCK_UN, 1, _MUTEX)
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.enrol()

    def enrol(self) -> None:
        """Take a new token. Unlike a process id, it is never reused. A forked child inherits no locks."""
        self.token = 1 + secrets.randbits(62)
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self.token)

    def _try(self, mode: int, byte: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, mode | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):  # POSIX allows either for a lock that is taken
            return False
        return True

    def try_lock(self) -> bool:
        """Excludes other processes, but not this one's other threads."""
        return self._try(fcntl.LOCK_EX, _MUTEX)

    def is_running(self, token: int) -> bool:
        if token == self.token or not self._try(fcntl.LOCK_SH, token):
            return True
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, token)
        return False


# A worker stays enrolled after it drops a pool, since a task queue may hand it the same pool again.
_joined: dict[str, LockFile] = {}
_open: weakref.WeakValueDictionary[str, LockFile] = weakref.WeakValueDictionary()


def create() -> LockFile:
    if sys.platform == "win32":
        raise RuntimeError("shared=True needs POSIX file locks, which Windows does not have")
    descriptor, path = tempfile.mkstemp(prefix="gpureplay-pool-")
    lock = _open[path] = LockFile(path, descriptor)
    # Runs in this process only and, with a negative priority, after its workers have been joined.
    Finalize(lock, _remove, (path,), exitpriority=-1)
    return lock


def _remove(path: str) -> None:
    if os.path.exists(path):  # a long run can outlast the system's cleaning of temporary files
        os.remove(path)


def join(path: str) -> LockFile:
    """Callers serialize this."""
    for gone in [other for other in _joined if not os.path.exists(other)]:
        del _joined[gone]
    lock = _open.get(path)
    if lock is None:
        try:
            descriptor = os.open(path, os.O_RDWR)
        except FileNotFoundError:
            raise RuntimeError(
                f"the pool's lock file {path} is gone: the process that made the pool must keep it while workers use it"
            ) from None
        lock = _open[path] = _joined[path] = LockFile(path, descriptor)
    return lock


def enrol_after_fork() -> None:
    for path, lock in list(_open.items()):
        _joined[path] = lock
        lock.enrol()
