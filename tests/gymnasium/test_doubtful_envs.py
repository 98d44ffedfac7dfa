"""Envs that declare one thing and do another, and values that their spaces cannot hold."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import TransformObservation

from gpureplay.gymnasium import Record
from tests.envs import NUMBER, Counter
from tests.gymnasium.test_record import NEXT_STEP, SAME_STEP, assert_holds_the_episodes, counters, forks, run


def declaring(envs, mode):
    """As Gymnasium 1.1 to 1.3 leave it once another env of the class has been made. There, making one does it."""
    counters(mode)
    envs.metadata["autoreset_mode"] = mode
    return envs


@forks
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(("mode", "later"), [(SAME_STEP, NEXT_STEP), (NEXT_STEP, SAME_STEP)])
def test_metadata_that_another_env_overwrote_is_not_trusted(target, mode, later, wrapped, kind):
    buffer, envs = target.replay(100, num_envs=2), declaring(counters(mode, kind=kind), later)
    if wrapped:
        envs = VectorWrapper(envs)
        envs.metadata = copy.deepcopy(envs.metadata)
    envs = Record(envs, buffer)
    envs.reset()
    run(envs, 12)
    envs.close()
    assert_holds_the_episodes(buffer, at_least=8)


class ResetsAtOnce(VectorWrapper):
    """Turns NEXT_STEP into SAME_STEP."""

    def step(self, actions):
        obs, reward, terminated, truncated, info = self.env.step(actions)
        if (done := terminated | truncated).any():
            info |= {"final_obs": obs, "_final_obs": done}
            obs, _ = self.env.reset(options={"reset_mask": done.copy()})
        return obs, reward, terminated, truncated, info


def test_a_wrapper_may_declare_another_mode(target):
    buffer, envs = target.replay(100, num_envs=2), ResetsAtOnce(counters(NEXT_STEP))
    envs.metadata = {"autoreset_mode": SAME_STEP}
    envs = Record(envs, buffer)
    envs.reset()
    run(envs, 12)
    assert_holds_the_episodes(buffer, at_least=12)


def test_a_final_observation_in_another_mode_warns_once(target):
    envs = Record(ResetsAtOnce(counters(NEXT_STEP)), target.replay(100, num_envs=2))
    envs.reset()
    with pytest.warns(RuntimeWarning, match="declares another mode") as caught:
        run(envs, 12)
    assert len(caught) == 1


def test_a_wrapper_that_overwritten_metadata_let_through_is_named(target):
    envs = TransformObservation(declaring(counters(SAME_STEP), NEXT_STEP), np.negative)
    with pytest.warns(RuntimeWarning, match="TransformObservation changes observations but not the final one"):
        Record(envs, target.replay(100, num_envs=2))


def test_an_env_that_ignores_reset_mask_has_every_episode_cut(target):
    buffer = target.replay(100, num_envs=2)
    envs = Record(gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point"), buffer)
    before, _ = envs.reset(seed=0)
    before = envs.step(np.array([0, 0]))[0]
    after, _ = envs.reset(options={"reset_mask": np.array([True, False])})
    envs.step(np.array([0, 0]))
    obeyed = np.array_equal(before[1], after[1])
    assert buffer.get([0, 1], n_step=2, gamma=1).steps.tolist() == [1, 2 if obeyed else 1]


class Fixed(gymnasium.Env):
    action_space = Counter.action_space

    def __init__(self, obs=(0.0,), terminated=False, space=NUMBER):
        self.obs, self.terminated, self.observation_space = obs, terminated, space

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, 0.0, self.terminated, False, {}


def play(env, buffer):
    env = Record(env, buffer)
    for _ in range(3):
        env.reset()
        env.step([0.0])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Fixed(terminated=float("nan")), "terminated holds NaN"),
        (Fixed(terminated=torch.tensor(float("nan"))), "terminated holds NaN"),
        (Fixed(np.array([300]), space=spaces.Box(0, 9, (1,), np.int8)), "observation holds 300.*stores as 44"),
        (Fixed(np.array([1e6]), space=spaces.Box(0, 9, (1,), np.float16)), "observation holds 1000000.*stores as inf"),
        (Fixed(np.ma.array([1.0], mask=True, dtype=np.float32)), "observation is a masked array"),
        (Fixed({"a": [0.0], "b": [1.0]}, space=spaces.Dict({"a": NUMBER})), r"observation\['b'\] is not in the env's"),
    ],
)
def test_values_that_are_not_stored_as_given_warn_once(target, env, message):
    with pytest.warns(RuntimeWarning, match=message) as caught:
        play(env, target.replay(10))
    assert len(caught) == 1


def test_values_that_only_change_their_dtype_are_silent(target):
    buffer = target.replay(10)
    play(Fixed(np.array([7]), terminated=2.0, space=spaces.Box(0, 9, (1,), np.int8)), buffer)
    assert (buffer.get([0])["obs"].item(), buffer.get([0])["terminated"].item()) == (7, True)


@pytest.mark.parametrize("terminated", [[False, True], (False, True), {"red": False, "blue": True}])
def test_a_flag_for_each_agent_is_pointed_to_a_joint_one(target, terminated):
    with pytest.raises((TypeError, ValueError), match="joint flags"):
        play(Fixed(terminated=terminated), target.replay(10))
