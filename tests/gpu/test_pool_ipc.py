"""A pool's copies stay in order across processes and streams, even behind a busy GPU."""

import pytest
import torch

from gpureplay import SlotPool
from tests.gpu.helpers import keep_busy, new_stream, no_waits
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
            keep_busy()
        pool.write(slots, step)
        parent.send(slots)
    parent.recv()


@pytest.mark.slow
def test_a_row_is_whole_before_it_counts_and_read_before_its_slot_is_reused(target):
    pool, batches = make(target, shared=True), []
    with workers("spawn") as spawn:
        actor = spawn(act, pool)
        for number in range(5):
            slots = actor.receive()
            if number % 2:
                batches.append((number, pool.gather([slots], release=False)))  # an unfinished write would show here
                keep_busy()  # and the next row here, if this gather gave up its slot early
            batches.append((number, pool.gather([slots])))
        actor.pipe.send("done")
        actor.finish()
    for number, batch in batches:
        assert batch["x"].device == pool.device
        assert batch["x"].unique().tolist() == [number]


def test_streams_of_one_process_are_ordered_without_a_wait(target):
    pool = make(target, shared=False)

    def write_read_and_overwrite(number):
        with new_stream():
            pool.write(pool.acquire(1), row(pool, number))
        with new_stream():
            keep_busy()
            batch = pool.gather([[0]])
        with new_stream():
            pool.write(pool.acquire(1), row(pool, 0))
        pool.release([0])
        return batch

    batch = write_read_and_overwrite(1)
    torch.cuda.synchronize()
    assert batch["x"].unique().tolist() == [1]

    step = row(pool, 2)
    with no_waits():
        pool.write(pool.acquire(1), step)
        batch = pool.gather([[0]])
    assert batch["x"].unique().tolist() == [2]


def test_capture_is_refused(target):
    pool = make(target, shared=False)
    slots, step = pool.acquire(1), row(pool, 1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        step["x"].add_(1)  # torch warns of an empty graph
        with pytest.raises(RuntimeError, match="cannot be captured"):
            pool.write(slots, step)
    assert pool.lengths(slots) == [0]
