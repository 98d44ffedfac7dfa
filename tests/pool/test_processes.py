"""A shared pool on the CPU, with real processes and real kills.

Workers are forked where a test needs many, since a spawned one spends seconds importing torch.
"""

import multiprocessing.connection
import os
import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gpureplay import SlotPool
from gpureplay._pool import ledger
from tests.pool.workers import PATIENCE, workers

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")

WIDTH = 2000


@pytest.fixture(scope="module", autouse=True)
def cpu_only(target):
    if target.name != "cpu":
        pytest.skip("tests the ledger, which is the same for every target")
    pool = make()  # so that forked workers find the kernel loaded
    pool.write(pool.acquire(1), rows([1]))


@pytest.fixture
def fork():
    with workers("fork") as start:
        yield start


def make(num_slots=4, slot_length=2, shared=True):
    return SlotPool(num_slots, slot_length, rows(0), device="cpu", shared=shared)


def rows(numbers):
    numbers = np.array(numbers, np.int64)
    return {"x": numbers, "wide": np.repeat(numbers[..., None], WIDTH, -1)}


def drain(pool, trajectories):
    """Each trajectory's numbers. No row may be torn."""
    batch = pool.gather(trajectories)
    assert torch.equal(batch["wide"], batch["x"][..., None].expand(-1, -1, WIDTH))
    return [own[:length].tolist() for own, length in zip(batch["x"], batch.lengths, strict=True)]


def act(pool, parent, actor, episodes):
    for episode in range(episodes):
        numbers, slots = [(actor * 10**6 + episode) * 10 + t for t in range(1 + episode % 5)], []
        for t, number in enumerate(numbers):
            slots += [] if t % pool.slot_length else pool.acquire(1, PATIENCE)
            pool.write(slots[-1:], rows([number]))
        parent.send((slots, numbers))


def drain_while_they_act(pool, actors, episodes):
    for _ in range(episodes):
        ready = multiprocessing.connection.wait([actor.pipe for actor in actors], PATIENCE)
        slots, numbers = random.choice(ready).recv()
        assert drain(pool, [slots]) == [numbers]


def act_then_wait(pool, parent, actor, episodes):
    parent.send("started")
    parent.recv()
    act(pool, parent, actor, episodes)
    parent.recv()
    wait_for_slots(pool, parent)


def wait_for_slots(pool, parent):
    """Says when it has begun to wait, and then how the wait ended."""
    waiter = ThreadPoolExecutor(1).submit(pool.acquire, pool.num_slots)
    wait([waiter], 0.02)
    parent.send("done" if waiter.done() else "waiting")
    parent.send(str(waiter.exception() or waiter.result()))


def test_spawned_and_forked_workers_write_while_the_parent_gathers_and_close_wakes_them(fork):
    pool = make(num_slots=5)  # each holds up to two slots while it waits for a third
    with workers("spawn") as spawn:
        actors = [spawn(act_then_wait, pool, 1, 100), fork(act_then_wait, pool, 2, 100)]
        for actor in actors:
            assert actor.receive() == "started"
        for actor in actors:
            actor.pipe.send("act")
        drain_while_they_act(pool, actors, 200)
        assert pool.acquire(5, timeout=0) == [0, 1, 2, 3, 4]
        for actor in actors:
            actor.pipe.send("wait")
            assert actor.receive() == "waiting"
        pool.close()
        for actor in actors:
            assert actor.receive() == "the pool is closed"
            actor.finish()


def test_a_worker_can_close_the_pool_on_a_waiting_parent(fork):
    pool = make()
    pool.acquire(4)
    fork(lambda pool, _: (time.sleep(0.05), pool.close()), pool)
    with pytest.raises(RuntimeError, match="closed"):
        pool.acquire(1, PATIENCE)


def test_processes_that_write_to_one_slot_lose_no_row(fork):
    def write(pool, parent, first):
        parent.recv()
        for number in range(first, first + 300):
            pool.write([0], rows([number]))

    pool = make(1, 900)
    pool.acquire(1)
    writers = [fork(write, pool, first) for first in (0, 300, 600)]
    for writer in writers:
        writer.pipe.send("go")
    for writer in writers:
        writer.finish()
    assert sorted(drain(pool, [[0]])[0]) == list(range(900))


def test_what_a_worker_handed_on_outlives_it(fork):
    pool = make()
    actor = fork(act, pool, 1, 2)
    actor.finish()
    assert pool.abandoned() == [0, 1]
    slots, numbers = zip(actor.receive(), actor.receive(), strict=True)
    assert drain(pool, slots) == list(numbers)
    assert pool.abandoned() == []


def freeze_in(pool, parent, place):
    """Writes one row to slot 0, then stops for good in the middle of another call."""

    def freeze(*_):
        parent.send("frozen")
        threading.Event().wait()

    pool.write([0], rows([7]))
    table, lock = pool._storage.table, pool._ledger.lock
    if place == "lock":
        lock.unlock = freeze
        pool.lengths([0])
    elif place == "write":
        scatter = table.scatter
        table.scatter = lambda *arguments: freeze(scatter(*arguments))
        pool.write([0], rows([8]))
    else:
        table.gather = freeze
        pool.gather([[0]])


def frozen(fork, place):
    pool = make()
    pool.acquire(1)
    worker = fork(freeze_in, pool, place)
    assert worker.receive() == "frozen"
    return pool, worker


