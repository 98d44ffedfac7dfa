"""A `Feed` and its writers on real ranks, over Gloo on the loopback interface."""

import contextlib
import datetime
import itertools
import os
import pickle
import random
import signal
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from gpureplay import Feed, Field, Prioritized, ReplayBuffer
from gpureplay._feed import queue
from gpureplay._feed.wire import Wire
from gpureplay._store import Store
from gpureplay.distributed import Sharded, Writer
from tests.concurrency import LOOPBACK, PATIENCE, only_rank, python, run_together, wait_until
from tests.feed.helpers import (
    assert_same_state,
    count_until_timeout,
    ids_of,
    needs_linux,
    numbered,
    running,
    whole_codes,
)

pytestmark = needs_linux


@pytest.fixture
def ranks(tmp_path):
    """Runs each function as a forked rank. It fails unless each returns, or is among those `killed`."""
    loaded = ReplayBuffer(8, device="cpu")  # the kernels, once for all ranks
    loaded.extend(numbered(0, 0, 2))
    loaded.episode_bounds(loaded.sample(1).ids)

    def as_rank(rank, functions, store):
        os.environ.update(LOOPBACK)
        torch.set_num_threads(1)
        dist.init_process_group("gloo", store.as_uri(), datetime.timedelta(seconds=PATIENCE), len(functions), rank)
        dist.barrier()
        functions[rank]()

    def run(*functions, killed=()):
        store = tmp_path / f"store-{next(runs)}"
        with contextlib.ExitStack() as stack:
            started = [
                stack.enter_context(running("fork", as_rank, r, functions, store)) for r in range(len(functions))
            ]
            wait_until(lambda: all(p.exitcode is not None for p in started) or 1 in [p.exitcode for p in started])
            assert [p.exitcode for p in started] == [-signal.SIGKILL * (r in killed) for r in range(len(functions))]

    runs = itertools.count()
    return run


def replay(capacity=4000, **options):
    return ReplayBuffer(capacity, **{"num_envs": 2, "device": "cpu", "seed": 0} | options)


def die_within(seconds):
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()


def test_rows_arrive_as_direct_calls_store_them_and_nothing_is_pickled(ranks):
    options = {"num_envs": 3, "priority": Prioritized(), "fields": {"half": Field(store=torch.bfloat16)}}

    def history(destination, **env):
        rng = np.random.default_rng(0)
        for steps in rng.integers(1, 30, 20).tolist():
            rows = {f"a long name, number {i}": rng.random((steps, 2)) for i in range(20)}
            rows["half"] = torch.tensor(rng.random((steps, 2, 3), np.float32))
            priorities = rng.random((steps, 2)) if steps % 2 else None
            destination.extend(rows, mask=rng.random((steps, 2)) < 0.8, priorities=priorities, **env)
            destination.end_episodes(rng.random(2) < 0.3, **env)
        step = {name: value[0] for name, value in rows.items()}
        with pytest.raises(ValueError, match="'half' must have shape"):
            destination.add(step | {"half": np.zeros(5)}, **env)
        return destination.add(step, return_ids=True, **env)

    def forbid_pickles():
        pickle.loads = pickle.dumps = pickle.Pickler = pickle.Unpickler = None
        dist.distributed_c10d._pickler = dist.distributed_c10d._unpickler = None

    def learner():
        ours, theirs = replay(600, **options), replay(600, **options)
        ids = history(theirs, env=range(1, 3))
        forbid_pickles()
        with Feed(ours) as feed:
            feed.accept(1, env=range(1, 3))
            dist.recv(told := torch.zeros(2, dtype=torch.int64), 1)
            assert torch.equal(told, ids)
            assert_same_state(ours, theirs)
            dist.barrier()

    def actor():
        forbid_pickles()
        with mock.patch.object(queue, "MOST_STEPS", 13), Writer() as writer:
            assert writer.num_envs == 2
            dist.send(history(writer), 0)
        dist.barrier()

    ranks(learner, actor)


