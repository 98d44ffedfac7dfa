"""The SAC example learns, and its graph samples the rows that are added between replays."""

import itertools

import pytest
import torch

from examples import sac_gymnasium
from tests import simulator

pytest.importorskip("gymnasium")
ENV, RANDOM_STEPS, STEPS, WATCHED = "Pendulum-v1", 4, 12, 5


@pytest.mark.slow
@pytest.mark.needs("speed")
def test_sac_learns_to_swing_up():
    """A random policy gets about -1,200, and the best about -150."""
    assert sac_gymnasium.evaluate(sac_gymnasium.train(ENV, steps=4000, seed=0, hidden=64), ENV) > -250


def by_tensordict(learn):
    return pytest.importorskip("tensordict.nn").CudaGraphModule(learn, warmup=3)


@pytest.mark.tour
@pytest.mark.needs("simulator")
@pytest.mark.parametrize("capture", [sac_gymnasium.captured, by_tensordict], ids=["torch", "tensordict"])
def test_replays_learn_from_rows_that_were_added_after_the_capture(target, monkeypatch, capture):
    buffer, update = target.replay(64), sac_gymnasium.SAC.update
    latest, newest_ids, weights, replayed = {}, [], [], []

    def remembering(agent, batch):
        """A replay runs no Python, but refills the batch of the last call."""
        latest.update(agent=agent, batch=batch)
        update(agent, batch)

    def watched(learn):
        graphed = capture(learn)

        def step():
            with simulator.launches() as seen:
                graphed()
            if buffer.added <= STEPS - WATCHED:  # TensorDict warms up and captures in its first calls.
                return
            agent, batch = latest["agent"], latest["batch"]
            torch.testing.assert_close(dict(batch), dict(buffer.get(batch.ids)), rtol=0, atol=0)
            replayed.append({launch.replayed for launch in seen if launch.kind == "kernel"})
            newest_ids.append(batch.ids.max().item())
            weights.append([part[0].weight.detach().cpu() for part in (agent.actor, *agent.critics, *agent.targets)])

        return step

    monkeypatch.setattr(sac_gymnasium, "ReplayBuffer", lambda capacity: buffer)
    monkeypatch.setattr(sac_gymnasium, "RANDOM_STEPS", RANDOM_STEPS)
    monkeypatch.setattr(sac_gymnasium, "captured", watched)
    monkeypatch.setattr(sac_gymnasium.SAC, "update", remembering)
    sac_gymnasium.train(ENV, STEPS, seed=0, hidden=8)

    assert replayed == [{True}] * WATCHED
    assert newest_ids == [*range(STEPS - WATCHED, STEPS)]
    for earlier, later in itertools.pairwise(weights):
        assert not any(map(torch.equal, earlier, later))
