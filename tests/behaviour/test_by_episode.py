"""Drawing an episode first, and then one of its rows or windows."""

import numpy as np
import pytest
import torch

from gpureplay import EmptyBufferError, Feed, Hindsight, Keys, Mix
from tests.behaviour.helpers import PROPORTIONAL, assert_nothing_to_draw, assert_same, filled, numbered, transitions


def episodes(*lengths):
    """Steps that hold their ids, in episodes that all end."""
    steps = transitions(range(sum(lengths)))
    steps["terminated"][np.cumsum(lengths) - 1] = True
    return steps


def drawn(buffer, size=200, **options):
    return set(buffer.sample(size, by="episode", **options).ids.tolist())


def share_of_first_row(batch):
    return (batch.ids == 0).float().mean().item()


def test_one_row_counts_as_much_as_a_long_episode(target):
    batch = filled(target.replay(2000), episodes(1, 1500)).sample(400, by="episode")
    assert 0.4 < share_of_first_row(batch) < 0.6
    assert batch["obs"].tolist() == batch.ids.tolist()
    assert batch.weights.eq(1).all() and batch.mask.all()


def test_a_reset_that_only_the_observations_show_begins_an_episode(target):
    buffer = filled(target.replay(200), transitions([500, *range(99)]))
    assert 0.4 < share_of_first_row(buffer.sample(400, by="episode")) < 0.6


@pytest.mark.parametrize(
    ("boundary", "stride", "expected"),
    [
        ("inside", 1, {2, 3, 4}),
        ("inside", 2, {2, 4}),
        ("pad", 2, {0, 2, 4, 6, 7}),
        ("pad", None, {0, 2, 7}),
        ("cross", 1, {0, 1, 2, 3, 4, 5, 6, 7}),
        ("cross", 4, {0, 4}),
    ],
)
def test_only_drawable_windows_are_drawn(target, boundary, stride, expected):
    buffer = filled(target.sequences(16, 3, boundary=boundary, stride=stride), episodes(2, 5, 1))
    buffer.extend(transitions([8, 9]))
    assert drawn(buffer) == expected == set(buffer.ids().tolist())


def test_the_index_follows_writes_and_evictions(target):
    buffer = filled(target.sequences(6, 2, boundary="inside", stride=2), episodes(2, 4))
    saved = buffer.state_dict()
    assert drawn(buffer) == {0, 2, 4}
    buffer.extend(transitions([6]))
    assert drawn(buffer) == {2, 4}
    buffer.extend(transitions([7, 8]))
    assert drawn(buffer) == {4, 6}
    buffer.extend(transitions([9]))
    assert drawn(buffer) == {4, 6, 8}
    buffer.keep_newest(3)
    assert drawn(buffer) == {8}
    buffer.clear()
    assert_nothing_to_draw(target, buffer, has_drawn=False, by="episode")
    buffer.load_state_dict(saved)
    assert drawn(buffer) == {0, 2, 4}


def test_a_padded_window_is_drawn_once_a_call_has_ended_its_episode(target):
    buffer = filled(target.sequences(8, 4, boundary="pad"), numbered(2))
    with pytest.raises(EmptyBufferError, match="no window of 4 steps"):
        drawn(buffer)
    buffer.end_episodes()
    assert drawn(buffer) == {0, 1}


def test_the_index_survives_a_break_that_is_taken_back(target):
    """`extend_episodes` does that between the blocks of one episode, and another thread may draw in between."""
    buffer = filled(target.sequences(8, 4, boundary="pad"), episodes(1))
    buffer.extend(transitions([1, 2]))
    cursors = buffer._store.ring.cursors.clone()
    buffer.end_episodes()
    assert drawn(buffer) == {0, 1, 2}
    buffer._store.ring.cursors.copy_(cursors)
    buffer.extend(transitions([3]))
    assert drawn(buffer) == {0}


