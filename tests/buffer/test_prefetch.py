"""`batches` gives what `sample` would, ahead of time, and cleans up after itself."""

import itertools
import threading
import weakref

import pytest
import torch

from gpureplay import EmptyBufferError, Prioritized
from gpureplay import _prefetch as prefetch
from tests.behaviour.helpers import assert_same, filled, numbered, transitions
from tests.concurrency import PATIENCE, python, run_together, threads_named, wait_until


def workers():
    return threads_named("gpureplay-prefetch")


@pytest.fixture(autouse=True)
def leaves_no_thread():
    yield
    assert not workers()


@pytest.fixture
def buffer(target):
    return filled(target.replay(50), numbered(50))


def spied(buffer, before_draw):
    """Calls `before_draw` ahead of each real draw."""
    sample = buffer.sample

    def spy(*arguments, **options):
        if "among" not in options:
            before_draw()
        return sample(*arguments, **options)

    buffer.sample = spy
    return buffer


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("rows", {"n_step": 3, "gamma": 0.5, "beta": 1.0}),
        ("rows", {"among": range(5, 9), "out": None}),
        ("windows", {"time_major": True}),
    ],
)
def test_the_batches_are_those_of_sample_in_order(target, kind, options):
    def make():
        shared = {"priority": Prioritized()}
        empty = target.replay(50, **shared) if kind == "rows" else target.sequences(50, 3, boundary="pad", **shared)
        return filled(empty, transitions(range(50)), priorities=list(range(50)))

    twin = make()
    with make().batches(8, **options) as batches:
        assert iter(batches) is batches
        for batch in list(itertools.islice(batches, 20)):  # all are held at once: none may be refilled
            expected = twin.sample(8, **options)
            assert_same(batch, expected)
            assert_same((batch.ids, batch.weights, batch.mask), (expected.ids, expected.weights, expected.mask))


@pytest.mark.parametrize("prefetch", [1, 3])
def test_it_reads_exactly_prefetch_ahead(buffer, prefetch):
    draws = []
    with spied(buffer, lambda: draws.append(threading.current_thread())).batches(4, prefetch=prefetch) as batches:
        assert not draws
        for taken in range(1, 6):
            next(batches)
            wait_until(lambda taken=taken: len(draws) >= taken + prefetch)
    assert len(draws) == 5 + prefetch
    assert threading.current_thread() not in draws


def test_later_batches_see_later_writes(buffer):
    with buffer.batches(4, prefetch=2) as batches:
        next(batches)
        buffer.extend(numbered(50, start=50))
        assert list(itertools.islice(batches, 3))[-1].ids.min() >= 50


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"prefetch": 0}, "prefetch"),
        ({"prefetch": 1.5}, "prefetch"),
        ({"prefetch": 10**9}, "prefetch"),
        ({"n_step": 3}, "gamma"),
        ({"gamma": 0.5}, "terminated"),
        ({"beta": -1}, "beta"),
        ({"among": [0.5]}, "among"),
        ({"time_major": True}, "time_major"),
        ({"out": {}}, "out"),
        ({"device": "abacus"}, "abacus"),
    ],
)
def test_bad_options_fail_at_once(buffer, options, named):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=named):
        buffer.batches(**{"batch_size": 4} | options)


def test_an_empty_buffer_fails_at_next_and_works_once_written(target):
    buffer = target.replay(4)
    with buffer.batches(2) as batches:
        with pytest.raises(EmptyBufferError):
            next(batches)
        assert not workers()
        buffer.add({"x": 7})
        assert next(batches)["x"].tolist() == [7, 7]


def test_an_error_arrives_after_the_batches_before_it(buffer):
    draws = itertools.count()
    with spied(buffer, lambda: 1 / (next(draws) - 2)).batches(4, prefetch=8) as batches:
        next(batches), next(batches)
        with pytest.raises(ZeroDivisionError):
            next(batches)
        next(batches)


def test_closing_ends_the_thread_and_the_iteration(buffer):
    batches = buffer.batches(4)
    with pytest.raises(KeyError), batches:
        assert next(batches) and workers()
        raise KeyError
    assert not workers()
    assert list(batches) == []
    batches.close()


def test_dropping_ends_the_thread_and_lets_go_of_the_buffer(target, monkeypatch):
    monkeypatch.setattr(prefetch, "DROP_WAIT_SECONDS", PATIENCE)
    buffer = filled(target.replay(4), numbered(4))
    for _ in buffer.batches(4):
        assert workers()
        break
    assert not workers()
    buffer = weakref.ref(buffer)
    assert buffer() is None


def test_dropping_inside_a_buffer_call_does_not_deadlock(buffer, monkeypatch):
    monkeypatch.setattr(prefetch, "DROP_WAIT_SECONDS", 0.01)
    draws, waiting, locked = itertools.count(), threading.Event(), threading.Event()

    def drop():
        batches = spied(buffer, lambda: next(draws) and (waiting.set(), locked.wait(PATIENCE))).batches(4)
        next(batches)
        assert waiting.wait(PATIENCE)
        with buffer._store.lock:
            locked.set()
            del batches

    run_together(drop)
    wait_until(lambda: not workers())


def test_threads_share_an_iterator_and_close_stops_them_all(target, buffer):
    twin, taken = filled(target.replay(50), numbered(50)), []
    batches = buffer.batches(8)

    def learn():
        for batch in batches:
            taken.append(batch.ids.tolist())

    def close():
        wait_until(lambda: len(taken) > 100)
        batches.close()

    run_together(learn, learn, learn, close)
    assert sorted(taken) == sorted(twin.sample(8).ids.tolist() for _ in taken)


def test_batches_can_be_learned_from_whatever_mode_they_were_asked_in(target):
    with torch.inference_mode(), filled(target.replay(4), transitions(range(4))).batches(2) as batches:
        batch = next(batches)
    (batch["obs"] * torch.ones(2, device=target.device, requires_grad=True)).sum().backward()


def test_python_exits_cleanly_with_an_iterator_open():
    script = """
import atexit, threading, numpy as np
atexit.register(lambda: print([thread.name for thread in threading.enumerate()]))
import gpureplay
buffer = gpureplay.ReplayBuffer(4, device="cpu")
buffer.add({"x": np.zeros(10**5)})
batches = buffer.batches(8, prefetch=16)
next(batches)
"""
    assert python("-c", script).strip() == "['MainThread']"
