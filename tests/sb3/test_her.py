"""The hindsight adapter beside Stable-Baselines3's own, inside its algorithms."""

import collections
import pickle
import threading

import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy

from gpureplay import EmptyBufferError
from gpureplay.sb3 import HerReplayBuffer
from tests.envs import NUMBER
from tests.sb3.goal_env import OWN_GOAL, Goals

THEIRS = stable_baselines3.HerReplayBuffer
CYCLE = 10  # steps after which every env has just ended an episode


def goals(n_envs=2, **options):
    return DummyVecEnv([lambda index=index: Goals(index, **options) for index in range(n_envs)])


@pytest.fixture
def model(target):
    def model(env, kind=HerReplayBuffer, algorithm=SAC, buffer=(), **options):
        ours = {"backend": target.backend} if kind is HerReplayBuffer else {}
        defaults = {"buffer_size": 400, "learning_starts": 1000, "batch_size": 8, "seed": 0, "device": target.device}
        return algorithm(
            "MultiInputPolicy",
            env,
            replay_buffer_class=kind,
            replay_buffer_kwargs=ours | dict(buffer),
            policy_kwargs={"net_arch": [8]},
            **defaults | options,
        )

    return model


def leaves(samples):
    named = {"action": samples.actions, "done": samples.dones, "reward": samples.rewards}
    for prefix, obs in [("", samples.observations), ("next ", samples.next_observations)]:
        named |= {prefix + key: value for key, value in obs.items()}
    return dict(sorted(named.items()))


def counted_rows(learner, draws=4000):
    samples = learner.replay_buffer.sample(draws, learner.get_vec_normalize_env())
    table = torch.cat([leaf.flatten(1).double() for leaf in leaves(samples).values()], 1)
    return collections.Counter(map(tuple, table.tolist()))


def goals_of_rows(learner, draws=2000):
    """For each row, by the number that it led to, the numbers that were drawn as its goal."""
    after, found = learner.replay_buffer.sample(draws).next_observations, collections.defaultdict(set)
    for number, goal in zip(after["observation"][:, 0].tolist(), after["desired_goal"][:, 0].tolist(), strict=True):
        found[int(number)] |= {int(goal)} - {OWN_GOAL}
    return found


def parameters(learner):
    return torch.nn.utils.parameters_to_vector(learner.policy.parameters()).detach()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"goal_selection_strategy": "FINAL", "n_sampled_goal": 1},
        {"goal_selection_strategy": GoalSelectionStrategy.EPISODE, "handle_timeout_termination": False},
        {"copy_info_dict": True},
        {"n_sampled_goal": 0},
    ],
    ids=str,
)
def test_rows_come_as_often_as_sb3s(model, options):
    ours, theirs = (
        counted_rows(model(goals(), kind, buffer=options).learn(2 * CYCLE), 20_000)
        for kind in (HerReplayBuffer, THEIRS)
    )
    assert set(ours) == set(theirs)
    # With equal chances this has a mean of about one a row, and a variance of two.
    statistic = sum((ours[row] - theirs[row]) ** 2 / (ours[row] + theirs[row]) for row in ours)
    assert statistic < len(ours) + 5 * (2 * len(ours)) ** 0.5


def test_the_statistics_of_vec_normalize_apply_after_relabelling(model):
    learners = (model(VecNormalize(goals(), clip_reward=1e6), kind) for kind in (HerReplayBuffer, THEIRS))
    ours, theirs = (torch.tensor(sorted(counted_rows(learner.learn(2 * CYCLE)))) for learner in learners)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("space", [{}, {"discrete_obs_space": True}, {"image_obs_space": True}], ids=str)
def test_every_kind_of_goal_has_sb3s_shapes_dtypes_and_rewards(model, space):
    learners = [model(BitFlippingEnv(4, **space), kind, DQN).learn(24) for kind in (HerReplayBuffer, THEIRS)]
    ours, theirs = (leaves(learner.replay_buffer.sample(200)) for learner in learners)
    assert {k: (v.shape, v.dtype, v.device) for k, v in ours.items()} == {
        k: (v.shape, v.dtype, v.device) for k, v in theirs.items()
    }
    reached = (ours["next achieved_goal"] == ours["desired_goal"]).flatten(1).all(1)
    assert 0 < reached.sum() < 200
    assert torch.equal(ours["reward"][:, 0], reached.float() - 1)


@pytest.mark.parametrize("copy_info_dict", [False, True])
def test_rewards_come_from_goals_as_stored_when_images_are_shifted(model, copy_info_dict):
    options = {"shift": 2, "copy_info_dict": copy_info_dict, "goal_selection_strategy": "final"}
    learner = model(BitFlippingEnv(8, image_obs_space=True), algorithm=DQN, buffer=options, train_freq=1).learn(1)
    learner.replay_buffer.her_ratio = 1  # so the one row gets its own goal
    rows = leaves(learner.replay_buffer.sample(64))
    assert not torch.equal(rows["next achieved_goal"], rows["desired_goal"]) and not rows["reward"].any()


