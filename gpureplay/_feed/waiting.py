"""Deadlines, and a wait that Ctrl-C cannot leave with a lock taken."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

from .._inputs.arguments import real_number

LONGEST_SLEEP = 0.1  # seconds; what nobody announces is noticed within this time
SHORTEST_ANSWER = 2.0  # seconds that another process gets to answer at all, however short the timeout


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


class Sleepers:
    """As a `threading.Condition`, whose Python code can be interrupted between taking its lock and guarding it."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._bells: set[threading.Lock] = set()

    def wait_for(self, ready: Callable[[], object], deadline: float) -> bool:
        """Whether `ready`, which is called with the lock, came true in time. The caller must not hold the lock."""
        while True:
            with self._lock:
                if ready():
                    return True
                if not (seconds := next_sleep(deadline)):
                    return False
                bell = threading.Lock()
                bell.acquire()
                self._bells.add(bell)
            bell.acquire(timeout=seconds)
            self._bells.discard(bell)

    def wake(self) -> None:
        """Needs the lock."""
        for bell in self._bells.copy():
            self._bells.discard(bell)
            bell.release()
