"""n-step returns, worked out by hand."""

import numpy as np
import pytest

from gpureplay import Frames, Keys
from tests.behaviour.helpers import assert_close, assert_same, everything, filled, transitions


def summary(batch):
    """The next_obs, reward and discount of each row."""
    columns = (batch["next_obs"], batch["reward"], batch.discounts)
    return list(zip(*(column.tolist() for column in columns), strict=True))


def test_a_return_stops_at_a_termination(target):
    steps = transitions([0, 1, 2, 7], reward=[1, 2, 4, 64], terminated=[0, 0, 1, 0])
    batch = filled(target.replay(8), steps).get([0, 1, 2], n_step=4, gamma=0.5)
    assert summary(batch) == [(3, 3, 0), (3, 4, 0), (3, 4, 0)]
    assert batch.steps.tolist() == [3, 2, 1]
    assert batch["terminated"].all()


def test_a_return_stops_at_a_truncation_and_still_bootstraps(target):
    buffer = filled(target.replay(8), transitions([10, 11, 20], truncated=[0, 1, 0]))
    batch = buffer.get([0], n_step=3, gamma=0.5)
    assert summary(batch) == [(12, 1.5, 0.25)]
    assert batch["truncated"].all()


def test_a_return_follows_the_ring_and_stops_at_the_newest_row(target):
    buffer = filled(target.replay(4), transitions(range(6), reward=range(6)))
    assert summary(buffer.get([2, 4], n_step=3, gamma=0.5)) == [(5, 4.5, 0.125), (6, 6.5, 0.25)]
    assert summary(buffer.get([2], n_step=100, gamma=1)) == [(6, 14, 1)]


def test_a_return_stops_at_end_episodes_which_changes_no_value(target):
    buffer = filled(target.replay(8), transitions([10, 11]))
    buffer.end_episodes()
    buffer.extend(transitions([20, 21]))
    assert summary(buffer.get([0, 1], n_step=3, gamma=0.5)) == [(12, 1.5, 0.25), (12, 1, 0.5)]
    assert_same(everything(buffer), transitions([10, 11, 20, 21]))


@pytest.mark.parametrize("frames", [None, Frames(1)], ids=["whole", "frames"])
def test_a_dropped_final_observation_leads_nowhere(target, frames):
    buffer = target.replay(8, num_envs=2, frames=frames)
    truncated = np.array([True, False])
    buffer.add(transitions([10, 50]))
    buffer.add(transitions([11, 51], [20, 52], truncated=truncated), mask=~truncated)
    buffer.end_episodes(truncated)
    buffer.add(transitions([20, 52]))
    batch = everything(buffer, n_step=3, gamma=0.5)
    assert batch["obs"].tolist() == [10, 50, 20, 51, 52]
    assert summary(batch)[:3] == [(11, 1, 0.5), (53, 1.75, 0.125), (21, 1, 0.5)]


def test_a_discount_of_zero_stops_the_return_but_not_the_episode(target):
    steps = transitions(range(4), reward=[1, 2, 4, 8]) | {"life": np.float32([0.5, 0, 1, 0.5])}
    batch = everything(filled(target.replay(8, keys=Keys(discount="life")), steps), n_step=3, gamma=0.5)
    assert summary(batch) == [(3, 1.5, 0), (4, 2, 0), (4, 8, 0.125), (4, 8, 0.25)]
    assert batch.steps.tolist() == [3, 3, 2, 1]
    assert_same(batch["life"], steps["life"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, bool])
def test_a_discount_of_any_dtype_counts_and_can_be_updated(target, dtype):
    steps = {"reward": [1, 2, 4], "life": np.array([1, 0, 1], dtype)}
    buffer = filled(target.replay(4, keys=Keys(discount="life")), steps)
    assert buffer.get([0], n_step=3, gamma=0.5)["reward"].tolist() == [2]
    buffer.update([1], {"life": np.ones(1, dtype)})
    batch = buffer.get([0, 1], n_step=3, gamma=0.5)
    assert_same(batch, {"reward": np.float32([3, 4]), "life": np.ones(2, dtype)})
    assert batch.discounts.tolist() == [0.125, 0.25]