@pytest.mark.parametrize("place", ["lock", "write", "gather"])
def test_a_call_waits_for_a_worker_only_until_it_is_killed(fork, place):
    pool, worker = frozen(fork, place)
    write = ThreadPoolExecutor(1).submit(pool.write, [0], rows([9]))
    assert not wait([write], 0.05).done
    worker.kill()
    write.result(PATIENCE)
    assert pool.abandoned() == []  # the parent wrote last
    assert drain(pool, [[0]]) == [[7, 9]]
    assert pool.acquire(4, timeout=0) == [0, 1, 2, 3]


def test_a_worker_that_is_stuck_in_a_copy_holds_up_only_its_slots(fork, monkeypatch):
    pool, _ = frozen(fork, "write")
    others = pool.acquire(2, timeout=0)
    pool.write(others, rows([1, 2]))
    assert drain(pool, [others[:1], others[1:]]) == [[1], [2]]
    assert (pool.lengths([0]), pool.abandoned()) == ([1], [])
    monkeypatch.setattr(ledger, "STALL_LIMIT", 0.02)
    with pytest.raises(TimeoutError, match="another process has been inside a call"):
        pool.release([0])


def test_every_wait_for_a_worker_that_is_stuck_with_the_lock_ends(fork, monkeypatch):
    pool, _ = frozen(fork, "lock")
    monkeypatch.setattr(ledger, "LOCK_GRACE", 0.02)
    with pytest.raises(TimeoutError, match="another process had the pool's lock"):
        pool.acquire(1, timeout=0)
    waiters = [ThreadPoolExecutor(1).submit(*call) for call in [(pool.acquire, 1), (pool.gather, [[0]])]]
    assert not wait(waiters, 0.05).done
    pool.close()
    assert [str(waiter.exception(PATIENCE)) for waiter in waiters] == ["the pool is closed"] * 2


def test_a_killed_waiter_takes_nothing_and_holds_up_no_other(fork):
    pool = make()
    slots = pool.acquire(4)
    killed, survivor = fork(wait_for_slots, pool), fork(wait_for_slots, pool)
    assert killed.receive() == survivor.receive() == "waiting"
    killed.kill()
    pool.release(slots)
    assert survivor.receive() == "[0, 1, 2, 3]"


def test_a_wait_for_a_killed_workers_slots_ends_and_says_how_to_get_them_back(fork, monkeypatch):
    monkeypatch.setattr(ledger, "ABANDONED_LIMIT", 0.02)
    pool, worker = frozen(fork, "write")
    waiter = ThreadPoolExecutor(1).submit(pool.acquire, 4)
    assert not wait([waiter], 0.1).done
    worker.kill()
    with pytest.raises(TimeoutError, match=r"3 are free; processes that have ended left 1 taken, which abandoned\(\)"):
        waiter.result(PATIENCE)
    assert drain(pool, [pool.abandoned()]) == [[7]]
    assert pool.acquire(4) == [0, 1, 2, 3]


def test_kills_at_random_moments_lose_no_slot_and_tear_no_row(fork):
    def churn(pool, parent):
        parent.send("started")
        while True:
            slots = pool.acquire(2)
            for number in (1, 2):
                pool.write(slots, rows([number, number]))
            pool.gather([slots])

    pool, delays = make(num_slots=5), random.Random(0)
    for _ in range(12):
        pair = [fork(churn, pool) for _ in range(2)]
        assert [worker.receive() for worker in pair] == ["started"] * 2
        for worker in pair:
            time.sleep(delays.uniform(0, 0.01))
            worker.kill()
        assert all(own in ([], [1], [1, 2]) for own in drain(pool, [[slot] for slot in pool.abandoned()]))
        slots = pool.acquire(5, timeout=0)
        for _ in range(2):
            pool.write(slots, rows([9] * 5))  # which a row that was counted but never copied would show
        pool.release(slots)


def test_a_waiting_worker_learns_that_its_parent_was_killed(fork):
    def make_a_pool_and_die(_, grandparent):
        pool = make()
        pool.acquire(4)
        if not os.fork():
            signal.alarm(PATIENCE)
            wait_for_slots(pool, grandparent)
            os.remove(pool._ledger.lock.path)
            os._exit(0)
        threading.Event().wait()

    parent = fork(make_a_pool_and_die, None)
    assert parent.receive() == "waiting"
    parent.process.kill()
    assert parent.receive() == "the process that made the pool has ended or dropped it"


def test_a_pool_can_be_sent_again_and_again_and_its_receiver_keeps_its_slots(fork):
    def receive_pools(_, parent):
        first, second = parent.recv(), parent.recv()
        first.write(first.acquire(1), rows([5]))
        parent.send(first is second)
        del first, second
        parent.send(parent.recv().lengths([0]))
        parent.recv()

    worker = fork(receive_pools, None)
    pool = make()
    for _ in range(3):
        worker.pipe.send(pool)
    assert (worker.receive(), worker.receive(), pool.abandoned()) == (True, [1], [])
    worker.kill()
    assert pool.abandoned() == [0]


def test_a_dropped_pool_leaves_no_file_and_cannot_be_joined():
    pool = make()
    path, message = pool._ledger.lock.path, ForkingPickler.dumps(pool)
    del pool
    assert not os.path.exists(path)
    with pytest.raises(RuntimeError, match="must keep it while workers use it"):
        ForkingPickler.loads(message)


def test_a_forked_copy_of_a_private_pool_refuses_work(fork):
    def use(pool, parent):
        with pytest.raises(RuntimeError, match="make it with shared=True"):
            pool.acquire(1)

    fork(use, make(shared=False)).finish()


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="shared memory has no file system here")
def test_a_pool_beyond_the_shared_memory_is_refused(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    make(num_slots=3)
    with pytest.raises(MemoryError, match=r"/dev/shm, which has 100,000 free; .* in Docker raise --shm-size"):
        make(num_slots=4)
