"""`episode_bounds` and `goal_ids`. The random histories check them across wraps, masks and breaks."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch

from gpureplay import ReplayBuffer, SequenceBuffer
from tests.behaviour.frequencies import assert_frequencies
from tests.behaviour.helpers import assert_same, filled, numbered

FIXTURES = Path(__file__).parents[1] / "fixtures"


def episodes(target, capacity=12):
    """Rows 0 to 2 terminate, 3 to 7 are truncated, and 8 and 9 go on."""
    t = np.arange(10)
    return filled(target.replay(capacity), numbered(10) | {"terminated": t == 2, "truncated": t == 7})


def bounds(buffer, ids):
    return [*zip(*(part.tolist() for part in buffer.episode_bounds(ids)), strict=True)]


def test_bounds_are_of_the_live_rows(target):
    buffer = episodes(target, capacity=9)
    nothing = (-1, -1, False)
    assert bounds(buffer, [0, 1, 3, 7, 8, 10, -1, 2**63 - 1]) == [
        nothing,
        (1, 2, True),
        *[(3, 7, True)] * 2,
        (8, 9, False),
        *[nothing] * 3,
    ]
    buffer.end_episodes()
    assert bounds(buffer, [9]) == [(8, 9, True)]
    buffer.clear()
    assert bounds(buffer, [9]) == bounds(target.replay(2), [0]) == [nothing]
    assert buffer.goal_ids([9]).tolist() == target.replay(2).goal_ids([0]).tolist() == [-1]


def test_results_are_shaped_like_the_ids(target):
    buffer, ids = episodes(target), target.tensor([[0, 4, 9], [5, 11, 2]])
    first, last, ended = buffer.episode_bounds(ids)
    assert_same((first, ended), (np.array([[0, 3, 8], [3, -1, 0]]), np.array([[1, 1, 0], [1, 0, 1]], bool)))
    assert_same(buffer.goal_ids(ids, "final"), last)
    assert buffer.goal_ids([]).shape == (0,) and buffer.goal_ids(ids.view(6, 1)).shape == (6, 1)


def test_episodes_of_every_length_round_a_ring(target):
    lengths = [1, 2, 3, 4, 5, 6, 21, 22] if target.is_slow else [*range(1, 90), 341, 342, 1365, 5000]
    ends = np.cumsum(lengths) - 1
    buffer = target.replay(int(ends[-1]) - 3)
    for part in np.array_split(np.arange(ends[-1] + 1), 3):  # the index catches up each time
        buffer.extend({"terminated": np.isin(part, ends)})
        buffer.episode_bounds([0])
    first, last, _ = buffer.episode_bounds(buffer.ids())
    assert last.tolist() == np.repeat(ends, lengths)[4:].tolist()
    assert first.tolist() == np.repeat(ends - lengths + 1, lengths)[4:].clip(4).tolist()


def test_windows_have_episodes_too_even_across_them(target):
    buffer = filled(target.sequences(8, 4, boundary="cross"), {"terminated": np.arange(6) == 1})
    assert bounds(buffer, [0, 2, 5]) == [(0, 1, True), (2, 5, False), (2, 5, False)]  # 5 starts no window


@pytest.mark.parametrize(
    ("strategy", "gamma", "chances"),
    [
        ("future", None, [4, 5, 6, 7]),
        ("final", None, [7]),
        ("episode", None, [3, 4, 5, 6, 7]),
        ("geometric", 0.6, {4: 0.4, 5: 0.24, 6: 0.144, 7: 0.216}),
        ("geometric", "on the device", {4: 0.5, 5: 0.25, 6: 0.125, 7: 0.125}),
        ("geometric", 0, [4]),
        ("geometric", 1, [7]),
    ],
    ids=str,
)
def test_each_strategy_has_its_distribution(target, strategy, gamma, chances):
    buffer, ids = episodes(target), [4] * target.scaled(20_000, at_least=250)
    gamma = target.tensor(0.5) if isinstance(gamma, str) else gamma
    goals = buffer.goal_ids(ids, strategy, gamma=gamma)
    assert_frequencies(goals.tolist(), chances)
    assert torch.equal(buffer.goal_ids(ids, strategy, gamma=gamma), goals) == (len(chances) == 1)


def test_one_seed_gives_the_same_goals_on_every_backend(target):
    assert episodes(target).goal_ids([3] * 8).tolist() == [5, 6, 3, 5, 7, 7, 4, 6]


def test_the_index_is_small_and_only_for_those_who_ask(target):
    buffer = filled(target.replay(1000, num_envs=10), numbered(5, 10))
    before = buffer.nbytes
    buffer.goal_ids([0])
    assert before < buffer.nbytes <= before + 8 * 1000


def test_the_index_follows_a_state_that_is_loaded(target):
    buffer, other = (
        episodes(target),
        filled(target.replay(12), numbered(10) | {"terminated": np.arange(10) == 5, "truncated": False}),
    )
    buffer.episode_bounds([0])
    buffer.load_state_dict(other.state_dict())
    assert bounds(buffer, [2, 7]) == bounds(copy.deepcopy(buffer), [2, 7]) == [(0, 5, True), (6, 9, False)]


def test_released_checkpoints_have_their_episodes(target):
    place = {"device": target.device, "backend": target.backend}
    replay = ReplayBuffer.load(FIXTURES / "replay-format-1.safetensors", **place)
    assert bounds(replay, [6, 10, 7]) == [(6, 8, True), (10, 12, False), (5, 11, False)]
    windows = SequenceBuffer.load(FIXTURES / "sequence-format-1.safetensors", **place)
    assert bounds(windows, [3, 8]) == [(2, 5, True), (6, 8, False)]


@pytest.mark.parametrize(
    ("strategy", "gamma", "message"),
    [
        ("nearest", None, "must be one of"),
        ("geometric", None, "needs gamma"),
        ("future", 0.9, "gamma goes with"),
        ("geometric", 2, "gamma must"),
    ],
)
def test_bad_strategies_are_refused_and_draw_nothing(target, strategy, gamma, message):
    buffer = episodes(target)
    with pytest.raises(ValueError, match=message):
        buffer.goal_ids([0], strategy, gamma=gamma)
    assert_same(buffer.sample(4), episodes(target).sample(4))


def test_a_column_of_ids_keeps_its_shape(target):
    buffer = target.replay(4)
    buffer.extend({"terminated": [False, True, False, True]})
    ids = buffer.ids().view(4, 1)
    assert (buffer.goal_ids(ids, "final") - ids).tolist() == [[1], [0], [1], [0]]
    assert [each.shape for each in buffer.episode_bounds(ids)] == [(4, 1)] * 3