@pytest.mark.parametrize(
    ("keys", "from_last"),
    [(Keys(), {"next", "next_legal"}), (Keys(last=("*legal",)), {"legal", "next_legal"})],
    ids=["default", "chosen"],
)
def test_the_names_in_keys_last_come_from_the_last_step(target, keys, from_last):
    names = ["next", "next_legal", "nextish", "legal"]
    steps = transitions(range(3)) | {name: np.arange(3) for name in names}
    batch = filled(target.replay(4, keys=keys), steps).get([0], n_step=3, gamma=0.5)
    assert {name: batch[name].item() for name in names} == {n: 2 if n in from_last else 0 for n in names}
    assert (batch["obs"].item(), batch["next_obs"].item()) == (0, 3)


def test_roles_may_be_nested(target):
    keys = Keys(next_obs=("next", "obs"), reward=("next", "reward"), terminated=("next", "done"))
    after = {"obs": [1.0, 2.0, 3.0], "reward": [[1], [2], [4]], "done": [[False], [True], [False]]}
    buffer = filled(target.replay(4, keys=keys), {"obs": [0.0, 1.0, 2.0], "next": after})
    batch = everything(buffer, n_step=3, gamma=0.5)
    assert batch["next"]["reward"].tolist() == [[2], [2], [4]]
    assert batch["next"]["obs"].tolist() == [2, 2, 3]
    assert batch.discounts.tolist() == [[0], [0], [0.5]]


def test_a_vector_reward_is_summed_by_element(target):
    steps = transitions([0, 1]) | {"reward": np.float32([[1, 2, 3], [4, 8, 16]])}
    batch = everything(filled(target.replay(4), steps), n_step=2, gamma=0.5)
    assert batch["reward"].tolist() == [[3, 6, 11], [4, 8, 16]]
    assert (batch["reward"] * batch.discounts).tolist() == [[0.75, 1.5, 2.75], [2, 4, 8]]


def test_a_task_may_be_declared_never_to_terminate(target):
    buffer = filled(target.replay(4, keys=Keys(terminated=None)), {"reward": [1, 2, 4]})
    batch = everything(buffer, n_step=2, gamma=0.5)
    assert batch["reward"].tolist() == [2, 4, 4]
    assert batch.discounts.tolist() == [0.25, 0.25, 0.5]


def test_n_step_works_without_a_reward_once_that_is_declared(target):
    steps = {"next_obs": [1, 2], "terminated": [False, False]}
    batch = everything(filled(target.replay(4, keys=Keys(reward=None)), steps), n_step=2, gamma=0.5)
    assert batch["next_obs"].tolist() == [2, 2]
    assert batch.discounts.tolist() == [0.25, 0.5]


def test_n_step_and_gamma_may_change_from_call_to_call(target):
    buffer = filled(target.replay(64), transitions(range(40)))
    for n_step, gamma in [(33, 0.99), (3, 0.0), (1, 0.9), (5, target.tensor(0.9))]:
        batch = buffer.get([0], n_step=n_step, gamma=gamma)
        assert_close(batch["reward"], [sum(float(gamma) ** i for i in range(n_step))], rtol=1e-5)
        assert_close(batch.discounts, [float(gamma) ** n_step], rtol=1e-5)


def test_a_reward_beyond_the_window_cannot_spoil_it(target):
    steps = transitions(range(3), reward=[1, np.nan, np.inf], terminated=[1, 0, 0])
    assert summary(filled(target.replay(4), steps).get([0], n_step=3, gamma=0.5)) == [(1, 1, 0)]


def test_discounts_cannot_be_read_without_gamma(target):
    batch = filled(target.replay(4), transitions([0])).sample(1)
    with pytest.raises(AttributeError, match="gamma"):
        _ = batch.discounts
