"""CuPy arrays in and out, with NumPy's in their place and streams that only record what they are told."""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from gpureplay import Prioritized, ReplayBuffer
from gpureplay._inputs import cupy_arrays


class Array:
    """As much of `cupy.ndarray` as may be used. It has no way to the host."""

    device = SimpleNamespace(id=0)

    def __init__(self, values):
        self._values = values
        self.strides, self.itemsize, self.ndim = values.strides, values.itemsize, values.ndim

    def __getitem__(self, index):
        return Array(self._values[index])

    def __dlpack__(self, *, stream):
        assert stream == -1
        assert min(self.strides, default=0) >= 0  # torch would not survive them
        return self._values.__dlpack__()


class Stream:
    def __init__(self, handle, waits):
        self.cuda_stream, self.waits = handle, waits

    def wait_stream(self, other):
        self.waits.append((self.cuda_stream, other.cuda_stream))


@contextlib.contextmanager
def streams(ours=0, theirs=0, capturing=False):
    """Yields the waits so far, as (the stream that waits, the one waited for)."""
    waits = []
    cuda = SimpleNamespace(get_current_stream=lambda device: SimpleNamespace(ptr=theirs))
    with (
        mock.patch.dict(sys.modules, cupy=SimpleNamespace(ndarray=Array, cuda=cuda, from_dlpack=torch.from_dlpack)),
        mock.patch.multiple(
            torch.cuda,
            current_stream=lambda device: Stream(ours, waits),
            default_stream=lambda device: Stream(0, waits),
            ExternalStream=lambda handle, device: Stream(handle, waits),
            is_current_stream_capturing=lambda: capturing,
            device=lambda device: contextlib.nullcontext(),
        ),
    ):
        yield waits


@pytest.fixture(scope="module", autouse=True)
def imported():
    """So that restoring `sys.modules` drops no module."""
    buffer = ReplayBuffer(4, device="cpu", priority=Prioritized())
    buffer.add({"x": 1})
    buffer.update_priorities(buffer.sample(1).ids, 1)


VIEWS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(1, 0, 2),
    "backwards": lambda x: x[::-1, :, ::-2],
    "one element backwards": lambda x: x[:, :1][:, ::-1],
}


@pytest.mark.parametrize("theirs", [0, 64])
@pytest.mark.parametrize("dtype", [np.bool_, np.uint16, np.float32, np.complex64, np.complex128])
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides_arrive_right(view, dtype, theirs):
    given = VIEWS[view]((np.arange(36).reshape(3, 3, 4) % 7).astype(dtype))
    buffer = ReplayBuffer(4, device="cpu")
    with streams(theirs=theirs):
        buffer.extend({"x": Array(given)})
    assert np.array_equal(buffer.get([0, 1, 2])["x"].numpy(), given)


def test_masks_priorities_and_ids_can_be_arrays_too():
    def array(*values):
        return Array(np.array(values))[::-1]

    buffer = ReplayBuffer(6, num_envs=3, device="cpu", priority=Prioritized())
    with streams():
        buffer.add({"x": array(3, 2, 1)}, mask=array(True, True, False), priorities=array(6.0, 5.0, 4.0))
        buffer.update_priorities(array(2), array(9.0))
        buffer.update(array(1), {"x": array(7)})
    assert buffer.priorities([0, 1, 2]).tolist() == [0, 5, 9]
    assert buffer.get([1, 2])["x"].tolist() == [7, 3]


@pytest.mark.parametrize(
    ("situation", "expected"),
    [
        ({}, []),
        ({"theirs": 1}, []),
        ({"ours": 64, "theirs": 64}, []),
        ({"ours": 64, "capturing": True}, []),
        ({"ours": 64}, [(64, 0), (0, 64)]),
        ({"theirs": 64}, [(0, 64), (64, 0)]),
    ],
)
def test_an_array_is_viewed_on_one_stream_and_copied_between_waits_on_two(situation, expected):
    given = np.zeros(3)
    with streams(**situation) as waits:
        tensor = cupy_arrays.as_tensor("x", Array(given))
    assert waits == expected
    assert np.shares_memory(tensor.numpy(), given) == (not expected)


def test_what_torch_cannot_read_is_refused_by_name():
    buffer, records = ReplayBuffer(4, device="cpu"), np.zeros(3, "i4,i1")
    with streams():
        with pytest.raises(ValueError, match=r"odd.*not whole elements"):
            buffer.add({"odd": Array(records["f0"])})
        with pytest.raises(TypeError, match=r"records.*torch cannot read"):
            buffer.add({"records": Array(records)})
    other = SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (2, 0), strides=(-4,))
    with pytest.raises(ValueError, match=r"other.*negative strides"):
        buffer.add({"other": other})


def test_to_cupy_views_every_tensor_once_cupys_stream_has_waited():
    buffer = ReplayBuffer(4, device="cpu")
    buffer.add({"nested": {"x": [1.0, 2.0]}})
    batch, viewer = buffer.sample(2), cupy_arrays.viewer
    with pytest.raises(ValueError, match="needs a batch on a CUDA device"):
        batch.to_cupy()
    with (
        streams(theirs=64) as waits,
        mock.patch.object(cupy_arrays, "viewer", lambda device: viewer(torch.device("cuda", 0))),
        mock.patch.object(cupy_arrays, "_UNORDERED", None),  # the only stream that a CPU tensor takes in every torch
        mock.patch.object(torch.Tensor, "record_stream") as record_stream,
    ):
        views = batch.to_cupy()
    assert waits == [(64, 0)]
    assert [call.args[0].cuda_stream for call in record_stream.call_args_list] == [64] * 5
    for view, tensor in [(views["nested"]["x"], batch["nested"]["x"]), (views.ids, batch.ids)]:
        assert view is not tensor
        assert view.data_ptr() == tensor.data_ptr()
