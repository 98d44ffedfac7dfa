"""Steps as scripts pass them by hand, and releases of SB3 without its private names."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import VecNormalize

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
        ({"done": [np.nan]}, "done holds NaN"),
        ({"obs": [[0.5]]}, "observation holds 0.5, which its space's dtype uint8 stores as 0"),
        ({"next_obs": np.array([[300]])}, "observation holds 300"),
        ({"action": [1.5]}, "action holds 1.5"),
        ({"reward": np.array([1e300])}, "reward holds 1e"),
        ({"reward": np.ma.array([1.0], mask=True, dtype=np.float32)}, "reward is a masked array"),
        ({"infos": [{}, {}]}, "infos has 2 entries"),
    ],
)
def test_values_that_are_not_stored_as_given_warn_once(make, changes, message):
    buffer = make()
    with pytest.warns(RuntimeWarning, match=message) as caught:
        for _ in range(3):
            buffer.add(**step(**changes))
    assert (len(caught), buffer.size()) == (1, 3)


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
