"""Random streams and settings, fed to Stable-Baselines3's own buffers and to ours.

Each allowance that is made here is a row of the table of differences in docs/sb3.md.
"""

import copy
import pickle
import warnings
from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv

from gpureplay import sb3
from tests.sb3.test_buffers import SPACES, VECTOR, normalizer

KINDS = ["plain", "n-step", "hindsight", "memory-optimized"]
ACTIONS = [spaces.Discrete(999), spaces.MultiDiscrete([999] * 2), spaces.Box(0, 999, (1, 2), np.float64)]
GOALS = [
    {"achieved_goal": achieved, "desired_goal": desired}
    for achieved, desired in [
        (spaces.Box(0, 999, (2,)),) * 2,
        (spaces.Discrete(999),) * 2,
        (spaces.Box(0, 999, (1,), np.float64), spaces.Box(0, 999, (1,))),
    ]
]
OWN_GOAL = 998
# How an env's step ends, as (done, timeout).
ENDINGS = [(False, False)] * 5 + [(True, False), (True, True), (False, True)]


@dataclass
class Case:
    kind: str
    space: spaces.Space
    action_space: spaces.Space
    options: dict
    endings: list  # for each step and env
    events: dict  # what comes after some of the steps
    hooked: bool
    normalized: bool


@st.composite
def cases(draw, kind):
    n_envs, steps = draw(st.integers(1, 3)), draw(st.integers(2 if kind in KINDS[2:] else 1, 7))
    options = {"buffer_size": steps * n_envs + draw(st.integers(0, n_envs - 1)), "n_envs": n_envs}
    options["optimize_memory_usage"] = kind == "memory-optimized"
    options["handle_timeout_termination"] = kind != "memory-optimized" and draw(st.integers(0, 3)) < 3
    space = SPACES[draw(st.sampled_from([name for name in SPACES if name != "dict" or kind in KINDS[::2]]))]
    if kind == "n-step":
        options |= {"n_steps": draw(st.sampled_from([3, 1, 2, 9])), "gamma": draw(st.sampled_from([0.9, 0.0, 1.0]))}
    if kind == "hindsight":
        space = spaces.Dict(draw(st.sampled_from(GOALS)) | {"observation": VECTOR})
        options["n_sampled_goal"] = draw(st.sampled_from([4, 0, 1, np.inf]))
        options["goal_selection_strategy"] = draw(st.sampled_from(["future", "final", "episode"]))
        options["copy_info_dict"] = draw(st.booleans())
    count = draw(st.integers(1, 3 * steps + 1))
    step = st.lists(st.sampled_from(ENDINGS), min_size=n_envs, max_size=n_envs)
    endings = draw(st.lists(step, min_size=count, max_size=count))
    # SB3's hindsight buffer goes on sampling the episodes that `reset` has removed.
    event = st.sampled_from(["pickle", "convert", "compare", "truncate" if kind == "hindsight" else "reset"])
    events = draw(st.dictionaries(st.integers(0, count - 1), event, max_size=3))
    flags = draw(st.booleans()), draw(st.booleans())
    return Case(kind, space, draw(st.sampled_from(ACTIONS)), options, endings, events, *flags)


class Rewarding(gymnasium.Env):
    observation_space = action_space = VECTOR

    def compute_reward(self, achieved, desired, infos):
        return achieved[:, 0] - 2.0 * desired[:, 0] + np.array([info.get("bonus", 0) for info in infos])


class Hooked(sb3.ReplayBuffer):
    def _get_samples(self, batch_inds, env=None):
        return negated(super()._get_samples(batch_inds, env))


class HookedHer(sb3.HerReplayBuffer):
    def _get_virtual_samples(self, batch_indices, env_indices, env=None):
        return negated(super()._get_virtual_samples(batch_indices, env_indices, env))


def negated(samples):
    return samples._replace(rewards=-samples.rewards)


def leaves(named):
    """NumPy arrays by path."""
    found = {}
    for name, part in named.items():
        for key, leaf in part.items() if isinstance(part, dict) else [("", part)]:
            if leaf is not None:
                found[name, key] = leaf.numpy(force=True) if isinstance(leaf, torch.Tensor) else leaf
    return found


