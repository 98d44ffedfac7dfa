"""Real actors and learners, which get killed."""

import contextlib
import errno
import itertools
import multiprocessing
import os
import random
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

from gpureplay import Feed, ReplayBuffer
from gpureplay._feed import local
from gpureplay._schema.settings import Settings
from tests.concurrency import PATIENCE, run_together, wait_until

from .helpers import (
    WIDTH,
    ids_of,
    needs_linux,
    numbered,
    running,
    succeeds,
    whole_codes,
    writer_of,
)

pytestmark = needs_linux
FORK = multiprocessing.get_context("fork") if hasattr(os, "fork") else None


@pytest.fixture
def buffer():
    return ReplayBuffer(4000, num_envs=2, device="cpu")


def write_and_leave(writer, life):
    with pytest.raises(ValueError, match="'wide' must have shape"):
        writer.extend(numbered(life, 0, 2) | {"wide": np.zeros((1, WIDTH), int)})
    for start in range(0, 300, 30):
        writer.extend(numbered(life, start, 30))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_actors_of_every_start_method_keep_to_the_limit(buffer, method):
    with Feed(buffer, samples_per_insert=2, min_size=0, slack=100) as feed, contextlib.ExitStack() as stack:
        actors = [stack.enter_context(running(method, write_and_leave, feed.writer(env=i), i)) for i in range(2)]
        for _ in range(2 * 600 // 20):
            whole_codes(feed.sample(20, timeout=PATIENCE))
            with buffer._store.lock:
                assert abs(2 * feed.inserted - feed.sampled) <= 100
        assert all(map(succeeds, actors))
    for env in range(2):
        assert whole_codes(buffer.get(ids_of(buffer, env))).tolist() == numbered(env, 0, 300)["code"].tolist()


def test_a_writer_can_be_the_task_of_a_pool(buffer):
    with FORK.Pool(2) as pool, Feed(buffer) as feed:
        writer = feed.writer(env=1)
        for life in range(4):
            pool.apply(write_and_leave, (writer, life))
    assert buffer.episode_bounds(buffer.ids())[0].unique().tolist() == [1, 601, 1201, 1801] and len(buffer) == 1200


def test_a_forked_copy_of_the_feed_is_refused_and_cannot_close_it(buffer):
    def misuse():
        for call in (lambda: feed.sample(1), lambda: feed.writer(env=1)):
            with pytest.raises(RuntimeError, match="belongs to the process that made it"):
                call()
        feed.close()

    with Feed(buffer) as feed, writer_of(feed, "queued", 0) as writer:
        writer.add({"obs": 1})
        with running("fork", misuse) as child:
            assert succeeds(child)
        writer.add({"obs": 1})
    assert feed.inserted == 2


def test_an_actor_may_be_forked_while_a_thread_works_out_the_layout(buffer, monkeypatch):
    inside, forked, layout = threading.Event(), threading.Event(), Settings.layout

    def slowly(*arguments):
        if not inside.is_set() and not buffer._store.lock._is_owned():  # a fork waits for that one
            inside.set()
            forked.wait(PATIENCE)
        return layout(*arguments)

    def fork():
        inside.wait(PATIENCE)
        with running("fork", write_and_leave_at_once, writer) as actor:
            forked.set()
            assert succeeds(actor)

    def write_and_leave_at_once(writer):
        writer.add({"obs": 1})

    buffer.add({"obs": 0}, env=0)
    monkeypatch.setattr(Settings, "layout", slowly)
    with Feed(buffer) as feed, writer_of(feed, "queued", 0) as queued:
        writer = feed.writer(env=1)
        run_together(lambda: queued.add({"obs": 2}), fork)
    assert feed.inserted == 2


def act_until_killed(writer, life, progress):
    """`progress` gets the rows that calls have taken, and those that have been flushed."""
    rng = random.Random(life)
    while True:
        count = rng.choice([1, 3, 40, 200])
        writer.extend(numbered(life, progress[0], count))
        progress[0] += count
        if rng.random() < 0.1:
            writer.flush()
            progress[1] = progress[0]


@pytest.mark.parametrize("ratio", [None, 0.5])
@pytest.mark.slow
def test_actors_that_are_killed_at_random_moments_leave_whole_rows_in_order(buffer, ratio):
    rng, began, reached = random.Random(0), [0, 0], 0  # each env's next t; lives that got a row in
    buffer.extend(numbered(0, 0, 0), env=0)
    feed, queues, files = Feed(buffer, ratio, slack=ratio and 150), mapped_queues(), psutil.Process().num_fds()

    def start(life):
        progress = FORK.RawArray("q", 2)
        actor = FORK.Process(target=act_until_killed, args=(writers[life % 2], life, progress), daemon=True)
        actor.start()
        return actor, progress

    def check(life, progress):
        ids = ids_of(buffer, life % 2)
        ids = ids[ids // 2 >= began[life % 2]]
        count = int(ids[-1]) // 2 + 1 - began[life % 2] if len(ids) else 0
        assert progress[1] <= progress[0] <= count <= progress[0] + 200
        assert (whole_codes(buffer.get(ids)) == life * 10**6 + ids.numpy() // 2 - began[life % 2]).all()
        assert (buffer.episode_bounds(ids)[0] == ids[:1]).all(), "it is joined to the life before, or has a break"
        began[life % 2] += count
        return count > 0

    def kill_and_replace():
        nonlocal reached
        actors = {life: start(life) for life in (0, 1)}
        try:
            for life in range(130):
                actor, progress = actors[life]
                if life % 8:  # the others may die before they have connected
                    wait_until(lambda: progress[0])  # noqa: B023
                time.sleep(rng.random() / 200)
                actor.kill()
                actor.join()
                del actors[life]
                actor.close()
                writers[life % 2] = feed.writer(env=life % 2)
                reached += check(life, progress)
                actors[life + 2] = start(life + 2)
        finally:
            for actor, _ in actors.values():
                actor.kill()
                actor.join()
            feed.close()

    def learn():
        with pytest.raises(RuntimeError, match="the feed is closed"):
            while True:
                whole_codes(feed.sample(32, timeout=PATIENCE))

    writers = [feed.writer(env=env) for env in range(2)]
    run_together(kill_and_replace, learn)
    assert reached > 110 and feed.inserted == buffer.added and feed.sampled > 0
    assert mapped_queues() <= queues and psutil.Process().num_fds() < files + 10


def mapped_queues():
    """This process's mappings of files in shared memory that have no name."""
    return {line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/#" in line}


def test_a_forked_child_keeps_no_queue_in_memory(buffer):
    def look():
        assert mapped_queues() <= before

    before = mapped_queues()
    with Feed(buffer) as feed, writer_of(feed, "queued", 0) as writer:
        writer.add({"obs": 1})
        writer.flush()
        assert len(mapped_queues() - before) == 2
        with running("fork", look) as child:
            assert succeeds(child)


def test_a_stopped_actor_blocks_nobody(buffer):
    with Feed(buffer, samples_per_insert=1, slack=0) as feed:
        progress = FORK.RawArray("q", 2)
        with running("fork", act_until_killed, feed.writer(env=0), 0, progress) as stopped:
            wait_until(lambda: feed._hub._asking)
            os.kill(stopped.pid, signal.SIGSTOP)  # it is admitted next, and never writes
            with running("fork", act_until_killed, feed.writer(env=1), 1, FORK.RawArray("q", 2)):
                for _ in range(20):
                    feed.sample(100, timeout=PATIENCE)
    assert len(ids_of(buffer, 1)) > 1000


def test_an_actors_own_children_do_not_hide_its_death(buffer):
    def act(writer, child):
        writer.add({"obs": 1})
        if not (pid := os.fork()):
            time.sleep(PATIENCE)
            os._exit(0)
        child.value = pid
        os.kill(os.getpid(), signal.SIGKILL)

    child = FORK.RawValue("q")
    with Feed(buffer) as feed, running("fork", act, feed.writer(env=0), child):
        wait_until(lambda: child.value)
        try:
            feed.writer(env=0).add({"obs": 2})
        finally:
            os.kill(child.value, signal.SIGKILL)
    assert buffer.get(buffer.ids())["obs"].tolist() == [1, 2]


def learn_until_killed(ratio, ending, reports):
    def act(writer):
        try:
            for start in itertools.count(0, 40):
                writer.extend(numbered(0, start, 40))
                if not start:
                    reports.send("running")
        except RuntimeError as error:
            reports.send(str(error))

    feed = Feed(ReplayBuffer(400, num_envs=2, device="cpu"), ratio)
    for env in range(2):
        FORK.Process(target=act, args=(feed.writer(env=env),)).start()
    while ending == "kill" or not reports.poll():
        feed.sample(64)


@pytest.mark.parametrize("ratio", [None, 1])
@pytest.mark.parametrize("ending", ["kill", "return"])
def test_the_learners_end_ends_every_wait_and_leaves_nothing(buffer, tmp_path, monkeypatch, ratio, ending):
    buffer.extend(numbered(0, 0, 1), env=0)
    buffer.sample(1)  # loads the kernels once
    monkeypatch.setattr(local, "SHARED_MEMORY", str(tmp_path))
    for life in range(10 if ending == "kill" else 1):
        ours, theirs = FORK.Pipe()
        learner = FORK.Process(target=learn_until_killed, args=(ratio, ending, theirs))
        learner.start()
        theirs.close()
        try:
            assert [ours.poll(PATIENCE) and ours.recv() for _ in range(2)] == ["running"] * 2
            time.sleep(life / 500)
            learner.kill() if ending == "kill" else ours.send("return")
            for _ in range(2):
                assert ours.poll(PATIENCE) and "the feed is closed" in ours.recv()
            assert ending == "kill" or succeeds(learner)
        finally:
            learner.kill()
            learner.join()
        assert not list(tmp_path.iterdir())


def test_a_save_while_actors_write_is_one_moment(buffer, tmp_path):
    with Feed(buffer) as feed, contextlib.ExitStack() as stack:
        for env in range(2):
            stack.enter_context(running("fork", act_until_killed, feed.writer(env=env), env, FORK.RawArray("q", 2)))
        wait_until(lambda: len(buffer) == 4000)
        for _ in range(5):
            earliest = feed.inserted
            wait_until(lambda: feed.inserted > earliest)  # noqa: B023
            buffer.save(tmp_path / "replay")
            latest, loaded = feed.inserted, ReplayBuffer.load(tmp_path / "replay", "cpu")
            ids = loaded.ids()
            assert earliest < loaded.added <= latest and len(ids) == 4000
            assert (whole_codes(loaded.get(ids)) == (ids % 2 * 10**6 + ids // 2).numpy()).all()


@contextlib.contextmanager
def shared_memory_of(size):
    """As a file system of that size answers."""
    reserve, free = os.posix_fallocate, [size]

    def reserve_or_refuse(descriptor, start, length):
        if length > free[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        free[0] -= length
        reserve(descriptor, start, length)

    with (
        mock.patch("os.posix_fallocate", reserve_or_refuse),
        mock.patch("shutil.disk_usage", lambda path: mock.Mock(free=free[0])),
    ):
        yield free


def test_small_shared_memory_gives_smaller_queues():
    buffer, steps = ReplayBuffer(32 * 50, num_envs=32, device="cpu"), {"obs": np.ones((50, 8, 84, 84), np.uint8)}
    with shared_memory_of(64 << 20) as free, Feed(buffer) as feed:
        writers = [writer_of(feed, "queued", env) for env in range(32)]
        for writer in writers:
            writer.extend(steps)
    assert len(buffer) == 32 * 50 and 4 << 20 < free[0] < 32 << 20


def test_too_little_shared_memory_is_named_and_the_writer_goes_on_once_there_is_more(buffer):
    with Feed(buffer) as feed, writer_of(feed, "queued", 0) as writer:
        with shared_memory_of(1000), pytest.raises(MemoryError, match=r"/dev/shm.*--shm-size"):
            writer.extend(numbered(0, 0, 5))
        writer.extend(numbered(0, 0, 5))
    assert feed.inserted == 5


@pytest.mark.parametrize("way", ["direct", "queued"])
@pytest.mark.parametrize("ratio", [None, 1])
def test_ctrl_c_leaves_whole_rows_and_a_feed_that_works(way, ratio, no_garbage_collection):
    """The interrupted thread both writes and draws."""
    buffer, rng, armed = ReplayBuffer(50_000, device="cpu"), random.Random(0), []

    def interrupt(*_):
        if armed:
            raise armed.pop()

    previous, start = signal.signal(signal.SIGALRM, interrupt), 0
    try:
        with Feed(buffer, ratio, slack=ratio and 30) as feed, writer_of(feed, way) as writer:
            writer.extend(numbered(0, 0, 1))
            feed.sample(1)
            for _ in range(300):
                with contextlib.suppress(KeyboardInterrupt):
                    armed.append(KeyboardInterrupt)
                    signal.setitimer(signal.ITIMER_REAL, 1e-5 + rng.random() / 3000)
                    for _ in range(10):
                        with contextlib.suppress(TimeoutError):
                            writer.extend(numbered(0, start := start + 5, 5), timeout=0)
                        with contextlib.suppress(TimeoutError):
                            feed.sample(5, timeout=0)
                    armed.clear()
            writer.flush()
            draws = 50 + (feed.inserted - 1 - feed.sampled) // 5 if ratio else 50
            run_together(
                lambda: [writer.extend(numbered(1, 5 * i, 5)) for i in range(50)],
                lambda: [feed.sample(5) for _ in range(draws)],
            )
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    codes = whole_codes(buffer.get(buffer.ids()))
    assert (np.diff(codes) > 0).all() and len(codes) % 5 == 1 and codes[-1] == 10**6 + 249
    assert feed.inserted == buffer.added
