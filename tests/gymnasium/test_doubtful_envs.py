"""Envs that declare one thing and do another, and values that their spaces cannot hold."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import TransformObservation

from gpureplay import BufferFault
from gpureplay.gymnasium import Record
from tests.behaviour.helpers import assert_same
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


def test_a_final_observation_in_another_mode_is_refused_before_its_row(target):
    envs = Record(ResetsAtOnce(counters(NEXT_STEP)), buffer := target.replay(100, num_envs=2))
    envs.reset()
    with pytest.raises(ValueError, match="declares another mode"):
        run(envs, 12)
    assert not any(episode["terminated"].any() or episode["truncated"].any() for episode in buffer.episodes())


def test_a_final_observation_that_comes_only_with_endings_needs_no_marker(target):
    class Unmarked(ResetsAtOnce):
        def step(self, actions):
            *outcome, info = super().step(actions)
            return *outcome, {key: value for key, value in info.items() if key != "_final_obs"}

    envs = Record(Unmarked(gymnasium.make_vec("CartPole-v1", 2, "sync")), buffer := target.replay(100, num_envs=2))
    envs.reset(seed=0)
    with pytest.raises(ValueError, match="declares another mode"):
        for _ in range(50):
            envs.step(np.zeros(2, np.int64))
    assert not buffer.get(buffer.ids())["terminated"].any()


def test_a_single_env_that_resets_within_its_step_is_refused(target):
    class Restarts(Fixed):
        def step(self, action):
            return self.obs, 0.0, True, False, {"final_observation": np.float32([7])}

    play(Restarts(np.float32([7])), buffer := target.replay(10))  # This one only repeats its observation.
    with pytest.raises(ValueError, match="put Record inside"):
        play(Restarts(np.float32([0])), buffer)
    assert len(buffer) == 3


def test_a_wrapper_that_overwritten_metadata_let_through_is_named(target):
    envs = TransformObservation(declaring(counters(SAME_STEP), NEXT_STEP), np.negative)
    with pytest.raises(ValueError, match="TransformObservation changes observations but not the final one"):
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
        (Fixed(terminated=float("nan")), "terminated is a flag.*NaN"),
        (Fixed(terminated=torch.tensor(float("nan"))), "terminated is a flag.*NaN"),
        (Fixed(np.array([300]), space=spaces.Box(0, 9, (1,), np.int8)), "observation holds 300.*int8"),
        (Fixed(np.array([1e6]), space=spaces.Box(0, 9, (1,), np.float16)), "observation holds 1000000.*float16"),
        (Fixed(np.ma.array([1.0], mask=True, dtype=np.float32)), "observation is a masked array"),
        (Fixed(np.array([2**24 + 1])), "observation holds 16777217.*float32"),
        (Fixed({"b": [1.0]}, space=spaces.Dict({"a": NUMBER})), r"observation must have the entries \['a'\]"),
    ],
)
def test_values_that_would_not_be_stored_as_given_are_refused(target, env, message):
    with pytest.raises(ValueError, match=message):
        play(env, buffer := target.replay(10))
    assert len(buffer) == 0


def test_entries_that_the_space_lacks_are_stored(target):
    obs = {"a": {"listed": [1.0], "inner": np.int8(2)}, "b": (np.float32([3]), 4)}
    play(Fixed(obs, space=spaces.Dict({"a": spaces.Dict({"listed": NUMBER})})), buffer := target.replay(10))
    expected = {"a": {"listed": np.float32([[1]]), "inner": np.int8([2])}, "b": (np.float32([[3]]), np.int64([4]))}
    for name in ("obs", "next_obs"):
        assert_same(buffer.get([0])[name], expected)


@pytest.mark.needs("gpu")
def test_a_nan_flag_on_a_gpu_is_a_fault(target):
    env = Fixed(terminated=target.tensor(1.0))
    play(env, buffer := target.replay(10))
    assert buffer.get(buffer.ids())["terminated"].dtype is torch.bool
    recorded = Record(env, buffer)
    for flag in (0.0, float("nan")):
        env.terminated = target.tensor(flag)
        recorded.reset()
        recorded.step([0.0])
    with pytest.raises(BufferFault, match="'terminated' got NaN"):
        len(buffer)


def test_values_that_only_change_their_dtype_are_silent(target):
    buffer = target.replay(10)
    play(Fixed(np.array([7]), terminated=2.0, space=spaces.Box(0, 9, (1,), np.int8)), buffer)
    assert (buffer.get([0])["obs"].item(), buffer.get([0])["terminated"].item()) == (7, True)


@pytest.mark.parametrize("terminated", [[False, True], (False, True), {"red": False, "blue": True}])
def test_a_flag_for_each_agent_is_pointed_to_a_joint_one(target, terminated):
    with pytest.raises((TypeError, ValueError), match="joint flags"):
        play(Fixed(terminated=terminated), target.replay(10))


class Scales(VectorWrapper):
    """`finals` says what it does with the final observations."""

    def __init__(self, env, finals):
        super().__init__(env)
        self.finals = finals

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return obs * 10, info

    def step(self, actions):
        obs, *outcome, info = self.env.step(actions)
        for env in np.flatnonzero(info.get("_final_obs", [])):
            if self.finals == "replaces":
                info["final_obs"][env] = info["final_obs"][env] * 10
            elif self.finals == "changes in place":
                info["final_obs"][env] *= 10
        return obs * 10, *outcome, info


@pytest.mark.parametrize("finals", ["ignores", "replaces", "changes in place"])
def test_a_wrapper_with_its_own_step_must_change_the_final_observation_too(target, finals):
    buffer, base = target.replay(100, num_envs=2), counters(SAME_STEP)
    envs = Record(Scales(base, finals), buffer)
    envs.reset()
    if finals == "ignores":
        with pytest.raises(ValueError, match="but not the final one"):
            run(envs, 12)
        assert len(buffer) == 0  # The first step ends an episode.
    else:
        run(envs, 12)
        assert not (buffer.get(buffer.ids())["next_obs"] % 10).any()
    assert "step" not in vars(base)
