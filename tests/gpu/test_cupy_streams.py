"""CuPy arrays in and out, with torch's tensors and streams in the place of CuPy's, which the simulator cannot make."""

import contextlib
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gpureplay import Prioritized, ReplayBuffer
from tests.gpu.helpers import keep_busy, launches, no_waits


class Array:
    """As much of `cupy.ndarray` as may be used: a view of a tensor, in which the axes `backwards` are reversed."""

    device = SimpleNamespace(id=0)

    def __init__(self, tensor, backwards=()):
        self.tensor, self._backwards, self.itemsize, self.ndim = tensor, {*backwards}, tensor.itemsize, tensor.ndim
        signs = [-1 if axis in backwards else 1 for axis in range(self.ndim)]
        self.strides = tuple(sign * stride * self.itemsize for sign, stride in zip(signs, tensor.stride(), strict=True))

    def __getitem__(self, slices):
        return Array(self.tensor, self._backwards ^ {axis for axis, each in enumerate(slices) if each.step < 0})

    def __dlpack__(self, *, stream):
        assert stream == -1
        assert not self._backwards  # Torch would not survive negative strides.
        return torch.utils.dlpack.to_dlpack(self.tensor)


@pytest.fixture(autouse=True)
def cupys_stream(target, monkeypatch):
    """Its `ptr` is the handle of the stand-in's current stream. The CuPy backend keeps the real module."""
    target.replay(1)
    stream = SimpleNamespace(ptr=0)
    cuda = SimpleNamespace(get_current_stream=lambda device: stream)
    cupy = SimpleNamespace(ndarray=Array, cuda=cuda, from_dlpack=torch.from_dlpack, __spec__=ModuleSpec("cupy", None))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return stream


VIEWS = {
    "contiguous": lambda x: (x, ()),
    "transposed": lambda x: (x.transpose(0, 1), ()),
    "backwards": lambda x: (x[..., ::2], (0, 2)),
    "one element backwards": lambda x: (x[:, :1], (1,)),
}


@pytest.mark.parametrize("dtype", [np.bool_, np.uint16, np.float32, np.complex64, np.complex128])
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides_arrive_right(cupys_stream, view, dtype):
    tensor, backwards = VIEWS[view](torch.from_numpy((np.arange(36).reshape(3, 3, 4) % 7).astype(dtype)).cuda())
    expected = np.flip(tensor.cpu().numpy(), backwards)
    for cupys_stream.ptr in (0, torch.cuda.Stream().cuda_stream):
        buffer = ReplayBuffer(4, device="cpu")
        buffer.extend({"x": Array(tensor, backwards)})
        assert np.array_equal(buffer.get([0, 1, 2])["x"].numpy(), expected)


def test_masks_priorities_and_ids_can_be_arrays_too_and_nothing_waits(target):
    def array(*values):
        return Array(target.tensor(values), backwards=[0])

    buffer = target.replay(6, num_envs=3, priority=Prioritized())
    x, mask, priorities = array(3, 2, 1), array(True, True, False), array(6.0, 5.0, 4.0)
    raised, changed = (array(2), array(9.0)), (array(1), {"x": array(7)})
    for surrounding in (contextlib.nullcontext, no_waits):
        with surrounding():
            buffer.add({"x": x}, mask=mask, priorities=priorities)
            buffer.update_priorities(*raised)
            buffer.update(*changed)
    assert buffer.priorities([0, 1, 2]).tolist() == [0, 5, 9]
    assert buffer.get([1, 2])["x"].tolist() == [7, 3]


@pytest.mark.parametrize("sides", ["neither", "legacy", "both", "torch", "cupy"])
def test_an_array_is_viewed_on_one_stream_and_copied_between_waits_on_two(target, cupys_stream, sides):
    """The parameter says which libraries are on a side stream. CuPy also has the handle 1 for the default stream."""
    buffer, x, side, default = target.replay(4), target.tensor([0.0]), torch.cuda.Stream(), torch.cuda.default_stream()
    ours, theirs = (side if sides in ("both", library) else default for library in ("torch", "cupy"))
    cupys_stream.ptr = 1 if sides == "legacy" else theirs.cuda_stream
    torch.cuda.synchronize()

    def add():
        with torch.cuda.stream(ours):
            buffer.add({"x": Array(x)})

    assert len(launches(add)) == 1 + (ours != theirs)
    with torch.cuda.stream(theirs):
        keep_busy()
        x.fill_(1)
        add()
        x.fill_(2)
    assert buffer.get([2])["x"].tolist() == [[1]]


def test_a_graph_reads_the_array_when_it_is_replayed(target):
    buffer, x, graph = target.replay(4), target.tensor([0.0]), torch.cuda.CUDAGraph()
    buffer.add({"x": Array(x)})
    with torch.cuda.graph(graph):
        buffer.add({"x": Array(x)})
    x.fill_(1)
    graph.replay()
    assert buffer.get(buffer.ids())["x"].tolist() == [[0], [1]]


def test_what_torch_cannot_read_is_refused_by_name(target):
    def refuse(stream):
        raise BufferError("records have no dtype in DLPack")

    buffer, odd, records = target.replay(4), Array(target.tensor([0.0])), Array(target.tensor([0.0]))
    odd.strides, records.__dlpack__ = (5,), refuse
    with pytest.raises(ValueError, match=r"odd.*not whole elements"):
        buffer.add({"odd": odd})
    with pytest.raises(TypeError, match=r"records.*torch cannot read"):
        buffer.add({"records": records})
    other = SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (2, 0), strides=(-4,))
    with pytest.raises(ValueError, match=r"other.*negative strides"):
        buffer.add({"other": other})


def test_to_cupy_views_every_tensor_once_cupys_stream_has_waited(target, cupys_stream):
    buffer, theirs = target.replay(4), torch.cuda.Stream()
    buffer.add({"nested": {"x": [1.0, 2.0]}})
    with pytest.raises(ValueError, match="needs a batch on a CUDA device"):
        buffer.sample(2).to("cpu").to_cupy()
    cupys_stream.ptr = theirs.cuda_stream
    keep_busy()
    batch = buffer.sample(2)
    views = batch.to_cupy()
    assert views.ids is not batch.ids and views.ids.data_ptr() == batch.ids.data_ptr()
    assert views["nested"]["x"].data_ptr() == batch["nested"]["x"].data_ptr()
    with torch.cuda.stream(theirs):
        copied = views["nested"]["x"].clone()
    del batch, views
    others = [torch.zeros(2, 2, device="cuda") for _ in range(8)]  # Torch must not give them the batch's memory yet.
    torch.cuda.synchronize()
    assert copied.tolist() == [[1, 2]] * 2 and not torch.stack(others).any()
