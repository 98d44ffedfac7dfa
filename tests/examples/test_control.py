"""The demo and the TD3 example learn."""

import pytest

from examples import td3_graph


def test_the_demo_reaches_its_goal():
    pytest.importorskip("gymnasium")
    from examples import cartpole_dqn

    assert cartpole_dqn.train(seed=0, steps=40_000) >= cartpole_dqn.GOAL


@pytest.mark.needs("speed")
def test_td3_learns_to_swing_up():
    before, after = td3_graph.train(envs=256, steps=500, seed=0)
    assert before < -1000 and after > -600
