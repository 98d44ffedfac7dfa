"""Ctrl-C anywhere in a pool's call leaves no lock taken and no slot claimed."""

import contextlib
import itertools
import random
import signal
import sys

import pytest

from gpureplay import SlotPool
from gpureplay._pool import ledger
from tests.behaviour.test_interrupts import interrupted
from tests.concurrency import run_together

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs file locks, fork and interval timers")


def waits_in_vain(pool):
    with contextlib.suppress(TimeoutError):
        pool.acquire(3, timeout=1e-9)


CALLS = {
    "acquire": lambda pool: pool.acquire(1),
    "wait": waits_in_vain,
    "write": lambda pool: pool.write([0], {"x": [1]}),
    "gather": lambda pool: pool.gather([[0]]),
    "release": lambda pool: pool.release([0]),
    "lengths": lambda pool: pool.lengths([0]),
    "abandoned": lambda pool: pool.abandoned(),
}


def free_all(pool):
    pool.release([slot for slot in range(3) if pool._ledger._lengths[slot] != ledger.FREE])


def assert_unlocked(pool):
    """For another thread, and in the words that other processes read."""
    assert not pool._ledger._copiers.any()
    run_together(lambda: (free_all(pool), pool.release(pool.acquire(3, timeout=0))))


def watch_the_file_lock(pool):
    """A list that is empty while this process does not have it."""
    lock, held = pool._ledger.lock, []
    try_lock, unlock = lock.try_lock, lock.unlock
    lock.try_lock = lambda: held.append(1) or try_lock()
    lock.unlock = lambda: (unlock(), held.clear())
    return held


@pytest.mark.parametrize("shared", [False, True], ids=lambda shared: f"{shared=}")
@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_at_every_point(name, shared):
    pool = SlotPool(3, 2, {"x": 0}, "cpu", shared=shared)
    held = watch_the_file_lock(pool) if shared else []
    for point in itertools.count():
        pool.write(pool.acquire(1), {"x": [1]})
        if not interrupted(lambda: CALLS[name](pool), point, by_launch=False):
            break
        assert not held, f"point {point}"
        assert_unlocked(pool)
    assert point > 10


@pytest.mark.parametrize("shared", [False, True], ids=lambda shared: f"{shared=}")
def test_real_signals(shared, no_garbage_collection):
    pool, delays, kept = SlotPool(3, 2, {"x": 0}, "cpu", shared=shared), random.Random(0), []

    def turn():
        slots = pool.acquire(1)
        pool.write(slots, {"x": [1]})
        pool.gather([slots])

    def interrupt(number, frame):
        """Anywhere, the standard library included, but in a generator, which may be closing and would swallow it."""
        if frame.f_code.co_name != "<genexpr>":
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 2e-5)

    turn()
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for _ in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 3e-4))
                while True:
                    turn()
            except KeyboardInterrupt as error:
                kept[:] = [error]  # as a notebook keeps it, with all its frames
            assert_unlocked(pool)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_an_interrupted_acquire_gives_its_slots_back(monkeypatch):
    pool, retry = SlotPool(3, 2, {"x": 0}, "cpu"), ledger.Ledger._retry

    def retry_then_interrupt(*arguments):
        monkeypatch.undo()
        retry(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(ledger.Ledger, "_retry", retry_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        pool.acquire(2)
    assert pool.acquire(3, timeout=0) == [0, 1, 2]
