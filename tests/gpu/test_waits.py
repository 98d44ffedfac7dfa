"""Once warm, and given device inputs, no call waits for the GPU."""

import numpy as np
import pytest
import torch

from bench.graphs import capture
from gpureplay import BufferFault, Field, Prioritized
from tests.gpu.helpers import BATCH, Loop, every_kind, no_waits


@every_kind
def test_no_call_waits(target, kind):
    loop = Loop(target, kind)
    buffer, out = loop.buffer, loop.buffer.sample(BATCH, **loop.read)
    mask = target.tensor([True, False, True])

    def every_call():
        batch = loop.turn()
        buffer.sample(BATCH, out=out, **loop.read)
        buffer.sample(BATCH, among=batch.ids, **loop.read)
        buffer.get(batch.ids, **loop.read)
        buffer.update(batch.ids, {"action": batch["action"]})
        buffer.end_episodes(mask)
        buffer.add(loop.inputs, mask=mask, return_ids=True)
        buffer.extend({name: value[None] for name, value in loop.inputs.items()})
        buffer.add(loop.inputs | {"reward": 1, "truncated": False})
        buffer.end_episodes()
        if kind != "plain":
            buffer.add(loop.inputs, mask=mask, priorities=2.0)
            buffer.update_priorities(batch.ids[:, None], batch.weights[:, None].bfloat16().requires_grad_())
            buffer.priorities(batch.ids)

    every_call()
    with no_waits():
        every_call()
        buffer.clear()


HOLDERS = {
    "numpy": lambda values: values.numpy(),
    "tensor": lambda values: values,
    "pinned": lambda values: values.pin_memory(),
    "bfloat16": lambda values: values.bfloat16(),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("width", [17, 40_000], ids=["small", "large"])
def test_an_add_from_the_host_does_not_wait(target, width, holder):
    buffer, row = target.replay(8), HOLDERS[holder](torch.zeros(width))
    buffer.add({"x": row, "t": 0})
    with no_waits():
        for t in range(1, 6):
            row[:] = t
            buffer.add({"x": row, "t": t}, mask=torch.tensor(True))
    batch = buffer.get(buffer.ids())
    assert batch["t"].tolist() == list(range(6))
    assert (batch["x"] == batch["t"][:, None]).all()


@pytest.mark.parametrize("count", [4, 9000], ids=["small", "large"])
def test_ids_and_priorities_from_the_host_do_not_wait(target, count):
    buffer, ids = target.replay(4, priority=Prioritized()), torch.arange(count) % 4
    buffer.extend({"x": np.arange(4)})

    def calls(priority):
        buffer.update_priorities(ids.numpy(), torch.full((count,), priority, dtype=torch.float64).pin_memory())
        return buffer.priorities(ids)

    calls(1.0)
    with no_waits():
        priorities = calls(2.0)
    assert priorities.tolist() == [2] * count


def test_a_wider_integer_tensor_is_checked_without_a_wait_and_in_a_graph(target):
    buffer, value = target.replay(4, fields={"x": Field(dtype=torch.int16)}), target.tensor(5)
    buffer.add({"x": value})
    with no_waits():
        buffer.add({"x": value})
    replay = capture(lambda: buffer.add({"x": value}), "cuda")
    replay()
    buffer.check()
    assert buffer.get(buffer.ids())["x"].tolist() == [5] * 3
    value.fill_(2**15)
    replay()
    with pytest.raises(BufferFault, match=r"cannot hold.*x.*int16"):
        buffer.check()


@pytest.mark.parametrize("kind", ["prioritized", "distinct"])
def test_a_draw_that_finds_nothing_unknown_to_the_host_gives_blank_rows_and_a_fault(target, kind):
    buffer = target.replay(8, priority=Prioritized() if kind == "prioritized" else None)
    buffer.extend({"obs": [7, 8, 9], "next_obs": [8, 9, 10], "reward": 1, "terminated": False})
    read = {"n_step": 2, "gamma": 0.5, "replace": kind != "distinct"}
    clear = capture(buffer.clear, "cuda")
    batch = buffer.sample(3, **read)
    clear()
    buffer.sample(3, out=batch, **read)
    assert batch.ids.tolist() == [-1] * 3
    assert not any(x.any() for x in (*batch.values(), batch.mask, batch.weights, batch.steps, batch.discounts))
    with pytest.raises(BufferFault, match="nothing to draw"):
        len(buffer)
    assert len(buffer) == 0
    buffer.check()


def test_a_planted_wait_is_caught(target):
    x = target.tensor(1)
    with pytest.raises(RuntimeError, match="synchronizing"), no_waits():
        x.item()
    with pytest.raises((AssertionError, RuntimeError), match=r"waited|synchronizing"), no_waits():
        torch.cuda.synchronize()
    buffer = target.replay(1)
    buffer.add({"x": x})
    with pytest.raises(RuntimeError, match="synchronizing"), no_waits():
        len(buffer)
