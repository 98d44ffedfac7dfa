"""The logic that orders CUDA streams, on fake ones. tests/gpu runs it on real ones."""

import numpy as np
import pytest
import torch

from gpureplay import Prioritized, ReplayBuffer
from gpureplay._batch import assemble
from gpureplay._buffer.handle import Handle
from gpureplay._buffer.prefetch import Batches
from gpureplay_kernels.streams import StreamOrder
from tests.concurrency import run_together

from .fake_cuda import FakeCuda, FakeTensor, Stream

CPU, GPU, OTHER_GPU = torch.device("cpu"), torch.device("cuda", 0), torch.device("cuda", 1)


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda.install(monkeypatch)


@pytest.mark.parametrize("device", [GPU, OTHER_GPU])
def test_each_call_comes_after_all_earlier_ones(cuda, device):
    streams = [cuda.current_stream(device), Stream(device), Stream(device)]
    calls = [FakeTensor(cuda, device)]
    order = StreamOrder(device, calls[:])
    for stream in np.random.default_rng(0).choice(streams, 50):
        with cuda.stream(stream):
            order.follow()
            assert stream.done_before >= set(calls)
            calls.append(FakeTensor(cuda, device))


def test_staying_on_a_stream_waits_for_nothing(cuda):
    order = StreamOrder(GPU, [])
    order.follow()
    with cuda.stream(Stream(GPU)) as side:
        order.follow()
        order.follow()
    assert (cuda.current_stream(GPU).waits, side.waits) == (0, 1)


def test_a_new_thread_is_on_the_default_stream_and_waits(cuda):
    with cuda.stream(Stream(GPU)):
        memory = FakeTensor(cuda, GPU)
        run_together(StreamOrder(GPU, [memory]).follow)
    assert memory in cuda.current_stream(GPU).done_before


def test_memory_is_recorded_once_on_every_stream_that_uses_it(cuda):
    early, side = FakeTensor(cuda, GPU), Stream(GPU)
    order = StreamOrder(GPU, [early])
    with cuda.stream(side):
        order.follow()
    order.follow()
    order.held.append(late := FakeTensor(cuda, GPU))
    with cuda.stream(side):
        order.follow()
    assert early.recorded.count(side) == late.recorded.count(side) == 1


@pytest.mark.parametrize("device", [GPU, OTHER_GPU])
def test_a_capture_waits_for_nothing_and_is_not_waited_for(cuda, device):
    memory = FakeTensor(cuda, device)
    order = StreamOrder(device, [memory])
    with cuda.stream(Stream(device)) as captured:
        cuda.capturing.add(captured)
        order.follow()
    order.follow()
    assert (captured.waits, cuda.current_stream(device).waits, memory.recorded) == (0, 0, [])


def test_a_capture_on_another_gpu_does_not_stop_the_ordering(cuda):
    order = StreamOrder(OTHER_GPU, [])
    cuda.capturing.add(cuda.current_stream(GPU))
    with cuda.stream(Stream(OTHER_GPU)) as side:
        order.follow()
    assert side.waits == 1


CALLS = {
    "add": lambda b: b.add({"x": 1}),
    "extend": lambda b: b.extend({"x": [1, 2]}),
    "end_episodes": lambda b: b.end_episodes(),
    "sample": lambda b: b.sample(1),
    "among": lambda b: b.sample(1, among=[0]),
    "get": lambda b: b.get([0]),
    "update": lambda b: b.update([0], {"x": [1]}),
    "update_priorities": lambda b: b.update_priorities([0], [1.0]),
    "priorities": lambda b: b.priorities([0]),
    "ids": lambda b: b.ids(),
    "len": len,
    "check": lambda b: b.check(),
    "clear": lambda b: b.clear(),
    "state_dict": lambda b: b.state_dict(),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_call_joins_the_order_under_the_lock(name):
    buffer, locked = ReplayBuffer(4, device="cpu", priority=Prioritized()), []
    buffer.add({"x": 0})
    buffer._ring.enter = lambda: locked.append(buffer._lock._is_owned())
    CALLS[name](buffer)
    assert set(locked) == {True}


def prefetched(cuda, source, destination):
    """The tensors of a batch that a learner receives on a stream of its own, and that stream."""

    def sample(out=None):
        return assemble({"obs": (FakeTensor(cuda, source),)}, {"mask": FakeTensor(cuda, source)})

    with cuda.stream(Stream(GPU)) as learner, Batches(sample, source, destination, 2) as batches:
        batch = next(batches)
    return [batch["obs"][0], batch.mask], learner


@pytest.mark.parametrize("source", [CPU, GPU, OTHER_GPU])
def test_a_prefetched_batch_is_made_on_a_side_stream_and_handed_over(cuda, source):
    tensors, learner = prefetched(cuda, source, GPU)
    for tensor in tensors:
        assert tensor.device == GPU
        assert tensor.stream not in (learner, cuda.current_stream(GPU))
        assert tensor in learner.done_before
        assert tensor.recorded == [learner]


def test_uploads_leave_from_pinned_memory_without_blocking(cuda):
    assert all(tensor.origin.pinned and tensor.non_blocking for tensor in prefetched(cuda, CPU, GPU)[0])


def test_downloads_have_arrived_when_they_are_handed_over(cuda):
    assert all(tensor.device == CPU and not tensor.non_blocking for tensor in prefetched(cuda, GPU, CPU)[0])


def test_prefetching_comes_after_the_work_that_made_its_options(cuda):
    among = FakeTensor(cuda, OTHER_GPU)
    assert all(among in tensor.origin.stream.done_before for tensor in prefetched(cuda, OTHER_GPU, GPU)[0])


def test_entering_a_gpus_ring_follows_its_streams():
    pytest.importorskip("triton")
    buffer, followed = ReplayBuffer(4, device="meta", backend="triton"), []
    Handle(buffer).adopt_schema('{"dict": [["x", {"dtype": "int64", "shape": []}]]}')
    buffer._ring.table.streams.follow = lambda: followed.append(True)
    buffer.clear()
    assert followed == [True]
