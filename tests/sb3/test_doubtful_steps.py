"""Steps as scripts pass them by hand, and releases of SB3 without its private names."""

import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import VecNormalize

from gpureplay import Frames
from gpureplay.sb3 import ReplayBuffer
from tests.sb3.test_buffers import ACTION, VECTOR, held, normalizer, stream

BYTE = spaces.Box(0, 255, (1,), np.uint8)
TIMEOUT = {"TimeLimit.truncated": True}


@pytest.fixture
def make(target):
    def make(space=BYTE, action_space=spaces.Discrete(9), **options):  # noqa: B008
        return ReplayBuffer(10, space, action_space, target.device, backend=target.backend, **options)

    return make


def step(n_envs=1, **changes):
    zeros = np.zeros((n_envs, 1))
    arguments = {"obs": zeros, "next_obs": zeros, "action": np.arange(n_envs), "reward": zeros, "done": zeros}
    return arguments | {"infos": [{}] * n_envs} | changes


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize("infos", [{}, TIMEOUT, {"final_obs": [0], "x": [0]}, None, [], [None] * 2, [[{}]] * 2, "ab"])
def test_infos_that_are_no_list_of_dicts_are_refused_before_any_ending(make, infos, n_envs):
    buffer = make(n_envs=n_envs)
    with pytest.raises(TypeError, match="infos must be a list with a dict for each"):
        buffer.add(**step(n_envs, infos=infos))
    assert buffer.size() == 0


@pytest.mark.parametrize("infos", [[{}], [None, {}]])
def test_an_env_without_an_info_is_refused(make, infos):
    with pytest.raises(TypeError, match="infos must be a list with a dict for each of the 2 envs"):
        make(n_envs=2).add(**step(2, done=[True, False], infos=infos))


@pytest.mark.parametrize("infos", [(TIMEOUT, {}), np.array([TIMEOUT, {}]), {0: TIMEOUT, 1: {}}], ids=type)
def test_infos_may_be_anything_indexed_by_env(make, infos):
    buffer = make(n_envs=2)
    buffer.add(**step(2, done=[True, True], infos=infos))
    assert held(buffer)["dones"].flatten().tolist() == [0, 1]


@pytest.mark.parametrize("infos", [{}, None])
def test_infos_are_not_read_where_timeouts_are_not_handled(make, infos):
    buffer = make(handle_timeout_termination=False)
    buffer.add(**step(done=True, infos=infos))
    assert buffer.sample(1).dones.item() == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"done": [np.nan]}, "done holds nan"),
        ({"done": [0.5]}, "done holds 0.5"),
        ({"obs": [[0.5]]}, "observation holds 0.5, which its dtype uint8 would store as 0"),
        ({"obs": [[np.nan]]}, "observation holds nan"),
        ({"next_obs": np.array([[300]])}, "observation holds 300"),
        ({"next_obs": np.int8([[-1]])}, "observation holds -1"),
        ({"action": [1.5]}, "action holds 1.5"),
        ({"action": np.uint64([2**63])}, "action holds 9223372036854775808"),
        ({"reward": np.array([1e300])}, "reward holds 1e"),
        ({"reward": [2**24 + 1]}, "reward holds 16777217"),
        ({"reward": [None]}, "reward must hold real numbers"),
        ({"reward": [1j]}, "reward must hold real numbers"),
        ({"reward": ["1"]}, "reward must hold real numbers"),
        ({"reward": np.ma.array([1.0], mask=True, dtype=np.float32)}, "reward is a masked array"),
        ({"infos": [{}, {}]}, "a dict for each of the 1 envs"),
    ],
)
def test_values_that_would_not_be_stored_as_given_are_refused(make, changes, message):
    buffer = make()
    buffer.add(**step(reward=[7]))
    for _ in range(2):
        with pytest.raises((ValueError, TypeError), match=message):
            buffer.add(**step(**changes))
    assert (buffer.size(), buffer.sample(20).rewards.unique().tolist()) == (1, [7])


