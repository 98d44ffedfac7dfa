"""Writing back into live rows."""

import numpy as np
import pytest

from gpureplay import Frames
from tests.behaviour.helpers import assert_same, everything, filled, numbered, transitions


def test_update_changes_only_the_given_fields_of_the_given_rows(target):
    buffer = filled(target.replay(4), transitions([0, 1, 2]))
    buffer.update([2, 0], {"reward": [7, 5]})
    assert_same(everything(buffer), transitions([0, 1, 2], reward=[5, 1, 7]))
    assert buffer.get([1], n_step=2, gamma=0.5)["reward"].tolist() == [4.5]


def test_update_reaches_one_branch_of_a_nested_field(target):
    buffer = filled(target.replay(4), {"state": {"a": [1, 2], "b": [3, 4]}})
    buffer.update([1], {"state": {"b": [9]}})
    assert_same(everything(buffer), {"state": {"a": [1, 2], "b": [3, 9]}})


def test_update_skips_ids_that_are_not_live(target):
    buffer = filled(target.replay(3), numbered(4))
    buffer.update([0, 4, -1, 2**32 + 2], {"x": [9] * 4})
    buffer.update([], numbered(0))
    assert everything(buffer)["x"].tolist() == [1, 2, 3]


def test_the_last_duplicate_wins_a_whole_row(target):
    buffer = filled(target.replay(3), {"obs": np.zeros((3, 1031), np.uint8)})
    values = np.repeat(np.arange(40, dtype=np.uint8)[:, None], 1031, axis=1)
    buffer.update(np.arange(40) % 2, {"obs": values})
    assert_same(everything(buffer)["obs"], values[[38, 39, 0]])


def test_an_earlier_update_does_not_outrank_a_later_one(target):
    buffer = filled(target.replay(3), numbered(3))
    buffer.update([0, 0, 0, 1], {"x": [5, 6, 7, 8]})
    buffer.update([1, 0], {"x": [-1, -2]})
    assert everything(buffer)["x"].tolist() == [-2, -1, 2]


def test_flags_and_frames_cannot_be_updated(target):
    steps = transitions([0, 1])
    buffer = filled(target.replay(4, frames=Frames(1)), steps)
    for name in ("terminated", "truncated", "obs", "next_obs"):
        with pytest.raises(ValueError, match=name):
            buffer.update([1, 0], {"reward": [9, 9], name: steps[name]})
    assert_same(everything(buffer), steps)


def test_leaves_outside_frames_can_be_updated(target):
    obs = {"pixels": np.uint8([[1, 2]]), "speed": np.float32([3])}
    buffer = filled(target.replay(4, frames=Frames(2, leaves=["pixels"])), {"obs": obs, "next_obs": obs})
    buffer.update([0], {"obs": {"speed": [8.0]}})
    assert_same(everything(buffer), {"obs": obs | {"speed": np.float32([8])}, "next_obs": obs})
