"""Real envs with the usual wrappers give rows that are a stream, with and without `Record`."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from gpureplay.gymnasium import Record

LIMIT, STEPS = 7, 40
WRAPPERS = {
    "none": lambda env: env,
    "normalize": lambda env: wrappers.NormalizeReward(wrappers.NormalizeObservation(env)),
    "stack": lambda env: wrappers.FrameStackObservation(env, 3),
    "noise": lambda env: wrappers.TransformObservation(env, lambda obs: obs + np.float32(np.random.rand()), None),
    "time": lambda env: wrappers.TimeAwareObservation(env, flatten=False),
    "statistics": lambda env: wrappers.RecordEpisodeStatistics(wrappers.ClipAction(env)),
}
every_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=LIMIT)


def assert_whole_episodes(buffer):
    lengths = [len(episode.ids) for episode in buffer.episodes()]
    assert sum(length != LIMIT for length in lengths) <= (buffer.num_envs or 1) < len(lengths)
    assert set(buffer.sample(256, n_step=3, gamma=0.99).steps.tolist()) == {1, 2, 3}
    buffer.check()


@every_wrapper
def test_a_loop_that_writes_no_time_limit(target, wrap):
    env, buffer = wrap(pendulum()), target.replay(100)
    obs, _ = env.reset(seed=0)
    for _ in range(STEPS):
        next_obs, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        buffer.add({"obs": obs, "reward": reward, "next_obs": next_obs, "terminated": terminated})
        obs = env.reset()[0] if truncated else next_obs
    assert_whole_episodes(buffer)


def record(target, envs):
    envs = Record(envs, buffer := target.replay(200, num_envs=2))
    envs.reset(seed=0)
    for _ in range(STEPS):
        envs.step(envs.action_space.sample())
    return buffer


@every_wrapper
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP], ids=lambda mode: mode.name)
def test_wrapped_envs_in_a_vector(target, wrap, mode):
    assert_whole_episodes(record(target, SyncVectorEnv([lambda: wrap(pendulum())] * 2, autoreset_mode=mode)))


def test_a_normalized_vector_of_envs(target):
    envs = SyncVectorEnv([pendulum] * 2, autoreset_mode=AutoresetMode.NEXT_STEP)
    assert_whole_episodes(record(target, wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(envs))))
