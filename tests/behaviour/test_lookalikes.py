"""A field that looks like a role and has none gets a warning where that changes a result, whose advice is right."""

import copy

import numpy as np
import pytest
import torch

from gpureplay import Frames, Hindsight, Keys
from tests.behaviour.helpers import everything, filled, not_interpreted, warns_once

pytestmark = not_interpreted

OBS, FLAG, NEVER = [0, 1, 50, 51], np.array([False, True, False, False]), np.zeros(4, bool)
STEPS = {"obs": OBS, "reward": [1, 2, 4, 8]}


def windows(target, steps, **options):
    buffer = filled(target.sequences(9, 2, **{"boundary": "inside"} | options), steps)
    everything(buffer)
    return everything(buffer)["obs"].tolist()


def returns(target, steps, keys=Keys()):
    buffer = filled(target.replay(9, keys=keys), steps)
    buffer.sample(1, n_step=3, gamma=1)
    return everything(buffer, n_step=2, gamma=1)


def nested(name, value):
    return {name[0]: nested(name[1:], value) if name[1:] else value} if isinstance(name, tuple) else {name: value}


@pytest.mark.parametrize(
    ("name", "role"),
    [
        *((name, "terminated") for name in ["done", "dones", "Done", "episode_done", "terminal", "terminals"]),
        *((name, "terminated") for name in ["is_terminal", "isTerminal", "terminations", ("next", "terminated")]),
        *((name, "truncated") for name in ["done", "is_last", "episode_end", "next_done", "timeouts", "time_outs"]),
        *((name, "truncated") for name in ["truncations", "trunc", ("info", "TimeLimit.truncated"), ("next", "done")]),
    ],
    ids=str,
)
def test_a_flag_of_another_name(target, name, role):
    steps = {"obs": OBS} | nested(name, FLAG)
    literal = repr(name).replace("(", r"\(").replace(")", r"\)")
    with warns_once(rf"{literal}.*windows run across.*Keys\({role}={literal}\)"):
        assert windows(target, steps) == [[0, 1], [1, 50], [50, 51]]
    assert windows(target, steps, keys=Keys(**{role: name})) == [[0, 1], [50, 51]]


