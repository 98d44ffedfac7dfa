"""With fullgraph=True, a buffer's calls are operators in the graph, and do just what they do eagerly."""

import copy
import gc
import pickle
import weakref
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from torch._dynamo import lookup_backend
from torch.utils._pytree import tree_flatten

from gpureplay import Batch, EmptyBufferError, Field, Frames, Hindsight, Image, Keys, Prioritized, ReplayBuffer
from gpureplay_kernels.compat.torch import TAKES_OPERATORS
from tests.concurrency import python

pytestmark = [
    pytest.mark.skipif(not TAKES_OPERATORS, reason="operators need torch 2.11"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:TensorFloat32"),  # the compiler's own
    pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION"),  # Triton 3.9's, about the compiler's kernels
]

ENVS = 4
UNRELATED = Keys(next_obs=None)  # The observations here are random, so no row follows another.


class Pose(NamedTuple):
    place: Any
    angle: Any


class Counting:
    """A backend that counts finished graphs. torch's own counter includes traces that the backend restarts."""

    def __init__(self, backend):
        self.backend, self.frame_count = lookup_backend(backend), 0

    def __call__(self, graph, inputs):
        compiled = self.backend(graph, inputs)
        self.frame_count += 1
        return compiled


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def transition(obs):
    return {"obs": obs, "reward": obs.sum(-1), "next_obs": obs + 1, "terminated": obs[..., 0] > 6}


def observations(target, index, lead=(ENVS,)):
    return torch.randint(8, (*lead, 3), generator=torch.Generator().manual_seed(index)).float().to(target.device)


def started(target, buffer=None, step=transition):
    """With 3 steps in it."""
    buffer = target.replay(64, num_envs=ENVS, priority=Prioritized(), keys=UNRELATED) if buffer is None else buffer
    for index in range(3):
        buffer.add(step(observations(target, 100 + index)))
    return buffer


def assert_same(actual, expected, **tolerances):
    (leaves, nest), (expected_leaves, expected_nest) = tree_flatten(actual), tree_flatten(expected)
    assert nest == expected_nest
    torch.testing.assert_close(leaves, expected_leaves, **(tolerances or {"rtol": 0, "atol": 0}))


def contents(buffer):
    """The rows, and the next draw, which depends on the priorities and on how many draws there have been."""
    return buffer.get(buffer.ids()), buffer.sample(32)


def compare(step, buffer, calls, backend="aot_eager", **options):
    """Runs `step(buffer, *call)` compiled, and eagerly on a twin. Returns the number of graphs."""
    compiler, twin = Counting(backend), copy.deepcopy(buffer)
    compiled = torch.compile(step, fullgraph=True, backend=compiler, **options)
    for call in calls:
        assert_same(compiled(buffer, *call), step(twin, *call))
    assert_same(contents(buffer), contents(twin))
    return compiler.frame_count


def some_observations(target, count=3):
    return [(observations(target, index),) for index in range(count)]


@pytest.mark.parametrize(
    ("backend", "beta_type", "graphs"), [("inductor", float, 2), ("aot_eager", torch.Tensor, 1), ("eager", float, 2)]
)
@pytest.mark.slow
def test_a_training_step_matches_eager_as_the_buffer_fills_and_beta_changes(target, backend, beta_type, graphs):
    """torch takes a float for a constant until it has seen it change, and so compiles twice."""
    weight = torch.full((3,), 0.5, device=target.device, requires_grad=True)

    def step(buffer, obs, beta):
        buffer.add(transition(obs))
        batch = buffer.sample(16, n_step=2, gamma=0.5, beta=beta)
        error = batch["reward"] + batch.discounts * (batch["next_obs"] @ weight) - batch["obs"] @ weight
        buffer.update_priorities(batch.ids, error)
        return (batch.weights * error**2).mean(), batch

    compiler, buffer, twin = Counting(backend), started(target), started(target)
    compiled = torch.compile(step, fullgraph=True, backend=compiler)
    for index in range(30):  # the ring wraps
        obs, beta = observations(target, index), 0.4 + index / 70
        beta = beta if beta_type is float else target.tensor(beta)
        (loss, batch), (expected_loss, expected_batch) = compiled(buffer, obs, beta), step(twin, obs, beta)
        assert type(batch) is Batch
        assert_same(batch, expected_batch)
        torch.testing.assert_close(loss, expected_loss)
        torch.testing.assert_close(torch.autograd.grad(loss, weight), torch.autograd.grad(expected_loss, weight))
    assert_same(contents(buffer), contents(twin))
    assert compiler.frame_count == graphs


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_calls_are_neither_dropped_nor_merged_nor_moved(target, backend):
    def step(buffer, obs):
        row, obs = transition(obs), obs.clone()
        buffer.sample(8)  # unused, but it moves the random counter on
        first, second = buffer.sample(8), buffer.sample(8)
        buffer.add(row)
        buffer.add(row)
        ids = buffer.add(row | {"obs": obs}, return_ids=True)
        obs.add_(1)  # after the write has read it
        before = buffer.priorities(ids), buffer.get(ids)
        buffer.update_priorities(ids, obs[:, 0])
        buffer.update(ids, {"reward": obs[:, 1]})
        buffer.end_episodes(obs[:, 2] > 4)
        return buffer.get(ids, n_step=2, gamma=0.5), buffer.priorities(ids), before, second, first["obs"].mul_(2)

    assert compare(step, started(target), some_observations(target), backend) == 1


def test_the_backward_pass_does_not_draw_again(target):
    weight = torch.ones(3, device=target.device, requires_grad=True)

    def loss(buffer):
        return (buffer.sample(16)["obs"] * weight).square().sum()

    buffer, twin = started(target), started(target)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager_decomp_partition")
    with torch._functorch.config.patch(activation_memory_budget=0.5), pytest.raises(Exception, match="budget below 1"):
        compiled(buffer)
    for _ in range(2):
        assert_same(torch.autograd.grad(compiled(buffer), weight), torch.autograd.grad(loss(twin), weight))
    assert_same(contents(buffer), contents(twin))


def test_options_of_writes(target):
    def step(buffer, obs, env):
        block = torch.stack([obs, obs + 1])
        buffer.add(transition(obs) | {"reward": 1.5, "terminated": False}, mask=obs[:, 1] > 2, priorities=obs[:, 2])
        return (
            buffer.add(transition(obs[0]), env=env, priorities=2.0, return_ids=True),
            buffer.add(transition(obs[:2]), env=range(1, 3), return_ids=True),
            buffer.extend(transition(block), mask=block[..., 0] > 1, priorities=block[..., 1], return_ids=True),
            buffer.extend(transition(block[:, 0]), env=env, return_ids=True),
        )

    calls = [(observations(target, index), index) for index in range(ENVS)]
    assert compare(step, started(target), calls) == 2  # the second takes any env


def test_options_of_reads(target):
    def step(buffer, ids, gamma):
        return (
            buffer.sample((2, 3), n_step=3, gamma=gamma),
            buffer.sample(5, uniform=True, replace=False, fields="obs"),
            buffer.sample(5, among=ids, fields=[]),
            buffer.sample(5, by="episode", uniform=True),
            buffer.get(ids.view(2, 2), fields=["reward", "obs"], n_step=2, gamma=gamma),
            buffer.get(ids[:, None]),
            buffer.get(ids[:0]),
            buffer.get([1, 99]),
            buffer.get(2),
        )

    calls = [(target.tensor([0, 5, 7, 50]) + index, target.tensor(0.5 + index / 8)) for index in range(3)]
    buffer = target.replay(64, num_envs=ENVS, priority=Prioritized(), keys=UNRELATED)
    assert compare(step, started(target, buffer), calls, "inductor") == 1


def test_a_reset_without_a_flag_cuts_the_returns_in_a_graph(target):
    buffer = target.replay(64, keys=Keys(sums=["cost"]))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(obs):
        buffer.add({"obs": obs, "next_obs": obs + 1, "reward": 1.0, "cost": 2.0, "terminated": False})
        return buffer.get([0], n_step=9, gamma=1.0)["cost"]

    assert [step(target.tensor(obs)).item() for obs in (0.0, 1.0, 2.0, 50.0, 51.0)] == [2, 4, 6, 6, 6]


def test_nested_fields_images_and_encodings(target):
    def nested(obs):
        pixels = (obs[:, :, None, None] * torch.arange(30, device=obs.device).view(5, 6)).to(torch.uint8)
        seen = {"pixels": pixels, "pose": Pose(obs[:, :2], obs[:, 2].bfloat16()), "pair": (obs, obs.long())}
        return {"obs": seen, "state": obs.t(), "reward": obs[:, :1], "keep": obs[:, 0].double() / 8}

    shifted = Image(shift=1)

    def step(buffer, obs):
        buffer.add(nested(obs))
        whole = buffer.sample(6, gamma=0.5, images={("obs", "pixels"): shifted})
        ready = {("obs", "pixels"): Image(shift=2, dtype=torch.float32, scale=1 / 255)}
        part = buffer.sample(6, fields=[("obs", "pixels"), ("obs", "pose", "angle")], images=ready)
        part["twice"] = whole["obs"]["pose"].place + whole["obs", "pose", "place"]
        return whole, part

    fields = {"state": Field(batch_dim=1, store=torch.float16)}
    buffer = target.replay(64, num_envs=ENVS, fields=fields, keys=Keys(discount="keep"))
    assert compare(step, started(target, buffer, nested), some_observations(target)) == 1


@pytest.mark.parametrize("time_major", [False, True])
def test_windows(target, time_major):
    def step(buffer, obs):
        buffer.add(transition(obs))
        batch = buffer.sample(5, time_major=time_major, beta=0.7)
        buffer.update_priorities(batch.ids, batch["reward"].sum(0 if time_major else 1))
        buffer.update(batch.ids[:ENVS], {"reward": obs[:, :1]}, start=1)
        return batch, buffer.get(batch.ids, fields="reward", time_major=not time_major)

    buffer = target.sequences(64, 2, boundary="pad", num_envs=ENVS, priority=Prioritized(), keys=UNRELATED)
    assert compare(step, started(target, buffer), some_observations(target)) == 1


def test_frames_from_the_host_without_an_env_axis(target):
    def row(frames, reward):
        return {"obs": frames[:2], "next_obs": frames[1:], "reward": reward, "action": [1, 2]}

    def step(buffer, frames, reward):
        buffer.add(row(frames, reward))
        return buffer.sample(4)

    film, buffer = np.arange(60, dtype=np.uint8).reshape(10, 2, 3), target.replay(32, frames=Frames(stack=2))
    buffer.add(row(film[:3], np.float32(0)))
    assert compare(step, buffer, [(film[at : at + 3], np.float32(at)) for at in range(1, 5)]) == 1


def test_sizes_and_numbers_may_change_in_one_dynamic_graph(target):
    image = Image(scale=0.5)

    def pictured(obs):
        return transition(obs) | {"picture": obs[..., None]}

    def step(buffer, block, size, beta):
        ids = buffer.extend(pictured(block), return_ids=True)
        return buffer.get(ids), buffer.sample(size, beta=beta, images={"picture": image})

    calls = [(observations(target, count, (count, ENVS)), 2 * count, count / 10) for count in (5, 6, 7)]
    assert compare(step, started(target, step=pictured), calls, dynamic=True) == 1


def test_one_graph_serves_buffers_of_a_kind_and_keeps_none_alive(target):
    def step(buffer, obs):
        buffer.add(transition(obs))
        return buffer.sample(8)

    compiler, obs = Counting("aot_eager"), observations(target, 0)
    compiled = torch.compile(step, fullgraph=True, backend=compiler)
    buffers = [started(target, target.replay(16 << seed, num_envs=ENVS, seed=seed)) for seed in range(3)]
    buffers += [copy.deepcopy(buffers[0]), pickle.loads(pickle.dumps(buffers[1]))]
    for buffer, twin in zip(buffers, copy.deepcopy(buffers), strict=True):
        assert_same(compiled(buffer, obs), step(twin, obs))
    assert compiler.frame_count == 1

    doubles = started(target, target.replay(16, num_envs=ENVS), lambda obs: transition(obs.double()))
    assert compiled(doubles, obs)["obs"].dtype is torch.float64 and compiler.frame_count == 2

    references = [*map(weakref.ref, buffers)]
    del buffers, buffer
    gc.collect()
    assert [reference() for reference in references] == [None] * 5


def test_a_graph_may_make_the_first_write_and_run_in_inference_mode(target):
    def step(buffer, obs):
        return buffer.add({"pose": Pose(obs, obs[:, 0])}, return_ids=True)

    with torch.inference_mode():
        buffer = target.replay(64, num_envs=ENVS)
        assert compare(step, buffer, some_observations(target)) == 1
    assert compare(step, buffer, some_observations(target)) == 1


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.slow
def test_a_step_may_start_on_an_empty_buffer(target, backend):
    def step(buffer, obs):
        buffer.add(transition(obs * 2) | {"reward": 1, "action": obs[:, 0].long()})
        batch = buffer.sample(8, gamma=0.5)
        buffer.update_priorities(batch.ids, batch["obs"].sum(1))
        return batch

    buffer = target.replay(16, num_envs=ENVS, priority=Prioritized(), fields={"obs": Field(store=torch.float16)})
    assert compare(step, buffer, some_observations(target, 6), backend) == 1


def test_a_batch_of_other_fields_than_were_foreseen_never_reaches_compiled_code(target):
    @torch.compile(fullgraph=True, backend="eager")
    def step(buffer, obs, mask):
        buffer.add({"obs": obs}, mask=mask)
        return buffer.sample(8)["obs"]

    obs, mask, empty = observations(target, 0), target.tensor([True] * ENVS), target.replay(16, num_envs=ENVS)
    with pytest.raises(ValueError, match="mask"):
        step(empty, obs, mask[:2])  # which has foreseen float32
    step(started(target, target.replay(16, num_envs=ENVS), lambda obs: {"obs": obs}), obs.half(), mask)
    with pytest.raises(RuntimeError, match="compiled for other fields"):
        step(empty, obs.half(), mask)
    assert step(empty, obs.half(), mask).dtype is torch.float16


def test_overrides_are_traced_and_run_once(target):
    class Scaled(ReplayBuffer):
        def add(self, step):
            super().add(step | {"reward": step["reward"] * 2})

        def sample(self, batch_size):
            batch = super().sample(batch_size)
            batch["obs"] = batch["obs"] * 10
            return batch

    def step(buffer, obs):
        buffer.add(transition(obs))
        return buffer.sample(8)

    buffer = Scaled(64, num_envs=ENVS, device=target.device, backend=target.backend)
    assert compare(step, started(target, buffer), some_observations(target)) == 1


def test_a_call_that_fails_raises_its_own_error_when_the_graph_runs(target):
    buffer = target.sequences(64, 5, boundary="cross", num_envs=ENVS, keys=UNRELATED)
    sample = torch.compile(lambda: buffer.sample(2).lengths, fullgraph=True, backend="aot_eager")
    add = torch.compile(lambda obs: buffer.add(transition(obs)), fullgraph=True, backend="aot_eager")
    started(target, buffer)
    with pytest.raises(EmptyBufferError, match="no window of 5 steps"):
        sample()
    with pytest.raises(ValueError, match="field 'obs' must have shape"):
        add(observations(target, 0)[:, :2])
    assert len(buffer) == 3 * ENVS
    started(target, buffer)
    assert sample().tolist() == [5, 5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda buffer, empty, batch, her: buffer.sample(2, out=batch), "out= cannot be part of a graph"),
        (lambda buffer, empty, batch, her: buffer.sample(2, hindsight=her), "hindsight= cannot be part of a graph"),
        (lambda buffer, empty, batch, her: buffer.sample(2, fields="absent"), "fields names field 'absent'"),
        (lambda buffer, empty, batch, her: buffer.add({"obs": her}), "got Hindsight"),
        (lambda buffer, empty, batch, her: empty.sample(2), "add one first"),
    ],
)
def test_what_no_operator_can_do_is_refused_with_the_reason(target, call, message):
    buffer = started(target)
    with pytest.raises(Exception, match=message):
        torch.compile(call, fullgraph=True, backend="eager")(buffer, target.replay(4), buffer.sample(2), Hindsight(max))


