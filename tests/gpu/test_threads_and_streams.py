"""Calls on different streams and threads are ordered. A GPU is kept busy, so that a missing wait shows."""

import contextlib
import functools
import itertools

import pytest
import torch

from gpureplay import BufferFault, EmptyBufferError, Prioritized, ReplayBuffer
from gpureplay.distributed import Sharded
from tests.concurrency import only_rank, run_together
from tests.gpu.helpers import BATCH, Loop, every_kind, keep_busy
from tests.gpu.test_waits import no_waits

WIDTH = 4096


def new_stream(target):
    return torch.cuda.stream(torch.cuda.Stream()) if target.device == "cuda" else contextlib.nullcontext()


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
    with new_stream(target):
        keep_busy(target)
        buffer.extend(full(target, 64, 2))
    with new_stream(target):
        assert (buffer.sample(BATCH)["x"] == 2).all()


def test_a_write_waits_for_a_read_on_another_stream(target):
    buffer = warm(target)
    with new_stream(target):
        keep_busy(target)
        batch = buffer.sample(BATCH)
        with new_stream(target):
            buffer.extend(full(target, 64, 2))
        assert (batch["x"] == 1).all()


def test_a_dropped_buffers_memory_outlives_its_work_on_another_stream(target):
    buffer = warm(target)
    size, side = buffer._ring.table.memory.nbytes, new_stream(target)
    with side:
        keep_busy(target)
        batch = buffer.sample(BATCH)
    del buffer
    reused = torch.zeros(size, dtype=torch.uint8, device=target.device)
    with side:
        assert (batch["x"] == 1).all()
    assert not reused.any()


@every_kind
def test_a_loop_that_changes_stream_at_every_turn(target, kind):
    loop = Loop(target, kind)
    torch.get_device_module(target.device).synchronize()  # its last add must read the inputs before they change
    for _ in range(30):
        with new_stream(target):
            loop.advance()
            loop.assert_right(loop.turn())


def test_threads_on_streams_of_their_own_tear_no_row(target):
    buffer = warm(target)

    def write(writer):
        with new_stream(target):
            for step in range(100):
                buffer.extend(full(target, 16, 1000 * writer + step))

    def read():
        with new_stream(target):
            rows = [buffer.sample(BATCH)["x"] for _ in range(50)]
            assert all((x == x[:, :1]).all() for x in rows)

    run_together(functools.partial(write, 1), functools.partial(write, 2), read, read)
    assert buffer.ids().tolist() == list(range(3200, 3264))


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
    with new_stream(target), buffer.batches(BATCH, device=target.device) as batches:
        assert next(batches)["x"].device.type == target.device
        keep_busy(target)  # the batches below are dropped long before the learner's stream reads them
        seen = [(batch.ids.clone(), batch["x"].clone()) for batch in itertools.islice(batches, 12)]
        assert all((x == ids[:, None]).all() for ids, x in seen)
        assert len({tuple(ids.tolist()) for ids, _ in seen}) == 12


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
def test_a_warm_sharded_sample_does_not_wait(target, tmp_path):
    with only_rank(target.device, tmp_path):
        sharded, twin = Sharded(target.replay(8, priority=Prioritized())), target.replay(8, priority=Prioritized())
        beta = target.tensor(0.5)
        for buffer in (sharded, twin):
            buffer.extend({"x": list(range(8))}, priorities=list(range(1, 9)))
            for _ in range(2):
                buffer.sample(BATCH, beta=beta)
        with no_waits(target):
            batch = sharded.sample(BATCH, beta=beta)
        torch.testing.assert_close(batch.weights, twin.sample(BATCH, beta=beta).weights)

        sharded.clear()
        if target.defers_faults:
            assert sharded.sample(BATCH).weights.tolist() == [0] * BATCH
        with pytest.raises(BufferFault if target.defers_faults else EmptyBufferError):
            sharded.check()
            sharded.sample(BATCH)
