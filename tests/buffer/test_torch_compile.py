"""A training step that calls the buffer works under torch.compile."""

import operator

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from gpureplay import EmptyBufferError, Prioritized

# The compiler trips its own deprecation warnings, and reads .grad of every tensor that crosses a break.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")

BETA_STEP = 0.01 if torch.__version__ >= "2.7" else 0  # an older compiler makes a graph for each value of a float


def run(target, wrap, refill):
    buffer = target.replay(64, num_envs=4, priority=Prioritized())
    weight = torch.full((3,), 0.5, device=target.device, requires_grad=True)
    generator = torch.Generator().manual_seed(0)

    def step(obs, next_obs, beta, out):
        buffer.add({"obs": obs, "reward": obs.sum(1), "next_obs": next_obs, "terminated": obs[:, 0] > 6})
        batch = buffer.sample(16, n_step=2, gamma=0.5, beta=beta, out=out)
        error = batch["reward"] + batch.discounts * (batch["next_obs"] @ weight) - batch["obs"] @ weight
        buffer.update_priorities(batch.ids, error)
        return (batch.weights * error**2).mean(), batch

    step, batch = wrap(step), None
    path = torch.randint(8, (31, 4, 3), generator=generator).float().to(target.device)
    for index in range(30):
        obs = path[index] + (index % 7 == 6)  # Now and then the envs are reset without a flag.
        loss, batch = step(obs, path[index + 1].clone(), 0.4 + index * BETA_STEP, batch if refill else None)
        yield loss.detach(), torch.autograd.grad(loss, weight)[0], batch.ids.clone(), buffer.priorities(buffer.ids())


@pytest.mark.parametrize("refill", [False, True], ids=["fresh", "out"])
def test_a_compiled_step_matches_eager_and_stops_compiling(target, refill):
    torch.compiler.reset()
    compiler = CompileCounterWithBackend("aot_eager" if target.device == "cpu" else "inductor")
    compiled = run(target, torch.compile(backend=compiler), refill)
    for index, expected in enumerate(run(target, lambda step: step, refill)):
        with torch._dynamo.config.patch(error_on_recompile=index >= 3):
            torch.testing.assert_close(next(compiled), expected)
    compiled_operations = {node.target for graph in compiler.graphs for node in graph.graph.nodes}
    assert {"sum", operator.matmul, "mean"} <= compiled_operations  # all that lies between the buffer's calls


@pytest.mark.skipif(torch.__version__ < "2.7", reason="an older compiler cannot trace a batch")
def test_without_fullgraph_a_function_catches_errors_and_refills_the_batch_that_it_drew(target):
    buffer = target.replay(1)

    @torch.compile(backend="eager")
    def step(x):
        try:
            batch = buffer.sample(2)
        except EmptyBufferError:
            batch = None
        buffer.add({"x": x + 1})
        return buffer.sample(2, out=batch)["x"] * len(buffer)

    assert [step(target.tensor(float(x))).tolist() for x in range(3)] == [[1, 1], [2, 2], [3, 3]]
