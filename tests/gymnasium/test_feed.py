"""Record with a Feed's writer in place of the buffer."""

import gymnasium
import numpy as np
import pytest

from gpureplay import Feed, Keys, ReplayBuffer
from gpureplay.gymnasium import Record
from tests.feed.helpers import assert_same_state, every_way, writer_of

from .test_record import counters, every_mode, run


def replay(num_envs):
    keys = Keys(obs="state", next_obs=("next", "state"), truncated=None)
    return ReplayBuffer(300, num_envs=num_envs, device="cpu", keys=keys, seed=0)


@every_way
@every_mode
def test_a_vector_env_is_recorded_as_into_a_buffer(way, mode):
    ours, theirs = replay(2), replay(2)
    with Feed(ours) as feed, writer_of(feed, way, range(2)) as writer:
        for destination in (writer, theirs):
            envs = Record(counters(mode), destination)
            for _ in range(2):
                envs.reset()
                run(envs, 9)
    assert_same_state(ours, theirs)
    assert feed.inserted == len(theirs) > 20


@every_way
def test_a_single_env_is_recorded_into_one_of_the_buffers(way):
    ours, theirs = replay(3), replay(None)
    with Feed(ours) as feed, writer_of(feed, way, 2) as writer:
        for destination in (writer, theirs):
            env = Record(gymnasium.make("CartPole-v1", max_episode_steps=4), destination)
            for seed in range(3):
                env.reset(seed=seed)
                for action in np.arange(2 + seed) % 2:
                    env.step(action)
    assert (ours.ids() == 3 * theirs.ids() + 2).all() and len(ours) == 9
    assert ours.get(ours.ids())["next", "state"].tolist() == theirs.get(theirs.ids())["next", "state"].tolist()
    assert (ours.episode_bounds(ours.ids())[0] // 3).tolist() == [0, 0, 2, 2, 2, 5, 5, 5, 5]


def test_a_writer_of_other_envs_is_refused_with_the_call_to_make():
    with Feed(replay(4)) as feed:
        with pytest.raises(ValueError, match=r"writer made with env=range\(i, i \+ 2\)"):
            Record(counters(gymnasium.vector.AutoresetMode.NEXT_STEP), feed.writer(env=0))
        with pytest.raises(ValueError, match="writer made with env=i"):
            Record(gymnasium.make("CartPole-v1"), feed.writer(env=range(1, 3)))
