"""Who owns which envs, how rows reach the buffer, and how writers and feeds end."""

import gc
import os
import pickle
import sys
from unittest import mock

import numpy as np
import pytest

from gpureplay import Feed, ReplayBuffer
from gpureplay._feed import leases, queue
from gpureplay._store import Store
from tests.concurrency import run_together, threads_named, wait_until

from .helpers import every_way, ids_of, needs_linux, numbered, whole_codes, writer_of


@every_way
def test_a_writer_starts_after_a_break(target, way):
    buffer = target.replay(40, num_envs=2)
    buffer.extend({"obs": np.zeros((2, 2))})
    with Feed(buffer) as feed:
        for _ in range(2):
            with writer_of(feed, way, 1) as writer:
                writer.extend({"obs": np.zeros(2)})
                writer.flush()
                writer.add({"obs": 0})
    buffer.add({"obs": 0}, env=0)
    assert buffer.episode_bounds(ids_of(buffer, 1))[0].tolist() == [1, 1, 5, 5, 5, 11, 11, 11]
    assert buffer.episode_bounds(ids_of(buffer, 0))[0].tolist() == [0, 0, 0]


def test_that_break_does_not_settle_a_flag_without_a_role(target):
    buffer = target.sequences(8, 2, boundary="inside")
    with Feed(buffer) as feed:
        for _ in range(2):
            feed.writer().extend({"obs": np.zeros(3), "done": np.zeros(3, bool)})
        with pytest.raises(ValueError, match="done"):
            feed.sample(1)


@every_way
def test_envs_that_are_in_use_are_refused(target, way):
    with Feed(target.replay(8, num_envs=4)) as feed:
        writer = writer_of(feed, way, range(1, 3))
        writer.add({"obs": [1, 2]})
        with pytest.raises(ValueError, match="env 2 already has a writer"):
            feed.writer(env=range(2, 4))
        writer.add({"obs": [1, 2]})
        writer.close()
        feed.writer(env=range(2, 4)).add({"obs": [1, 2]})
        assert feed.inserted == 6


def test_a_writer_holds_its_envs_until_it_is_dropped_or_its_thread_ends(target):
    with Feed(target.replay(8)) as feed:
        unused = feed.writer()
        with pytest.raises(ValueError, match="already has a writer"):
            feed.writer()
        del unused
        abandoned = feed.writer()
        run_together(lambda: abandoned.add({"obs": 1}))
        feed.writer().add({"obs": 2})
        with pytest.raises(RuntimeError, match="newer writer"):
            abandoned.add({"obs": 3})
        assert feed.inserted == 2


def test_a_writer_frees_all_the_envs_of_those_that_it_replaces(target):
    with Feed(target.replay(8, num_envs=4)) as feed:
        feed.writer(env=range(3)).close()
        writers = [feed.writer(env=env) for env in (1, 0, range(2, 4))]
        for env in range(4):
            with pytest.raises(ValueError, match=f"env {env} already has a writer"):
                feed.writer(env=env)
        for writer in writers:
            writer.add({"obs": 1})
    assert feed.inserted == 4


@pytest.mark.parametrize("ratio", [None, 1])
def test_a_writer_takes_no_more_lines_of_python_for_there_being_many(ratio):
    def lines_for(env):
        def trace(frame, event, argument):
            lines.append(event)
            return trace if frame.f_code.co_filename.startswith(os.path.dirname(leases.__file__)) else None

        lines, previous = [], sys.gettrace()
        sys.settrace(trace)
        try:
            writers.append(feed.writer(env=env))
            writers[-1].add({"obs": 1})
        finally:
            sys.settrace(previous)
        return lines.count("line")

    with Feed(ReplayBuffer(200, num_envs=200, device="cpu"), ratio, min_size=200) as feed:
        writers = []
        counts = [lines_for(env) for env in range(2)]
        writers += [feed.writer(env=env) for env in range(2, 199)]
        for writer in writers[2:]:
            writer.add({"obs": 1})
        assert 0 < lines_for(199) <= counts[1] + 20


@needs_linux
def test_one_copy_of_a_writer_is_used_at_a_time(target):
    buffer = target.replay(8)
    with Feed(buffer) as feed:
        original = feed.writer()
        original.add({"obs": 0})
        first, second, late = (pickle.loads(pickle.dumps(original)) for _ in range(3))
        first.add({"obs": 1})
        with pytest.raises(RuntimeError, match="taken over"):
            original.add({"obs": -1})
        with pytest.raises(RuntimeError, match="another process is using"):
            second.add({"obs": -1})
        del first
        second.add({"obs": 2})
        second.close()
        feed.writer()
        with pytest.raises(RuntimeError, match="newer writer"):
            late.add({"obs": -1})
    assert buffer.get(buffer.ids())["obs"].tolist() == buffer.episode_bounds(buffer.ids())[0].tolist() == [0, 1, 2]


@needs_linux
def test_calls_that_have_gathered_are_one_write(target):
    buffer = target.replay(400, num_envs=2)
    with Feed(buffer) as feed, writer_of(feed, "queued") as writer:
        writer.add({"obs": [0, 0]})
        writer.flush()
        with mock.patch.object(Store, "write", autospec=True, side_effect=Store.write) as write:
            with buffer._store.lock:
                for t in range(1, 100):
                    writer.add({"obs": [t, t]}, mask=[True, False] if t % 10 == 0 else None)
            writer.flush()
    assert write.call_count == 1 and feed.inserted == 200 - 9


