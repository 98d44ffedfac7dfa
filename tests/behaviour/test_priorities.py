"""Masses, default priorities, importance weights and priority updates."""

import numpy as np
import pytest
import torch

from gpureplay import Prioritized
from tests.behaviour.helpers import PROPORTIONAL, assert_close, assert_same, filled, numbered


def prioritized(target, priorities, priority=PROPORTIONAL, capacity=None):
    buffer = target.replay(capacity or len(priorities), priority=priority)
    return filled(buffer, numbered(len(priorities)), priorities=priorities)


def test_priorities_read_back_as_magnitudes_and_as_zero_for_dead_ids(target):
    buffer = prioritized(target, [9, -2, 0.3, 0], Prioritized(alpha=0.6, eps=0.01), capacity=3)
    assert_same(buffer.priorities([0, 1, 2, 3, 4, -1]), np.float32([0, 2, 0.3, 0, 0, 0]))


def test_a_new_row_gets_the_largest_priority_ever_applied_and_at_least_one(target):
    buffer = prioritized(target, [0.25], capacity=8)
    buffer.add({"x": 1})
    buffer.update_priorities([0], [-7])
    buffer.update_priorities([0], [2])
    buffer.add({"x": 2})
    assert buffer.priorities([0, 1, 2]).tolist() == [2, 1, 7]


def test_the_largest_priority_outlives_its_row_and_clear(target):
    buffer = prioritized(target, [9, 1, 1, 1, 1], capacity=2)
    buffer.clear()
    buffer.add({"x": 5})
    assert buffer.priorities([5]).tolist() == [9]


def test_priorities_that_were_not_applied_do_not_raise_the_default(target):
    buffer = target.replay(8, num_envs=2, priority=PROPORTIONAL)
    buffer.add(numbered(2), mask=[True, False], priorities=[2, 50])
    buffer.update_priorities([0, 0, 1], [60, 3, 70])
    buffer.add(numbered(2))
    assert buffer.priorities([0, 1, 2]).tolist() == [3, 3, 3]


def test_the_last_of_many_duplicates_wins(target):
    buffer = prioritized(target, [1, 1, 1])
    buffer.update_priorities(np.arange(1500) % 3, np.arange(1500.0)[::-1])
    assert buffer.priorities([0, 1, 2]).tolist() == [2, 1, 0]
    assert sorted(buffer.sample(3).ids.tolist()) == [0, 0, 1]


def test_stale_ids_do_not_touch_the_row_that_took_their_place(target):
    buffer = prioritized(target, [1, 1, 1, 1])
    ids = buffer.get([0, 3]).ids
    buffer.add({"x": 4})
    buffer.update(ids, {"x": [-1, -1]})
    buffer.update_priorities(ids, [5, 5])
    assert buffer.get([3, 4])["x"].tolist() == [-1, 4]
    assert buffer.priorities([3, 4]).tolist() == [5, 1]


def test_only_live_rows_with_mass_are_drawn(target):
    buffer = prioritized(target, np.arange(100) % 3 % 2, capacity=500)
    assert set(buffer.sample(99).ids.tolist()) == set(range(1, 100, 3))


def test_a_priority_of_zero_has_no_mass_even_at_alpha_zero(target):
    buffer = prioritized(target, [0, 100, 0, 1], Prioritized(alpha=0, eps=0))
    assert sorted(buffer.sample(8).ids.tolist()) == [1] * 4 + [3] * 4


def test_eps_gives_mass_to_a_priority_of_zero(target):
    buffer = prioritized(target, [0, 2], Prioritized(alpha=1, eps=1))
    assert sorted(buffer.sample(8).ids.tolist()) == [0] * 2 + [1] * 6


def test_totals_do_not_drift(target):
    rng = np.random.default_rng(0)
    buffer = prioritized(target, np.ones(300))
    for _ in range(4 if target.is_slow else 10_000):
        buffer.update_priorities(rng.integers(300, size=8), rng.choice([1e-6, 1e6], 8))
    buffer.update_priorities(np.arange(300), 1e-3 * (np.arange(300) == 217))
    batch = buffer.sample(64, beta=1)
    assert set(batch.ids.tolist()) == {217}
    assert_close(batch.weights, np.ones(64), rtol=1e-6)


