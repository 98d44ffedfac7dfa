"""Waits that are for another thread, and not for the limit: they end too."""

import contextlib
import threading
import time
from unittest import mock

import pytest

from gpureplay import Feed
from gpureplay._feed import collector, leases, waiting
from gpureplay._mailbox import Mailbox
from tests.concurrency import PATIENCE, run_together, wait_until

from .helpers import count_until_timeout, every_way, needs_linux, writer_of


@pytest.fixture
def impatient():
    """Within this, other threads get hardly any time to answer."""
    return mock.patch.object(waiting, "SHORTEST_ANSWER", 0.01)


@contextlib.contextmanager
def saving(buffer, path):
    """Another thread is in the middle of `save` for as long as the block lasts."""
    began, ended = threading.Event(), threading.Event()

    def slowly(*_):
        began.set()
        ended.wait(PATIENCE)

    with mock.patch("gpureplay._saving.write_state", slowly):
        thread = threading.Thread(target=buffer.save, args=(path,))
        thread.start()
        try:
            assert began.wait(PATIENCE)
            yield
            assert thread.is_alive(), "a call has waited for the save"
        finally:
            ended.set()
            thread.join()


@pytest.mark.parametrize("ratio", [None, 1])
def test_calls_time_out_during_a_long_save_and_change_nothing(target, tmp_path, impatient, ratio):
    with Feed(buffer := target.replay(8, num_envs=2), ratio) as feed:
        writer, unused = feed.writer(env=0), feed.writer(env=1)
        writer.add({"obs": 1})
        calls = [(writer.add, {"obs": -1}), (unused.add, {"obs": -1}), (writer.end_episodes, None), (feed.sample, 1)]
        with saving(buffer, tmp_path / "replay"), impatient:
            for call, argument in calls:
                with pytest.raises(TimeoutError, match="such as save"):
                    call(argument, timeout=0.01)
        writer.add({"obs": 2}, timeout=1e300)
        with saving(buffer, tmp_path / "again"), impatient:
            writer.close(timeout=0)
        feed.writer(env=0).add({"obs": 3})
    assert buffer.get(buffer.ids())["obs"].tolist() == [1, 2, 3] and feed.sampled == 0
    assert buffer.episode_bounds(buffer.ids())[0].tolist() == [0, 0, 4]


def test_a_write_that_is_held_back_times_out_when_a_save_begins_meanwhile(target, tmp_path, impatient):
    with Feed(buffer := target.replay(50), samples_per_insert=1, min_size=0, slack=4) as feed:
        writer, gave_up = feed.writer(), threading.Event()
        writer.extend({"obs": [0] * 4})

        def write():
            with pytest.raises(TimeoutError):
                writer.extend({"obs": [-1] * 3}, timeout=1)
            gave_up.set()

        def save():
            wait_until(lambda: feed._limit._refused_write)
            with saving(buffer, tmp_path / "replay"):
                wait_until(gave_up.is_set)

        with impatient:
            run_together(write, save)
        feed.sample(8)
        assert count_until_timeout(lambda: writer.add({"obs": 0}, timeout=0)) == 8
    assert not buffer.get(buffer.ids())["obs"].any()


@every_way
def test_a_thread_that_is_held_back_does_not_hold_up_others_that_share_its_writer(target, way, impatient):
    with Feed(target.replay(8), samples_per_insert=1, min_size=0, slack=2) as feed:
        writer = writer_of(feed, way)
        writer.add({"obs": 1})
        writer.flush()

        def write():
            with pytest.raises(RuntimeError, match="the writer is closed"):
                writer.extend({"obs": [2, 3]})

        def close():
            wait_until(lambda: feed._limit._refused_write)
            with impatient, pytest.raises(TimeoutError, match="another thread is waiting"):
                writer.flush(timeout=0.01)
            writer.close()

        run_together(write, close)
        feed.sample(2)
        assert feed.inserted == 1
        assert count_until_timeout(lambda new=feed.writer(): new.add({"obs": 4}, timeout=0)) == 3  # noqa: B008


@needs_linux
def test_an_actor_that_has_ended_can_be_replaced_however_late_the_learner_notices(target, monkeypatch):
    drop = collector.Collector._drop
    monkeypatch.setattr(leases, "SHORTEST_ANSWER", 0)
    monkeypatch.setattr(collector.Collector, "_drop", lambda *arguments: time.sleep(0.2) or drop(*arguments))
    with Feed(buffer := target.replay(8)) as feed:
        writer = writer_of(feed, "queued")
        writer.add({"obs": 1})
        writer._transport._hang_up()  # as the system does for a process that is killed
        feed.writer().add({"obs": 2})
    assert buffer.get(buffer.ids())["obs"].tolist() == [1, 2]


def test_an_empty_mailbox_gives_up_however_short_the_wait():
    def look():
        for microseconds in range(200):
            mailbox = Mailbox()
            assert mailbox.take_all(microseconds / 1e6) == []
            mailbox.put("first")
            mailbox.put("second")
            assert mailbox.take_all(0) == ["first", "second"]
            assert mailbox.take(time.monotonic() + microseconds / 1e6) is None

    run_together(look)
