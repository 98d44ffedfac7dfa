"""What a pool launches. It is on the `meta` device, where any wait for a value raises."""

import torch

from bench.stubs import triton_driver
from bench.stubs.scenarios import meta
from gpureplay import SlotPool

from .test_compiled import TorchKernels, compiled_only  # noqa: F401

UPLOAD = "aten::_to_copy"


def step(*lead):
    return {"obs": meta(*lead, 84, 84, dtype=torch.uint8), "state": (meta(*lead, 5), meta(*lead, dtype=torch.int64))}


def test_a_write_and_a_gather_are_one_launch_each_whatever_their_size():
    driver = triton_driver.install()
    pool = SlotPool(100_000, 16, step(), device="meta", backend="triton")  # 11 GB
    for count, steps in [(1, 1), (16, 16), (3, 100)]:
        trajectories, rows = [[] for _ in range(count)], step(count)
        for t in range(steps):
            if t % pool.slot_length == 0:
                slots = pool.acquire(count)
                trajectories = [[*own, slot] for own, slot in zip(trajectories, slots, strict=True)]
            with driver.launched() as launches, TorchKernels() as by_torch:
                pool.write(slots, rows)
            assert (launches, by_torch.names) == (["scatter_slots"], [UPLOAD])

        with driver.launched() as launches, TorchKernels() as by_torch:
            batch = pool.gather(trajectories)
        assert (launches, by_torch.names) == (["gather_slots"], [UPLOAD] * 3)  # the plan, lengths and mask
        assert batch["obs"].shape == (count, steps, 84, 84)
        assert {tensor.device.type for tensor in (batch["obs"], batch.lengths, batch.mask)} == {"meta"}
    assert [name for name, _ in driver.binaries] == ["scatter_slots", "gather_slots"]
