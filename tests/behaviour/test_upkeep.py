"""`ids(newest=)`, `added`, `keep_newest`, `reset_max_priority`, `reseed`, and write-back to part of a window."""

import copy

import numpy as np
import pytest

from gpureplay import Field, Frames
from tests.behaviour.helpers import PROPORTIONAL, assert_same, everything, filled, numbered, transitions


def uneven(target, **options):
    """Env 0 has added 6 rows and keeps 4, and env 1 has added 2."""
    return filled(target.replay(8, num_envs=2, **options), numbered(6, 2), mask=np.arange(6)[:, None] < [6, 2])


def test_the_newest_ids_and_the_count_of_all(target):
    buffer = uneven(target)
    assert [buffer.ids(newest=k).tolist() for k in (0, 1, 3, 99)] == [
        [],
        [3, 10],
        [1, 3, 6, 8, 10],
        [1, 3, 4, 6, 8, 10],
    ]
    buffer.clear()
    assert (buffer.added, copy.deepcopy(buffer).added, target.replay(2).added) == (8, 8, 0)
    assert filled(target.sequences(8, 3, boundary="inside"), numbered(6)).ids(newest=4).tolist() == [2, 3]


def test_added_cannot_be_set(target):
    with pytest.raises(AttributeError):
        uneven(target).added = 0


@pytest.mark.parametrize("priority", [None, PROPORTIONAL], ids=["uniform", "prioritized"])
def test_keep_newest_drops_the_rest_for_good(target, priority):
    buffer = uneven(target, priority=priority)
    buffer.keep_newest(3)
    buffer.keep_newest(4)
    for each in (buffer, copy.deepcopy(buffer)):
        assert each.ids().tolist() == sorted(set(each.sample(40).ids.tolist())) == [1, 3, 6, 8, 10]
    buffer.keep_newest(0)
    assert len(buffer) == 0


def test_rows_that_were_dropped_on_purpose_are_no_shortage_of_frames(target):
    buffer = filled(target.replay(20, frames=Frames(2, stacked=False)), transitions(range(20)))
    buffer.keep_newest(2)
    buffer = filled(copy.deepcopy(buffer), transitions([20]))  # a warning would be an error here
    assert everything(buffer)["obs"].tolist() == [[17, 18], [18, 19], [19, 20]]


def test_keep_newest_drops_thousands_of_masses(target):
    count = 1500 if target.is_slow else 100_000
    buffer = filled(target.replay(count, priority=PROPORTIONAL), numbered(count + 7))
    buffer.keep_newest(3)
    assert sorted(buffer.sample(3).ids.tolist()) == [count + 4, count + 5, count + 6]


def test_reset_max_priority_forgets_rows_that_have_left_or_changed(target):
    buffer = filled(target.replay(4, priority=PROPORTIONAL), numbered(6), priorities=[90, 80, 70, 60, -5, 2])
    buffer.keep_newest(3)
    for ids, priorities, expected in (([3], [4.0], 5), ([4, 5, 6, 3], [0.5] * 4, 1)):
        buffer.update_priorities(ids, priorities)
        buffer.reset_max_priority()
        assert buffer.priorities(buffer.add({"x": 0}, return_ids=True)).tolist() == [expected]


def test_reseed_draws_as_a_new_buffer_would(target):
    buffer, unwritten = filled(target.replay(50), numbered(50)), target.replay(50)
    buffer.sample(3)
    for seed in (-7, 0, 0):
        buffer.reseed(seed)
        assert_same(copy.deepcopy(buffer).sample(9), filled(target.replay(50, seed=seed), numbered(50)).sample(9))
        assert_same(buffer.sample(9), filled(target.replay(50, seed=seed), numbered(50)).sample(9))
    unwritten.reseed(3)
    assert_same(filled(unwritten, numbered(50)).sample(9), filled(target.replay(50, seed=3), numbered(50)).sample(9))


def test_update_takes_some_steps_of_each_window(target):
    buffer = target.sequences(8, 4, boundary="pad", stride=4, fields={"h": Field(batch_dim=1)})
    buffer.extend({"x": np.zeros(6, int), "h": np.zeros((2, 6, 1)), "terminated": np.arange(6) == 5})
    buffer.update([0, 4], {"x": [[1, 2], [3, 4]]}, start=1)  # the last is padding
    buffer.update([[0]], {"x": [[[9]]]})
    buffer.update(np.array([[0, 4]]), {"h": np.ones((2, 1, 2, 1, 1))}, start=3)
    buffer.update([4], {"x": np.zeros((1, 0), int)}, start=2)
    batch = everything(buffer)
    assert batch["x"].tolist() == [[9, 1, 2, 0], [0, 3, 0, 0]]
    assert batch["h"][..., 0].tolist() == [[[0, 0, 0, 1], [0, 0, 0, 0]]] * 2
    buffer.update([0], {"x": 5}, start=2)
    assert everything(buffer)["x"][0].tolist() == [9, 1, 5, 5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.ids(newest=-1), "newest"),
        (lambda b: b.keep_newest(-1), "k must"),
        (lambda b: b.keep_newest(0.5), "k must"),
        (lambda b: b.reset_max_priority(), "priority=Prioritized"),
        (lambda b: b.reseed(None), "seed"),
        (lambda b: b.update([0], {"x": [[1, 1, 1]]}, start=1), "has 3 steps a window, but .* only 2 from start=1"),
        (lambda b: b.update([0], {"x": [[1]]}, start=3), "start must be at most 2"),
        (lambda b: b.update([0], {"x": [[1]]}, start=-1), "start must be at least 0"),
        (lambda b: b.update([0], {"x": [[1]], "y": [[1, 1]]}), r"'y' must have shape \(1, 1\)"),
        (lambda b: b.update([0, 1], {"x": [[1, 1]]}), "'x' must have shape"),
    ],
)
def test_misuse_names_its_cause_and_changes_nothing(target, call, message):
    buffer, twin = (filled(target.sequences(8, 3, boundary="inside"), numbered(6) | {"y": 0}) for _ in range(2))
    with pytest.raises((ValueError, TypeError), match=message):
        call(buffer)
    assert_same((everything(buffer), buffer.sample(4)), (everything(twin), twin.sample(4)))
