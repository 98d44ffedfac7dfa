"""As a `queue.SimpleQueue`, whose `get` can miss a short timeout and block for ever on Python 3.10 and 3.11."""

import collections
import contextlib
import threading
import time
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class Mailbox(Generic[_Item]):
    """For one reader. `put` never waits, so a finalizer or a signal handler may call it."""

    def __init__(self) -> None:
        self._items: collections.deque[_Item] = collections.deque()
        self._bell = threading.Lock()  # released when there may be something new

    def put(self, item: _Item) -> None:
        self._items.append(item)
        with contextlib.suppress(RuntimeError):  # it has rung already
            self._bell.release()

    def take(self, deadline: float) -> _Item | None:
        """The oldest item, or None at the deadline of `time.monotonic`."""
        while not self._items:
            if (seconds := deadline - time.monotonic()) <= 0:
                return None
            self._bell.acquire(timeout=min(seconds, threading.TIMEOUT_MAX))
        return self._items.popleft()

    def take_all(self, seconds: float) -> list[_Item]:
        """It waits this long for the first."""
        first = self.take(time.monotonic() + seconds)
        return [] if first is None else [first, *(self._items.popleft() for _ in range(len(self._items)))]
