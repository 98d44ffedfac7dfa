"""Inputs come from any device, calls from any stream."""

import pytest
import torch

from gpureplay import Prioritized
from tests.gpu.helpers import BATCH, ENVS, Loop, every_kind, keep_busy, rows, step

PLACES = {
    "numpy": lambda tensor, device: tensor.numpy(),
    "host": lambda tensor, device: tensor,
    "pinned": lambda tensor, device: tensor.pin_memory() if device == "cuda" else tensor,
    "device": lambda tensor, device: tensor.to(device),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("obs_place", ["numpy", "device"])
def test_inputs_from_anywhere_give_the_same_rows(target, place, obs_place):
    def put(tensor, place=place):
        return PLACES[place](tensor, target.device)

    buffer = target.replay(12, num_envs=ENVS, priority=Prioritized(alpha=1, eps=0))
    fields = {name: put(value, obs_place if name == "obs" else place) for name, value in step(0).items()}
    buffer.add(fields, mask=put(torch.tensor([True, False, True])), priorities=put(torch.tensor([2.0, 3.0, 4.0])))
    buffer.update_priorities(put(torch.tensor([2])), put(torch.tensor([6.0])))

    assert buffer.priorities(put(torch.arange(3))).tolist() == pytest.approx([2, 0, 6])
    for batch in buffer.get(put(torch.tensor([0, 2])), gamma=0.5), buffer.sample(8, gamma=0.5):
        outputs = [*batch.values(), batch.ids, batch.weights, batch.mask, batch.steps, batch.discounts]
        assert {tensor.device.type for tensor in outputs} == {target.device}
        torch.testing.assert_close(dict(batch.to("cpu")), rows(batch.ids.cpu()))


@pytest.mark.parametrize("place", ["numpy", "host", "pinned"])
def test_a_host_input_may_be_reused_while_the_gpu_is_behind(target, place):
    buffer, x = target.replay(64), PLACES[place](torch.zeros(5), target.device)
    buffer.add({"x": x})
    keep_busy(target)
    for t in range(1, 64):
        x[:] = t
        buffer.add({"x": x})
    x[:] = -1
    assert buffer.get(buffer.ids())["x"].tolist() == [[t] * 5 for t in range(64)]


@every_kind
def test_calls_on_different_streams_keep_their_order(target, kind):
    device = torch.get_device_module(target.device)
    loop, one_stream = Loop(target, kind), Loop(target, kind)
    loop.advance()
    one_stream.advance()
    late = {name: value.clone() for name, value in loop.inputs.items()}
    for value in loop.inputs.values():
        value.zero_()
    device.synchronize()

    with device.stream(device.Stream()):
        keep_busy(target)
        for name, value in late.items():  # a launch on any other stream would store the zeros
            loop.inputs[name].copy_(value)
        loop.buffer.add(loop.inputs)
    with device.stream(device.Stream()):
        batch = loop.buffer.sample(BATCH, **loop.read)
    device.synchronize()

    one_stream.buffer.add(one_stream.inputs)
    assert torch.equal(batch.ids, one_stream.buffer.sample(BATCH, **loop.read).ids)
    loop.assert_right(batch)
    loop.assert_right(loop.buffer.get(loop.buffer.ids(), **loop.read))
