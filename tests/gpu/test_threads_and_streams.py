"""Calls on different streams and threads are ordered. A GPU is kept busy, so that a missing wait shows."""

import functools
import itertools
from unittest import mock

import pytest
import torch

from gpureplay import Prioritized, ReplayBuffer
from tests import simulator
from tests.concurrency import run_together
from tests.gpu.helpers import BATCH, Loop, every_kind, keep_busy, new_stream, no_waits

WIDTH = 4096


def full(target, rows, value):
    return {"x": torch.full((rows, WIDTH), value, device=target.device)}


def warm(target):
    """A buffer of ones whose kernels are compiled, since compiling would outlast the busy GPU."""
    buffer = target.replay(64)
    buffer.extend(full(target, 64, 1))
    buffer.sample(BATCH)
    return buffer


def test_a_read_waits_for_a_write_on_another_stream(target):
    buffer = warm(target)
    with new_stream():
        keep_busy()
        buffer.extend(full(target, 64, 2))
    with new_stream():
        assert (buffer.sample(BATCH)["x"] == 2).all()


def test_a_write_waits_for_a_read_on_another_stream(target):
    buffer = warm(target)
    with new_stream():
        keep_busy()
        batch = buffer.sample(BATCH)
        with new_stream():
            buffer.extend(full(target, 64, 2))
        assert (batch["x"] == 1).all()


def test_a_dropped_buffers_memory_outlives_its_work_on_another_stream(target):
    buffer = warm(target)
    size, side = buffer._store.ring.table.memory.nbytes, new_stream()
    with side:
        keep_busy()
        batch = buffer.sample(BATCH)
    del buffer
    reused = torch.zeros(size, dtype=torch.uint8, device=target.device)
    with side:
        assert (batch["x"] == 1).all()
    assert not reused.any()


@every_kind
def test_a_loop_that_changes_stream_at_every_turn(target, kind):
    loop = Loop(target, kind)
    torch.cuda.synchronize()  # its last add must read the inputs before they change
    for _ in range(30):
        with new_stream():
            loop.advance()
            loop.assert_right(loop.turn())


def test_threads_on_streams_of_their_own_tear_no_row(target):
    buffer = warm(target)

    def write(writer):
        with new_stream():
            for step in range(40):
                buffer.extend(full(target, 16, 1000 * writer + step))

    def read():
        with new_stream():
            rows = [buffer.sample(BATCH)["x"] for _ in range(20)]
            assert all((x == x[:, :1]).all() for x in rows)

    run_together(functools.partial(write, 1), functools.partial(write, 2), read, read)
    assert buffer.ids().tolist() == list(range(1280, 1344))


def test_a_call_may_be_the_first_thing_that_a_thread_does(target):
    buffer, step = warm(target), full(target, 64, 2)
    out = buffer.sample(BATCH)
    run_together(lambda: buffer.extend(step))
    run_together(lambda: buffer.sample(BATCH, out=out))
    assert (out["x"] == 2).all()


@pytest.mark.parametrize("stored_on", ["host", "device"])
def test_prefetched_batches_stay_intact_under_a_slow_learner(target, stored_on):
    buffer = ReplayBuffer(64, device="cpu") if stored_on == "host" else target.replay(64)
    buffer.extend({"x": torch.arange(64)[:, None].expand(64, WIDTH)})
    with new_stream(), buffer.batches(BATCH, device=target.device) as batches:
        assert next(batches)["x"].device.type == target.device
        keep_busy()  # the batches below are dropped long before the learner's stream reads them
        seen = [(batch.ids.clone(), batch["x"].clone()) for batch in itertools.islice(batches, 12)]
        assert all((x == ids[:, None]).all() for ids, x in seen)
        assert len({tuple(ids.tolist()) for ids, _ in seen}) == 12


def test_uploads_leave_from_pinned_memory_and_the_learner_never_waits(target):
    buffer = ReplayBuffer(64, device="cpu")
    buffer.extend({"x": torch.arange(64)[:, None].expand(64, WIDTH)})
    with buffer.batches(BATCH, device="cuda") as batches, no_waits():
        seen = [*itertools.islice(batches, 4)]
    assert all((batch["x"] == batch.ids[:, None]).all() for batch in seen)


def test_downloads_have_arrived_when_they_are_handed_over(target):
    buffer = warm(target)
    keep_busy()
    with buffer.batches(BATCH, device="cpu") as batches:
        batch = next(batches)
        assert batch["x"].is_cpu and batch["x"].eq(1).all() and batch.mask.numpy().all()


