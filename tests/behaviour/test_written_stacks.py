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
