"""Inputs come from any device, calls from any stream, and a buffer may be on a GPU that is not the current one."""

import pytest
import torch

from gpureplay import Prioritized
from tests.gpu.helpers import BATCH, ENVS, Loop, every_kind, keep_busy, new_stream, rows, step

PLACES = {
    "numpy": lambda tensor, device: tensor.numpy(),
    "host": lambda tensor, device: tensor,
    "pinned": lambda tensor, device: tensor.pin_memory(),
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
    keep_busy()
    for t in range(1, 64):
        x[:] = t
        buffer.add({"x": x})
    x[:] = -1
    assert buffer.get(buffer.ids())["x"].tolist() == [[t] * 5 for t in range(64)]


@every_kind
def test_calls_on_different_streams_keep_their_order(target, kind):
    loop, one_stream = Loop(target, kind), Loop(target, kind)
    loop.advance()
    one_stream.advance()
    late = {name: value.clone() for name, value in loop.inputs.items()}
    for value in loop.inputs.values():
        value.zero_()
    torch.cuda.synchronize()

    with new_stream():
        keep_busy()
        for name, value in late.items():  # a launch on any other stream would store the zeros
            loop.inputs[name].copy_(value)
        loop.buffer.add(loop.inputs)
    with new_stream():
        batch = loop.buffer.sample(BATCH, **loop.read)
    torch.cuda.synchronize()

    one_stream.buffer.add(one_stream.inputs)
    assert torch.equal(batch.ids, one_stream.buffer.sample(BATCH, **loop.read).ids)
    loop.assert_right(batch)
    loop.assert_right(loop.buffer.get(loop.buffer.ids(), **loop.read))


@pytest.fixture
def second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return torch.device("cuda", 1)


def test_a_buffer_on_the_second_gpu_takes_rows_from_the_first_and_leaves_it_current(target, second_gpu):
    loop, twin = Loop(target, "prioritized", device=second_gpu), Loop(target, "prioritized")
    loop.inputs = twin.inputs
    loop.advance()
    twin.advance()
    batch = loop.turn()
    loop.assert_right(batch)
    assert {tensor.device for tensor in (*batch.values(), batch.ids, batch.weights)} == {second_gpu}
    assert batch.ids.tolist() == twin.turn().ids.tolist() and torch.cuda.current_device() == 0


def test_a_capture_on_another_gpu_does_not_stop_the_ordering(target, second_gpu):
    loop, x = Loop(target, "prioritized", device=second_gpu), target.tensor(0)
    out, side = loop.turn(), torch.cuda.Stream(second_gpu)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        x.add_(1)
        with torch.cuda.stream(side), torch.cuda.device(0):
            loop.buffer.sample(BATCH, out=out)
    assert loop.buffer.get(loop.buffer.ids()).mask.all() and torch.equal(
        out["obs"].cpu(), rows(out["action"].cpu())["obs"]
    )


@pytest.mark.parametrize("destination", ["cpu", "cuda:0"])
def test_prefetched_batches_leave_the_second_gpu_after_the_work_that_made_their_options(
    target, second_gpu, destination
):
    buffer = target.replay(8, device=second_gpu)
    buffer.extend({"x": torch.arange(8)})
    with buffer.batches(
        4, among=(among := torch.zeros(1, dtype=torch.int64, device=second_gpu)), device=destination
    ) as batches:
        with torch.cuda.device(second_gpu):
            keep_busy()
        among.fill_(5)
        batch = next(batches)
    assert {tensor.device for tensor in (batch["x"], batch.ids, batch.mask)} == {torch.device(destination)}
    assert batch["x"].tolist() == [5] * 4
