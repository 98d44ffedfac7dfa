"""Hindsight is what solves bit flipping."""

import pytest

from examples import bit_flip_her

pytestmark = pytest.mark.slow


def test_the_agent_learns_with_hindsight_and_not_without():
    solved, plain = (bit_flip_her.train(20, 1200, seed=0, with_hindsight=relabels) for relabels in (True, False))
    assert solved >= bit_flip_her.GOAL and plain < 0.05
