"""The adapter inside Stable-Baselines3's algorithms."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from examples import sb3_sac
from gpureplay import Frames
from gpureplay.sb3 import ReplayBuffer
from tests.envs import Counter


@pytest.fixture
def model(target):
    def model(algorithm, env, policy="MlpPolicy", kind=ReplayBuffer, buffer=(), **options):
        ours = {"backend": target.backend} if kind is ReplayBuffer else {}
        defaults = {"buffer_size": 400, "learning_starts": 1000, "batch_size": 8, "seed": 0, "device": target.device}
        defaults["gamma"] = dict(buffer).get("gamma", 0.99)
        return algorithm(
            policy,
            env,
            replay_buffer_class=kind,
            replay_buffer_kwargs=ours | dict(buffer),
            policy_kwargs={"net_arch": [8]},
            **defaults | options,
        )

    return model


def distinct_rows(model):
    samples = model.replay_buffer.sample(1500)
    parts = [part.flatten(1).double() for part in samples if part is not None]
    return torch.cat(parts, 1).cpu().unique(dim=0)


def parameters(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()


def as_dict(env):
    return TransformObservation(env, lambda obs: {"state": obs}, spaces.Dict({"state": env.observation_space}))


@pytest.mark.parametrize("policy", ["MlpPolicy", "MultiInputPolicy"])
@pytest.mark.parametrize(("algorithm", "name"), [(SAC, "Pendulum-v1"), (TD3, "Pendulum-v1"), (DQN, "CartPole-v1")])
def test_algorithms_train(model, algorithm, name, policy):
    env = VecNormalize(make_vec_env(name, 2, wrapper_class=None if policy == "MlpPolicy" else as_dict))
    learner = model(algorithm, env, policy, buffer={"n_steps": 3, "gamma": 0.99}, learning_starts=8)
    before = parameters(learner)
    learner.learn(24)
    assert parameters(learner).isfinite().all()
    assert not parameters(learner).equal(before)


def test_a_seed_repeats_a_run_and_gives_the_same_initial_networks_as_with_sb3s_buffer(model):
    runs = [parameters(model(SAC, "Pendulum-v1", learning_starts=4).learn(8)) for _ in range(2)]
    assert runs[0].equal(runs[1])
    assert parameters(model(SAC, "Pendulum-v1")).equal(parameters(model(SAC, "Pendulum-v1", kind=None)))


def showing(shape, dtype):
    def make(index):
        def draw(obs):
            return np.random.default_rng(int(obs[0])).integers(0, 255, shape).astype(dtype)

        return lambda: TransformObservation(Counter(index, (6, 1, 9)), draw, spaces.Box(0, 255, shape, dtype))

    return DummyVecEnv([make(0), make(1)])


@pytest.mark.parametrize(
    ("shape", "dtype", "order"),
    [
        ((13, 13, 3), np.uint8, None),
        ((1, 6, 6), np.uint8, None),
        ((5,), np.float32, None),
        ((2, 4), np.float32, "first"),
    ],
)
def test_frame_stacks_come_back_as_sb3_stores_them(model, shape, dtype, order):
    rows = []
    for kind, buffer in [(ReplayBuffer, {"frames": Frames(4)}), (buffers.NStepReplayBuffer, {})]:
        env = VecFrameStack(showing(shape, dtype), 4, order)
        rows += [distinct_rows(model(TD3, env, kind=kind, buffer=buffer | {"n_steps": 2, "gamma": 0.5}).learn(50))]
    assert len(rows[0]) == 50
    torch.testing.assert_close(*rows)


def test_frames_stacked_on_the_last_axis_are_refused(model):
    learner = model(TD3, VecFrameStack(showing((4, 2), np.float32), 4), buffer={"frames": Frames(4)})
    with pytest.raises(ValueError, match="channels_order='first'"):
        learner.learn(2)


@pytest.mark.filterwarnings("ignore:The last trajectory in the replay buffer will be truncated")
@pytest.mark.parametrize("optimize", [False, True])
def test_no_window_joins_two_calls_of_learn(model, optimize):
    learner = model(TD3, Counter(lengths=(9,)), buffer={"n_steps": 3, "gamma": 0.5}, optimize_memory_usage=optimize)
    learner.learn(2).learn(1).learn(1, reset_num_timesteps=False)
    obs, _, next_obs, dones, rewards, discounts = distinct_rows(learner).T.tolist()
    assert (obs, next_obs, dones) == ([0, 1, 10, 11], [2, 2, 12, 12], [0, 0, 0, 0])
    assert (rewards, discounts) == ([2, 2, 17, 12], [0.25, 0.5, 0.25, 0.5])


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_reset_that_leaves_the_observations_as_they_were_ends_the_episodes(model, goes_on):
    env = TransformObservation(Counter(lengths=(9,)), np.zeros_like, None)
    learner = model(TD3, env, buffer={"n_steps": 3, "gamma": 0.5}).learn(2).learn(1, reset_num_timesteps=not goes_on)
    assert set(distinct_rows(learner)[:, 4].tolist()) == ({2.75, 3.5, 3} if goes_on else {2, 11})


@pytest.mark.filterwarnings("ignore:The last trajectory in the replay buffer will be truncated")
def test_a_second_learn_with_optimize_memory_usage_shows_as_a_time_limit(model):
    buffer = model(TD3, Counter(lengths=(9,)), optimize_memory_usage=True).learn(2).learn(1).replay_buffer
    assert buffer.dones[:3, 0].tolist() == buffer.timeouts[:3, 0].tolist() == [0, 1, 0]
    assert buffer.next_observations[:3].ravel().tolist() == [1, 2, 11]


@pytest.mark.parametrize("lengths", [(1,), (50, 2, 1, 1, 3)], ids=str)
def test_optimize_memory_usage_holds_as_many_rows_as_size_says(model, lengths):
    learner = model(TD3, Counter(lengths=lengths), optimize_memory_usage=True, buffer_size=40).learn(70)
    assert len(distinct_rows(learner)) == learner.replay_buffer.size() == 40


def test_save_and_load(model, tmp_path, target):
    first = model(TD3, Counter(lengths=(9,)), buffer={"n_steps": 3, "gamma": 0.5, "frames": Frames(1)}, buffer_size=7)
    first.learn(11).save(tmp_path / "model")
    first.save_replay_buffer(tmp_path / "buffer")
    second = TD3.load(tmp_path / "model", Counter(5), device=target.device)
    second.load_replay_buffer(tmp_path / "buffer")

    loaded = second.replay_buffer
    assert (type(loaded), loaded.pos, loaded.full, loaded.size()) == (ReplayBuffer, 4, True, 7)
    torch.testing.assert_close(loaded.sample(32), first.replay_buffer.sample(32))
    obs, _, next_obs, *_ = distinct_rows(second.learn(1, reset_num_timesteps=False)).T.tolist()
    assert (obs[-3:], next_obs[-3:]) == ([10, 11, 5000], [12, 12, 5001])


def counters(count, start=0):
    return DummyVecEnv([lambda index=index: Counter(start + index, lengths=(4, 7)) for index in range(count)])


@pytest.mark.parametrize(("before", "after"), [(1, 2), (3, 1), (2, 5)])
@pytest.mark.parametrize("frames", [None, Frames(1)])
def test_loading_into_a_model_with_another_number_of_envs_keeps_the_rows(model, tmp_path, before, after, frames):
    options = {"buffer": {"n_steps": 3, "gamma": 0.5, "frames": frames}}
    first = model(TD3, counters(before), **options).learn(18)
    first.save_replay_buffer(tmp_path / "buffer")
    other = model(TD3, counters(after, start=10), **options)
    other.load_replay_buffer(tmp_path / "buffer")
    rows, alone = distinct_rows(other.learn(10)), model(TD3, counters(after, start=10), **options).learn(10)
    assert (other.replay_buffer.n_envs, len(rows)) == (after, 28)
    torch.testing.assert_close(rows, torch.cat([distinct_rows(first), distinct_rows(alone)]))


def test_a_buffer_that_was_not_just_loaded_says_how_to_change_its_envs(model):
    first, other = model(TD3, counters(1), buffer_size=7).learn(9), model(TD3, counters(2))
    other.replay_buffer, rows = first.replay_buffer, distinct_rows(first)
    with pytest.raises(ValueError, match=r"made for n_envs=1.*model\.replay_buffer\.set_n_envs\(model\.n_envs\)"):
        other.learn(2)
    other.replay_buffer.set_n_envs(other.n_envs)
    torch.testing.assert_close(distinct_rows(other), rows)
    assert other.learn(2).replay_buffer.size() == 4


def test_the_pendulum_comparison_prints_its_table(capsys, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setitem(sb3_sac.TASKS["pendulum"].options, "learning_starts", 4)
    sb3_sac.main(["pendulum", "--steps", "0", "8", "--seeds", "3", "--episodes", "1"])
    *_, header, _, theirs, ours, _, mean = (
        row.strip("| ").split(" | ") for row in capsys.readouterr().out.splitlines()
    )
    assert (len(header), ours[:2], mean[:2]) == (len(ours), ["3", "gpureplay"], ["Mean", "gpureplay"])
    assert ours[2] == theirs[2] and all(-2000 < float(cell) < 0 for cell in ours[2:4])