@pytest.mark.parametrize("algorithm", [SAC, TD3, DQN])
def test_algorithms_train_from_before_the_first_ending(model, algorithm):
    env = DummyVecEnv([lambda: BitFlippingEnv(12, continuous=algorithm is not DQN)] * 2)
    learner = model(env, algorithm=algorithm, learning_starts=2)
    before = parameters(learner)
    learner.learn(16)
    assert parameters(learner).isfinite().all() and not parameters(learner).equal(before)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("future", [{1, 2, 3}, {2, 3}, {3}]), ("final", [{3}] * 3), ("episode", [{1, 2, 3}] * 3)],
)
def test_an_unfinished_episode_is_drawn_as_far_as_it_goes(model, strategy, expected):
    learner = model(goals(1, lengths=(9,)), buffer={"goal_selection_strategy": strategy}).learn(3)
    assert goals_of_rows(learner) == dict(enumerate(expected, 1))


def test_a_partly_overwritten_episode_keeps_its_other_rows(model):
    learner = model(goals(1, lengths=(4,)), buffer={"goal_selection_strategy": "episode"}, buffer_size=4).learn(6)
    assert goals_of_rows(learner) == {3: {3, 4}, 4: {3, 4}, 11: {11, 12}, 12: {11, 12}}


@pytest.mark.parametrize("optimize_memory_usage", [False, True])
@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_no_goal_comes_from_beyond_the_reset_of_a_second_learn(model, optimize_memory_usage):
    learner = model(goals(1, lengths=(9,)), optimize_memory_usage=optimize_memory_usage).learn(2).learn(2)
    assert goals_of_rows(learner) == {1: {1, 2}, 2: {2}, 11: {11, 12}, 12: {12}}


def test_a_learn_that_goes_on_continues_the_episode(model):
    learner = model(goals(1, lengths=(9,))).learn(2).learn(1, reset_num_timesteps=False)
    assert goals_of_rows(learner) == {1: {1, 2, 3}, 2: {2, 3}, 3: {3}}


def test_infos_stay_with_their_rows_through_wraps_resets_and_pickles(model):
    learner = model(goals(3), buffer={"copy_info_dict": True}, buffer_size=22).learn(3 * 4)
    learner.replay_buffer.reset()
    buffer = pickle.loads(pickle.dumps(learner.learn(3 * 17).replay_buffer))
    buffer.set_env(learner.env)
    for _ in range(2):  # the env spoils the infos that it is given
        rows = leaves(buffer.sample(500))
        number, goal = rows["next observation"], rows["desired_goal"]
        assert len(number.unique()) == 21
        assert torch.equal(rows["reward"], number.where(goal == OWN_GOAL, number + 0.5 - 2 * goal + 100 * number))
    assert len(buffer._infos) == 21


@pytest.mark.parametrize("copy_info_dict", [False, True])
def test_loading_into_a_model_with_another_number_of_envs_keeps_rows_goals_and_infos(model, tmp_path, copy_info_dict):
    first = model(goals(3), buffer={"copy_info_dict": copy_info_dict}).learn(3 * CYCLE)
    first.save_replay_buffer(tmp_path / "buffer")
    other = model(goals(2))
    other.load_replay_buffer(tmp_path / "buffer")
    assert other.replay_buffer.n_envs == 2
    assert set(counted_rows(other, 20_000)) == set(counted_rows(first, 20_000))
    assert other.learn(2).replay_buffer.size() == 16


def test_the_ratio_and_the_strategy_can_change_between_draws(model):
    learner = model(goals(1)).learn(3)
    assert goals_of_rows(learner) == {1: {1, 2, 3}, 2: {2, 3}, 3: {3}}
    learner.replay_buffer.goal_selection_strategy = GoalSelectionStrategy.FINAL
    assert goals_of_rows(learner) == {1: {3}, 2: {3}, 3: {3}}
    learner.replay_buffer.her_ratio = 0
    assert goals_of_rows(learner) == {1: set(), 2: set(), 3: set()}


@pytest.mark.parametrize("handle_timeouts", [True, False])
def test_loading_cuts_unfinished_episodes_as_sb3_does(model, tmp_path, handle_timeouts):
    found = []
    for kind in (HerReplayBuffer, THEIRS):
        learner = model(goals(lengths=(3, 5)), kind, buffer={"handle_timeout_termination": handle_timeouts})
        learner.learn(2 * 3).save_replay_buffer(tmp_path / "buffer")  # only the first env has ended
        with pytest.warns((RuntimeWarning, UserWarning), match="truncate_last_traj"):
            learner.load_replay_buffer(tmp_path / "buffer")
        learner.replay_buffer.truncate_last_trajectory()  # nothing is left to cut, or to warn of
        found.append(set(counted_rows(learner.learn(2 * 2, reset_num_timesteps=False))))
    ours, theirs = found
    assert theirs < ours and len(ours - theirs) == 5  # the first env's two unfinished rows, with their goals


