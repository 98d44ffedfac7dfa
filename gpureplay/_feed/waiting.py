"""Deadlines, and waits that Ctrl-C cannot leave with a lock taken."""

import contextlib
import functools
import itertools
import math
import operator
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from .._inputs.arguments import real_number

LONGEST_SLEEP = 0.1  # seconds; what nobody announces is noticed within this time
SHORTEST_ANSWER = 2.0  # seconds that another process or thread gets to answer at all, however short the timeout
BUFFER_IS_BUSY = "the call timed out, and did nothing: another thread is in a long call of the buffer, such as save"


def deadline_of(timeout: Any) -> float:
    """On the clock of `time.monotonic`."""
    if timeout is None or (isinstance(timeout, float) and timeout == math.inf):
        return math.inf
    return time.monotonic() + real_number("timeout", timeout, 0)


def with_time_to_answer(deadline: float) -> float:
    return max(deadline, time.monotonic() + SHORTEST_ANSWER)


def next_sleep(deadline: float) -> float:
    """0 once the deadline has passed."""
    return max(0.0, min(deadline - time.monotonic(), LONGEST_SLEEP))


def holding(lock: Any, deadline: float, busy: str = BUFFER_IS_BUSY) -> Any:
    """For a `with` block that holds `lock`, or raises `TimeoutError(busy)` if another thread keeps it for too long."""
    return lock if deadline == math.inf else _TimedLock(lock, deadline - time.monotonic(), busy)


class _TimedLock:
    """Both methods are written in C, as the lock's own are, so Ctrl-C cannot come between taking it and guarding it."""

    __slots__ = ("__enter__", "__exit__")

    def __init__(self, lock: Any, seconds: float, busy: str) -> None:
        acquire = operator.methodcaller("acquire", True, min(max(seconds, SHORTEST_ANSWER), threading.TIMEOUT_MAX))
        self.__enter__ = functools.partial(next, itertools.chain(filter(acquire, [lock]), _timed_out(busy)))
        self.__exit__ = lock.__exit__


def _timed_out(why: str) -> Iterator[None]:
    raise TimeoutError(why)
    yield


class Waiters:
    """As a `threading.Condition`, whose Python code can be interrupted between taking its lock and guarding it."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._wakeups: set[threading.Lock] = set()

    def wait_for(self, ready: Callable[[], object], deadline: float) -> bool:
        """Whether `ready`, which is called with the lock, came true in time. The caller must not hold the lock.

        Raises:
            TimeoutError: Another thread kept the lock.
        """
        while True:
            with holding(self._lock, deadline):
                if ready():
                    return True
                if not (seconds := next_sleep(deadline)):
                    return False
                wakeup = threading.Lock()
                wakeup.acquire()
                self._wakeups.add(wakeup)
            wakeup.acquire(timeout=seconds)
            self._wakeups.discard(wakeup)

    def wait_briefly(self, ready: Callable[[], object], seconds: float) -> None:
        """For a caller that goes on either way, and takes the lock next."""
        with contextlib.suppress(TimeoutError):
            self.wait_for(ready, time.monotonic() + seconds)

    def wake(self) -> None:
        """Needs the lock."""
        for wakeup in self._wakeups.copy():
            self._wakeups.discard(wakeup)
            wakeup.release()
