"""A field with a known name and no role refuses the reads that it could change, with a line that makes them right."""

import numpy as np
import pytest
import torch

from gpureplay import Frames, Hindsight, Keys
from tests.behaviour.helpers import advised_keys, everything, filled, not_interpreted

pytestmark = not_interpreted

OBS, FLAG, NEVER = [0, 1, 50, 51], np.array([False, True, False, False]), np.zeros(4, bool)
STEPS = {"obs": OBS, "reward": [1, 2, 4, 8]}
FOLLOWING = STEPS | {"next_obs": [1, 50, 51, 52]}  # A vector env that resets at once gives these.
APART, JOINED = [[0, 1], [50, 51]], [[0, 1], [1, 50], [50, 51]]


def windows(target, steps, keys=Keys(), boundary="inside"):
    return everything(filled(target.sequences(9, 2, boundary=boundary, keys=keys), steps))["obs"].tolist()


def returns(target, steps, keys=Keys(), n_step=2):
    return everything(filled(target.replay(9, keys=keys), steps), n_step=n_step, gamma=1)


def nested(name, value):
    return {name[0]: nested(name[1:], value) if name[1:] else value} if isinstance(name, tuple) else {name: value}


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        *((name, "only at true endings") for name in ["done", "dones", "Done", "is_last", ("info", "DONE")]),
        *((name, "every ending") for name in ["done", "is_last"]),
        *((name, "mean what they say") for name in ["terminal", "terminals", "is_terminal", "terminations"]),
        *((name, "mean what they say") for name in ["timeouts", "time_out", "truncations", "TimeLimit.truncated"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(4,), (4, 1)], ids=str)
def test_a_flag_of_another_name(target, name, advice, shape):
    steps = {"obs": OBS} | nested(name, FLAG.reshape(shape))
    assert windows(target, steps, advised_keys(lambda: windows(target, steps), advice)) == APART
    assert windows(target, steps, advised_keys(lambda: windows(target, steps), "no further ending")) == JOINED
    assert windows(target, steps, boundary="cross") == JOINED


def test_calls_that_end_episodes_do_not_settle_it(target):
    by_calls, by_items = (target.sequences(9, 2, boundary="inside") for _ in range(2))
    by_calls.extend({"obs": OBS, "done": FLAG})
    by_calls.end_episodes()
    by_items.extend_episodes([{"obs": OBS, "done": FLAG}] * 2)
    for buffer in (by_calls, by_items) * 2:
        with pytest.raises(ValueError, match="'done' may end episodes"):
            buffer.sample(1)


def test_one_line_settles_both_flags_of_d4rl_and_keeps_the_roles_given(target):
    steps = {"observations": [0, 1, 2], "next_observations": [1, 2, 3], "rewards": [1, 100, 7]}
    steps |= {"terminals": [False, True, False], "timeouts": [True, False, False]}
    for given in (Keys(reward="rewards"), Keys(reward="rewards", terminated="terminals")):
        keys = advised_keys(lambda given=given: returns(target, steps, given), "mean what they say")
        assert repr(keys) == "Keys(reward='rewards', terminated='terminals', truncated='timeouts')"
    batch = returns(target, steps, keys)
    assert (batch["rewards"].tolist(), batch.discounts.tolist()) == ([1, 100, 7], [1, 0, 1])


@pytest.mark.parametrize("given", [Keys(), Keys(terminated=None)], ids=["beside terminated", "never terminates"])
def test_a_done_that_also_holds_time_limits(target, given):
    steps = FOLLOWING | {"done": FLAG} | ({} if given.terminated is None else {"terminated": NEVER})
    batch = returns(target, steps, advised_keys(lambda: returns(target, steps, given), "every ending"))
    assert (batch["reward"].tolist(), batch.discounts.tolist()) == ([3, 2, 12, 8], [1] * 4)


def test_a_done_beside_truncated_alone(target):
    steps = FOLLOWING | {"done": FLAG, "truncated": NEVER}
    batch = returns(target, steps, advised_keys(lambda: returns(target, steps), "only at true endings"))
    assert (batch["reward"].tolist(), batch.discounts.tolist()) == ([3, 2, 12, 8], [0, 0, 1, 1])


@pytest.mark.parametrize("name", ["not_done", "nonterminal", "cont", "masks", "Mask"])
def test_a_field_that_is_zero_at_endings(target, name):
    steps = {"obs": OBS, name: np.float32(~FLAG)}
    with pytest.raises(ValueError, match=f"also write 'terminated' as '{name}' == 0"):
        windows(target, steps)
    assert windows(target, steps | {"terminated": steps[name] == 0}) == APART
    steps["next_obs"] = np.add(OBS, 1)
    assert windows(target, steps, advised_keys(lambda: windows(target, steps), "already show")) == APART


