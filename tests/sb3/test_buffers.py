"""The adapter beside Stable-Baselines3's own buffers, fed the same stream."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from gpureplay import EmptyBufferError, Frames
from gpureplay.sb3 import ReplayBuffer

VECTOR = spaces.Box(-50, 50, (3,), np.float32)
SPACES = {
    "vector": VECTOR,
    "float64": spaces.Box(-1, 1, (2, 2), np.float64),
    "image": spaces.Box(0, 255, (2, 3, 3), np.uint8),
    "discrete": spaces.Discrete(5),
    "multi_discrete": spaces.MultiDiscrete([3, 4]),
    "multi_binary": spaces.MultiBinary([2, 3]),
    "dict": spaces.Dict({"a": VECTOR, "b": spaces.Discrete(4), "c": spaces.Box(0, 9, (2,), np.float64)}),
}
ACTION = spaces.Box(0, 1000, (1, 2), np.float64)


def stream(space, n_envs, steps, action_space=ACTION):
    """Arguments of `add`. Each action is the number of its row."""
    rng, batched = np.random.default_rng(0), gymnasium.vector.utils.batch_space(space, n_envs)
    batched.seed(0)

    def after_resets(obs, fresh, done):
        if isinstance(obs, dict):
            return {key: after_resets(obs[key], fresh[key], done) for key in obs}
        return np.where(done.reshape(-1, *[1] * (obs.ndim - 1)), fresh, obs)

    obs = batched.sample()
    for t in range(steps):
        next_obs, done = batched.sample(), rng.random(n_envs) < 0.3
        infos = [{"TimeLimit.truncated": True} if ended and rng.random() < 0.5 else {} for ended in done]
        action = np.stack([np.full(action_space.shape, t * n_envs + env) for env in range(n_envs)])
        yield obs, next_obs, action, rng.normal(0, 3, n_envs), done, infos
        obs = after_resets(next_obs, batched.sample(), done)


def held(buffer, env=None):
    """Every row once, in the order of the actions."""
    np.random.seed(0)
    samples = buffer.sample(600, env=env)
    _, first = np.unique(samples.actions[:, 0].cpu(), return_index=True)

    def pick(part):
        return {key: pick(leaf) for key, leaf in part.items()} if isinstance(part, dict) else part[first]

    return {"type": type(samples).__name__} | {k: None if v is None else pick(v) for k, v in samples._asdict().items()}


def assert_same(ours, theirs, env=None):
    ours, theirs = held(ours, env), held(theirs, env)
    assert ours.pop("type") == theirs.pop("type")
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)


@pytest.fixture
def make(target):
    def make(size, space, action_space=ACTION, **options):
        return ReplayBuffer(size, space, action_space, target.device, backend=target.backend, **options)

    return make


@pytest.fixture
def filled(make, target):
    def filled(kind, space, n_envs=2, steps=17, action_space=ACTION, only_ours=(), **options):
        ours = make(25, space, action_space, n_envs=n_envs, **options, **dict(only_ours))
        theirs = kind(25, space, action_space, target.device, n_envs=n_envs, **options)
        for step in stream(space, n_envs, steps, action_space):
            ours.add(*step)
            theirs.add(*copy.deepcopy(step))  # SB3 reshapes dict entries in place
            for name in ("pos", "full", "buffer_size", "n_envs", "obs_shape", "action_dim"):
                assert getattr(ours, name) == getattr(theirs, name)
            assert ours.size() == theirs.size()
        return ours, theirs

    return filled


def own_buffer(space):
    return buffers.DictReplayBuffer if isinstance(space, spaces.Dict) else buffers.ReplayBuffer


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_same_transitions_shapes_and_dtypes(filled, space, n_envs):
    assert_same(*filled(own_buffer(space), space, n_envs, steps=30))


@pytest.mark.parametrize("action_space", [spaces.Discrete(99), spaces.MultiDiscrete([99, 99]), spaces.MultiBinary(2)])
def test_same_actions(filled, action_space):
    assert_same(*filled(buffers.ReplayBuffer, VECTOR, action_space=action_space))


@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize("steps", [5, 17])
@pytest.mark.parametrize("n_steps", [1, 4])
def test_same_n_step_returns(filled, n_steps, steps, timeouts):
    options = {"n_steps": n_steps, "gamma": 0.9, "handle_timeout_termination": timeouts}
    assert_same(*filled(buffers.NStepReplayBuffer, VECTOR, steps=steps, **options))


def test_n_step_returns_of_dicts_match_those_of_an_entry(make, filled, target):
    ours = make(25, spaces.Dict({"a": VECTOR}), n_envs=2, n_steps=3, gamma=0.9)
    for obs, next_obs, *rest in stream(VECTOR, 2, 17):
        ours.add({"a": obs}, {"a": next_obs}, *rest)
    got, expected = held(ours), held(filled(buffers.NStepReplayBuffer, VECTOR, n_steps=3, gamma=0.9)[1])
    for name in ("rewards", "dones", "discounts"):
        torch.testing.assert_close(got[name], expected[name])
    torch.testing.assert_close(got["next_observations"]["a"], expected["next_observations"])


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_optimize_memory_usage_keeps_final_observations_and_timeouts(filled, space):
    ours, theirs = filled(own_buffer(space), space, steps=9, only_ours={"optimize_memory_usage": True})
    assert_same(ours, theirs)


def test_optimize_memory_usage_halves_the_memory(make):
    space, sizes = spaces.Box(0, 255, (1, 40, 40), np.uint8), []
    for optimize in (False, True):
        buffer = make(500, space, optimize_memory_usage=optimize)
        buffer.add(*next(stream(space, 1, 1)))
        sizes.append(buffer._buffer.nbytes)
    assert sizes[1] < 0.55 * sizes[0]


def normalizer(space, kind=VecNormalize, **options):
    class Spaces(gymnasium.Env):
        observation_space, action_space = space, ACTION

    env = kind(DummyVecEnv([Spaces]), clip_obs=1.5, clip_reward=1.0, **options)
    shift(env)
    return env


def shift(env):
    moments = getattr(env, "obs_rms", {})
    for statistics in [env.ret_rms, *(moments.values() if isinstance(moments, dict) else [moments])]:
        statistics.update(np.random.default_rng(int(statistics.count)).normal(1, 4, (9, *statistics.mean.shape)))


class Squashing(VecNormalize):
    def normalize_obs(self, obs):
        return {key: np.tanh(leaf) for key, leaf in obs.items()} if isinstance(obs, dict) else np.tanh(obs)

    def normalize_reward(self, reward):
        return np.sign(reward)


@pytest.mark.parametrize(
    "options", [{}, {"norm_obs": False}, {"norm_reward": False}, {"kind": Squashing, "norm_reward": False}], ids=str
)
@pytest.mark.parametrize("n_steps", [1, 3])
def test_normalization_uses_current_statistics_and_clips_each_reward(filled, n_steps, options):
    pair, env = filled(buffers.NStepReplayBuffer, VECTOR, n_steps=n_steps, gamma=0.9), normalizer(VECTOR, **options)
    assert_same(*pair, env)
    shift(env)
    assert_same(*pair, env)
    assert_same(*pair)


@pytest.mark.parametrize("kind", [VecNormalize, Squashing])
def test_normalization_honours_norm_obs_keys(filled, kind):
    space = SPACES["dict"]
    assert_same(*filled(buffers.DictReplayBuffer, space), normalizer(space, kind, norm_obs_keys=["c"]))


def walk(buffer, *states):
    """One step of each env from `state` to `state + 1`, for each tuple of states."""
    for state in map(np.array, states):
        buffer.add(state, state + 1, state, np.ones(len(state)), np.zeros(len(state), bool), [{}] * len(state))


def test_a_jump_in_one_env_ends_every_episode(make):
    buffer = make(20, spaces.Discrete(99), spaces.Discrete(99), n_envs=2, n_steps=3, gamma=0.5)
    walk(buffer, (10, 50), (11, 51), (20, 52))
    assert held(buffer)["next_observations"].flatten().tolist() == [12, 12, 21, 52, 52, 53]


def test_end_episodes_marks_a_reset_that_observations_do_not_show(make):
    buffer = make(20, spaces.Discrete(99), spaces.Discrete(99), n_steps=3, gamma=0.5)
    walk(buffer, (10,), (11,))
    buffer.end_episodes()
    walk(buffer, (12,))
    assert held(buffer)["rewards"].flatten().tolist() == [1.5, 1, 1]


@pytest.mark.parametrize("normalizes", [False, True])
def test_a_reward_beyond_a_window_does_not_reach_it(make, normalizes):
    buffer, zero = make(20, spaces.Discrete(99), spaces.Discrete(99), n_steps=3, gamma=0.5), np.zeros(1, int)
    for action, reward in enumerate([0, np.nan]):
        buffer.add(zero, zero, zero + action, [reward], [True], [{}])
    env = normalizer(spaces.Discrete(99), norm_obs=False) if normalizes else None
    assert held(buffer, env)["rewards"].isnan().flatten().tolist() == [False, True]


def test_a_timeout_without_done_ends_a_return(make):
    buffer = make(20, spaces.Discrete(99), spaces.Discrete(99), n_steps=3, gamma=1)
    for t in range(3):
        buffer.add([t], [t + 1], [t], [1], [False], [{"TimeLimit.truncated": t == 0}])
    assert held(buffer)["rewards"].flatten().tolist() == [1, 2, 1]
    assert (buffer.dones[:3].sum(), buffer.timeouts[:3, 0].tolist()) == (0, [1, 0, 0])


def test_reset_and_extend(filled):
    pair = filled(buffers.ReplayBuffer, VECTOR)
    for buffer in pair:
        buffer.reset()
        buffer.extend(*zip(*stream(VECTOR, 2, 3), strict=True))
        assert (buffer.size(), buffer.full) == (3, False)
    assert_same(*pair)


def test_a_buffer_that_was_reset_has_nothing_to_sample(filled, target):
    ours, _ = filled(buffers.ReplayBuffer, VECTOR, only_ours={"storage_device": target.device})
    ours.sample(2)
    ours.reset()
    with pytest.raises(EmptyBufferError):
        ours.sample(2)


@pytest.mark.needs("gpu")
def test_batches_follow_the_device_that_is_assigned(filled, target):
    ours, _ = filled(buffers.DictReplayBuffer, SPACES["dict"], only_ours={"storage_device": target.device})
    for device in ("cuda", "cpu"):
        ours.device = torch.device(device)
        samples = ours.sample(2)
        parts = samples.observations["a"], samples.actions, samples.dones, samples.rewards
        assert {part.device.type for part in parts} == {device}
    assert len(held(ours)["actions"]) == 24


def test_rows_move_with_the_device(filled, target):
    ours, theirs = filled(buffers.ReplayBuffer, VECTOR)
    before, ours._backend = ours._buffer, None
    if target.device == "cpu":
        before._store.device = torch.device("cpu", 0)  # passes for another device
    ours.device = theirs.device = torch.device("cpu")
    assert ours._buffer is not before
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (VECTOR, {"n_steps": 3}, "n_steps=3 needs gamma"),
        (VECTOR, {"frames": Frames(4, stacked=False)}, "use VecFrameStack"),
        (VECTOR, {"frames": 4}, r"Frames\(...\)"),
        (spaces.Tuple((VECTOR, VECTOR)), {}, "FlattenObservation"),
        (spaces.Dict({"inner": SPACES["dict"]}), {}, "observation 'inner' has the space"),
    ],
)
def test_bad_options_say_what_to_do(make, space, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(10, space, **options)


def test_a_step_from_another_env_is_refused(make):
    buffer = make(10, SPACES["image"], n_envs=2)
    with pytest.raises(ValueError, match=r"made for n_envs=2.*set_n_envs\(model.n_envs\)"):
        buffer.add(*next(stream(SPACES["image"], 3, 1)))
    with pytest.raises(ValueError, match=r"shape \(2, 2, 3, 3\), got \(2, 3, 3, 2\)"):
        buffer.add(*next(stream(spaces.Box(0, 255, (3, 3, 2), np.uint8), 2, 1)))
    assert buffer.size() == 0
