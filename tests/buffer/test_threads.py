"""Writers, samplers, priority updates and saves on one buffer at once; and forks among them."""

import functools
import os
import signal
import threading
import time

import numpy as np
import pytest

from gpureplay import Frames, Keys, ReplayBuffer
from tests.behaviour.helpers import PROPORTIONAL
from tests.concurrency import PATIENCE, crowded, python, run_together, threads_named, wait_until

WRITERS, CHUNK, WINDOW = 3, 24, 3
# Words in an observation. Calls on the small one keep the GIL; those on the large one free it and get helpers.
SIZES = {"small": 4, "large": 4096}


def rows(writer, steps, width):
    """Every word of a row tells its writer and step."""
    codes = writer * 10**6 + np.asarray(steps)
    obs = np.repeat(codes[..., None], width, -1)
    return {"code": codes, "obs": obs, "next_obs": obs + 1}


def assert_untorn(batch):
    real = batch.mask.cpu().numpy()
    code, obs, next_obs = (batch[name].cpu().numpy()[real] for name in ("code", "obs", "next_obs"))
    assert (obs == code[:, None]).all()
    assert (next_obs == code[:, None] + 1).all()


def assert_consistent(buffer):
    """Rows are whole, each writer's are consecutive, and the tree is the sum of the priorities."""
    ids = buffer.ids()
    batch = buffer.get(ids)
    assert batch.mask.all()
    assert_untorn(batch)
    codes = batch["code"].cpu().reshape(len(ids), -1)[:, 0]
    for writer in range(WRITERS):
        assert (codes[codes // 10**6 == writer].diff() == 1).all()
    assert buffer._store.ring.total_mass().item() == pytest.approx(buffer.priorities(ids).sum().item(), rel=1e-9)


def make(target, kind, capacity):
    if kind == "windows":  # They run on from one writer's rows to the next one's.
        return target.sequences(capacity, WINDOW, boundary="cross", priority=PROPORTIONAL, keys=Keys(next_obs=None))
    return target.replay(capacity, priority=PROPORTIONAL, frames=Frames(1, spare=1.0) if kind == "frames" else None)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kind", ["plain", "frames", "windows"])
def test_writers_samplers_updates_and_saves_together(target, kind, size, tmp_path):
    width, buffer = SIZES[size], make(target, kind, 150)
    stopping, turns = threading.Event(), {}
    written = [{} for _ in range(WRITERS)]  # id -> code
    drawn = []  # (id, code)
    buffer.extend(rows(WRITERS, np.arange(WINDOW), width))

    def write(writer):
        start = len(written[writer])
        chunk, single = rows(writer, start + np.arange(CHUNK), width), rows(writer, start + CHUNK, width)
        ids = [*buffer.extend(chunk, return_ids=True).tolist(), buffer.add(single, return_ids=True).item()]
        written[writer].update(zip(ids, [*chunk["code"].tolist(), single["code"].item()], strict=True))

    def sample(count):
        batch = buffer.sample(count)
        assert batch.mask.all()
        assert_untorn(batch)
        drawn.extend(zip(batch.ids.tolist(), batch["code"].reshape(count, -1)[:, 0].tolist(), strict=True))

    def set_priorities():
        ids = buffer.sample(8).ids
        buffer.update_priorities(ids, ids % 7 + 1)

    def save():
        buffer.save(tmp_path / "buffer")
        assert_consistent(type(buffer).load(tmp_path / "buffer", device=target.device))

    def repeat(job):
        """Everyone keeps going until the slowest has had its turns."""
        try:
            while not stopping.is_set():
                job()
                turns[job] -= 1
                if max(turns.values()) <= 0:
                    break
                time.sleep(0)
        finally:
            stopping.set()

    jobs = [functools.partial(write, writer) for writer in range(WRITERS)]
    turns |= dict.fromkeys([*jobs, functools.partial(sample, 2), functools.partial(sample, 32), set_priorities], 25)
    turns[save] = 3
    with crowded():
        run_together(*(functools.partial(repeat, job) for job in turns))

    codes = {t: WRITERS * 10**6 + t for t in range(WINDOW)} | written[0] | written[1] | written[2]
    assert sorted(codes) == list(range(WINDOW + sum(map(len, written)))), "an id was lost, or given twice"
    assert all(codes[row] == code for row, code in drawn)
    assert buffer.ids().tolist() == list(range(len(codes) - 150, len(codes) - (WINDOW - 1) * (kind == "windows")))
    assert_consistent(buffer)
    if size == "large" and target.backend == "cpu":
        assert threads_named("gpureplay-copy")


def test_racing_first_writes_allocate_once(target):
    with crowded():
        for _ in range(10):
            buffer, barrier = target.replay(100), threading.Barrier(4)

            def write(writer, buffer=buffer, barrier=barrier):
                barrier.wait(PATIENCE)
                buffer.add({"writer": writer})

            run_together(*(functools.partial(write, writer) for writer in range(4)))
            assert sorted(buffer.get(buffer.ids())["writer"].tolist()) == [0, 1, 2, 3]


FORK_AMID_A_COMPILATION = """
import os, signal, threading
import numba
from numba.extending import overload
from gpureplay import ReplayBuffer

compiling, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)
(first := ReplayBuffer(1, device="cpu")).add({"x": 1})


def held_up():
    pass


@overload(held_up)
def _():
    compiling.set()
    forking.wait()
    return lambda: 1


threading.Thread(target=numba.njit(lambda: held_up())).start()
compiling.wait()
if not (pid := os.fork()):
    signal.alarm(30)
    os._exit(numba.njit(lambda: 7)())
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_another_thread_compiles_can_compile():
    """Loading a buffer and making a pool compile, and hold no buffer's lock."""
    assert python("-c", FORK_AMID_A_COMPILATION).strip() == "7"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_forked_amid_large_copies_gets_a_whole_buffer_and_helpers_of_its_own():
    width, buffer, stopping = SIZES["large"], ReplayBuffer(64, device="cpu"), threading.Event()
    chunks = [rows(writer, np.arange(64), width) for writer in range(2)]

    def write():
        while not stopping.is_set():
            for chunk in chunks:
                buffer.extend(chunk)
                time.sleep(0)

    def child():
        signal.alarm(PATIENCE // 2)
        assert not threads_named("gpureplay-copy")
        batch = buffer.sample(64)
        assert_untorn(batch)
        assert len(set(batch["code"].numpy() // 10**6)) == 1, "half of a write"
        assert threads_named("gpureplay-copy")
        with pytest.raises(RuntimeError, match="only a copy"):
            run_together(lambda: buffer.extend(chunks[0]))  # the lock is free for other threads too

    def fork():
        try:
            wait_until(lambda: threads_named("gpureplay-copy"))
            for _ in range(5):
                if not (pid := os.fork()):
                    try:
                        child()
                        os._exit(0)
                    finally:
                        os._exit(1)
                assert os.waitpid(pid, 0)[1] == 0
        finally:
            stopping.set()

    with crowded():
        buffer.extend(chunks[0])
        buffer.sample(64)
        run_together(write, fork)
