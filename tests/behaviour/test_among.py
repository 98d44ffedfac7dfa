"""Drawing among chosen ids."""

import numpy as np
import pytest

from gpureplay import EmptyBufferError
from tests.behaviour.helpers import PROPORTIONAL, assert_nothing_to_draw, assert_same, filled, numbered, transitions
from tests.behaviour.model import random_units


def test_among_returns_what_get_would(target):
    buffer = filled(target.replay(4), transitions(range(6), reward=range(6)))
    batch = buffer.sample(32, among=[0, 2, 5], n_step=3, gamma=0.5)
    expected = buffer.get(batch.ids, n_step=3, gamma=0.5)
    assert set(batch.ids.tolist()) == {2, 5}
    assert_same(batch, expected)
    for name in ("mask", "weights", "steps", "discounts"):
        assert_same(getattr(batch, name), getattr(expected, name), name)


def test_among_ignores_priorities(target):
    buffer = filled(target.replay(4, priority=PROPORTIONAL), numbered(3), priorities=[0, 1e6, 1])
    batch = buffer.sample(32, among=target.tensor([0, 1]))
    assert set(batch["x"].tolist()) == {0, 1}
    assert batch.weights.tolist() == [1] * 32


def test_among_draws_windows(target):
    buffer = filled(target.sequences(8, 2, boundary="inside"), numbered(5))
    assert buffer.sample(3, among=[2], time_major=True)["x"].tolist() == [[2] * 3, [3] * 3]


def test_among_nothing_there_is_nothing_to_draw(target):
    buffer = filled(target.replay(4), numbered(3))
    with pytest.raises(EmptyBufferError):
        buffer.sample(2, among=[])


@pytest.mark.parametrize("replace", [True, False])
def test_if_none_is_live_there_is_nothing_to_draw_and_the_counter_stays(target, replace):
    buffer, twin = (filled(target.replay(4), numbered(6)) for _ in range(2))
    assert_nothing_to_draw(target, buffer, has_drawn=True, among=[0, 1, 6, -1], replace=replace)
    assert_same(buffer.sample(16).ids, twin.sample(16).ids)


def test_too_few_live_ids_are_nothing_to_draw_without_replacement(target):
    buffer = filled(target.replay(400), numbered(1500))
    for among in (range(1099, 1400), range(1400)):
        assert_nothing_to_draw(target, buffer, has_drawn=True, size=301, among=among, replace=False)
        assert sorted(buffer.sample(300, among=among, replace=False).ids.tolist()) == [*range(1100, 1400)]


@pytest.mark.needs("cpu")
def test_a_failed_draw_names_its_cause_and_leaves_out_alone(target):
    buffer = filled(target.sequences(8, 2, boundary="inside"), numbered(5))
    batch = buffer.sample(3, among=[1])
    with pytest.raises(EmptyBufferError, match="among has no drawable windows"):
        buffer.sample(3, among=[4], out=batch)
    with pytest.raises(EmptyBufferError, match="needs 3 drawable windows, and among has fewer"):
        buffer.sample(3, among=[2, 3, 4], replace=False, out=batch)
    assert batch.ids.tolist() == [1] * 3 and batch["x"].tolist() == [[1, 2]] * 3


def test_a_live_row_that_starts_no_window_is_not_drawn(target):
    buffer = filled(target.sequences(8, 2, boundary="inside", stride=2), numbered(5))
    batch = buffer.sample(32, among=range(5))
    assert set(batch.ids.tolist()) == {0, 2}
    assert batch.mask.all()


def test_while_all_are_live_each_entry_takes_its_first_try(target):
    among = [7, 3, 3, 5, 0]
    batch = filled(target.replay(8), numbered(8)).sample(20, among=among)
    assert batch.ids.tolist() == [among[int(unit * 5)] for unit in random_units(0, 0, 20)]


@pytest.mark.tour
@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize("live", [4, 30, 400])
def test_every_backend_draws_the_same_rows_however_few_are_live(target, live, replace):
    among, size = np.random.default_rng(0).permutation(700), 270 if replace else live - 1

    def ids(**where):
        buffer = filled(target.replay(live, **where), numbered(700))
        return buffer.sample(size, among=among, replace=replace).ids.tolist()

    assert (found := ids()) == ids(backend="cpu", device="cpu")
    assert min(found) >= 700 - live
