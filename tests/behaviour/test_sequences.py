"""Windows of a SequenceBuffer, worked out by hand."""

import numpy as np
import pytest

from gpureplay import Frames
from tests.behaviour.helpers import (
    PROPORTIONAL,
    assert_nothing_to_draw,
    assert_same,
    everything,
    filled,
    numbered,
    transitions,
)


def three_episodes():
    """Rows 0-5 terminate, rows 6-7 are truncated, and rows 8-11 go on. Each obs is its id plus one."""
    t = np.arange(12)
    return transitions(t + 1, terminated=t == 5, truncated=t == 7)


@pytest.mark.parametrize(
    ("boundary", "stride", "windows"),
    [
        ("inside", 1, [[1, 2, 3], [2, 3, 4], [3, 4, 5], [4, 5, 6], [9, 10, 11], [10, 11, 12]]),
        ("inside", 2, [[1, 2, 3], [3, 4, 5], [9, 10, 11]]),
        ("pad", 2, [[1, 2, 3], [3, 4, 5], [5, 6, 0], [7, 8, 0], [9, 10, 11]]),
        ("pad", None, [[1, 2, 3], [7, 8, 0], [9, 10, 11]]),
        ("cross", 5, [[1, 2, 3], [6, 7, 8]]),
    ],
)
def test_the_boundary_and_the_stride_decide_the_windows(target, boundary, stride, windows):
    buffer = filled(target.sequences(16, 3, boundary=boundary, stride=stride), three_episodes())
    batch, windows = everything(buffer), np.float32(windows)
    assert len(buffer) == 12
    assert batch.ids.tolist() == (windows[:, 0] - 1).tolist()
    assert_same(batch["obs"], windows)
    assert_same(batch.mask, windows > 0)
    assert_same(batch.lengths, (windows > 0).sum(1))
    assert_same(batch.first, np.isin(windows, [1, 7, 9]))


def test_time_major_swaps_the_first_two_axes(target):
    buffer = filled(target.sequences(16, 3, boundary="pad", stride=2), three_episodes())
    by_window, by_time = everything(buffer), everything(buffer, time_major=True)
    assert_same(by_time, {name: leaf.T for name, leaf in by_window.items()})
    assert_same((by_time.mask, by_time.first), (by_window.mask.T, by_window.first.T))
    assert_same((by_time.ids, by_time.lengths), (by_window.ids, by_window.lengths))


def test_a_window_is_drawable_from_its_last_step_until_its_first_leaves(target):
    buffer = filled(target.sequences(4, 3, boundary="inside", stride=3), numbered(2))
    assert_nothing_to_draw(target, buffer, has_drawn=False)
    for t, drawable in [(2, [0]), (3, [0]), (4, []), (5, [3])]:
        buffer.add({"x": t})
        assert buffer.ids().tolist() == drawable
    assert buffer.sample(2)["x"].tolist() == [[3, 4, 5]] * 2


def test_end_episodes_releases_padded_windows_at_once(target):
    buffer = filled(target.sequences(16, 4, num_envs=2, boundary="pad"), numbered(2, 2))
    assert buffer.ids().tolist() == []
    buffer.end_episodes([False, True])
    assert everything(buffer)["x"].tolist() == [[1, 3, 0, 0], [3, 0, 0, 0]]


def test_a_padded_window_may_be_longer_than_the_ring(target):
    buffer = target.sequences(2, 5, boundary="pad")
    buffer.extend(transitions([1, 2, 3], terminated=[0, 0, 1]))
    assert everything(buffer)["obs"].tolist() == [[2, 3, 0, 0, 0], [3, 0, 0, 0, 0]]


def test_crossing_windows_never_join_two_rollouts(target):
    buffer = target.sequences(8, 3, boundary="cross", stride=2)
    for start in (10, 20):
        buffer.extend(transitions(start + np.arange(5), terminated=[0, 0, 1, 0, 0]))
        buffer.end_episodes()
    batch = everything(buffer, time_major=True)
    assert batch["obs"].T.tolist() == [[12, 13, 14], [20, 21, 22], [22, 23, 24]]
    assert batch.first.T.tolist() == [[False, True, False], [True, False, False], [False, True, False]]


def test_an_obs_that_jumps_breaks_crossing_windows(target):
    buffer = target.sequences(8, 2, boundary="cross", frames=Frames(1))
    buffer.extend(transitions([10, 11, 20, 30], terminated=[0, 0, 1, 0]))
    assert everything(buffer)["obs"].tolist() == [[10, 11], [20, 30]]


def test_without_next_obs_a_stack_that_jumps_breaks_nothing(target):
    obs = np.int32([[0, 1], [1, 2], [7, 8], [8, 9]])
    buffer = filled(target.sequences(4, 4, boundary="inside", frames=Frames(2)), {"obs": obs})
    assert_same(everything(buffer), {"obs": obs[None]})


def test_a_row_that_starts_no_window_is_not_live(target):
    buffer = target.sequences(8, 2, boundary="inside", stride=2, priority=PROPORTIONAL)
    buffer.extend(numbered(5))
    buffer.update([1, 4], {"x": np.full((2, 2), -1)})
    buffer.update_priorities([1, 4], [9, 9])
    assert buffer.priorities([0, 1, 4]).tolist() == [1, 0, 0]

    batch = buffer.get([0, 1, 2, 4])
    assert batch["x"].tolist() == [[0, 1], [0, 0], [2, 3], [0, 0]]
    assert batch.lengths.tolist() == [2, 0, 2, 0]
    assert batch.weights.tolist() == [1, 0, 1, 0]


def test_a_priority_given_in_add_waits_for_its_window(target):
    buffer = target.sequences(8, 3, boundary="inside", priority=PROPORTIONAL)
    buffer.extend(numbered(3), priorities=[1, 3, 100])
    assert buffer.sample(4).ids.tolist() == [0] * 4
    buffer.add({"x": 3}, priorities=100)
    assert sorted(buffer.sample(4).ids.tolist()) == [0, 1, 1, 1]


def test_update_skips_padding_and_the_last_window_wins_an_overlap(target):
    buffer = filled(target.sequences(16, 3, boundary="pad"), three_episodes())
    buffer.update([4, 3, 2], {"obs": np.float32([[-1] * 3, [-2] * 3, [-3] * 3])})
    assert buffer.get([0, 3, 6])["obs"].tolist() == [[1, 2, -3], [-3, -3, -2], [7, 8, 0]]


def test_overlapping_windows_are_stored_once(target):
    buffer = target.sequences(1000, 50, boundary="cross")
    buffer.add({"obs": np.zeros(1031, np.uint8)})
    assert 1_031_000 <= buffer.nbytes < 1_150_000