@pytest.mark.parametrize(
    "extra",
    [
        {"is_first": [1, 0, 1, 0]},
        {"episode_starts": [1, 0, 1, 0]},
        {"step_type": [0, 2, 0, 1]},
        {"not_done": ~FLAG},
        {"traj_ids": [0, 0, 1, 1]},
        {"dones": np.stack([FLAG, FLAG], 1)},
        {"done": {"red": FLAG, "blue": FLAG}},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_other_signs_of_episodes_need_a_flag_beside_them(target, extra):
    with warns_once(f"'{next(iter(extra))}'.*'terminated' and 'truncated'"):
        windows(target, {"obs": OBS} | extra, boundary="pad")
    assert windows(target, {"obs": OBS, "terminated": FLAG} | extra) == [[0, 1], [50, 51]]


def test_d4rl_with_its_timeouts_unnamed(target):
    steps = {"observations": [0, 1], "next_observations": [1, 2], "rewards": [1, 100]}
    steps |= {"terminals": [False, False], "timeouts": [True, False]}
    named = {"reward": "rewards", "terminated": "terminals"}
    with warns_once(r"'timeouts'.*n-step returns run across.*Keys\(truncated='timeouts'\)"):
        assert returns(target, steps, Keys(**named))["rewards"].tolist() == [101, 100]
    assert returns(target, steps, Keys(**named, truncated="timeouts"))["rewards"].tolist() == [1, 100]
    assert everything(filled(target.replay(2, keys=Keys(**named)), steps), gamma=1).discounts.tolist() == [1, 1]


@pytest.mark.parametrize("keys", [Keys(), Keys(terminated=None)], ids=["beside terminated", "never terminates"])
def test_a_done_that_also_holds_time_limits(target, keys):
    steps = STEPS | {"done": FLAG} | ({} if keys.terminated is None else {"terminated": NEVER})
    with warns_once(r"Keys\(truncated='done'\)"):
        assert returns(target, steps, keys)["reward"].tolist() == [3, 6, 12, 8]
    batch = returns(target, steps, Keys(terminated=keys.terminated, truncated="done"))
    assert (batch["reward"].tolist(), batch.discounts.tolist()) == ([3, 2, 12, 8], [1] * 4)


def test_single_frames_stacked_across_an_unnamed_done(target):
    steps = {"obs": OBS, "next_obs": [1, 50, 51, 52], "done": FLAG}  # as a vector env that resets at once gives them

    def stacks(keys):
        return everything(filled(target.replay(9, frames=Frames(2, stacked=False), keys=keys), steps))["obs"].tolist()

    with warns_once("'done'.*stacks of frames"):
        assert stacks(Keys())[2] == [1, 50]
    assert stacks(Keys(terminated="done"))[2] == [50, 50]


@pytest.mark.parametrize(
    "name", ["obs_next", "obs2", "new_obs", "obs_tp1", "nextobs", "nextObs", "obs_", "obs_prime", "reward_next"]
)
def test_a_successor_that_n_step_rows_take_from_their_first_step(target, name):
    steps = STEPS | {name: [1, 2, 3, 4], "next_action": [1, 2, 3, 4], "terminated": NEVER}
    with warns_once(rf"'{name}'.*Keys\(last=\('next', 'next_\*', '{name}'\)\)"):
        assert returns(target, steps)[name].tolist() == [1, 2, 3, 4]
    batch = returns(target, steps, Keys(last=("next", "next_*", name)))
    assert batch[name].tolist() == batch["next_action"].tolist() == [2, 3, 4, 4]


@pytest.mark.parametrize(
    "last_of_first_episode",
    [
        lambda buffer: buffer.episode_bounds([0])[1],
        lambda buffer: buffer.goal_ids([0], "final"),
        lambda buffer: buffer.sample(1, among=[0], hindsight=Hindsight(torch.eq, share=1, strategy="final")).goal_ids,
    ],
    ids=["bounds", "goals", "hindsight"],
)
def test_episodes_and_goals_across_an_unnamed_done(target, last_of_first_episode):
    obs = {"achieved_goal": OBS, "desired_goal": OBS}
    steps = STEPS | {"obs": obs, "next_obs": obs, "done": FLAG}
    buffer = filled(target.replay(9), steps)
    with warns_once("'done'.*goals run across"):
        assert [last_of_first_episode(buffer).item() for _ in range(2)] == [3, 3]
    assert last_of_first_episode(filled(target.replay(9, keys=Keys(truncated="done")), steps)).item() == 1


def test_a_successor_that_is_nested_or_dropped_from_last(target):
    steps = STEPS | {"terminated": NEVER, "agent": {"state": OBS, "next_state": [1, 2, 3, 4]}}
    with warns_once(r"Keys\(next_obs=\('agent', 'next_state'\)\)"):
        returns(target, steps)
    assert returns(target, steps, Keys(next_obs=("agent", "next_state")))["agent"]["next_state"].tolist() == [
        2,
        3,
        4,
        4,
    ]
    with warns_once(r"Keys\(last=\('obs', 'next_state'\)\)"):
        returns(target, STEPS | {"terminated": NEVER, "next_state": OBS}, Keys(last=["obs"]))


def test_a_discount_and_a_second_reward(target):
    steps = STEPS | {"terminated": NEVER, "discount": [0.0, 1, 1, 1]}
    with warns_once(r"Keys\(discount='discount'\)"):
        assert returns(target, steps)["reward"][0] == 3
    assert returns(target, steps, Keys(discount="discount"))["reward"][0] == 1

    steps = STEPS | {"terminated": NEVER, "intrinsic_reward": [1.0, 1, 1, 1]}
    with warns_once("'intrinsic_reward'.*stack it"):
        assert returns(target, steps)["intrinsic_reward"][0] == 1
    assert returns(target, steps, Keys(reward="reward"))["intrinsic_reward"][0] == 1


def test_no_warning_where_no_result_would_differ(target):
    odd = STEPS | {"done": FLAG, "timeouts": FLAG, "obs_next": OBS, "discount": [1.0] * 4, "raw_reward": OBS}
    assert everything(filled(target.replay(9), odd))["done"].tolist() == FLAG.tolist()
    assert len(windows(target, odd, boundary="cross")) == 3
    assert len(windows(target, odd, keys=Keys(terminated=None, truncated=None))) == 3
    assert len(windows(target, odd | {"terminated": NEVER, "truncated": FLAG})) == 2
    assert len(windows(target, odd | {"terminals": NEVER}, keys=Keys(truncated="done"))) == 2

    innocent = ["prev_reward", "last_action", "time_to_next_wave", "camera", "camera2", "abandoned", "mask", "end_x"]
    steps = STEPS | dict.fromkeys(innocent, OBS) | {"terminated": FLAG, "next_obs": OBS, "obs2": OBS}
    steps |= {"obs": {"next_piece": OBS, "piece": OBS, "done": FLAG}, "action_masks": np.ones((4, 3), bool)}
    assert returns(target, steps)["reward"].tolist() == [3, 2, 12, 8]


def test_no_warning_for_a_program_that_ends_episodes_itself_nor_for_its_copy(target):
    buffer = target.sequences(9, 2, boundary="inside")
    for obs, done in zip(OBS, FLAG, strict=True):
        buffer.add({"obs": obs, "done": done})
        if done:
            buffer.end_episodes()
    loaded = target.sequences(9, 2, boundary="inside")
    loaded.load_state_dict(buffer.state_dict())
    for each in (copy.deepcopy(buffer), loaded, buffer):
        assert everything(each)["obs"].tolist() == [[0, 1], [50, 51]]


@pytest.mark.parametrize("role", ["terminated", "truncated"])
@pytest.mark.parametrize("flags", [[True, False], {"red": True, "blue": False}], ids=["vector", "dict"])
def test_flags_for_each_agent_are_pointed_to_a_joint_flag(target, role, flags):
    with pytest.raises((TypeError, ValueError), match=rf"'{role}'.*joint flag.*Keys\({role}='env_{role}'\)") as error:
        target.replay(2).add({role: flags})
    assert "None" not in str(error.value)


def test_no_refusal_advises_to_turn_off_a_role_that_returns_need(target):
    with pytest.raises(TypeError, match="stack its parts") as error:
        target.replay(2).add({"reward": {"red": 1, "blue": 2}})
    assert "None" not in str(error.value)
    with pytest.raises(ValueError, match="also set at time limits is truncated"):
        Keys(terminated="done", truncated="done")