def test_a_saved_model_and_buffer_go_on_in_the_same_episode(model, target, tmp_path):
    env = goals(1, lengths=(9,))
    env.envs[0].lock = threading.Lock()  # cannot be pickled
    learner = model(env, buffer={"n_sampled_goal": 1}).learn(2)
    learner.replay_buffer.sample(8)
    learner.save(tmp_path / "model")
    learner.save_replay_buffer(tmp_path / "buffer")
    assert learner.replay_buffer.env is env

    loaded = SAC.load(tmp_path / "model", env, device=target.device, force_reset=False)
    assert type(loaded.replay_buffer) is HerReplayBuffer and loaded.replay_buffer.her_ratio == 0.5
    loaded.replay_buffer.truncate_last_trajectory()  # of no rows
    loaded.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    assert goals_of_rows(loaded.learn(1, reset_num_timesteps=False)) == {1: {1, 2, 3}, 2: {2, 3}, 3: {3}}


def test_an_unpickled_buffer_asks_for_its_env_and_then_draws_the_same(model):
    learner = model(goals()).learn(2 * CYCLE)
    pickled = pickle.dumps(learner.replay_buffer)
    assert b"_her" not in pickled  # no private module's name
    loaded = pickle.loads(pickled)
    with pytest.raises(RuntimeError, match="set_env"):
        loaded.sample(8)
    loaded.set_env(learner.env)
    torch.testing.assert_close(leaves(loaded.sample(64)), leaves(learner.replay_buffer.sample(64)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"goal_selection_strategy": "random"}, "goal_selection_strategy"),
        ({"n_sampled_goal": -1}, "n_sampled_goal"),
        ({"n_steps": 3, "gamma": 0.9}, "n_steps must be 1"),
        ({"observation_space": NUMBER}, "Dict observation space"),
        ({"observation_space": spaces.Dict(achieved_goal=NUMBER, goal=NUMBER)}, "desired_goal"),
        ({"observation_space": spaces.Dict(achieved_goal=NUMBER, desired_goal=spaces.Box(0, 1, (2,)))}, "shape"),
    ],
)
def test_bad_options_are_named(options, message):
    env = goals(1)
    with pytest.raises(ValueError, match=message):
        HerReplayBuffer(
            10, action_space=env.action_space, env=env, **{"observation_space": env.observation_space} | options
        )


@pytest.mark.parametrize("copy_info_dict", [False, True])
def test_a_reward_function_for_single_goals_is_named(model, copy_info_dict):
    learner = model(goals(1), buffer={"copy_info_dict": copy_info_dict})
    with pytest.raises(EmptyBufferError):
        learner.replay_buffer.sample(32)
    learner.env.envs[0].compute_reward = lambda achieved, desired, info: -np.linalg.norm(achieved - desired)
    with pytest.raises(ValueError, match="compute_reward must return a reward for each"):
        learner.learn(3).replay_buffer.sample(32)


@pytest.mark.parametrize(
    "infos", [[{}], {"a": 1, "b": 2}, [{}, {"lock": threading.Lock()}]], ids=["few", "dict", "lock"]
)
def test_infos_that_cannot_be_kept_add_nothing(model, infos):
    learner = model(goals(), buffer={"copy_info_dict": True, "handle_timeout_termination": False}).learn(2)
    obs = learner.env.reset()
    with pytest.raises((ValueError, TypeError), match=r"infos|pickle"):
        learner.replay_buffer.add(obs, obs, np.zeros((2, 1)), np.zeros(2), np.zeros(2, bool), infos)
    assert learner.replay_buffer.size() == 1 and goals_of_rows(learner) == {1: {1}, 1001: {1001}}


@pytest.mark.parametrize(("goals_a_row", "batch_size", "count"), [(4, 1, 0), (4, 9, 7), (1, 3, 1), (np.inf, 5, 5)])
def test_the_last_rows_are_relabelled_and_only_they_reach_compute_reward(model, goals_a_row, batch_size, count):
    learner, sizes = model(goals(), buffer={"n_sampled_goal": goals_a_row}).learn(CYCLE), []
    learner.env.envs[0].compute_reward = lambda achieved, desired, infos: sizes.append(len(infos)) or achieved[:, 0]
    is_new = learner.replay_buffer.sample(batch_size).observations["desired_goal"][:, 0] != OWN_GOAL
    assert (is_new.tolist(), sum(sizes)) == ([False] * (batch_size - count) + [True] * count, count)


@pytest.mark.parametrize("copy_info_dict", [False, True])
def test_compute_reward_may_change_its_arguments(model, copy_info_dict):
    def spoiling(achieved, desired, infos):
        achieved -= desired
        desired[:] = -1
        return achieved[:, 0]

    learner = model(goals(), buffer={"n_sampled_goal": np.inf, "copy_info_dict": copy_info_dict}).learn(CYCLE)
    learner.env.envs[0].compute_reward = spoiling
    rows = leaves(learner.replay_buffer.sample(64))
    assert torch.equal(rows["next achieved_goal"], rows["next observation"] + 0.5)
    assert torch.equal(rows["reward"], rows["next achieved_goal"] - rows["desired_goal"])
    assert torch.equal(rows["next desired_goal"], rows["desired_goal"])
