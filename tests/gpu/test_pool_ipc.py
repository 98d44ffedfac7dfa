"""A pool's copies stay in order across processes and streams, even behind a busy GPU."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from gpureplay import SlotPool
from tests.gpu.helpers import keep_busy, needs_a_gpu
from tests.gpu.test_waits import no_waits, pytestmark  # noqa: F401
from tests.pool.workers import PATIENCE, workers

WIDTH = 4096


def make(target, shared):
    """A pool of one row, with both kernels compiled, since compiling would outlast `keep_busy`."""
    pool = SlotPool(1, 1, {"x": torch.zeros(WIDTH)}, device=target.device, backend=target.backend, shared=shared)
    pool.write(pool.acquire(1), row(pool, -1))
    pool.gather([[0]])
    return pool


def row(pool, number):
    return {"x": torch.full((1, WIDTH), float(number), device=pool.device)}


def act(pool, parent):
    """Waits for the one slot each time. Rows 1 and 3 queue behind other work; 2 and 4 land at once."""
    for number in range(5):
        step = row(pool, number)
        slots = pool.acquire(1, PATIENCE)
        if number % 2:
            keep_busy(SimpleNamespace(device=pool.device.type))
        pool.write(slots, step)
        parent.send(slots)
    parent.recv()


def test_a_row_is_whole_before_it_counts_and_read_before_its_slot_is_reused(target):
    if target.is_slow:
        pytest.skip("a worker would run the unchecked interpreter")
    pool, batches = make(target, shared=True), []
    with workers("spawn") as spawn:
        actor = spawn(act, pool)
        for number in range(5):
            slots = actor.receive()
            if number % 2:
                batches.append((number, pool.gather([slots], release=False)))  # an unfinished write would show here
                keep_busy(target)  # and the next row here, if this gather gave up its slot early
            batches.append((number, pool.gather([slots])))
        actor.pipe.send("done")
        actor.finish()
    for number, batch in batches:
        assert batch["x"].device == pool.device
        assert batch["x"].unique().tolist() == [number]


def test_streams_of_one_process_are_ordered_without_a_wait(target):
    def on_a_new_stream():
        return torch.cuda.stream(torch.cuda.Stream()) if target.device == "cuda" else contextlib.nullcontext()

    pool = make(target, shared=False)

    def write_read_and_overwrite(number):
        with on_a_new_stream():
            pool.write(pool.acquire(1), row(pool, number))
        with on_a_new_stream():
            keep_busy(target)
            batch = pool.gather([[0]])
        with on_a_new_stream():
            pool.write(pool.acquire(1), row(pool, 0))
        pool.release([0])
        return batch

    batch = write_read_and_overwrite(1)
    if target.device == "cuda":
        torch.cuda.synchronize()
    assert batch["x"].unique().tolist() == [1]

    step = row(pool, 2)
    with no_waits(target):
        pool.write(pool.acquire(1), step)
        batch = pool.gather([[0]])
    assert batch["x"].unique().tolist() == [2]


def test_capture_is_refused(target):
    needs_a_gpu(target)
    pool = make(target, shared=False)
    slots, step = pool.acquire(1), row(pool, 1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        step["x"].add_(1)  # torch warns of an empty graph
        with pytest.raises(RuntimeError, match="cannot be captured"):
            pool.write(slots, step)
    assert pool.lengths(slots) == [0]