@pytest.mark.parametrize(
    "name", ["episode", "episode_id", "episode_index", "traj_ids", ("collector", "traj_id")], ids=str
)
def test_an_episode_id(target, name):
    steps = {"obs": OBS} | nested(name, [0, 0, 1, 1])
    assert windows(target, steps, advised_keys(lambda: windows(target, steps), "changes with the episode")) == APART
    assert windows(target, steps | {"truncated": FLAG}) == APART
    assert windows(target, steps, Keys(episode=None)) == JOINED


@pytest.mark.parametrize(("name", "values"), [("is_first", [1, 0, 1, 0]), ("step_type", [0, 2, 0, 1])])
def test_a_mark_of_first_steps(target, name, values):
    steps = {"obs": OBS, name: values}
    keys = advised_keys(lambda: windows(target, steps), "running count")
    assert windows(target, steps | {"episode": np.cumsum(np.equal(values, values[0]))}, keys) == APART


@pytest.mark.parametrize("kind", ["replay", "cross"])
def test_single_frames_are_not_stacked_across_an_unnamed_done(target, kind):
    def read(keys=Keys(), **options):
        made = {"frames": Frames(2, stacked=False), "keys": keys}
        buffer = target.replay(9, **made) if kind == "replay" else target.sequences(9, 1, boundary="cross", **made)
        return everything(filled(buffer, FOLLOWING | {"done": FLAG}), **options)

    assert read(advised_keys(read, "only at true endings"))["obs"][2].flatten().tolist() == [50, 50]
    assert read(fields=["reward"])["reward"].flatten().tolist() == [1, 2, 4, 8]


@pytest.mark.parametrize(
    "last_of_first_episode",
    [
        lambda buffer: buffer.episode_bounds([0])[1],
        lambda buffer: buffer.goal_ids([0], "final"),
        lambda buffer: buffer.sample(1, among=[0], hindsight=Hindsight(torch.eq, share=1, strategy="final")).goal_ids,
        lambda buffer: next(buffer.episodes()).ids[-1],
    ],
    ids=["bounds", "goals", "hindsight", "episodes"],
)
def test_episodes_and_goals_across_an_unnamed_done(target, last_of_first_episode):
    steps = FOLLOWING | {"done": FLAG}
    steps |= {name: {"achieved_goal": steps[name], "desired_goal": [0] * 4} for name in ("obs", "next_obs")}
    buffer = filled(target.replay(9), steps)
    keys = advised_keys(lambda: last_of_first_episode(buffer), "every ending")
    assert last_of_first_episode(filled(target.replay(9, keys=keys), steps)).item() == 1
    assert buffer.sample(8).ids.tolist() == filled(target.replay(9), steps).sample(8).ids.tolist()


def test_endings_come_from_the_last_step_and_starts_from_the_first(target):
    steps = FOLLOWING | {"terminated": FLAG, "truncated": NEVER, "done": FLAG, "masks": np.float32(~FLAG)[:, None]}
    steps |= {"info": {"TimeLimit.truncated": FLAG}, "is_first": [1, 0, 1, 0], "episode": [0, 1, 2, 3], "other": FLAG}
    batch = returns(target, steps, n_step=3)
    assert batch["done"][0] and batch["info"]["TimeLimit.truncated"][0] and batch["masks"][0].item() == 0
    assert (batch["is_first"][0], batch["episode"][0], batch["other"][0]) == (1, 0, False)


def test_where_the_flags_are_under_next_those_outside_are_the_first_steps(target):
    steps = STEPS | {"done": [1, 0, 0, 0], "next": {"obs": OBS, "done": FLAG}}
    batch = returns(target, steps, Keys(terminated=None, truncated=("next", "done")))
    assert (batch["done"][0], batch["next"]["done"][0]) == (1, True)


@pytest.mark.parametrize("name", ["obs_next", "obs_next_raw", "next_state"])
def test_the_usual_names_of_a_next_observation_come_from_the_last_step(target, name):
    assert returns(target, STEPS | {name: [1, 2, 3, 4], "terminated": NEVER})[name].tolist() == [2, 3, 4, 4]


@pytest.mark.parametrize("name", ["ns", "obs2", ("agent", "next_state")], ids=str)
def test_a_next_observation_of_another_name(target, name):
    steps = STEPS | {"obs": np.float32(OBS)[:, None], "terminated": NEVER, "truncated": NEVER, "done": NEVER}
    steps |= nested(name, steps["obs"] + 1)
    batch = returns(target, steps, advised_keys(lambda: returns(target, steps), f"If it is {name!r}"))
    assert (batch[name].flatten().tolist(), batch["reward"].tolist()) == ([2, 2, 52, 52], [3, 2, 12, 8])
    assert returns(target, steps, advised_keys(lambda: returns(target, steps), "there is none")).steps[1] == 2


