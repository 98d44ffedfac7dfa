"""What docs/reference.md says of the mistakes that get no warning, and that its remedies work."""

import numpy as np
import pytest

from gpureplay import Keys, Prioritized
from tests.behaviour.helpers import everything, filled, not_interpreted, transitions

pytestmark = not_interpreted


def test_without_next_obs_a_masked_step_leaves_no_break_until_end_episodes(target):
    def returns(ending):
        buffer = filled(target.replay(4, keys=Keys(next_obs=None)), transitions([0, 1]), mask=[True, False])
        buffer.end_episodes(ending)
        return filled(buffer, transitions([2])).get([0], n_step=2, gamma=1)["reward"].item()

    assert (returns(False), returns(True)) == (2, 1)


def test_a_done_that_includes_timeouts_bootstraps_only_as_truncated(target):
    def discounts(steps, **keys):
        return everything(filled(target.replay(2, keys=Keys(**keys)), steps), gamma=1).discounts.tolist()

    assert discounts({"done": [True, True]}, terminated="done") == [0, 0]
    assert discounts({"done": [True, True], "terminated": [False, True]}, truncated="done") == [1, 0]


def test_a_fast_env_cannot_use_a_slow_ones_share(target):
    assert len(filled(target.replay(8, num_envs=2), {"x": np.zeros((8, 2))}, mask=[[True, False]] * 8)) == 4


def test_priorities_weigh_episodes_equally(target):
    buffer = target.sequences(8, 2, boundary="inside", priority=Prioritized(alpha=1))
    for length in (2, 5):
        buffer.extend({"length": [length] * length}, priorities=1 / (length - 1))
        buffer.end_episodes()
    batch = buffer.sample(16, beta=0)
    assert (batch["length"][:, 0] == 2).sum().item() == pytest.approx(8, abs=1)
    assert batch.weights.tolist() == [1] * 16
