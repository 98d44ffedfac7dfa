"""Drawing among chosen ids."""

import pytest

from gpureplay import EmptyBufferError
from tests.behaviour.helpers import PROPORTIONAL, assert_same, filled, numbered, transitions


def test_among_returns_what_get_would(target):
    buffer = filled(target.replay(4), transitions(range(6), reward=range(6)))
    batch = buffer.sample(32, among=[0, 2, 5], n_step=3, gamma=0.5)
    expected = buffer.get(batch.ids, n_step=3, gamma=0.5)
    assert set(batch.ids.tolist()) == {0, 2, 5}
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
