"""Kernels that start before the one ahead has ended see all that it wrote."""

from unittest import mock

import pytest
import torch

from bench.graphs import capture
from gpureplay import Prioritized
from gpureplay_kernels.gpu import driver
from tests import simulator
from tests.gpu.helpers import ENVS, Loop, every_kind, keep_busy, rows

TURNS = 25


def history(target, kind, captured):
    """Nothing waits, and the turns queue up behind a busy GPU, so that they then run without a gap."""
    loop, seen = Loop(target, kind), []
    coming = rows(torch.arange(loop.t * ENVS, (loop.t + TURNS) * ENVS, device=target.device).view(TURNS, ENVS))
    turn = capture(loop.turn, target.device) if captured else loop.turn
    keep_busy()
    for t in range(TURNS):
        torch._foreach_copy_([*loop.inputs.values()], [values[t] for values in coming.values()])
        batch = turn()
        seen.append([tensor.clone() for tensor in (batch.ids, batch.weights, *batch.values())])
    loop.t += TURNS
    loop.assert_right(batch)
    return seen


@every_kind
@pytest.mark.parametrize("captured", [False, True], ids=["eager", "graph"])
@pytest.mark.slow
def test_early_starts_change_no_result(target, kind, captured):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("kernels start early from compute capability 9.0 on")
    with mock.patch.object(driver, "starts_early", lambda device: False):
        in_turn = history(target, kind, captured)
    torch.testing.assert_close(history(target, kind, captured), in_turn, rtol=0, atol=0)


@pytest.mark.needs("simulator")
@pytest.mark.parametrize("captured", [False, True], ids=["eager", "graph"])
def test_every_kernel_starts_early_where_the_gpu_can(target, captured):
    loop = Loop(target, "frames")
    turn = capture(loop.turn, target.device) if captured else loop.turn
    with simulator.launches() as seen:
        turn()
    kernels = {(each.starts_early, each.replayed) for each in seen if each.kind == "kernel"}
    assert kernels == {(torch.cuda.get_device_capability() >= (9, 0), captured)}


@pytest.mark.needs("simulator")
def test_a_kernel_that_does_not_wait_for_the_one_ahead_is_caught(target):
    """The simulator overlaps no kernels. It requires what makes an overlap safe, of every launch in every test."""
    device = max(range(2), key=torch.cuda.get_device_capability)
    buffer = target.replay(4, device=device)
    buffer.add({"x": 1})
    with simulator.launches() as seen:
        buffer.sample(2)
    hasty = seen[-1].ptx.replace("griddepcontrol.wait", "griddepcontrol.launch_dependents")
    with simulator.replaced(seen[-1], hasty), pytest.raises(RuntimeError, match="read_rows: it starts early"):
        buffer.sample(2)
    assert len(simulator.take_faults()) == 1


def test_a_small_read_waits_for_the_end_of_a_large_write(target):
    envs = 64 if target.simulated else 2**16
    buffer = target.replay(envs, num_envs=envs, priority=Prioritized())
    steps = [{"x": torch.full((envs, 512), t, device=target.device)} for t in range(2)]
    buffer.add(steps[1])
    buffer.update_priorities(buffer.sample(64).ids, 2.0)
    keep_busy()
    batches = []
    for t in range(20):
        buffer.add(steps[t % 2])
        batches.append(buffer.sample(64))
    for t, batch in enumerate(batches):
        assert (batch.ids // envs == t + 1).all()
        assert (batch["x"] == t % 2).all()
