"""Overrides of Stable-Baselines3's hooks, and code that uses its arrays."""

import copy
import pickle

import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.envs import BitFlippingEnv

from gpureplay import EmptyBufferError, Frames
from gpureplay.sb3 import HerReplayBuffer, ReplayBuffer
from tests.sb3.test_buffers import ACTION, SPACES, VECTOR, assert_same, normalizer, stream
from tests.sb3.test_her import CYCLE, goals


@pytest.fixture
def filled(target):
    def filled(*bases, space=VECTOR, steps=9, **options):
        kind = type("Custom", bases, {}) if len(bases) > 1 else bases[0]
        options |= {"backend": target.backend} if issubclass(kind, ReplayBuffer) else {}
        buffer = kind(12, space, ACTION, target.device, n_envs=2, **options)
        for step in stream(space, 2, steps):
            buffer.add(*step)
        return buffer

    return filled


@pytest.fixture
def filled_with_goals(target):
    def filled_with_goals(*bases, **options):
        kind, env = type("Custom", bases, {}), goals()
        options |= {"backend": target.backend} if issubclass(kind, ReplayBuffer) else {}
        buffer = kind(30, env.observation_space, env.action_space, env, target.device, 2, **options)
        obs = env.reset()
        for _ in range(2 * CYCLE + 1):
            next_obs, reward, done, infos = env.step(np.zeros((2, 1)))
            buffer.add(obs, next_obs, np.zeros((2, 1)), reward, done, infos)
            obs = next_obs
        return buffer

    return filled_with_goals


def seeded_sample(buffer, env=None):
    np.random.seed(0)
    return buffer.sample(50, env)._asdict()


class Doubling:
    def _get_samples(self, batch_inds, env=None):
        samples = super()._get_samples(batch_inds, env)
        return samples._replace(rewards=2 * samples.rewards)


class FromArrays:
    def _get_samples(self, batch_inds, env=None):
        arrays = self.observations, self.actions, self.observations, self.dones - self.timeouts, self.rewards
        return buffers.ReplayBufferSamples(*(self.to_torch(array[batch_inds, 1]) for array in arrays))


class Recent:
    def sample(self, batch_size, env=None):
        return self._get_samples(self.pos - np.random.randint(1, 6, batch_size), env)


@pytest.mark.parametrize("hooks", [Doubling, FromArrays, Recent])
@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_subclass_that_works_with_positions_gets_sb3s_very_batch(filled, hooks, n_steps):
    pair = [filled(hooks, kind, n_steps=n_steps, gamma=0.5) for kind in (ReplayBuffer, buffers.NStepReplayBuffer)]
    env = normalizer(VECTOR)
    torch.testing.assert_close(*(seeded_sample(buffer, env) for buffer in pair))


def test_a_hook_that_is_assigned_to_a_buffer_is_called(filled):
    buffer = filled(ReplayBuffer)
    buffer.sample(3)
    buffer._get_samples = lambda batch_inds, env=None: batch_inds.shape
    assert buffer.sample(3) == (3,)


class Centring:
    @staticmethod
    def _normalize_obs(obs, env=None):
        return obs - obs.max(1, keepdims=True)


class Clipping:
    def _normalize_reward(self, reward, env=None):
        return super()._normalize_reward(reward, env).clip(-0.5, 0.25)


class Widening:
    def to_torch(self, array, copy=True):
        return super().to_torch(array.astype(np.float64), copy)


class KeepingDtypes:
    @staticmethod
    def _maybe_cast_dtype(dtype):
        return dtype


class CountingRows:
    def size(self):
        return super().size() * self.n_envs


@pytest.mark.parametrize("hooks", [Centring, Clipping, Widening, KeepingDtypes, CountingRows])
@pytest.mark.parametrize("n_steps", [1, 3])
def test_other_hooks_have_the_same_effect_as_in_sb3(filled, hooks, n_steps):
    pair = [filled(hooks, kind, n_steps=n_steps, gamma=0.5) for kind in (ReplayBuffer, buffers.NStepReplayBuffer)]
    assert_same(*pair)
    assert_same(*pair, normalizer(VECTOR))
    np.testing.assert_array_equal(pair[0].actions, pair[1].actions, strict=True)


class FirstGoal:
    def _sample_goals(self, batch_indices, env_indices):
        return self.next_observations["achieved_goal"][self.ep_start[batch_indices, env_indices], env_indices]


class MovedGoal:
    def _sample_goals(self, batch_indices, env_indices):
        return super()._sample_goals(batch_indices, env_indices) + self.ep_length[batch_indices, env_indices, None]


class EndingVirtual:
    def _get_virtual_samples(self, batch_indices, env_indices, env=None):
        samples = super()._get_virtual_samples(batch_indices, env_indices, env)
        return samples._replace(dones=torch.ones_like(samples.dones))


class UnrewardedReal:
    def _get_real_samples(self, batch_indices, env_indices, env=None):
        samples = super()._get_real_samples(batch_indices, env_indices, env)
        return samples._replace(rewards=0 * samples.rewards)


