"""Draws have the promised frequencies, by a test that a slightly biased sampler fails."""

import math
from collections import Counter

import numpy as np
import pytest

from gpureplay import Frames, Prioritized
from tests.behaviour.helpers import PROPORTIONAL, filled, numbered, transitions
from tests.behaviour.model import ReplayModel, SequenceModel


@pytest.fixture
def size(target):
    """A slow target shows only gross bias here, but test_seeds ties its draws to the CPU backend's."""
    return 400 if target.is_slow else target.scaled(200_000)


def fits(draws, probabilities):
    """Pearson's chi-squared test, which a fair sampler fails about once in 10,000 seeds."""
    counts = Counter(draws)
    expected = {i: len(draws) * p for i, p in probabilities.items()}
    statistic = sum((counts[i] - mean) ** 2 / mean for i, mean in expected.items())
    freedom = len(expected) - 1
    spread = 2 / (9 * freedom)
    limit = freedom * (1 - spread + 3.72 * math.sqrt(spread)) ** 3  # Wilson and Hilferty
    return set(counts) <= set(expected) and statistic < limit


def proportional(masses):
    return {i: mass / sum(masses.values()) for i, mass in masses.items()}


def uniform(ids):
    return proportional(dict.fromkeys(ids, 1))


@pytest.mark.parametrize("cells", [2, 5, 16])
def test_the_statistic_rejects_a_slightly_biased_sampler(size, cells):
    rng = np.random.default_rng(0)
    bias = 11 / math.sqrt(size)  # 2.5% at full effort
    tilted = 1 + bias * (-1) ** np.arange(cells)
    for _ in range(3):
        assert fits(rng.choice(cells, size).tolist(), uniform(range(cells)))
        assert not fits(rng.choice(cells, size, p=tilted / tilted.sum()).tolist(), uniform(range(cells)))


def test_draws_are_uniform_over_a_wrapped_ring_and_independent(target, size):
    ids = filled(target.replay(4, num_envs=2), numbered(5, 2)).sample(size).ids.tolist()
    assert fits(ids, uniform(range(6, 10)))
    pairs = list(zip(ids[::2], ids[1::2], strict=True))
    assert fits(pairs, uniform((a, b) for a in range(6, 10) for b in range(6, 10)))


@pytest.mark.parametrize("rows", [49, 98, 103])  # times its float64 reciprocal, each is just below 1
def test_a_distinct_draw_of_everything_finds_each_envs_first_row(target, rows):
    buffer = filled(target.replay(3 * rows, num_envs=3), numbered(rows + 5, 3))
    assert sorted(buffer.sample(3 * rows, replace=False).ids.tolist()) == [*range(15, 15 + 3 * rows)]


def test_draws_are_uniform_over_very_uneven_envs(target, size):
    counts = np.zeros(70, int)
    counts[[1, 2, 40, 69]] = 1, 14, 2, 1
    buffer = filled(target.replay(700, num_envs=70), numbered(14, 70), mask=np.arange(14)[:, None] < counts)
    live = [1, 40, 110, 69, *range(4 * 70 + 2, 14 * 70, 70)]
    assert fits(buffer.sample(size).ids.tolist(), uniform(live))


def test_a_masked_reset_step_takes_no_share_of_the_draws(target, size):
    buffer = target.replay(16, num_envs=2, frames=Frames(1))
    buffer.add(transitions([10, 50], terminated=[1, 0]))
    buffer.add(transitions([11, 51], [20, 52]), mask=[False, True])
    buffer.add(transitions([20, 52]))
    batch = buffer.sample(size)
    drawn = list(zip(batch["obs"].tolist(), batch["next_obs"].tolist(), strict=True))
    assert fits(drawn, uniform([(10, 11), (20, 21), (50, 51), (51, 52), (52, 53)]))


def test_among_draws_each_live_entry_of_the_list_equally(target, size):
    ids = filled(target.replay(8), numbered(8)).sample(size, among=[5, 2, 5, 99, 5]).ids.tolist()
    assert fits(ids, {5: 0.75, 2: 0.25})