EAGER_USE = """
import sys, torch, gpureplay
buffer = gpureplay.ReplayBuffer(4, device="cpu")
buffer.add({"x": 1.0})
buffer.sample(2)
print("torch._dynamo" in sys.modules, "gpureplay._tracing.operators" in sys.modules)
"""


def test_eager_use_imports_no_compiler_and_defines_no_operator():
    assert python("-c", EAGER_USE).split() == ["False", "False"]


@pytest.mark.filterwarnings("ignore:Torchinductor does not support")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_fields_of_dtypes_that_inductor_has_no_code_for(target, backend):
    """Older versions fail on an operator that takes or gives one, so the operators must see only real views."""

    def step(buffer, obs, tiny):
        z = torch.complex(obs, -obs)
        buffer.add({"z": z.conj(), "one": z[:, 0], "tiny": tiny})
        batch = buffer.sample(4)
        return batch["z"] * 2, batch["one"], batch["tiny"]

    def checking(graph, inputs):
        for node in graph.graph.nodes:
            if "gpureplay" in str(node.target):
                values, _ = tree_flatten([each.meta.get("example_value") for each in (node, *node.all_input_nodes)])
                seen.update(value.dtype for value in values if isinstance(value, torch.Tensor))
        return lookup_backend(backend)(graph, inputs)

    seen, buffer, twin = set(), target.replay(64, num_envs=ENVS), target.replay(64, num_envs=ENVS)
    compiled = torch.compile(step, fullgraph=True, backend=checking)
    for (obs,) in some_observations(target):
        tiny = obs.to(torch.float8_e5m2)  # Not every GPU has an instruction for the compiler to cast it with.
        assert_same(compiled(buffer, obs, tiny), step(twin, obs, tiny))
    assert torch.float32 in seen and not seen & {torch.complex64, torch.float8_e5m2}


