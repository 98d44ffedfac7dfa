"""Offloaded rows are in the host's memory, at their stated size, for as long as their buffer lives."""

import gc
from unittest import mock

import psutil
import pytest
import torch

from bench.graphs import capture
from gpureplay import _memory
from gpureplay_kernels.gpu import driver
from tests.gpu.helpers import CAPACITY, ENVS, Loop, every_kind, keep_busy

MB = 2**20
ROWS = 1100  # of a megabyte, so that a power of two would be nearly twice as much


def row(target, value):
    return {"x": torch.full((MB,), value, dtype=torch.uint8, device=target.device), "t": value}


def memory():
    """The bytes that this process has of the host's memory, and that torch has of the card's."""
    return psutil.Process().memory_info().rss, torch.cuda.memory_allocated()


@every_kind
def test_a_graph_writes_and_reads_offloaded_rows(target, kind):
    loop = Loop(target, kind, offload=["obs", "next_obs", "action"])
    replay = capture(loop.turn, target.device)
    for _ in range(2 * CAPACITY // ENVS):
        loop.advance()
        loop.assert_right(replay())
    loop.buffer.check()


def test_it_takes_its_stated_size_on_the_host_and_gives_it_back(target):
    target.replay(2, offload=["x"]).add(row(target, 0))  # compiles
    buffer, (host, card) = target.replay(ROWS, offload=["x"]), memory()
    buffer.add(row(target, 1))
    assert ROWS * MB <= buffer.nbytes < (ROWS + 1) * MB
    assert memory()[0] - host == pytest.approx(buffer.nbytes, abs=32 * MB)
    assert memory()[1] - card < 4 * MB
    gc.disable()
    try:
        del buffer
        assert memory()[0] - host < 32 * MB
    finally:
        gc.enable()


def test_a_read_that_is_still_queued_outlives_the_buffer(target):
    buffer = target.replay(64, offload=["x"])
    buffer.add(row(target, 7))
    buffer.sample(4)
    keep_busy()
    batch = buffer.sample(4)
    del buffer
    target.replay(64, offload=["x"]).add(row(target, 9))
    assert batch["x"].unique().tolist() == [7]


def test_dropping_one_does_not_spoil_a_capture(target):
    buffers, x = [target.replay(4, offload=["x"])], torch.zeros(1, device=target.device)
    buffers[0].add(row(target, 1))
    replay = capture(lambda: (buffers.clear(), x.add_(1)), target.device)
    assert replay()[1].item() == 1


def test_one_that_was_dropped_during_a_capture_is_freed_before_the_next_needs_room(target):
    buffers, x = [target.replay(4, offload=["x"])], torch.zeros(1, device=target.device)
    buffers[0].add({"x": 1})
    library, freed_by_then = driver.library(), []
    with mock.patch.object(library, "cuMemFreeHost", wraps=library.cuMemFreeHost) as free:
        capture(lambda: (buffers.clear(), x.add_(1)), target.device)
        assert not free.called
        with mock.patch.object(_memory, "require_memory", lambda *_: freed_by_then.append(free.called)):
            target.replay(4, offload=["x"]).add({"x": 1})
    assert set(freed_by_then) == {True}


def test_only_the_host_need_have_room(target):
    with mock.patch.object(_memory, "_free_on_gpu", lambda device: 64 * MB):
        with pytest.raises(MemoryError, match="offload="):
            target.replay(256).add(row(target, 1))
        target.replay(256, offload=["x"]).add(row(target, 1))
    with pytest.raises(MemoryError, match=r"the offloaded part .* 'cpu' has"):
        target.replay(2**26, offload=["x"]).add(row(target, 1))


def test_memory_that_cannot_be_locked_is_an_error_that_changes_nothing(target):
    buffer = target.replay(4, offload=["x"])
    out_of_memory = mock.patch.object(driver.library(), "cuMemHostAlloc", lambda *arguments: 2)
    with out_of_memory, pytest.raises(MemoryError, match=r"could not lock them .*out of memory"):
        buffer.add(row(target, 1))
    buffer.add({"x": 5})
    assert buffer.sample(1)["x"].tolist() == [5]