@pytest.mark.parametrize("hooks", [(FirstGoal,), (MovedGoal, Clipping), (EndingVirtual,), (UnrewardedReal, Widening)])
def test_hindsight_hooks_give_sb3s_very_batch(filled_with_goals, hooks):
    kinds, options = (HerReplayBuffer, stable_baselines3.HerReplayBuffer), {"goal_selection_strategy": "final"}
    torch.testing.assert_close(*(seeded_sample(filled_with_goals(*hooks, kind, **options)) for kind in kinds))


class OwnLengths:
    def _compute_episode_length(self, env_idx):
        raise AssertionError("it is never called")


def test_an_override_that_would_never_be_called_is_refused(filled, filled_with_goals):
    with pytest.raises(TypeError, match="Custom overrides _compute_episode_length"):
        filled_with_goals(OwnLengths, HerReplayBuffer)
    with pytest.raises(TypeError, match="Custom overrides _get_samples, which a HerReplayBuffer never calls"):
        filled_with_goals(Doubling, HerReplayBuffer)
    with pytest.raises(TypeError, match="list Doubling first among the bases of Custom"):
        filled(ReplayBuffer, Doubling)
    env = BitFlippingEnv(4, image_obs_space=True)
    with pytest.raises(TypeError, match="leave shift out"):
        type("Custom", (FirstGoal, HerReplayBuffer), {})(9, env.observation_space, env.action_space, None, shift=1)


def test_positions_without_a_transition_are_refused(filled):
    with pytest.raises(EmptyBufferError):
        filled(Doubling, ReplayBuffer, steps=0).sample(1)
    buffer = filled(ReplayBuffer, steps=3)
    for positions in ([3], [-1], [6], [0.5], [[0]]):
        with pytest.raises((IndexError, TypeError), match=r"holds no transition|batch_inds must be"):
            buffer._get_samples(np.array(positions))


@pytest.mark.filterwarnings("ignore:gpureplay. frames are running out")
@pytest.mark.parametrize("cause", ["n_envs", "spare"])
def test_arrays_that_would_have_gaps_are_refused(filled, cause):
    buffer = filled(ReplayBuffer, frames=Frames(1, spare=0) if cause == "spare" else None, steps=30)
    if cause == "n_envs":
        buffer.set_n_envs(5)
    for use in (lambda: buffer.rewards, lambda: buffer._get_samples(np.arange(buffer.size()).repeat(50))):
        with pytest.raises(ValueError, match="steps of every env, and some have fewer"):
            use()


def test_arrays_come_back_once_a_regrouped_buffer_has_filled(filled, target):
    ours, theirs = filled(ReplayBuffer), buffers.ReplayBuffer(15, VECTOR, ACTION, target.device, 5)
    ours.set_n_envs(5)
    theirs.pos = ours.pos
    for step in stream(VECTOR, 5, 4):
        ours.add(*step)
        theirs.add(*step)
    np.testing.assert_array_equal(ours.observations, theirs.observations)


@pytest.mark.parametrize("dtype", ["uint16", "uint64", "float16", "bool"])
def test_an_empty_buffer_has_arrays_of_zeros(filled, dtype):
    buffer = filled(ReplayBuffer, space=spaces.Box(0, 1, (3,), dtype), steps=0)
    np.testing.assert_array_equal(buffer.observations, np.zeros((6, 2, 3), dtype), strict=True)


def test_arrays_are_copies_that_cannot_be_written(filled):
    buffer = filled(ReplayBuffer, space=SPACES["dict"])
    rewards, size = buffer.rewards, len(pickle.dumps(buffer))
    for array in (rewards, buffer.dones, buffer.observations["a"]):
        with pytest.raises(ValueError, match="read-only"):
            array[buffer.pos - 1] = True
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True
    with pytest.raises(AttributeError, match="read-only copies"):
        buffer.rewards = rewards + 1
    with pytest.raises(AttributeError, match="read-only copies"):
        buffer.observations["a"] = None
    assert type(copy.deepcopy(buffer.observations)) is dict
    assert buffer.rewards is rewards and len(pickle.dumps(buffer)) == size
    before = rewards.copy()
    buffer.add(*next(stream(SPACES["dict"], 2, 1)))
    assert (rewards == before).all() and (buffer.rewards != before).sum() == 2


@pytest.mark.parametrize(("steps", "pos", "full"), [(9, 0, False), (4, 2, False), (9, 1, True), (4, 4, True)])
def test_pos_and_full_can_be_assigned_as_in_sb3(filled, steps, pos, full):
    pair = [filled(kind, steps=steps) for kind in (ReplayBuffer, buffers.ReplayBuffer)]
    for buffer in pair:
        buffer.pos, buffer.full = pos, full
        buffer.add(*list(stream(VECTOR, 2, 20))[-1])
    assert_same(*pair)
    np.testing.assert_array_equal(*(buffer.observations[: buffer.size()] for buffer in pair))


@pytest.mark.parametrize(("name", "value"), [("full", True), ("pos", 3), ("pos", -1), ("pos", 7)])
def test_assignments_that_need_rows_which_are_gone_are_undone(filled, name, value):
    buffer = filled(ReplayBuffer)
    buffer.reset()
    buffer.add(*next(stream(VECTOR, 2, 1)))
    setattr(buffer, name, value)
    with pytest.raises(ValueError, match=r"are gone|pos must be"):
        buffer.sample(1)
    assert (buffer.pos, buffer.full, len(buffer.sample(50).actions.unique())) == (1, False, 2)