@pytest.mark.parametrize("kind", ["rows", "windows"])
def test_offsets_and_their_validity_are_part_of_the_graph(target, kind):
    windows = target.sequences(64, 3, boundary="cross", num_envs=ENVS, keys=UNRELATED)
    options = {"time_major": True} if kind == "windows" else {"n_step": 2, "gamma": 0.5}

    def step(buffer, obs, size):
        buffer.add(transition(obs))
        batch = buffer.sample((2, size), offsets={"obs": range(3), ("reward",): 1}, pad="zero", **options)
        return batch, batch["obs"].sum(-1) * batch.valid["obs"], buffer.get(batch.ids, offsets={"reward": [2, 0]})

    buffer = started(target, windows if kind == "windows" else None)
    assert compare(step, buffer, [(observations(target, size), size) for size in (3, 4, 5)]) == 2


def test_a_graph_takes_validity_that_has_not_been_read_yet(target):
    batch = started(target).sample(5, offsets={"reward": [-1, 1], "obs": 1})
    masked = torch.compile(lambda batch: batch["reward"] * batch.valid["reward"], fullgraph=True, backend="aot_eager")
    assert_same(masked(batch), batch["reward"] * batch.valid["reward"])


def test_a_graph_refuses_offsets_in_a_tensor(target):
    read = torch.compile(
        lambda buffer, steps: buffer.sample(2, offsets={"obs": steps}), fullgraph=True, backend="eager"
    )
    with pytest.raises(Exception, match="offsets= cannot hold tensors"):
        read(started(target), torch.arange(2))