@pytest.mark.parametrize("envs", [3, 40, pytest.param(4200, marks=pytest.mark.slow)])
def test_every_backend_draws_the_same_rows_from_many_envs(target, envs):
    def batches(**where):
        rng, buffer = np.random.default_rng(0), target.replay(5 * envs, num_envs=envs, seed=2**40 + 7, **where)
        for steps in (3, 1, 4, 20 if envs < 99 else 1):
            ended, mask = rng.random((2, steps, envs)) < rng.random((2, 1, envs))
            buffer.extend(numbered(steps, envs) | {"terminated": ended}, mask=mask)
            yield buffer.sample(300, by="episode").ids.tolist()

    assert [*batches()] == [*batches(backend="cpu", device="cpu")]


def test_priorities_are_ignored_even_if_all_are_zero(target):
    buffer = filled(target.sequences(8, 2, boundary="inside", priority=PROPORTIONAL), episodes(2, 3), priorities=0.0)
    batch = buffer.sample(64, by="episode", uniform=True)
    assert set(batch.ids.tolist()) == {0, 2, 3}
    assert batch.weights.eq(1).all()


def test_it_goes_with_the_other_options_of_a_read(target):
    buffer, options = filled(target.replay(16), episodes(1, 4, 2)), {"n_step": 3, "gamma": 0.5, "fields": ["reward"]}
    batch = buffer.sample((2, 8), by="episode", **options)
    before = batch.ids.clone()
    assert buffer.sample((2, 8), by="episode", out=batch, **options) is batch
    assert not torch.equal(batch.ids, before)
    expected = buffer.get(batch.ids, **options)
    assert_same(batch, expected)
    assert_same(batch.discounts, expected.discounts)


def test_hindsight_relabels_the_same_rows(target):
    steps = episodes(1, 4, 2)
    steps |= {name: {"achieved_goal": steps[name], "desired_goal": np.zeros(7, "f4")} for name in ("obs", "next_obs")}
    buffer, twin = (filled(target.replay(16), steps) for _ in range(2))
    batch = buffer.sample(32, by="episode", hindsight=Hindsight(torch.eq, share=1, strategy="final"))
    assert_same(batch.ids, twin.sample(32, by="episode").ids)
    assert_same(batch.goal_ids, buffer.episode_bounds(batch.ids)[1])


@pytest.mark.parametrize("way", ["batches", "mix", "feed"])
def test_wrappers_pass_it_on(target, way):
    buffer, twin = (filled(target.replay(64), episodes(1, 40)) for _ in range(2))
    if way == "batches":
        with buffer.batches(32, by="episode") as batches:
            batch = next(batches)
    elif way == "mix":
        batch = Mix([buffer], [1]).sample(32, by="episode")
    else:
        with Feed(buffer) as feed:
            batch = feed.sample(32, by="episode", timeout=60)
    assert_same(batch.ids, twin.sample(32, by="episode").ids)


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "row", "uniform": True}, 'by must be "episode" or None'),
        ({"by": True, "uniform": True}, 'by must be "episode" or None'),
        ({"by": "episode"}, "uniform=True"),
        ({"by": "episode", "uniform": True, "among": [0]}, "drop among"),
        ({"by": "episode", "uniform": True, "among": []}, "drop among"),
        ({"by": "episode", "uniform": True, "replace": False}, "drop replace"),
    ],
)
def test_what_is_refused_draws_nothing(target, windows, options, message):
    def make():
        if windows:
            return filled(target.sequences(64, 2, boundary="pad", priority=PROPORTIONAL), episodes(1, 40))
        return filled(target.replay(64, priority=PROPORTIONAL), episodes(1, 40))

    buffer, twin = make(), make()
    for call in (buffer.sample, buffer.batches):
        with pytest.raises(ValueError, match=message):
            call(8, **options)
    assert_same(buffer.sample(8).ids, twin.sample(8).ids)


def test_it_depends_on_episodes_even_for_windows_that_cross_flags(target):
    steps = numbered(4) | {"done": np.array([1, 0, 0, 0], bool)}
    for buffer in (target.replay(8), target.sequences(8, 2, boundary="cross")):
        with pytest.raises(ValueError, match="done"):
            drawn(filled(buffer, steps))
    assert drawn(filled(target.replay(8, keys=Keys(terminated="done", truncated=None)), steps)) == {0, 1, 2, 3}
    with pytest.raises(ValueError, match="no stream"):
        drawn(filled(target.replay(8), transitions([0, 10, 20, 30])))
