"""Frames are stored once, and what comes out is what went in."""

import numpy as np
import pytest

from gpureplay import Frames
from tests.behaviour.helpers import assert_same, everything, filled, not_interpreted, transitions, warns_once

short_of_frames = pytest.mark.filterwarnings("ignore:.*spare:RuntimeWarning")


def episodes(lengths, stack):
    """Terminated episodes as a frame-stacking env shows them. No frame is used twice."""
    obs, next_obs, terminated = [], [], []
    for episode, length in enumerate(lengths):
        frames = [100 * episode] * stack + [100 * episode + t + 1 for t in range(length)]
        obs += [frames[t : t + stack] for t in range(length)]
        next_obs += [frames[t + 1 : t + 1 + stack] for t in range(length)]
        terminated += [False] * (length - 1) + [True]
    return {"obs": np.int32(obs), "next_obs": np.int32(next_obs), "terminated": np.array(terminated)}


def newest(steps, count):
    return {name: values[-count:] for name, values in steps.items()}


def test_a_truncated_row_keeps_its_own_next_obs(target):
    buffer = filled(target.replay(8, frames=Frames(1)), transitions([10, 20], truncated=[1, 0]))
    batch = everything(buffer, gamma=0.5)
    assert batch["next_obs"].tolist() == [11, 21]
    assert batch.discounts.tolist() == [0.5, 0.5]


@short_of_frames
def test_one_step_episodes_survive_three_laps_of_the_ring(target):
    buffer = target.replay(4, frames=Frames(1, spare=0.03))
    for t in range(12):
        buffer.add(transitions(10 * t, truncated=True))
        kept = list(range(t + 1))[-3:]  # room for 7 frames, at 2 a row
        batch = everything(buffer, n_step=2, gamma=0.5)
        assert_same(batch, transitions(10 * np.array(kept), truncated=True))
        assert batch.discounts.tolist() == [0.5] * len(kept)


def test_an_obs_that_jumps_without_a_flag_ends_the_episode(target):
    buffer = filled(target.replay(8, frames=Frames(1)), transitions([10, 11, 20, 21]))
    batch = everything(buffer, n_step=3, gamma=0.5)
    assert batch["next_obs"].tolist() == [12, 12, 22, 22]
    assert batch["reward"].tolist() == [1.5, 1, 1.5, 1]
    assert batch.discounts.tolist() == [0.25, 0.5, 0.25, 0.5]
    assert not batch["truncated"].any()


def test_continuity_is_judged_by_bits_not_by_value(target):
    nan, other_nan = np.uint32([0x7FC00001, 0xFFC12345]).view(np.float32)
    steps = transitions(np.float32([1, nan, -0.0, other_nan, 2]), np.float32([nan, 0.0, nan, 2, 3]))
    buffer = filled(target.replay(8, frames=Frames(1)), steps)
    assert everything(buffer, n_step=4, gamma=0.5).steps.tolist() == [2, 1, 1, 2, 1]
    assert_same(everything(buffer), steps)


def test_one_episode_comes_back_as_the_actor_saw_it(target):
    steps = episodes([8], stack=4)
    buffer = filled(target.replay(8, frames=Frames(4)), steps)
    assert len(buffer) == 8
    assert_same(everything(buffer), steps)


def test_a_stack_that_did_not_move_on_by_one_is_kept_whole_in_the_same_episode(target):
    stacks = np.int32([[0, 1, 2, 3], [1, 2, 3, 4], [9, 8, 7, 6], [8, 7, 6, 5]])
    steps = {"obs": stacks[:-1], "next_obs": stacks[1:], "terminated": np.zeros(3, bool), "reward": 1.0}
    buffer = filled(target.replay(8, frames=Frames(4)), steps)
    assert_same(everything(buffer), steps | {"reward": np.ones(3, np.float32)})
    assert buffer.get([0], n_step=3, gamma=1).steps.tolist() == [3]


@pytest.mark.parametrize("position", [0, 2500, -1])
def test_one_changed_byte_of_a_large_stack_is_noticed(target, position):
    obs = np.zeros((2, 4, 11 if target.is_slow else 101, 99), np.uint8)
    next_obs = obs.copy()
    obs[1].reshape(-1)[position] = 1
    steps = {"obs": obs, "next_obs": next_obs}
    assert_same(everything(filled(target.replay(2, frames=Frames(4, spare=5)), steps)), steps)


def test_the_rows_of_one_buffer_can_fill_another(target):
    steps = episodes([3, 2], stack=2)
    source = filled(target.replay(8, frames=Frames(2)), steps)
    copy = filled(target.replay(8, frames=Frames(2)), everything(source))
    assert_same(everything(copy), steps)


@pytest.mark.parametrize(
    ("padding", "obs", "next_obs"),
    [
        ("repeat", [[1, 1, 1], [1, 1, 2], [7, 7, 7]], [[1, 1, 2], [1, 2, 3], [7, 7, 8]]),
        ("zero", [[0, 0, 1], [0, 1, 2], [0, 0, 7]], [[0, 1, 2], [1, 2, 3], [0, 7, 8]]),
    ],
)
def test_single_frames_come_out_stacked_and_padded(target, padding, obs, next_obs):
    buffer = target.replay(8, frames=Frames(3, stacked=False, padding=padding))
    batch = everything(filled(buffer, transitions([1, 2, 7], terminated=[0, 1, 0])))
    assert batch["obs"].tolist() == obs
    assert batch["next_obs"].tolist() == next_obs