@needs_linux
def test_rows_arrive_without_a_flush(target):
    with Feed(target.replay(8)) as feed, writer_of(feed, "queued") as writer:
        writer.add({"obs": 1})
        wait_until(lambda: feed.inserted == 1)


@needs_linux
def test_a_learner_that_falls_behind_holds_writers_back_and_their_waits_time_out(target):
    buffer = target.replay(100)
    with Feed(buffer) as feed, mock.patch.object(queue, "MOST_STEPS", 10):
        writer = writer_of(feed, "queued")
        writer.extend(numbered(0, 0, 1))
        writer.flush()
        with buffer._store.lock:
            with pytest.raises(TimeoutError, match="after the first 10 of its 15 steps"):
                writer.extend(numbered(0, 1, 15), timeout=0.01)
            for _ in range(2000):  # more requests than a socket holds
                with pytest.raises(TimeoutError, match="full queue, and added nothing"):
                    writer.extend(numbered(9, 0, 1), timeout=0)
            with pytest.raises(TimeoutError):
                writer.flush(timeout=0.01)
        writer.extend(numbered(0, 11, 2))
        writer.flush()
        with buffer._store.lock:
            writer.extend(numbered(0, 13, 2))
            with pytest.raises(TimeoutError):
                writer.close(timeout=0.01)
        wait_until(lambda: feed.inserted == 15)
    assert whole_codes(buffer.get(buffer.ids())).tolist() == [*range(15)]


@every_way
def test_closing_the_feed_keeps_what_was_written_and_refuses_the_rest(target, way):
    feed = Feed(buffer := target.replay(8, num_envs=2))
    writer, unused = writer_of(feed, way, 0), writer_of(feed, way, 1)
    writer.extend({"obs": [1, 2, 3]})
    feed.close()
    feed.close()
    assert len(buffer) == 3 and not threads_named("gpureplay-feed")
    for call in (lambda: writer.add({"obs": 4}), writer.flush, lambda: unused.add({"obs": 4}), feed.writer):
        with pytest.raises(RuntimeError, match="the feed is closed"):
            call()
    with pytest.raises(RuntimeError, match="the feed is closed"):
        feed.sample(1)
    writer.close()
    writer.close()
    with pytest.raises(RuntimeError, match="the writer is closed"):
        writer.add({"obs": 4})


@needs_linux
def test_a_first_write_just_before_the_feed_closes_is_kept(target):
    for _ in range(100):
        with Feed(target.replay(8)) as feed:
            writer = writer_of(feed, "queued")
            writer.add({"obs": 1})
        assert feed.inserted == 1


@needs_linux
def test_an_error_leaves_a_with_block_while_the_learner_does_not_answer(target):
    with Feed(buffer := target.replay(8)) as feed:
        writer = writer_of(feed, "queued")
        writer.add({"obs": 1})
        with buffer._store.lock, pytest.raises(ZeroDivisionError), writer:
            writer.add({"obs": 1 / 0})
    assert feed.inserted == 1


def test_without_linux_threads_work_and_processes_are_refused(target, monkeypatch):
    with Feed(target.replay(8, num_envs=2)) as feed:
        with monkeypatch.context() as patched:
            patched.setattr("sys.platform", "win32")
            here, elsewhere = writer_of(feed, "direct", 0), writer_of(feed, "queued", 1)
        here.add({"obs": 1})
        with pytest.raises(RuntimeError, match="needs Linux"):
            elsewhere.add({"obs": 1})
        assert feed.inserted == 1 and not threads_named("gpureplay-feed")


@needs_linux
def test_a_feed_that_is_dropped_closes(target):
    writer = writer_of(feed := Feed(target.replay(8)), "queued")
    writer.add({"obs": 1})
    del feed
    gc.collect()
    wait_until(lambda: not threads_named("gpureplay-feed"))
    with pytest.raises(RuntimeError, match="closed"):
        writer.add({"obs": 1})


@needs_linux
def test_an_error_in_storing_reaches_the_learner_and_the_writers(target):
    with Feed(target.replay(8)) as feed:
        writer = writer_of(feed, "queued")
        with mock.patch.object(Store, "write", side_effect=OSError("the card fell out")):
            writer.add({"obs": 1})
            with pytest.raises(RuntimeError, match=r"failed.*the card fell out"):
                writer.close()
        with pytest.raises(RuntimeError, match="the card fell out") as caught:
            feed.sample(1)
        assert isinstance(caught.value.__cause__, OSError)


@every_way
def test_a_call_inside_a_call_is_refused(target, way):
    class Meddling:
        def __array__(self, dtype=None, copy=None):
            writer.close()

    with Feed(target.replay(8)) as feed, writer_of(feed, way) as writer:
        with pytest.raises(RuntimeError, match="inside another of its calls"):
            writer.add({"obs": Meddling()})
        writer.add({"obs": 1})
    assert feed.inserted == 1
