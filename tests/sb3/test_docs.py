"""Runs each block of docs/sb3.md as a script, and checks what it leaves behind."""

import pytest

from gpureplay.sb3 import HerReplayBuffer, ReplayBuffer
from tests import manual

pytestmark = pytest.mark.needs("cpu")

BLOCKS = manual.BLOCKS["sb3"].values()


def sac(model, **_):
    assert (type(model.replay_buffer), model.replay_buffer.size()) == (ReplayBuffer, 110)


def stacked_dqn(model, **_):
    samples = model.replay_buffer.sample(64)
    assert samples.observations.shape == (64, 16)
    assert samples.discounts.min().item() == pytest.approx(0.99**3)


def hindsight(model, **_):
    buffer = model.replay_buffer
    assert (type(buffer), buffer.size()) == (HerReplayBuffer, 120)
    assert set(buffer.sample(200).rewards.flatten().tolist()) == {-1, 0}


def hook(model, mean_reward, **_):
    assert model.replay_buffer.sample(4000).rewards.mean().item() == pytest.approx(0.1 * mean_reward, rel=0.2)


def conversion(model, old, **_):
    buffer = model.replay_buffer
    assert (type(buffer), buffer.size(), buffer.buffer_size) == (ReplayBuffer, 60, 100_000)
    assert (buffer.observations[:50] == old.observations[:50]).all()


CHECKS = [sac, stacked_dqn, hindsight, hook, conversion]


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored because a custom")
@pytest.mark.parametrize(("code", "check"), list(zip(BLOCKS, CHECKS, strict=True)), ids=[c.__name__ for c in CHECKS])
def test_block(code, check):
    variables = {"__name__": "__main__"}
    exec(code, variables)
    check(**variables)
