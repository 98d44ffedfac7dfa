"""Stacks that are written to `Frames(stacked=False)` never come back stacked twice."""

import numpy as np
import pytest

from gpureplay import Frames, Keys
from tests.behaviour.helpers import assert_same, filled, not_interpreted

pytestmark = not_interpreted

SINGLE, REFUSAL = Frames(3, stacked=False), r"stack of frames already.*stacked=True"
FRAMES = np.random.default_rng(0).integers(256, size=(12, 3, 2), dtype=np.uint8)
STACKS = np.stack([FRAMES[t : t + 3, 0] for t in range(10)])


def test_a_first_write_is_refused_on_any_device(target):
    buffer = target.replay(9, frames=SINGLE)
    for held in (np.array, target.tensor):
        with pytest.raises(ValueError, match=REFUSAL):
            buffer.add({"obs": held(STACKS[0]), "next_obs": held(STACKS[1])})
    assert buffer.nbytes == 0
    buffer.add({"obs": STACKS[:1], "next_obs": STACKS[1:2]})  # The remedy for a frame that only looks like a stack.
    assert buffer.get([0])["obs"].shape == (1, 3, 1, 3, 2)


@pytest.mark.parametrize("kind", ["replay", "windows"])
def test_the_read_is_refused_if_the_first_write_showed_nothing(target, kind):
    options = {"num_envs": 2, "frames": SINGLE, "keys": Keys(next_obs=None)}
    buffer = target.replay(8, **options) if kind == "replay" else target.sequences(8, 2, boundary="inside", **options)
    for stack in STACKS:
        buffer.add({"obs": np.stack([stack, ~stack])})
    for _ in range(2):
        with pytest.raises(ValueError, match=REFUSAL):
            buffer.sample(1)


def test_frames_with_as_many_channels_as_the_stack_are_stacked(target):
    buffer = filled(target.replay(20, frames=SINGLE), {"obs": FRAMES[:-1], "next_obs": FRAMES[1:]})
    assert_same(buffer.get([5])["obs"], FRAMES[None, 3:6])


PIXELS = np.random.default_rng(1).integers(256, size=(40, 3, 10, 10), dtype=np.uint8)
OTHER_STACKS = {
    "channels joined": lambda t: np.concatenate(PIXELS[t : t + 3]),
    "four frames": lambda t: PIXELS[t : t + 4, 0],
    "five frames": lambda t: PIXELS[t : t + 5, 0],
    "four vectors": lambda t: PIXELS[t : t + 4, 0, 0],
    "last axis": lambda t: np.stack(PIXELS[t : t + 4, 0], -1),
    "channels joined last": lambda t: np.concatenate(PIXELS[t : t + 3].transpose(0, 2, 3, 1), -1),
}


@pytest.mark.parametrize("obs", OTHER_STACKS.values(), ids=OTHER_STACKS)
def test_stacks_of_any_usual_shape_are_refused(target, obs):
    with pytest.raises(ValueError, match=REFUSAL):
        target.replay(9, frames=SINGLE).add({"obs": obs(0), "next_obs": obs(1)})
    late = target.replay(9, frames=SINGLE, keys=Keys(next_obs=None))
    for t in range(6):
        late.add({"obs": obs(t)})
    with pytest.raises(ValueError, match=REFUSAL):
        late.get([0])


LOOKALIKES = {
    "one-hot": lambda t: np.eye(4, dtype=np.float32)[-t % 4],
    "one-hot in twos": lambda t: np.eye(8)[-2 * t % 8],
    "a sprite": lambda t: np.roll(np.pad(PIXELS[0, 0, :1, :2], ((0, 3), (2, 2)), constant_values=9), -t, 0),
    "scrolling": lambda t: PIXELS[t : t + 12, 0, 0],
    "an egocentric view": lambda t: PIXELS[t : t + 7, :, 0, :7].transpose(0, 2, 1),
    "a counter": lambda t: t + np.arange(3),
    "a longer counter": lambda t: t + np.arange(8),
}


@pytest.mark.parametrize("obs", LOOKALIKES.values(), ids=LOOKALIKES)
def test_single_frames_that_slide_are_taken(target, obs):
    for start in range(4):
        buffer = target.replay(12, frames=Frames(4, stacked=False))
        for t in range(start, start + 12):
            buffer.add({"obs": obs(t), "next_obs": obs(t + 1)})
        assert_same(buffer.get([3])["obs"][0], np.stack([obs(start + t) for t in range(4)]))
