"""Kernels that start before the one ahead has ended see all that it wrote."""

from unittest import mock

import pytest
import torch

from bench.graphs import capture
from gpureplay import Prioritized
from gpureplay_kernels.gpu import driver
from tests.gpu.helpers import ENVS, Loop, every_kind, keep_busy, rows

TURNS = 60


def history(target, kind, captured):
    """Nothing waits, and the turns queue up behind a busy GPU, so that they then run without a gap."""
    loop, seen = Loop(target, kind), []
    coming = rows(torch.arange(loop.t * ENVS, (loop.t + TURNS) * ENVS, device=target.device).view(TURNS, ENVS))
    turn = capture(loop.turn, target.device) if captured else loop.turn
    keep_busy(target)
    for t in range(TURNS):
        torch._foreach_copy_([*loop.inputs.values()], [values[t] for values in coming.values()])
        batch = turn()
        seen.append([tensor.clone() for tensor in (batch.ids, batch.weights, *batch.values())])
    loop.t += TURNS
    loop.assert_right(batch)
    return seen


@every_kind
@pytest.mark.parametrize("captured", [False, True], ids=["eager", "graph"])
def test_early_starts_change_no_result(target, kind, captured):
    with mock.patch.object(driver, "starts_early", lambda device: False):
        in_turn = history(target, kind, captured)
    torch.testing.assert_close(history(target, kind, captured), in_turn, rtol=0, atol=0)


def test_a_small_read_waits_for_the_end_of_a_large_write(target):
    envs = 2**16 if target.device == "cuda" else 64
    buffer = target.replay(envs, num_envs=envs, priority=Prioritized())
    steps = [{"x": torch.full((envs, 512), t, device=target.device)} for t in range(2)]
    buffer.add(steps[1])
    buffer.update_priorities(buffer.sample(64).ids, 2.0)
    keep_busy(target)
    batches = []
    for t in range(20):
        buffer.add(steps[t % 2])
        batches.append(buffer.sample(64))
    for t, batch in enumerate(batches):
        assert (batch.ids // envs == t + 1).all()
        assert (batch["x"] == t % 2).all()
