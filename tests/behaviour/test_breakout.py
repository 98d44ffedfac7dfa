"""Real Atari frames come back as the actor saw them."""

import numpy as np
import pytest

from gpureplay import Frames
from tests.behaviour.helpers import assert_same
from tests.behaviour.model import stack

gymnasium = pytest.importorskip("gymnasium")
ale_py = pytest.importorskip("ale_py")


def breakout(episode_limit, shrink):
    """Grey 210 x 160 screens, thinned out by `shrink`, in stacks of four."""
    gymnasium.register_envs(ale_py)
    env = gymnasium.make("ALE/Breakout-v5", obs_type="grayscale", max_episode_steps=episode_limit)
    space = gymnasium.spaces.Box(0, 255, env.observation_space.low[::shrink, ::shrink].shape, np.uint8)
    env = gymnasium.wrappers.TransformObservation(env, lambda screen: screen[::shrink, ::shrink], space)
    return gymnasium.wrappers.FrameStackObservation(env, 4)


def play(env, count):
    """Yields the steps of a random actor."""
    rng = np.random.default_rng(0)
    obs, _ = env.reset(seed=0)
    for _ in range(count):
        action = rng.integers(4)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        yield {
            "obs": obs,
            "action": action,
            "reward": np.float32(reward),
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
        }
        obs = env.reset()[0] if terminated or truncated else next_obs


def test_breakout_comes_back_bit_for_bit_across_episodes_and_laps(target):
    count = target.scaled(600, at_least=15)
    capacity = count // 3
    buffer, seen = target.replay(capacity, frames=Frames(4, spare=0.5)), []
    with breakout(episode_limit=count // 2 - 1, shrink=5 if target.is_slow else 1) as env:
        for step in play(env, count):
            buffer.add(step)
            seen.append(step)
            if len(seen) % capacity == 0:
                assert_same(buffer.get(buffer.ids()), stack(seen[-capacity:]))

    batch = buffer.sample(4)
    assert_same(batch, stack([seen[i] for i in batch.ids.tolist()]))
    assert sum(step["terminated"] or step["truncated"] for step in seen) >= 2
    assert len({step["obs"].tobytes() for step in seen}) > count / 2
    assert buffer.nbytes < capacity * seen[0]["obs"].nbytes