@pytest.mark.parametrize("name", ["discount", "discounts"])
def test_a_discount(target, name):
    steps = FOLLOWING | {"terminated": NEVER, name: [0.0, 1, 1, 1]}
    for advice, first_return in [("multiplies gamma", 1), ("If not", 3)]:
        assert returns(target, steps, advised_keys(lambda: returns(target, steps), advice))["reward"][0] == first_return


def test_a_discount_in_hindsight(target):
    steps = FOLLOWING | {"terminated": NEVER, "discount": [0.5] * 4}
    steps |= {name: {"achieved_goal": steps[name], "desired_goal": [0] * 4} for name in ("obs", "next_obs")}

    def read(keys=Keys(), gamma=1):
        return filled(target.replay(9, keys=keys), steps).sample(1, gamma=gamma, hindsight=Hindsight(torch.eq))

    assert read(advised_keys(read, "multiplies gamma")).discounts.item() == 0.5
    assert read(gamma=None)["discount"].item() == 0.5


@pytest.mark.parametrize("name", ["cost", "Costs", "intrinsic_reward", "reward_ctrl", ("info", "env_rewards")], ids=str)
@pytest.mark.parametrize("shape", [(4,), (4, 3)], ids=str)
def test_a_cost_or_a_second_reward(target, name, shape):
    steps = FOLLOWING | {"terminated": NEVER} | nested(name, np.ones(shape))
    for advice, expected in [("To sum", 3), ("To keep", 1)]:
        batch = returns(target, steps, advised_keys(lambda: returns(target, steps), advice), n_step=3)
        assert (batch[name][0] == expected).all()


def test_no_other_read_and_no_other_name_is_refused(target):
    odd = STEPS | {"done": FLAG, "timeouts": FLAG, "ns": OBS, "discount": [1.0] * 4, "cost": OBS, "is_first": FLAG}
    assert everything(filled(target.replay(9), odd))["done"].tolist() == FLAG.tolist()
    assert everything(filled(target.replay(9), odd | {"terminated": FLAG}), gamma=1).discounts.tolist() == [1, 0, 1, 1]
    assert windows(target, odd, Keys(terminated=None, truncated=None)) == JOINED
    assert windows(target, odd | {"terminated": NEVER, "truncated": FLAG}) == APART

    innocent = ["last_action", "abandoned", "end_x", "episode_return", "rewarding", "done_at"]
    steps = STEPS | dict.fromkeys(innocent, OBS) | {"terminated": FLAG, "dones": np.zeros((4, 3), bool)}
    steps |= {name: {"piece": FOLLOWING[name], "done": NEVER, "cost": NEVER} for name in ("obs", "next_obs")}
    assert returns(target, steps)["reward"].tolist() == [3, 2, 12, 8]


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


@pytest.mark.parametrize(("name", "role", "discount"), [("terminals", "terminated", 0), ("timeouts", "truncated", 1)])
def test_a_flag_whose_role_has_another_field(target, name, role, discount):
    steps, given = FOLLOWING | {role: NEVER, name: FLAG}, Keys(discount="kept")
    steps["kept"] = np.ones(4)
    batch = returns(target, steps, advised_keys(lambda: returns(target, steps, given), f"is the {role} flag"))
    assert (batch["reward"].tolist(), batch.discounts[0].item()) == ([3, 2, 12, 8], discount)


@pytest.mark.parametrize("flag", ["next_done", "next_terminated"])
def test_a_next_flag_is_no_next_observation(target, flag):
    steps = STEPS | {"ns": FOLLOWING["next_obs"], "terminated": NEVER, flag: np.zeros((4, 1), bool)}
    batch = returns(target, steps, advised_keys(lambda: returns(target, steps), "If it is 'ns'"))
    assert batch["ns"].tolist() == [50, 51, 52, 52]


@pytest.mark.parametrize("method", ["add", "extend"])
def test_episode_ids_that_are_python_floats_keep_every_digit(target, method):
    steps = {"obs": OBS, "began": [1.7e9, 1.7e9, 1.7e9 + 5, 1.7e9 + 5]}
    buffer = target.replay(9, keys=Keys(episode="began"))
    for step in [steps] if method == "extend" else [{name: steps[name][t] for name in steps} for t in range(4)]:
        getattr(buffer, method)(step)
    assert [episode["obs"].tolist() for episode in buffer.episodes()] == APART