@pytest.mark.parametrize(
    "reward", [0.1, np.inf, True, np.array([3], object), np.ma.array([2.0]), torch.ones(1)], ids=str
)
def test_values_that_are_only_rounded_are_taken(make, reward):
    buffer = make()
    buffer.add(**step(reward=reward, obs=[[255.0]]))
    assert (buffer.rewards[0, 0], buffer.observations[0, 0]) == (np.asarray(reward, np.float32).item(), 255)


def test_a_loaded_buffer_is_not_regrouped_for_a_step_that_is_refused(make):
    buffer = make()
    buffer.add(**step())
    loaded = pickle.loads(pickle.dumps(buffer))
    with pytest.raises(ValueError, match=r"action holds 0\.5"):
        loaded.add(**step(2, action=[0.5, 1]))
    assert (loaded.n_envs, loaded.size()) == (1, 1)
    loaded.add(**step(2))
    assert loaded.n_envs == 2


@pytest.mark.parametrize("obs", [{"other": [[0]]}, np.zeros((1, 1))])
def test_a_dict_observation_names_the_keys_that_it_needs(make, obs):
    with pytest.raises(ValueError, match=r"a dict of the arrays \['pixel'\]"):
        make(spaces.Dict({"pixel": BYTE})).add(**step(obs=obs))


class Renamed(VecNormalize):
    """As in a release whose private method has another name."""

    def normalize_obs(self, obs):
        return self._standardize(obs)


class Negating(Renamed):
    def _standardize(self, obs):
        return -obs


def test_sb3s_private_names_are_not_needed(make, monkeypatch):
    plain, first = normalizer(VECTOR), next(stream(VECTOR, 1, 1))
    expected = plain.normalize_obs(first[0])
    monkeypatch.delattr(buffers.ReplayBuffer, "_maybe_cast_dtype")
    monkeypatch.delattr(VecNormalize, "_normalize_obs")
    monkeypatch.setattr(VecNormalize, "normalize_obs", Renamed.normalize_obs)
    buffer = make(VECTOR, ACTION)
    buffer.add(*first)
    assert buffer.sample(1).actions.cpu().numpy().dtype == np.float32
    np.testing.assert_allclose(buffer.sample(1, plain).observations.cpu(), expected, rtol=1e-6)
    np.testing.assert_equal(buffer.sample(1, normalizer(VECTOR, Negating)).observations.cpu().numpy(), -first[0])


@pytest.mark.parametrize("n_envs", [1, 2])
def test_steps_that_never_follow_refuse_n_step_returns_and_the_advice_mends_them(target, n_envs):
    def returns(observations):
        space = spaces.Box(-99, 99, (1,))
        buffer = ReplayBuffer(
            40, space, spaces.Discrete(2), target.device, n_envs, n_steps=3, gamma=1, backend=target.backend
        )
        for obs in np.float32(observations)[:, None, None] * np.ones((n_envs, 1), np.float32):
            buffer.add(obs, obs + 1, np.zeros(n_envs), np.ones(n_envs), np.zeros(n_envs, bool), [{}] * n_envs)
        return set(buffer.sample(128).rewards[:, 0].tolist())

    with pytest.raises(ValueError, match="pass the previous next_obs itself as obs"):
        returns([0, 10, 20, 30])
    assert returns([0, 1, 2, 3]) == {1, 2, 3}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_pickle_of_0_2_0_loses_the_spare_that_optimize_memory_usage_implied(make):
    old = make(optimize_memory_usage=True, frames=Frames(1, spare=0.03))
    old.add(**step(reward=[7], done=True))
    loaded = object.__new__(type(old))
    loaded.__setstate__({name: value for name, value in old.__getstate__().items() if name != "_cursor"})
    assert loaded.sample(1).rewards.item() == 7
    for _ in range(loaded.buffer_size):
        loaded.add(**step(reward=[1], done=True))
    assert loaded.rewards.sum() == loaded.size() == loaded.buffer_size