def test_priorities_forty_orders_of_magnitude_apart_work_together(target):
    over_buffer = Prioritized(alpha=1, eps=0, normalize="buffer")
    buffer = prioritized(target, [1e-20, 1e20, 3e-20], over_buffer)
    batch = buffer.sample(4, beta=0.5)
    assert batch.ids.tolist() == [1] * 4
    assert_close(batch.weights, [1e-20] * 4)
    buffer.update_priorities([1], [0])
    assert sorted(buffer.sample(4).ids.tolist()) == [0, 2, 2, 2]


@pytest.mark.parametrize(("normalize", "smallest"), [("batch", 1), ("buffer", 1e-5)])
def test_weights_are_relative_to_the_smallest_mass(target, normalize, smallest):
    masses = np.array([1, 0, 1e-5, 3, 4])
    buffer = prioritized(target, masses**2, Prioritized(alpha=0.5, eps=0, normalize=normalize))
    for options, beta in [({}, 0.4), ({"beta": 0}, 0), ({"beta": target.tensor(0.7)}, 0.7)]:
        batch = buffer.sample(16, **options)
        assert_close(batch.weights, (masses[batch.ids.tolist()] / smallest) ** -beta)


def test_the_smallest_mass_of_the_buffer_leaves_with_its_row(target):
    buffer = prioritized(target, [1e-3, 2], Prioritized(alpha=1, eps=0, normalize="buffer"))
    buffer.add({"x": 2}, priorities=6)
    batch = buffer.sample(4, beta=1)
    assert_close(batch.weights.sort().values, [1 / 3, 1 / 3, 1 / 3, 1])


def test_the_smallest_mass_of_a_large_batch_counts_for_all_of_it(target):
    batch = prioritized(target, [1, 1099]).sample(1100, beta=1)
    assert_close(batch.weights.sort().values, [1 / 1099] * 1099 + [1])


def test_rows_far_apart_in_a_large_buffer_share_the_draws(target):
    priorities = np.zeros(1200 if target.is_slow else 70_000)
    chosen = [0, 1023, 1024, len(priorities) - 1]
    priorities[chosen] = 1
    buffer = prioritized(target, priorities, capacity=100_003)
    assert sorted(buffer.sample(4)["x"].tolist()) == chosen


def test_priorities_may_come_in_any_form(target):
    buffer = prioritized(target, [1, 1])
    forms = [
        np.array,
        torch.tensor,
        target.tensor,
        lambda values: np.int32(values)[::-1].copy()[::-1],
        lambda values: target.tensor(values, torch.bfloat16)[:, None],
        lambda values: target.tensor(values, torch.float64).requires_grad_() * -1,
    ]
    for at, form in enumerate(forms):
        buffer.update_priorities(target.tensor([1, 0]), form([at + 2.0, at + 3.0]))
        priorities = buffer.priorities([0, 1])
        assert_same(priorities, np.float32([at + 3, at + 2]))
        assert priorities.device.type == target.device
        assert not priorities.requires_grad


def test_an_update_of_no_priorities_changes_nothing(target):
    buffer = prioritized(target, [2, 3])
    buffer.update_priorities([], [])
    assert buffer.priorities([0, 1]).tolist() == [2, 3]


def test_the_weights_of_a_large_batch_find_its_one_least_mass(target):
    if target.is_slow:
        pytest.skip("too large for this target")
    size = 70_000  # of which the row with the least mass gets exactly one, in a random place
    buffer = filled(target.replay(2, priority=PROPORTIONAL), numbered(2), priorities=[1, size - 1])
    for _ in range(target.scaled(12, at_least=3)):
        weights = buffer.sample(size, beta=1.0, fields=[]).weights
        assert_close(weights.sort().values[[0, -2, -1]], [1 / (size - 1), 1 / (size - 1), 1])