def test_the_oldest_row_keeps_frames_from_rows_that_have_left(target):
    buffer = filled(target.replay(2, frames=Frames(3, stacked=False)), transitions(range(11)))
    assert everything(buffer)["obs"].tolist() == [[7, 8, 9], [8, 9, 10]]


@short_of_frames
@pytest.mark.parametrize(("spare", "kept"), [(0, 8), (0.5, 12), (2, 12)])
def test_rows_leave_early_only_when_frames_run_out(target, spare, kept):
    steps = episodes([4] * 6, stack=4)  # 8 frames an episode; room for 20, 26 or 44
    buffer = filled(target.replay(12, frames=Frames(4, spare=spare)), steps)
    assert_same(everything(buffer), newest(steps, kept))


@short_of_frames
def test_the_newest_row_is_live_in_the_smallest_buffer(target):
    stacks = np.arange(24, dtype=np.int32).reshape(2, 3, 4)  # nothing can be shared
    steps = {"obs": stacks[0], "next_obs": stacks[1], "terminated": np.ones(3, bool)}
    buffer = filled(target.replay(1, frames=Frames(4, spare=0)), steps)
    assert_same(everything(buffer), newest(steps, 1))


def test_losing_a_tenth_of_the_capacity_warns_once(target):
    buffer = target.replay(20, frames=Frames(4, spare=0.03))
    with pytest.warns(RuntimeWarning, match="spare") as caught:
        for _ in range(2):
            buffer.extend(episodes([1] * 21, stack=4))
            assert len(buffer) == 5
    assert len(caught) == 1


def test_losing_less_than_a_tenth_does_not_warn(target, recwarn):
    buffer = filled(target.replay(60, frames=Frames(4, spare=0)), episodes([25] * 3, stack=4))
    assert len(buffer) == 56  # 68 frames hold 25 + 25 + 6 rows
    assert not recwarn


def test_frames_take_a_fraction_of_the_memory(target):
    stack = np.zeros((4, 16, 16), np.uint8)
    buffer = target.replay(1000, frames=Frames(4))
    buffer.add({"obs": stack, "next_obs": stack})
    assert 1000 * stack[0].nbytes < buffer.nbytes < 1300 * stack[0].nbytes


def stacked_steps(frame, axis, count=8, newest_first=False, start=0):
    """Stacks of 4 random frames, joined on `axis`. The first `start` frames are alike, as after a reset."""
    frames = np.random.default_rng(0).integers(256, size=(count + 4, *frame), dtype=np.uint8)
    frames[:start] = frames[0]
    stacks = np.stack([np.concatenate(frames[t : t + 4][:: -1 if newest_first else 1], axis) for t in range(count + 1)])
    return {"obs": stacks[:-1], "next_obs": stacks[1:]}


@not_interpreted
@pytest.mark.parametrize("layout", [{"axis": 2}, {"axis": 0, "newest_first": True}], ids=["last axis", "newest first"])
def test_stacks_that_do_not_slide_on_the_leading_axis_come_back_whole(target, layout):
    steps, buffer = stacked_steps((8, 8, 1), count=32, **layout), target.replay(32, frames=Frames(4, spare=0.03))
    assert_same(everything(filled(target.replay(32, frames=Frames(4)), steps)), steps)
    with warns_once("oldest first on the leading axis"):
        buffer.extend(steps)
        kept = len(buffer)
    assert kept == 9
    assert_same(everything(buffer), {name: rows[-kept:] for name, rows in steps.items()})


def test_a_leading_axis_that_cannot_hold_the_stack_is_refused(target):
    with pytest.raises(ValueError, match=r"'obs' must stack 4 frames.*moveaxis"):
        target.replay(8, frames=Frames(4)).extend(stacked_steps((21, 16, 1), 2))


@not_interpreted
@pytest.mark.parametrize("frame", [(1, 4, 4), (3, 12, 12), (8, 32, 4), (8, 32), (17,)], ids=str)
def test_stacks_on_the_leading_axis_are_silent_whatever_their_shape(target, frame):
    assert len(filled(target.replay(8, frames=Frames(4)), stacked_steps(frame, 0, start=4))) == 8


def test_frames_need_obs_but_no_next_obs(target):
    step = {"obs": np.array([[1, 2]]), "obs_next": np.array([[2, 3]])}
    assert_same(everything(filled(target.replay(8, frames=Frames(2)), step)), step)
    with pytest.raises(ValueError, match=r"Keys\(obs="):
        target.replay(8, frames=Frames(2)).add({"state": [1, 2], "next_state": [2, 3]})


@not_interpreted
@pytest.mark.parametrize("frames", [None, Frames(1), Frames(4)], ids=["no frames", "shared frames", "stacks"])
def test_stacks_from_another_buffer_are_never_stacked_twice(target, frames):
    steps = episodes([6, 6], stack=4)
    source, buffer = filled(target.replay(12, frames=frames), steps), target.replay(12, frames=Frames(4, stacked=False))
    if frames == Frames(4):
        buffer.extend_episodes(source)
        return assert_same(everything(buffer), steps)
    with pytest.raises(ValueError, match="stacked=True"):
        buffer.extend_episodes(source)
    assert buffer.nbytes == 0


@pytest.mark.parametrize(("spare", "rows"), [(None, 300), (0.03, 282), (0.1, 300)])
def test_short_episodes_cost_rows_only_with_too_small_a_spare(target, spare, rows):
    t, buffer = np.arange(300), target.replay(300, frames=Frames(1, spare=spare))
    assert len(filled(buffer, transitions(t + t // 10, terminated=t % 10 == 9))) == rows
