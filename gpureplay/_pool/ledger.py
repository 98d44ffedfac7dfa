"""Which slots of a pool are taken and how full they are, and every wait for that to change.

The ledger is on the host. A process may be killed between any two stores, so each word is valid alone:
there are no counts or lists to keep in step. The lock covers only the ledger, and never a copy of rows.

Ctrl-C can end any call of a Python function before its first line. So every lock here is written in C and taken by
`with`, which rules out a Condition and a context manager of our own, and what else must be undone is undone twice.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .._errors import nested_call
from .._mailbox import Mailbox
from .processes import LockFile

Ints: TypeAlias = NDArray[np.int64]
Result = TypeVar("Result")

CLOSED, CREATOR, HEADER_WORDS = range(3)
FREE = -1  # as a slot's length
NOBODY = 0  # as a token

# In seconds. Other processes cannot notify, since a killed waiter would hang them, so a shared pool polls.
FIRST_PAUSE, LONGEST_SHARED_PAUSE, LONGEST_PAUSE = 5e-5, 5e-3, 1.0
LOCK_GRACE = 1.0  # a short timeout is about free slots, and must not expire while another process has its turn
STALL_LIMIT = 120.0  # for a process that is stopped inside a call. A first call also compiles.
ABANDONED_LIMIT = 10.0
_INSTEAD = "A handler may call close and lengths; for anything else let it set a flag that your loop acts on"


def words_needed(num_slots: int) -> int:
    return HEADER_WORDS + 3 * num_slots


def _inside(lock: "threading.RLock") -> bool:
    """Whether this thread holds `lock`. Condition asks the same way."""
    return bool(lock._is_owned())  # type: ignore[attr-defined]  # noqa: SLF001


def _refuse_inside(lock: "threading.RLock") -> None:
    if _inside(lock):
        raise nested_call("pool", _INSTEAD)


def _then(work: Callable[[], Result], undo: Callable[[], object]) -> Result:
    """As try and finally, but `undo` runs to its end even if Ctrl-C lands in it. It must be safe to repeat."""
    try:
        result = work()
        undo()
    except BaseException:
        try:
            undo()
        finally:
            undo()
        raise
    return result


class Ledger:
    def __init__(self, words: Tensor, lock: LockFile | None) -> None:
        """`words` is int64 on the host. `lock` is None unless processes share them."""
        self.words, self.lock = words, lock
        self._header = words.numpy()[:HEADER_WORDS]
        # For each slot: its rows or FREE, the last process to acquire or write it, and the one copying it now.
        self._lengths, self._holders, self._copiers = words.numpy()[HEADER_WORDS:].reshape(3, -1)
        self._make_locks()
        self._inherited = False

    def _make_locks(self) -> None:
        self._turn = threading.RLock()
        self._copying = threading.RLock()  # a table serves one call at a time
        self._sleepers: set[Mailbox[None]] = set()

    def initialize(self) -> None:
        self._header[CLOSED], self._header[CREATOR] = False, self._token
        self._lengths[:], self._holders[:], self._copiers[:] = FREE, NOBODY, NOBODY

    def after_fork(self) -> None:
        """The threads that may have held the locks are not in the child."""
        self._make_locks()
        self._inherited = self.lock is None

    @property
    def _token(self) -> int:
        return self.lock.token if self.lock else 1

    def _is_running(self, token: int) -> bool:
        return self.lock is None or self.lock.is_running(token)

    def require_open(self) -> None:
        if self._header[CLOSED]:
            raise RuntimeError("the pool is closed")

    def close(self) -> None:
        self._header[CLOSED] = True  # without the lock, which a stopped process may have
        self._wake_sleepers()

    def _wake_sleepers(self) -> None:
        for alarm in self._sleepers.copy():
            alarm.put(None)

    def _attempt(self, attempt: Callable[[], Result | None]) -> tuple[bool, Result | None]:
        """Whether the lock was had, and if so the result of `attempt`."""
        lock = self.lock
        _refuse_inside(self._turn)
        with self._turn:
            if lock is None:
                return True, attempt()
            return _then(lambda: (True, attempt()) if lock.try_lock() else (False, None), lock.unlock)

    def _retry(self, attempt: Callable[[], Result | None], give_up: Callable[[float, bool], float]) -> Result:
        """The first result of `attempt`, which runs under the lock.

        After each failure, `give_up(seconds waited, whether the lock was had)` raises or limits the pause.
        """
        if self._inherited:
            raise RuntimeError("this pool is a forked copy that no other process sees; make it with shared=True")
        start = time.monotonic()
        if (result := self._attempt(attempt)[1]) is not None:
            return result
        alarm: Mailbox[None] = Mailbox()

        def wait() -> Result:
            self._sleepers.add(alarm)  # before the next look, so that no change is missed
            pause = FIRST_PAUSE if self.lock else LONGEST_PAUSE
            while True:
                locked, result = self._attempt(attempt)
                if result is not None:
                    return result
                seconds = min(pause, give_up(time.monotonic() - start, locked))
                alarm.take(time.monotonic() + seconds)
                if self.lock:
                    pause = min(2 * pause, LONGEST_SHARED_PAUSE)

        return _then(wait, lambda: self._sleepers.discard(alarm))

    def _locked(self, attempt: Callable[[], Result | None]) -> Result:
        """For attempts that only another process's call in progress can hold up."""

        def give_up(waited: float, _: bool) -> float:
            if waited > LOCK_GRACE:
                self.require_open()
            if waited > STALL_LIMIT:
                raise TimeoutError(f"another process has been inside a call on the pool for {STALL_LIMIT:g} s")
            return math.inf

        return self._retry(attempt, give_up)

    def acquire(self, count: int, timeout: float | None) -> list[int]:
        limit = math.inf if timeout is None else timeout
        impatient = timeout is None and self.lock is not None and self._header[CREATOR] == self._token
        none_abandoned_at = 0.0
        taken: Ints | None = None

        def attempt() -> list[int] | None:
            nonlocal taken
            self.require_open()
            slots = np.flatnonzero(self._lengths == FREE)[:count]
            if len(slots) < count:
                return None
            self._holders[slots] = self._token  # first, so that a kill leaves no slot with an earlier holder
            self._lengths[slots], taken = 0, slots
            return [*slots.tolist()]

        def give_up(waited: float, locked: bool) -> float:
            nonlocal none_abandoned_at
            if waited < limit:
                _refuse_inside(self._copying)  # no other thread could free a slot meanwhile
            self.require_open()
            if not self._is_running(int(self._header[CREATOR])):
                raise RuntimeError("the process that made the pool has ended or dropped it")
            if impatient and not len(self._abandoned()):
                none_abandoned_at = waited
            if not locked and waited >= max(limit, LOCK_GRACE):
                raise TimeoutError(f"another process had the pool's lock when the wait of {waited:.3g} s ended")
            if locked and (waited >= limit or (impatient and waited - none_abandoned_at > ABANDONED_LIMIT)):
                raise TimeoutError(self._shortage(count, waited))
            return limit - waited if locked else math.inf

        try:
            return self._retry(attempt, give_up)
        except BaseException:
            if taken is not None:  # Ctrl-C came after all, and nobody would know to release them
                self.release(taken)
            raise

    def _shortage(self, count: int, waited: float) -> str:
        message = f"waited {waited:.3g} s to acquire {count} of {len(self._lengths)} slots, and {self.free()} are free"
        if abandoned := len(self._abandoned()):
            message += f"; processes that have ended left {abandoned} taken, which abandoned() lists"
        return message

    def free(self) -> int:
        return int(np.count_nonzero(self._lengths == FREE))

    def _abandoned(self) -> Ints:
        taken = np.flatnonzero(self._lengths != FREE)
        holders = self._holders[taken]
        ended = [token for token in np.unique(holders).tolist() if not self._is_running(token)]
        return taken[np.isin(holders, ended)]

    def abandoned(self) -> Ints:
        return self._locked(self._abandoned)

    def lengths(self, slots: Ints) -> Ints:
        def attempt() -> Ints:
            lengths: Ints = np.maximum(self._lengths[slots], 0)
            return lengths

        # A signal handler's call may be inside one that has the lock.
        return attempt() if _inside(self._turn) else self._locked(attempt)

    def with_claim(self, slots: Ints, work: Callable[[Ints], Result]) -> Result:
        """Calls `work` with the lengths of distinct, taken slots. Until it ends, nobody else changes or copies them."""
        token = self._token

        def attempt() -> Ints | None:
            copiers = self._copiers[slots]
            if np.count_nonzero(copiers) and any(map(self._is_running, set(copiers.tolist()) - {NOBODY, token})):
                return None
            lengths: Ints = self._lengths[slots]
            if np.count_nonzero(free := lengths == FREE):
                raise ValueError(f"slot {slots[free][0]} is free: it was never acquired, or has been released")
            self._copiers[slots] = token
            return lengths

        def let_go() -> None:
            """Nobody else overwrites the token of a running process, so this needs no lock."""
            self._copiers[slots[self._copiers[slots] == token]] = NOBODY

        _refuse_inside(self._turn)  # a thread that is copying needs it to finish
        _refuse_inside(self._copying)
        with self._copying:
            return _then(lambda: work(self._locked(attempt)), let_go)

    def grow(self, slots: Ints) -> None:
        """Count one more row in each claimed slot."""

        def attempt() -> Ints:
            self._holders[slots] = self._token
            self._lengths[slots] += 1
            return slots

        self._locked(attempt)

    def release(self, slots: Ints) -> None:
        """Free claimed slots."""

        def attempt() -> Ints:
            self._wake_sleepers()  # first, so that Ctrl-C cannot skip it; they look once this has the lock no more
            self._lengths[slots] = FREE
            return slots

        self._locked(attempt)
