"""torch may lose any of its private names."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from gpureplay import ReplayBuffer, _reads
from gpureplay_kernels.compat import torch as compat
from tests.concurrency import python

# The compiler has taken the names for itself by the time they go, as it would after a rename.
COMPILED_STEP = """
import torch, torch._dynamo
for name in ("_FrameAction", "_FrameExecStrategy", "set_code_exec_strategy"):
    vars(torch._C._dynamo.eval_frame).pop(name, None)
del torch._C._dynamo.guards._empty_strided_cuda, torch._C._dynamo.guards._empty_strided_cpu
del torch.utils._pytree.register_pytree_node
import gpureplay, gpureplay_kernels.cupy

buffer, graphs = gpureplay.ReplayBuffer(1, device="cpu"), []

@torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
def step(x):
    buffer.add({"x": x + 1})
    return buffer.sample(2)["x"] * x

print([step(torch.tensor(float(x))).tolist() for x in range(3)], len(graphs))
"""


@pytest.mark.slow
def test_buffers_run_between_graphs_without_the_compilers_internals():
    assert python("-c", COMPILED_STEP).strip() == "[[0.0, 0.0], [2.0, 2.0], [6.0, 6.0]] 2"


@pytest.mark.filterwarnings("ignore")  # the compiler reports what it cannot trace
def test_buffers_run_between_graphs_if_the_compiler_ignores_our_mark(monkeypatch):
    for method in (ReplayBuffer.add, ReplayBuffer.sample, _reads.sample):
        monkeypatch.delattr(method, "_torchdynamo_disable", raising=False)
    buffer = ReplayBuffer(1, device="cpu")

    @torch.compile(backend="eager")
    def step(x):
        buffer.add({"x": x + 1})
        return buffer.sample(2)["x"] * 2

    assert [step(torch.tensor(float(x))).tolist() for x in range(3)] == [[2, 2], [4, 4], [6, 6]]


@pytest.mark.skipif(not compat.TAKES_OPERATORS, reason="operators need torch 2.11")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the compiler's own
def test_calls_stay_out_of_the_graph_if_the_compiler_does_not_tell_of_fullgraph(monkeypatch):
    buffer = ReplayBuffer(4, device="cpu")

    def compiled(fullgraph):
        torch.compiler.reset()
        return torch.compile(lambda x: buffer.add({"x": x + 1}), backend="eager", fullgraph=fullgraph)

    compiled(fullgraph=True)(torch.tensor(0.0))
    monkeypatch.setattr("gpureplay_kernels.compat.dynamo.torch", SimpleNamespace())
    compiled(fullgraph=False)(torch.tensor(1.0))
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(fullgraph=True)(torch.tensor(2.0))
    assert buffer.get(buffer.ids())["x"].tolist() == [1, 2]


@pytest.mark.skipif(not compat.TAKES_OPERATORS, reason="operators need torch 2.11")
def test_the_budget_for_activations(monkeypatch):
    from gpureplay_kernels.compat import dynamo

    with torch._functorch.config.patch(activation_memory_budget=0.5):
        assert dynamo.recomputes_freely()
        monkeypatch.setattr(dynamo, "torch", SimpleNamespace(is_grad_enabled=torch.is_grad_enabled))
        assert not dynamo.recomputes_freely()


def test_the_current_stream(monkeypatch):
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=100 + index))
    assert compat.stream_getter()(3) == 103


def test_the_current_gpu(monkeypatch):
    monkeypatch.delattr(torch._C, "_cuda_getDevice", raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert compat.gpu_getter()() == 3


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("shape", "strides"), [((), ()), ((2, 3, 4), (12, 4, 1)), ((2, 0, 4), (4, 4, 1))])
def test_allocation(monkeypatch, device, shape, strides):
    monkeypatch.delattr(torch._C._dynamo.guards, f"_empty_strided_{device}")
    with FakeTensorMode():
        tensor = compat.tensor_maker(shape, torch.int16, device)()
    assert (tensor.shape, tensor.stride(), tensor.dtype, tensor.device.type) == (shape, strides, torch.int16, device)


@pytest.mark.parametrize("hidden", [False, True])
def test_autograds_zeros_are_told_from_other_tensors_without_memory(monkeypatch, hidden):
    x, freed = torch.ones(3, requires_grad=True), torch.ones(3)
    [zeros] = torch.autograd.grad(x.sgn().sum(), x)
    freed.untyped_storage().resize_(0)
    if hidden:
        monkeypatch.setattr(compat, "torch", SimpleNamespace())
    assert compat.is_zero_tensor(zeros) and compat.is_zero_tensor(zeros[1:])
    assert [*map(compat.is_zero_tensor, (x, torch.zeros(3), freed, x.to("meta")))] == [False] * 4
    assert not torch.func.vmap(lambda row: row * compat.is_zero_tensor(row))(x).any()


@pytest.mark.parametrize("increment", [compat.increment_versions, compat._increment_each_version])
def test_autograd_learns_of_a_kernels_writes(increment):
    weight, batch = torch.ones(3, requires_grad=True), torch.ones(3)
    with torch.inference_mode():
        versionless = torch.ones(3)
    loss = (weight * batch).sum()
    increment([versionless, batch])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