def forms(named):
    return {path: (leaf.shape, leaf.dtype) for path, leaf in leaves(named).items()}


class Pair:
    def __init__(self, case, target):
        self.case, self.relabels, self.was_reset = case, case.kind == "hindsight", False
        self.own_options = {"backend": target.backend}
        arguments = {"observation_space": case.space, "action_space": case.action_space, "device": target.device}
        theirs = buffers.DictReplayBuffer if isinstance(case.space, spaces.Dict) else buffers.ReplayBuffer
        self.kind = Hooked if case.hooked else sb3.ReplayBuffer
        if case.kind == "n-step":
            theirs = buffers.NStepReplayBuffer
        if self.relabels:
            theirs, self.kind = stable_baselines3.HerReplayBuffer, HookedHer if case.hooked else sb3.HerReplayBuffer
            arguments["env"] = DummyVecEnv([Rewarding])
        self.theirs = theirs(**arguments, **case.options)
        self.ours = self.kind(**arguments, **case.options, **self.own_options)
        self.env = None
        if case.normalized and self.relabels:
            self.env = normalizer(case.space, norm_obs_keys=["observation"])
        elif case.normalized:
            keys = {"norm_obs_keys": ["a", "c"]} if isinstance(case.space, spaces.Dict) else {}
            self.env = normalizer(case.space, norm_obs=isinstance(case.space, spaces.Box | spaces.Dict), **keys)
        self.was_converted = False

    def run(self):
        case, n_envs = self.case, self.theirs.n_envs
        batched, rng = gymnasium.vector.utils.batch_space(case.space, n_envs), np.random.default_rng(0)
        batched.seed(0)

        def observe(numbers):
            obs = batched.sample()
            if self.relabels:  # A goal names the row that achieved it.
                obs["achieved_goal"].T[:], obs["desired_goal"][:] = numbers, OWN_GOAL
            return obs

        obs, lengths = observe(900), np.zeros(n_envs, int)
        for t, endings in enumerate(case.endings):
            numbers, (done, timeouts) = t * n_envs + np.arange(n_envs), np.array(endings).T
            lengths += 1
            if self.relabels:  # SB3 miscounts an episode that is as long as its buffer.
                done |= lengths == self.theirs.buffer_size - 1
            infos = [{"bonus": 1000 * int(number)} for number in numbers]
            for env in np.flatnonzero(timeouts):
                infos[env]["TimeLimit.truncated"] = True
            action = np.stack([np.full(case.action_space.shape, number) for number in numbers])
            next_obs, fresh = observe(numbers), observe(900)
            step = obs, next_obs, action, rng.normal(0, 3, n_envs), done, infos
            self.ours.add(*step)
            self.theirs.add(*copy.deepcopy(step))  # SB3 reshapes the entries of a dict in place.
            obs, lengths[done] = copy.deepcopy(next_obs), 0
            for path, leaf in leaves({"": obs}).items():
                leaf[done] = leaves({"": fresh})[path][done]
            if t in case.events:
                getattr(self, case.events[t])()
                lengths *= case.events[t] != "truncate"
        self.compare()

    def pickle(self):
        self.ours = pickle.loads(pickle.dumps(self.ours))
        if self.relabels:
            self.ours.set_env(self.theirs.env)

    def convert(self):
        self.ours, self.was_converted = self.kind.from_sb3(self.theirs, **self.own_options), True

    def reset(self):
        self.ours.reset()
        self.theirs.reset()
        self.was_reset = True

    def truncate(self):
        counts = []
        for buffer in (self.ours, self.theirs):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                buffer.truncate_last_trajectory()
            counts.append(len(caught))
        assert counts[0] == counts[1]

    def compare(self):
        for name in ("pos", "full", "buffer_size", "n_envs", "obs_shape", "action_dim", "device"):
            assert getattr(self.ours, name) == getattr(self.theirs, name), name
        assert self.ours.size() == self.theirs.size()
        if self.theirs.size() and (not self.relabels or self.theirs.ep_length.any()):
            self.compare_samples()
        self.compare_arrays()

    def compare_arrays(self):
        theirs = self.theirs
        names = ["observations", "next_observations", "actions", "rewards", "dones", "timeouts"]
        names += ["infos", "ep_start", "ep_length"]
        expected = {name: getattr(theirs, name) for name in names if hasattr(theirs, name)}
        got = {name: getattr(self.ours, name) for name in expected}
        assert forms(got) == forms(expected)
        for path, array in leaves(got).items():
            compared = np.ones(theirs.dones.shape, bool)
            if self.was_reset:  # SB3 leaves the removed rows in place.
                compared[theirs.size() :] = False
            if self.was_converted and theirs.optimize_memory_usage and path[0] != "observations":
                compared[theirs.pos] = False  # SB3 has overwritten this row's observation.
            if path[0] == "ep_start" or (path[0] == "ep_length" and self.was_converted):
                compared &= theirs.ep_length > 0  # An episode that has lost its start begins at its oldest row.
            np.testing.assert_array_equal(array[compared], leaves(expected)[path][compared], err_msg=str(path))
            assert not array.flags.writeable

    def draw(self, buffer, count):
        """The samples, their arrays, and the key of each: its row's number, and its goal's."""
        samples = buffer.sample(count, env=self.env)
        rows = leaves(samples._asdict())
        goals = rows["observations", "desired_goal"][:, 0] if self.relabels else 0
        return samples, rows, (rows["actions", ""][:, 0] * 1000 + goals).astype(int)

    def compare_samples(self):
        case, size = self.case, self.theirs.size()
        # The rarest key is then expected 25 times.
        count = size * self.theirs.n_envs * (max(125, 50 * size) if self.relabels else 40) + 3
        samples, ours, our_keys = self.draw(self.ours, count)
        expected, theirs, their_keys = self.draw(self.theirs, count)
        assert (type(samples), samples.rewards.device) == (type(expected), expected.rewards.device)
        assert forms(samples._asdict()) == forms(expected._asdict())
        is_new = their_keys % 1000 != OWN_GOAL
        np.testing.assert_array_equal(our_keys % 1000 != OWN_GOAL, is_new)
        if case.hooked:
            theirs["rewards", ""] = np.where(is_new[:, None], -1, 1) * theirs["rewards", ""]

        # Ours also samples unfinished and partly overwritten episodes, and the row whose observation SB3 has lost.
        shared = np.isin(our_keys // 1000, their_keys // 1000)
        samples_more = not case.hooked and case.kind in ("hindsight", "memory-optimized")
        assert shared.all() or samples_more or (self.relabels and self.was_converted)
        if samples_more and not self.was_converted:
            assert set(our_keys // 1000) == set(self.theirs.actions[:size, :, 0].ravel())
        keys, first, their_counts = np.unique(their_keys, return_index=True, return_counts=True)
        our_set, our_counts = np.unique(our_keys[shared], return_counts=True)
        np.testing.assert_array_equal(our_set, keys)
        same_row = first[np.searchsorted(keys, our_keys[shared])]
        for path in theirs:
            compared = np.ones(len(same_row), bool)
            if case.kind == "memory-optimized" and path[0] == "next_observations":
                compared = theirs["dones", ""][same_row, 0] == 0  # SB3 has the next episode's first observation there.
            got, wanted = ours[path][shared][compared], theirs[path][same_row][compared]
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, err_msg=str(path))

        # Pearson's statistic for two samples of one distribution has a mean of 1 a key, and a variance of 2.
        ratio = (their_counts.sum() / our_counts.sum()) ** 0.5
        statistic = ((our_counts * ratio - their_counts / ratio) ** 2 / (our_counts + their_counts)).sum()
        assert statistic < len(keys) + 6 * (2 * len(keys)) ** 0.5 + 10


@pytest.mark.parametrize("examples", [30, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_same_arrays_rows_and_distribution(target, kind, examples):
    # On the simulator, each new shape of row takes seconds to compile.
    @settings(max_examples=4 + examples // 50 if target.effort <= 0.1 else examples)
    @given(cases(kind))
    def check(case):
        np.random.seed(0)
        Pair(case, target).run()

    check()
