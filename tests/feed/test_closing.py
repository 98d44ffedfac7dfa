"""A row whose write has returned is stored, or a call says that it was not."""

import contextlib
import itertools
import multiprocessing
import threading
from unittest import mock

import pytest

from gpureplay import Feed, ReplayBuffer
from gpureplay._feed.queue import Queue
from gpureplay._store import Store
from tests.concurrency import PATIENCE, run_together, wait_until

from .helpers import ids_of, needs_linux, running, succeeds, writer_of

pytestmark = needs_linux


def write_until_closed(writer, returned, env):
    with writer, pytest.raises(RuntimeError, match=r"the feed is closed$"):
        for count in itertools.count(1):
            writer.add({"obs": count})
            returned[env] = count


@pytest.mark.parametrize("ratio", [None, 1])
def test_a_close_stores_exactly_the_rows_whose_writes_have_returned(ratio):
    for _ in range(4):
        buffer, returned = ReplayBuffer(3 * 10**6, num_envs=3, device="cpu"), multiprocessing.RawArray("q", 3)
        feed = Feed(buffer, ratio, slack=ratio and 10**6)

        def close():
            wait_until(lambda: all(returned))  # noqa: B023
            feed.close()  # noqa: B023

        with feed, running("fork", write_until_closed, feed.writer(env=0), returned, 0) as actor:
            writers = [(writer_of(feed, way, env), returned, env) for env, way in [(1, "direct"), (2, "queued")]]
            run_together(close, *(lambda own=own: write_until_closed(*own) for own in writers))
            assert succeeds(actor)
        assert [len(ids_of(buffer, env)) for env in range(3)] == list(returned) and feed.inserted == sum(returned)


@pytest.mark.parametrize("name", ["add", "end_episodes"])
def test_a_call_that_the_close_overtakes_raises_and_costs_no_earlier_row(name):
    feed, publish = Feed(buffer := ReplayBuffer(8, device="cpu")), Queue._publish
    with writer_of(feed, "queued") as writer:
        writer.add({"obs": 1})
        with mock.patch.object(Queue, "_publish", lambda *arguments: feed.close() or publish(*arguments)):  # noqa: SIM117
            with pytest.raises(RuntimeError, match=r"the feed is closed$"):
                writer.add({"obs": -1}) if name == "add" else writer.end_episodes()
    assert buffer.get(buffer.ids())["obs"].tolist() == [1]


def test_a_write_that_just_makes_it_returns():
    feed, publish = Feed(buffer := ReplayBuffer(8, device="cpu")), Queue._publish

    def and_close(queue, head):
        publish(queue, head)
        feed.close()
        return not queue.ended

    with writer_of(feed, "queued") as writer, mock.patch.object(Queue, "_publish", and_close):
        writer.add({"obs": 1})
    assert len(buffer) == 1


def test_rows_that_were_never_stored_make_both_closes_raise():
    feed = Feed(buffer := ReplayBuffer(8, device="cpu"))
    writer = writer_of(feed, "queued")
    writer.add({"obs": 0})
    writer.flush()
    with mock.patch.object(Store, "write", side_effect=OSError("the card fell out")):
        with buffer._store.lock:
            writer.extend({"obs": [1, 2, 3]})
        with pytest.raises(RuntimeError, match="the card fell out"):
            feed.close()
    for call in (lambda: writer.add({"obs": 4}), writer.close):
        with pytest.raises(RuntimeError, match=r"the card fell out; up to 3 steps .* not stored"):
            call()
    writer.close()
    feed.close()


def test_every_thread_that_closes_the_feed_waits_for_the_rows():
    feed, write, go = Feed(ReplayBuffer(8, device="cpu")), Store.write, threading.Event()
    writer, seen = writer_of(feed, "queued"), []

    def close():
        feed.close()
        seen.append(feed.inserted)

    with mock.patch.object(Store, "write", lambda *arguments: go.wait(PATIENCE) and write(*arguments)):
        writer.add({"obs": 1})
        threading.Timer(0.05, go.set).start()
        run_together(close, close)
    assert seen == [1, 1]


def test_a_close_from_inside_a_call_of_the_buffer_still_stores_the_rows():
    """As in a signal handler."""
    with Feed(buffer := ReplayBuffer(8, device="cpu")) as feed, contextlib.closing(writer_of(feed, "queued")) as writer:
        writer.add({"obs": 1})
        with buffer._store.lock:
            writer.add({"obs": 2})
            feed.close()
    assert len(buffer) == 2