def test_the_limit_holds_and_timeouts_leave_the_group_working(ranks):
    def learner():
        with Feed(replay(), samples_per_insert=2, min_size=10, slack=12) as feed:
            dist.barrier()
            feed.accept(1, env=0)
            with pytest.raises(ValueError, match="accepted already"):
                feed.accept(1, env=1)
            for inserted, draws in [(16, 6), (28, 6)]:
                dist.barrier()
                assert feed.inserted == inserted
                assert count_until_timeout(lambda: feed.sample(4, timeout=0)) == draws
                dist.barrier()
            wait_until(lambda: feed._hub._asking)
        wait_until(lambda: threading.active_count() == 1)
        dist.barrier()

    def actor():
        writer = Writer()
        with pytest.raises(TimeoutError, match=r"feed\.accept"):
            writer.add({"obs": 0}, timeout=0)
        dist.barrier()
        for rows in (16, 12):
            assert count_until_timeout(lambda: writer.add({"obs": 0}, timeout=0.05)) == rows
            writer.flush()
            dist.barrier()
            dist.barrier()
        with pytest.raises(RuntimeError, match="the feed is closed"):
            while True:
                writer.extend({"obs": np.zeros(100, int)})
        writer.close()
        wait_until(lambda: threading.active_count() == 1)
        dist.barrier()

    ranks(learner, actor)