def test_among_is_uniform_when_nearly_none_is_live(target, size):
    """About half of the entries find a live id by trying, and the others by the pass over the ids."""
    among, model = [*range(100, 400), 1, 5, *range(400, 450), 5, 7], filled(ReplayModel(8), numbered(8))
    ids = filled(target.replay(8), numbered(8)).sample(size // 4, among=among).ids.tolist()
    assert fits(ids, model.probabilities_among(among))


def test_among_without_replacement_gives_every_order_of_live_ids_equally(target):
    buffer, among = filled(target.replay(4), numbered(30)), target.tensor(range(40))
    draws = [tuple(buffer.sample(2, among=among, replace=False).ids.tolist()) for _ in range(target.scaled(3000, 100))]
    assert fits(draws, uniform((a, b) for a in range(26, 30) for b in range(26, 30) if a != b))


@pytest.mark.parametrize("windows", [None, ("inside", 1), ("inside", 2), ("pad", 2), ("pad", None), ("cross", 3)])
def test_episodes_are_equally_likely_and_so_are_the_rows_of_each(target, size, windows):
    """The envs are uneven, their oldest episodes have partly left, and some episodes are shorter than a window."""
    options = {"num_envs": 18} | (dict(zip(("boundary", "stride"), windows, strict=True)) if windows else {})
    sizes = (18 * 14, 3) if windows else (18 * 14,)
    buffer = (target.sequences if windows else target.replay)(*sizes, **options)
    model, rng = (SequenceModel if windows else ReplayModel)(*sizes, **options), np.random.default_rng(0)
    for count in (11, 9):
        ended = rng.random((count, 18)) < np.resize([0, 0.1, 0.3, 0.8], 18)
        mask = rng.random((count, 18)) < np.resize([1, 0, 0.9, 0.2, 0], 18)
        for each in (buffer, model):
            each.extend(numbered(count, 18) | {"terminated": ended}, mask=mask)
        assert fits(buffer.sample(size // 4, by="episode").ids.tolist(), model.probabilities_by_episode())


def test_draws_follow_the_masses(target, size):
    priorities = np.array([9, 9, 0, 1, -2, 3, 0.5, 20, 4, 7])
    buffer = target.replay(8, num_envs=2, priority=Prioritized(alpha=0.6, eps=0.1))
    buffer.extend(numbered(5, 2), priorities=priorities.reshape(5, 2))
    masses = {i: (abs(priorities[i]) + 0.1) ** 0.6 for i in range(2, 10)}
    assert fits(buffer.sample(size).ids.tolist(), proportional(masses))


@pytest.mark.parametrize(
    ("boundary", "stride", "priority"), [("inside", 1, None), ("pad", 2, PROPORTIONAL), ("cross", 2, None)]
)
def test_draws_are_fair_over_exactly_the_drawable_windows(target, size, boundary, stride, priority):
    t = np.arange(24).reshape(12, 2)
    steps = {"x": t, "terminated": np.isin(t, [8, 12, 17])}
    written = {"mask": (t % 2 == 0) | (t > 10), "priorities": 1.0 + t % 5 if priority else None}
    options = {"num_envs": 2, "boundary": boundary, "stride": stride, "priority": priority}
    buffer = filled(target.sequences(20, 3, **options), steps, **written)
    model = filled(SequenceModel(20, 3, **options), steps, **written)
    assert fits(buffer.sample(size).ids.tolist(), model.probabilities())


@pytest.mark.parametrize("batch_size", [1, 7, 64, 100])
def test_each_segment_of_the_mass_gets_one_draw(target, batch_size):
    buffer = filled(target.replay(batch_size, priority=PROPORTIONAL), numbered(batch_size))
    assert sorted(buffer.sample(batch_size).ids.tolist()) == list(range(batch_size))


def test_any_slice_of_a_prioritized_batch_is_a_fair_sample(target, size):
    masses = dict(enumerate([1, 2, 3, 4, 5]))
    buffer = filled(target.replay(5, priority=PROPORTIONAL), numbered(5), priorities=list(masses.values()))
    ids = buffer.sample(size).ids.tolist()
    for part in (ids[: size // 4], ids[-size // 10 :], ids[::2], ids[3::8]):
        assert fits(part, proportional(masses))


@pytest.mark.parametrize("batch_size", [1, 3])
def test_each_position_of_a_small_prioritized_batch_is_fair(target, batch_size):
    if target.is_slow:
        pytest.skip("too many calls for this target")
    masses = dict(enumerate([1, 2, 3, 4, 5]))
    buffer = filled(target.replay(5, priority=PROPORTIONAL), numbered(5), priorities=list(masses.values()))
    batches = [buffer.sample(batch_size).ids.tolist() for _ in range(target.scaled(10_000))]
    for position in zip(*batches, strict=True):
        assert fits(position, proportional(masses))
