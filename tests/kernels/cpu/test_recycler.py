"""Large batches reuse the memory of dropped ones, and never that of a live one."""

import sys

import numpy as np
import pytest
import torch

from gpureplay import ReplayBuffer
from gpureplay_kernels.cpu import recycler


@pytest.fixture
def buffer():
    buffer = ReplayBuffer(3, device="cpu")
    buffer.extend({"x": np.arange(3.0).repeat(2**20).reshape(3, -1)})
    return buffer


def test_a_dropped_batchs_memory_serves_the_next(buffer):
    address = buffer.get([0])["x"].data_ptr()
    elsewhere = np.empty(2**23 + 64, np.uint8)  # which the allocator would have given it to
    assert buffer.get([1])["x"].data_ptr() == address != elsewhere.ctypes.data


@pytest.mark.parametrize(
    "keep",
    [lambda x: x, lambda x: x[0, :2], lambda x: x.numpy()[0], np.from_dlpack, lambda x: x.view(torch.int64).detach()],
)
def test_any_view_keeps_the_memory_to_itself(buffer, keep):
    kept = keep(buffer.get([0])["x"])
    for _ in range(3):
        assert buffer.get([2])["x"].min() == 2
    assert not kept.any()


def test_live_batches_of_mixed_sizes_never_overlap(buffer):
    rng, live = np.random.default_rng(0), {}
    for _ in range(40):
        row = rng.integers(3)
        live[rng.integers(4)] = row, buffer.get([row] * rng.integers(1, 3))["x"]
        assert all((x[:, ::4096] == row).all() for row, x in live.values())


def test_what_is_kept_is_bounded(buffer, monkeypatch):
    monkeypatch.setattr(recycler, "KEPT_BLOCKS", 16)
    kept = buffer._store.ring.recycler._blocks
    batches = [buffer.get([0]) for _ in range(20)]
    buffer.get([2])
    assert not any(batch["x"].any() for batch in batches)
    batches.clear()
    assert len(kept) == 16
    monkeypatch.setattr(recycler, "KEPT_BYTES", 2**25)
    buffer.get([0, 1])
    assert 0 < sum(block.size for _, block in kept) <= 2**25


def test_dropping_a_batch_runs_no_code_that_would_swallow_ctrl_c(buffer):
    batch, calls, before = buffer.get([0]), [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    del batch
    sys.setprofile(before)
    assert calls == []
