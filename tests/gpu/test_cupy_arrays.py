"""Real CuPy arrays in and out, on either GPU backend."""

import contextlib

import pytest
import torch

from gpureplay import Prioritized
from tests.gpu.helpers import ENVS, keep_busy, no_waits, rows, step

pytestmark = pytest.mark.needs("card")  # CuPy's arrays need a real driver.


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def as_torch_stream(stream):
    return torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr))


def test_arrays_go_into_every_write_without_a_wait(target, cupy):
    buffer = target.replay(12, num_envs=ENVS, priority=Prioritized())
    fields = {name: cupy.asarray(value.numpy()) for name, value in step(0).items()}
    mask, priorities = cupy.asarray([True, False, True]), cupy.asarray([2.0, 3.0, 4.0])
    ids, actions = cupy.asarray([2]), cupy.asarray([2])
    for surrounding in (contextlib.nullcontext, no_waits):  # The first turn warms up.
        with surrounding():
            buffer.add(fields, mask=mask, priorities=priorities)
            buffer.update_priorities(ids, priorities[1:2])
            buffer.update(ids, {"action": actions})
            buffer.end_episodes(mask)
    assert buffer.priorities([0, 1, 2]).tolist() == [2, 0, 3]
    torch.testing.assert_close(dict(buffer.get([0, 2]).to("cpu")), rows(torch.tensor([0, 2])))


@pytest.mark.parametrize("dtype", ["bool", "uint16", "float16", "complex64"])
def test_any_strides_arrive_right(target, cupy, dtype):
    whole = cupy.asarray((torch.arange(36).view(3, 3, 4) % 7).numpy().astype(dtype))
    for given in (whole.transpose(1, 0, 2), whole[::-1, :, ::-2], cupy.broadcast_to(whole[0], (3, 3, 4))):
        buffer = target.replay(4)
        buffer.extend({"x": given})
        assert buffer.get([0, 1, 2])["x"].cpu().numpy().tolist() == given.get().tolist()


@pytest.mark.parametrize("late", ["cupy", "torch"])
def test_a_write_is_ordered_with_the_arrays_stream(target, cupy, late):
    buffer, stream = target.replay(4), cupy.cuda.Stream(non_blocking=True)
    with stream:
        x = cupy.zeros(5, "float32")
        x.fill(3)  # compiles the fill
        buffer.add({"x": x})
        torch.cuda.synchronize()
        with as_torch_stream(stream) if late == "cupy" else torch.cuda.stream(None):
            keep_busy()
        x.fill(1)
        buffer.add({"x": x})
        x.fill(2)
    assert buffer.get([1])["x"].tolist() == [[1] * 5]


def test_a_graph_reads_the_array_when_it_is_replayed(target, cupy):
    buffer, x, graph = target.replay(4), cupy.zeros(5, "float32"), torch.cuda.CUDAGraph()
    buffer.add({"x": x})
    with torch.cuda.graph(graph):
        buffer.add({"x": x})
    x.fill(1)
    graph.replay()
    assert buffer.get(buffer.ids())["x"].tolist() == [[0] * 5, [1] * 5]


def test_to_cupy_gives_views_that_are_ready_on_cupys_stream(target, cupy):
    buffer = target.replay(12, num_envs=ENVS)
    buffer.add(step(0))
    batch = buffer.sample(64, gamma=0.5)
    batch["action"].fill_(-1)
    keep_busy()
    buffer.sample(64, gamma=0.5, out=batch)
    with cupy.cuda.Stream(non_blocking=True):
        views = batch.to_cupy()
        actions = views["action"].get()
    assert actions.tolist() == batch.ids.tolist()
    for view, tensor in [*zip(views.values(), batch.values(), strict=True), (views.discounts, batch.discounts)]:
        assert isinstance(view, cupy.ndarray)
        assert (view.data.ptr, view.shape) == (tensor.data_ptr(), tensor.shape)
