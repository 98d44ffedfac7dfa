"""Pickles that a release wrote open in every later one. They name private classes, which must therefore stay."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict import TensorDict

import gpureplay
import gpureplay.torchrl
from gpureplay.distributed import Sharded
from tests.sb3.goal_env import OWN_GOAL, Goals
from tests.torchrl.streams import steps_of, stream

pytestmark = pytest.mark.needs("cpu")

FIXTURES = Path(__file__).parents[1] / "fixtures"


def load(name):
    return pickle.loads((FIXTURES / f"{name}-format-1.pickle").read_bytes())


def test_a_buffer_and_a_batch():
    buffer, batch = load("replay")
    assert batch["obs"].tolist() == [0, 1, 2] and batch.weights.tolist() == [1, 1, 1]
    buffer.add({"obs": 3, "next_obs": 4})
    assert buffer.get(buffer.ids())["next_obs"].tolist() == [1, 2, 3, 4]


def test_a_stable_baselines3_buffer():
    buffer = load("sb3")
    buffer.add(np.array([[1.0]]), np.array([[2.0]]), np.array([1]), np.array([4.0]), np.array([True]), [{}])
    samples = buffer.sample(32)
    assert buffer.size() == 2
    assert set(zip(samples.observations[:, 0].tolist(), samples.rewards[:, 0].tolist(), strict=True)) == {
        (0, 3),
        (1, 4),
    }


def test_a_torchrl_buffer():
    buffer = load("torchrl")
    buffer.extend(buffer[:].exclude("index", "priority_weight"))
    assert torch.equal(buffer[:]["next", "observation"], torch.tensor([1.0, 2.0, 1.0, 2.0]))
    assert buffer.sample()["priority_weight"].tolist() == [1, 1, 1]


def test_a_sequence_buffer_and_its_windows():
    buffer, batch = load("sequence")
    assert (type(buffer), buffer.note) == (gpureplay.SequenceBuffer, "kept")
    assert batch["obs"].tolist() == [[0, 1], [2, 3]] and batch.lengths.tolist() == [2, 2]
    buffer.add({"obs": 4, "terminated": False})
    assert buffer.get(buffer.ids())["obs"].tolist() == [[0, 1], [2, 3], [3, 4]]
    assert buffer.priorities(buffer.ids()).tolist() == [1, 3, 4]


def test_options():
    keys, *others = load("options")
    assert [keys, *others] == [
        gpureplay.Keys(obs=("a", "b"), discount="d"),
        gpureplay.Prioritized(0.5, 0.25, "buffer"),
        gpureplay.Frames(3, stacked=False, padding="zero", leaves=["p"], spare=0.5),
        gpureplay.Field(dtype=torch.float32, quantize=(0, 2), batch_dim=1),
    ]
    buffer = gpureplay.ReplayBuffer(2, keys=keys, device="cpu")
    buffer.add({"a": {"b": 0}, "d": 1})  # the roles that were left at their defaults still need no field
    assert len(buffer) == 1


def test_errors():
    assert [(type(error), str(error)) for error in load("errors")] == [
        (gpureplay.EmptyBufferError, "empty"),
        (gpureplay.BufferFault, "fault"),
        (gpureplay.CheckpointError, "damaged"),
    ]


def test_classes_that_are_pickled_by_name():
    assert load("classes") == (gpureplay.Batch, gpureplay.SlotPool, Sharded)


def test_recorded_envs_go_on_where_they_stopped():
    env, buffer, envs, vector_buffer = load("gymnasium")
    env.step(0)
    assert buffer.get(buffer.ids())["next_obs"]["t"].tolist() == [[1], [2]]
    envs.step(np.array([0, 0]))  # which only resets the second env
    rows = vector_buffer.get(vector_buffer.ids())
    assert (rows.ids.tolist(), rows["next_obs"].tolist()) == ([0, 1, 2, 3, 4], [1, 2, 2, 3, 3])


def test_a_stable_baselines3_buffer_goes_on_with_its_returns():
    buffer, _dones = load("sb3-n-step")
    obs, next_obs = {"p": np.uint8([[2, 3]])}, {"p": np.uint8([[3, 4]])}
    buffer.add(obs, next_obs, np.array([0]), np.array([4.0]), np.array([False]), [{}])
    samples = buffer.sample(64)
    rows = zip(samples.observations["p"][:, 0].tolist(), samples.rewards[:, 0].tolist(), strict=True)
    assert set(rows) == {(0, 2), (1, 4), (2, 4)}


def test_a_torchrl_buffer_goes_on_with_its_returns():
    buffer, obs, no = load("torchrl-n-step"), torch.full((1, 1, 1), 2.0), torch.zeros(1, 1, 1, dtype=torch.bool)
    following = {"observation": obs + 1, "reward": 2**obs, "done": no, "terminated": no}
    buffer.extend(TensorDict({"observation": obs, "next": following}, [1, 1]))
    assert buffer[:]["next", "reward"][:, 0].tolist() == [2, 4, 4]


def saved_by_0_2(name):
    return pickle.loads((FIXTURES / "0.2.0" / f"{name}.pickle").read_bytes())


def test_stable_baselines3_buffers_of_0_2():
    buffers = saved_by_0_2("sb3")
    obs = np.float32([[52], [252]])
    buffers["n-step"].add(obs, obs + 1, np.zeros(2), np.ones(2), np.zeros(2, bool), [{}, {}])
    samples = buffers["n-step"].sample(256)
    rows = zip((samples.observations[:, 0] % 200).tolist(), samples.rewards[:, 0].tolist(), strict=True)
    assert set(rows) == {(0, 2), (1, 1), (50, 3), (51, 2), (52, 1)}

    buffers["her"].set_env(DummyVecEnv([Goals]))
    samples = buffers["her"].sample(256)
    rows = zip(*(samples.observations[key][:, 0].tolist() for key in ("observation", "desired_goal")), strict=True)
    assert {row for row in rows if row[1] != OWN_GOAL} == {(0, 2.5), (1, 2.5), (50, 52.5), (51, 52.5)}
    assert buffers["shifted"].sample(1).next_observations.amax((2, 3)).tolist() == [[2, 3]]


TORCHRL_OPTIONS = {
    "teams": {"num_envs": 1, "n_step": 3, "gamma": 1},
    "n-step": {"num_envs": 1, "n_step": 3, "gamma": 1},
    "slices": {"num_envs": 1, "slice_len": 2},
    "epochs": {"replace": False},
}


@pytest.mark.parametrize("route", ["pickle", "state_dict"])
def test_torchrl_buffers_of_0_2(route):
    buffers = saved_by_0_2("torchrl")
    if route == "state_dict":
        for name, state in torch.load(FIXTURES / "0.2.0" / "torchrl-state-dicts.pt", weights_only=True).items():
            buffers[name] = gpureplay.torchrl.ReplayBuffer(16, device="cpu", **TORCHRL_OPTIONS[name])
            buffers[name].load_state_dict(state)
    buffers["teams"].extend(stream([52, 70], {("next", "blue", "reward"): torch.tensor([[16.0], [32]]).double()}))
    assert buffers["teams"][:]["next", "blue", "reward"][:, 0].tolist() == [3, 2, 28, 24, 16, 32]

    entries = {("collector", "traj_ids"): [1, 2], "discount": [0.5] * 2, "memory": [4, 5], ("next", "memory"): [5, 6]}
    buffers["n-step"].extend(stream([4, 5], entries))
    assert buffers["n-step"][:]["observation"][:2, 0].tolist() == [7, 9]  # They were assigned after they were written.
    assert steps_of(buffers["n-step"]) == [2, 1, 3, 2, 1, 1]

    buffers["slices"].extend(stream([52, 70]))
    slices = buffers["slices"].sample(256)["observation"].view(-1, 2).tolist()
    assert set(map(tuple, slices)) == {(0, 1), (50, 51), (51, 52)}
    assert buffers["epochs"].sample(3)["observation"].flatten().tolist() == [1]


def test_recorded_envs_of_0_2_go_on_in_their_episodes():
    env, buffer, envs, vector_buffer = saved_by_0_2("gymnasium")
    env.step(0)
    envs.step(np.array([0, 0]))
    assert buffer.get([0], n_step=3, gamma=1).steps.tolist() == [2]
    assert vector_buffer.get([0, 1], n_step=3, gamma=1).steps.tolist() == [3, 2]