@pytest.mark.parametrize(("chunk", "batch", "slack"), [(1, 64, None), (50, 3, 0), (7, 100, 5), (10, 32, 200)])
def test_ranks_and_threads_share_one_limit(ranks, chunk, batch, slack):
    def act(writer):
        with pytest.raises(RuntimeError, match="the feed is closed"), writer:
            for start in itertools.count(0, chunk):
                writer.extend(numbered(0, start, chunk))

    def learner():
        buffer = replay(9000, num_envs=3)
        feed = Feed(buffer, samples_per_insert=4, min_size=20, slack=slack)

        def learn():
            with feed:
                while feed.sampled < 2000 or len(ids_of(buffer, 1)) * len(ids_of(buffer, 2)) == 0:
                    whole_codes(feed.sample(batch, timeout=PATIENCE))
                    with buffer._store.lock:
                        lead = (feed.inserted - 20) * 4 - feed.sampled
                    assert abs(lead) <= {None: 128, 0: 200, 5: 105, 200: 200}[slack]

        for rank in (1, 2):
            feed.accept(rank, env=rank)
        writer = feed.writer(env=0)
        run_together(learn, lambda: act(writer))
        ids = buffer.ids()
        assert (whole_codes(buffer.get(ids)) == (ids // 3).numpy()).all()

    ranks(learner, *[lambda: act(Writer())] * 2)


@pytest.mark.parametrize("ratio", [None, 1])
def test_a_close_stores_every_row_whose_write_has_returned(ranks, ratio):
    def learner():
        for _ in range(5):
            with Feed(buffer := replay(10**6), ratio) as feed:
                feed.accept(1, env=0)
                feed.sample(20)
            dist.recv(returned := torch.zeros((), dtype=torch.int64), 1)
            assert buffer.get(buffer.ids())["obs"].tolist() == [*range(returned)]

    def actor():
        for _ in range(5):
            with Writer() as writer, pytest.raises(RuntimeError, match=r"the feed is closed$"):
                for returned in itertools.count():
                    writer.add({"obs": returned})
            dist.send(torch.tensor(returned), 0)

    ranks(learner, actor)


def test_rows_that_the_learner_never_stores_make_close_raise(ranks):
    def learner():
        with mock.patch.object(Store, "write", side_effect=OSError("the card fell out")):
            (feed := Feed(replay())).accept(1, env=0)
            dist.barrier()
        with pytest.raises(RuntimeError, match="the card fell out"):
            feed.close()

    def actor():
        writer = Writer()
        writer.extend({"obs": [1, 2, 3]})
        for call in (writer.flush, writer.close):
            with pytest.raises(RuntimeError, match=r"the card fell out; up to 3 steps .* not stored"):
                call()
        assert threading.active_count() == 1
        dist.barrier()

    ranks(learner, actor)


def test_the_learner_is_told_of_a_rank_that_dies_with_its_writer_open(ranks):
    def learner():
        with pytest.warns(RuntimeWarning, match="rank 1 wrote after its last flush") as caught, Feed(replay()) as feed:
            feed.accept(1, env=0)
            wait_until(lambda: len(caught))

    def actor():
        (writer := Writer()).add({"obs": 1})
        writer.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    ranks(learner, actor, killed=[1])


@pytest.mark.parametrize("turn", [{}, {"slots": 5, "request": None}, {"slots": 0, "request": {"kind": "ask"}}], ids=str)
def test_a_rank_that_sends_nonsense_ends_only_itself(ranks, turn):
    def learner():
        with Feed(replay()) as feed:
            feed.accept(1, env=0)
            dist.barrier()
            feed.writer(env=0).add({"obs": 1})
            feed.sample(1)

    def actor():
        wire = Wire("learner", 0, None)
        for message in ({}, turn):
            wire.send(message)
            reply, _ = wire.receive()
        assert "dropped this rank" in reply["ended"]
        dist.barrier()

    ranks(learner, actor)


def test_a_forked_copy_of_a_ranks_writer_is_refused(ranks):
    def learner():
        with Feed(replay(), min_size=2) as feed:
            feed.accept(1, env=0)
            dist.barrier()
            assert feed.inserted == 2

    def actor():
        with Writer() as writer:
            writer.add({"obs": 1})
            if not (pid := os.fork()):
                try:
                    with pytest.raises(RuntimeError, match="forked copy"):
                        writer.add({"obs": -1})
                    os._exit(0)
                finally:
                    os._exit(1)
            assert os.waitpid(pid, 0)[1] == 0
            writer.add({"obs": 2})
        dist.barrier()

    ranks(learner, actor)


def test_a_rank_can_be_accepted_again_by_the_same_feed_or_the_next(ranks):
    def learner():
        buffer = replay()
        with Feed(buffer) as feed:
            feed.accept(1, env=0)  # and no writer comes in time
        for _ in range(2):
            with Feed(buffer) as feed:
                for _ in range(2):
                    feed.accept(1, env=1)
                    dist.barrier()
                    dist.barrier()
        assert buffer.episode_bounds(buffer.ids())[0].tolist() == [1, 1, 5, 5, 9, 9, 13, 13]

    def actor():
        for life in range(4):
            dist.barrier()
            with Writer() as writer:
                writer.extend(numbered(life, 0, 2))
            dist.barrier()

    ranks(learner, actor)


@pytest.mark.parametrize("ratio", [None, 0.5])
def test_actors_that_die_leave_whole_rows_and_the_others_go_on(ranks, ratio):
    doomed = range(2, 6)
    flushed = torch.zeros(6, dtype=torch.int64).share_memory_()

    def actor():
        rng, writer, start = random.Random(rank := dist.get_rank()), Writer(), 0
        writer.extend(numbered(rank, 0, 0))
        with pytest.raises(RuntimeError, match="the feed is closed"):
            while True:
                writer.extend(numbered(rank, start, count := rng.choice([1, 40, 200])))
                start += count
                if not flushed[rank] or rng.random() < 0.2:
                    writer.flush()
                    if not flushed[rank] and rank in doomed:
                        die_within(rng.random() / 5)
                    flushed[rank] = start

    def learner():
        buffer = replay(6000, num_envs=6)
        with Feed(buffer, ratio) as feed:
            for rank in range(1, 6):
                feed.accept(rank, env=rank)
            while len(feed._hub._sessions) > 1:
                whole_codes(feed.sample(32, timeout=PATIENCE))
            goal = int(flushed[1]) + 500
            while flushed[1] < goal:
                feed.sample(32, timeout=PATIENCE)
        for rank in doomed:
            ids = ids_of(buffer, rank)
            assert (whole_codes(buffer.get(ids)) == rank * 10**6 + (ids // 6).numpy()).all()
            assert ids[-1] // 6 + 1 >= flushed[rank] > 0

    ranks(learner, *[actor] * 5, killed=doomed)


@pytest.mark.parametrize("ratio", [None, 1])
def test_the_learners_death_ends_the_writers_waits(ranks, ratio):
    def learner():
        feed = Feed(replay(), ratio)
        feed.accept(1, env=0)
        feed.sample(1)
        die_within(0.05)
        time.sleep(PATIENCE)

    def actor():
        with pytest.raises(RuntimeError, match="rank 0 has ended"), Writer() as writer:
            while True:
                writer.extend(numbered(0, 0, 10))

    ranks(learner, actor, actor, killed=[0])


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_in_the_middle_of_a_transfer_is_noticed(ranks, victim):
    """Gloo leaves such a transfer waiting for ever."""
    step = {"obs": np.ones(100 << 20, np.uint8)}

    def die_during_the_first(name):
        def begin(tensor, *arguments):
            if len(tensor) > 1 << 20 and dist.get_rank() == victim:
                die_within(0.005)
            return real(tensor, *arguments)

        real = getattr(dist, name)
        setattr(dist, name, begin)

    def learner():
        die_during_the_first("irecv")
        with Feed(buffer := replay(1, num_envs=None)) as feed:
            feed.accept(1)
            wait_until(lambda: not feed._hub._sessions)
        assert buffer.get(buffer.ids())["obs"].all()

    def actor():
        die_during_the_first("isend")
        with pytest.raises(RuntimeError, match="rank 0 has ended"), Writer() as writer:
            while True:
                writer.add(step)

    ranks(learner, actor, killed=[victim])


def test_sharded_learners_each_have_a_feed(ranks):
    def groups():
        return dist.new_group([0, 1]), *(dist.new_group([rank, rank + 2]) for rank in (0, 1))

    def learner():
        learners, *pairs = groups()
        rank = dist.get_rank()
        with Feed(Sharded(replay(num_envs=None), learners), 1, min_size=(100, 300)[rank], slack=20) as feed:
            feed.accept(rank + 2, group=pairs[rank])
            batches = [feed.sample(10, timeout=PATIENCE) for _ in range(20)]
        assert all((whole_codes(batch) // 10**6 == rank + 2).all() for batch in batches)
        assert abs(feed.inserted - (300, 500)[rank]) <= 20
        assert batches[-1].weights[0].item() == pytest.approx((0.75, 1.25)[rank], abs=0.06)

    def actor():
        rank = dist.get_rank()
        with pytest.raises(RuntimeError, match="the feed is closed"), Writer(rank - 2, groups()[rank - 1]) as writer:
            for start in itertools.count(0, 5):
                writer.extend(numbered(rank, start, 5))

    ranks(learner, learner, actor, actor)


def test_no_thread_outlives_a_close(ranks):
    """It would be left to free the group, which aborts a process that is exiting."""

    def with_slow_threads():
        watch = Wire._watch
        Wire._watch = lambda self: watch(self) or time.sleep(0.2)

    def learner():
        with_slow_threads()
        with Feed(replay()) as feed:
            feed.accept(1, env=0)
            feed.sample(1)
        assert threading.active_count() == 1

    def actor():
        with_slow_threads()
        with pytest.raises(RuntimeError, match="the feed is closed"), Writer() as writer:
            while True:
                writer.add({"obs": 1})
        assert threading.active_count() == 1

    ranks(learner, actor)


@pytest.mark.slow
def test_a_program_that_closes_nothing_still_exits_cleanly(tmp_path):
    script = tmp_path / "careless.py"
    script.write_text(
        "import sys, torch.distributed as dist, gpureplay, gpureplay.distributed\n"
        "rank = int(sys.argv[1])\n"
        f"dist.init_process_group('gloo', {(tmp_path / 'store').as_uri()!r}, None, 3, rank)\n"
        "if rank == 0:\n"
        "    feed = gpureplay.Feed(gpureplay.ReplayBuffer(8, num_envs=2, device='cpu'), min_size=3)\n"
        "    feed.accept(1, env=0), feed.accept(2, env=1)\n"
        "    feed.sample(1)\n"
        "elif rank == 1:\n"
        "    writer = gpureplay.distributed.Writer()\n"
        "    writer.extend({'obs': [1, 2, 3]})\n"
        "else:\n"
        "    try:\n"
        "        dist.recv(__import__('torch').zeros(1), 0)\n"
        "    except RuntimeError:\n"
        "        pass  # it has outlived the learner, and never made its writer\n"
    )
    run_together(*(lambda rank=rank: python(script, rank) for rank in range(3)))


def test_misuse_is_named(ranks, tmp_path):
    with only_rank("cpu", tmp_path), Feed(replay()) as feed:
        with pytest.raises(ValueError, match=r"learner must be another rank of the group \[0\]"):
            Writer()
        with pytest.raises(ValueError, match="rank must be another rank"):
            feed.accept(1)

    def learner():
        dist.new_group([1])
        with Feed(replay()) as feed:
            with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):  # noqa: SIM117
                with pytest.raises(ValueError, match='backend="gloo"'):
                    feed.accept(1)
            feed.accept(1)
            with pytest.raises(ValueError, match="already has a writer"):
                feed.writer(env=1)
            dist.barrier()

    def actor():
        with pytest.raises(ValueError, match="learner must be another rank"):
            Writer(0, dist.new_group([1]))
        with Writer() as writer:
            with pytest.raises(ValueError, match="has a Writer to rank 0 already"):
                Writer()
            with pytest.raises(TypeError, match="belongs to its rank"):
                pickle.dumps(writer)
            dist.barrier()

    ranks(learner, actor)
