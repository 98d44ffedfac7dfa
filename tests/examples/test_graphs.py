"""The examples whose whole step is one CUDA graph train as they do eagerly, on Triton's kernels."""

import pytest
import torch

from examples import drq_pixels, td3_graph
from tests import simulator

pytestmark = [
    pytest.mark.tour,
    pytest.mark.needs("simulator", "triton"),
]  # On a card, the other tests train these to the end.
STEPS = 6
TD3_ROUND = ["add", "refresh", "link", "draw", "gather", "set_priorities"]
RUNS = {
    "td3": (td3_graph, {"envs": 16}, TD3_ROUND * td3_graph.ROUNDS_A_STEP),
    "drq": (drq_pixels, {}, ["compare", "place", "scatter", "draw", "gather_images"]),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_short_run_as_a_graph_equals_the_eager_one(monkeypatch, name):
    example, options, kernels = RUNS[name]

    def train(wrap):
        """Gives the agent's buffer and the parameters of its critics."""
        steps = []
        monkeypatch.setattr(example, "captured", lambda step: steps.append(step) or wrap(step))
        example.train(steps=STEPS, seed=0, **options)
        agent = steps[0].__self__
        assert agent.buffer.backend == "triton"
        return dict(agent.buffer.get(agent.buffer.ids()[-99:])), [*agent.critics.parameters()]

    def only_warmed_up(step):
        for _ in range(3):
            step()
        return step

    with simulator.launches() as seen:
        replayed = train(example.captured)
    assert [each.name for each in seen if each.replayed and each.kind == "kernel"] == kernels * STEPS
    torch.testing.assert_close(replayed, train(only_warmed_up))