CALLS = {
    "add": lambda b: b.add({"x": 1}),
    "extend": lambda b: b.extend({"x": [1, 2]}),
    "end_episodes": lambda b: b.end_episodes(),
    "sample": lambda b: b.sample(1),
    "among": lambda b: b.sample(1, among=[0]),
    "get": lambda b: b.get([0]),
    "update": lambda b: b.update([0], {"x": [1]}),
    "update_priorities": lambda b: b.update_priorities([0], [1.0]),
    "priorities": lambda b: b.priorities([0]),
    "episode_bounds": lambda b: b.episode_bounds([0]),
    "goal_ids": lambda b: b.goal_ids([0]),
    "keep_newest": lambda b: b.keep_newest(1),
    "reset_max_priority": lambda b: b.reset_max_priority(),
    "reseed": lambda b: b.reseed(1),
    "ids": lambda b: b.ids(),
    "len": len,
    "check": lambda b: b.check(),
    "clear": lambda b: b.clear(),
    "state_dict": lambda b: b.state_dict(),
}


@pytest.mark.filterwarnings("ignore:.*episode:RuntimeWarning")
@pytest.mark.parametrize("name", CALLS)
def test_every_call_joins_the_order_under_the_lock_and_only_a_change_of_stream_waits(target, name):
    """The simulator also reports a call that touches the buffer before its wait."""

    def wait_stream(stream, other):
        waits.append(buffer._store.lock._is_owned())
        really_wait(stream, other)

    buffer, waits, really_wait = target.replay(4, priority=Prioritized()), [], torch.cuda.Stream.wait_stream
    with mock.patch.object(torch.cuda.Stream, "wait_stream", wait_stream):
        buffer.add({"x": 0})
        with new_stream():
            CALLS[name](buffer)
            buffer.add({"x": 0})
        assert waits == [True]
        run_together(lambda: CALLS[name](buffer))  # A new thread is on the default stream.
        assert waits == [True] * 2


def test_memory_that_a_buffer_takes_later_outlives_its_work_on_another_stream(target):
    buffer, side = warm(target), torch.cuda.Stream()
    with torch.cuda.stream(side):
        buffer.end_episodes()
    ids = buffer.ids()
    buffer.episode_bounds(ids)  # It allocates the index of episodes.
    with torch.cuda.stream(side):
        keep_busy()
        first = buffer.episode_bounds(ids)[0]
    del buffer
    reused = [torch.full((size,), 7, dtype=torch.uint8, device="cuda") for size in (8, 256) * 20]
    side.synchronize()
    assert first.tolist() == [0] * 64 and torch.cat(reused).eq(7).all()


def test_a_prefetched_read_waits_for_the_buffers_last_call_and_not_for_the_learner(target):
    buffer, twos, weights = warm(target), full(target, 64, 2), target.tensor(1)
    with buffer.batches(BATCH, device="cpu", prefetch=1) as batches:
        next(batches)
        buffer.extend(twos)
        keep_busy()
        weights.add_(1)
        learned = torch.cuda.current_stream().record_event()
        *_, batch = itertools.islice(batches, 4)
        has_passed = simulator.is_awaited if target.simulated else torch.cuda.Event.query
        assert not has_passed(learned)
        assert weights.item() == 2 and has_passed(learned)
    assert (batch["x"] == 2).all()


def test_a_prefetched_read_does_wait_for_a_write_behind_the_learner(target):
    buffer, twos = warm(target), full(target, 64, 2)
    with buffer.batches(BATCH, device="cpu", prefetch=1) as batches:
        next(batches)
        keep_busy()
        buffer.extend(twos)
        *_, batch = itertools.islice(batches, 3)
    assert (batch["x"] == 2).all()


def test_no_read_runs_ahead_of_a_graph_that_writes(target):
    buffer, step = warm(target), full(target, 64, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        buffer.extend(step)
    with buffer.batches(BATCH, device="cpu") as batches:
        for value in range(2, 5):
            keep_busy()
            step["x"].fill_(value)
            graph.replay()
            batch = next(batches)
            assert batch["x"].is_cpu and (batch["x"] == value).all()
    assert [*batches] == []


def test_a_prefetched_read_sees_what_the_learner_has_done_to_its_options(target):
    buffer, among = warm(target), torch.tensor([3], device=target.device)
    with buffer.batches(BATCH, among=among, prefetch=1) as batches:
        assert next(batches).ids.tolist() == [3] * BATCH
        keep_busy()
        among.fill_(5)
        *_, batch = itertools.islice(batches, 3)
        assert batch.ids.tolist() == [5] * BATCH
