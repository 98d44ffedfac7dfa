"""Offsets live in device memory, which waits, streams and graphs must respect."""

import gc

import pytest
import torch

from gpureplay import Prioritized
from gpureplay_kernels.gpu import offsets as device_offsets
from tests.behaviour.helpers import assert_same, filled
from tests.behaviour.test_offsets import CHUNKS, assert_chunks, steps
from tests.gpu.helpers import keep_busy, new_stream, no_waits


@pytest.fixture
def buffer(target, monkeypatch):
    """It keeps only its latest offsets."""
    monkeypatch.setattr(device_offsets, "KEPT_OFFSETS", 1)
    buffer = filled(target.replay(12), steps())
    buffer.sample(9, offsets=CHUNKS)
    return buffer


def forget_offsets(buffer):
    """Returns tensors of ones, in whatever small memory that has freed."""
    buffer._store.plans.clear()
    buffer.sample(9, offsets={"x": 0})
    gc.collect()
    return [torch.ones(64, dtype=torch.int32, device="cuda") for _ in range(32)]


def test_new_offsets_do_not_wait(buffer):
    with no_waits():
        few = buffer.sample(9, offsets={"x": [3, 0]})
        many = buffer.sample(1, offsets=dict.fromkeys(["x", "y"], range(4096)))
    assert_same(few["x"][:, 1], few.ids + 1)
    assert many.valid["y"].sum() == 4 - many.ids % 4


def test_a_graph_keeps_its_offsets(buffer):
    buffer._store.plans.clear()  # So does a write that makes the frames grow.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        batch = buffer.sample(16, offsets=CHUNKS)
    held, seen = forget_offsets(buffer), set()
    for _ in range(2):
        graph.replay()
        assert_chunks(batch)
        seen.add(tuple(batch.ids.tolist()))
    assert len(seen) == 2 and all(each.all() for each in held)


def test_offsets_cannot_be_new_in_a_capture(buffer):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        buffer.sample(9, offsets=CHUNKS)
        with pytest.raises(RuntimeError, match="these offsets must come before"):
            buffer.sample(9, offsets={"x": 2})
    batch = buffer.get([0], offsets={"x": 2})
    assert batch["x"].tolist() == [3]


def test_a_read_on_another_stream_keeps_its_offsets(buffer):
    with new_stream():
        keep_busy()
        batch = buffer.sample(9, offsets=CHUNKS)
        held = forget_offsets(buffer)
    held += [torch.ones(64, dtype=torch.int32, device="cuda") for _ in range(32)]
    torch.cuda.synchronize()
    assert_chunks(batch)


@pytest.mark.needs("card")  # CuPy's arrays need a real driver.
def test_validity_is_viewed_by_cupy(buffer):
    pytest.importorskip("cupy")
    batch = buffer.sample(9, offsets=CHUNKS)
    valid = batch.to_cupy().valid["y"]
    assert (valid.data.ptr, valid.shape) == (batch.valid["y"].data_ptr(), (9,))


@pytest.mark.slow
def test_the_plan_of_offsets_leaves_the_masses_of_a_large_draw_alone(target):
    buffer = filled(target.replay(12, priority=Prioritized(alpha=1, eps=0)), steps(), priorities=range(1, 13))
    batch = buffer.sample(8200 if target.backend == "triton" else 32_800, offsets=CHUNKS, beta=1.0)
    assert_chunks(batch)
    torch.testing.assert_close(batch.weights.cpu(), 1 / (batch.ids.cpu() + 1))
