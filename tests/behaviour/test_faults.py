"""Nothing to draw, and priorities that are not finite."""

import numpy as np
import pytest

from gpureplay import BufferFault, EmptyBufferError
from tests.behaviour.helpers import PROPORTIONAL, assert_nothing_to_draw, filled, numbered, records_a_fault


def test_sampling_before_the_first_write_raises(target):
    with pytest.raises(EmptyBufferError) as caught:
        target.replay(4).sample(1)
    assert isinstance(caught.value, RuntimeError)


def test_an_empty_buffer_recovers_once_it_has_a_row(target):
    buffer = filled(target.replay(4), numbered(1), mask=[False])
    assert_nothing_to_draw(target, buffer, has_drawn=False)
    buffer.add({"x": 7})
    assert buffer.sample(2)["x"].tolist() == [7, 7]
    buffer.check()


EMPTYINGS = {
    "clear": lambda buffer, blank: buffer.clear(),
    "keep_newest": lambda buffer, blank: buffer.keep_newest(0),
    "load_state_dict": lambda buffer, blank: buffer.load_state_dict(blank),
}


@pytest.mark.tour
@pytest.mark.parametrize("emptying", EMPTYINGS)
@pytest.mark.parametrize("priority", [None, PROPORTIONAL], ids=["uniform", "prioritized"])
def test_a_buffer_that_was_emptied_raises_until_it_has_a_row_again(target, priority, emptying):
    buffer = target.replay(4, priority=priority)
    blank = buffer.state_dict()
    filled(buffer, numbered(3)).sample(2)
    EMPTYINGS[emptying](buffer, blank)
    assert_nothing_to_draw(target, buffer, has_drawn=False)
    assert_nothing_to_draw(target, filled(buffer, numbered(1), mask=[False]), has_drawn=False)
    assert filled(buffer, numbered(1, start=7)).sample(2)["x"].tolist() == [7, 7]
    buffer.check()


def test_keeping_too_few_rows_for_a_draw_raises(target):
    windows, rows = (
        filled(target.sequences(8, 3, boundary="inside"), numbered(8)),
        filled(target.replay(8), numbered(8)),
    )
    for buffer in (windows, rows):
        buffer.sample(3, replace=False)
        buffer.keep_newest(2)
    assert_nothing_to_draw(target, windows, has_drawn=False)
    with pytest.raises(EmptyBufferError, match="needs 3 rows"):
        rows.sample(3, replace=False)


def test_there_is_nothing_to_draw_when_no_row_has_mass(target):
    buffer = filled(target.replay(4, priority=PROPORTIONAL), numbered(2), priorities=[0, 0])
    assert_nothing_to_draw(target, buffer, has_drawn=False)
    buffer.update_priorities([1], [1])
    assert buffer.sample(2).ids.tolist() == [1, 1]
    buffer.update_priorities([1], [0])
    assert_nothing_to_draw(target, buffer, has_drawn=True)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_an_update_that_is_not_finite_is_ignored(target, bad):
    buffer = filled(target.replay(4, priority=PROPORTIONAL), numbered(3), priorities=[1, 1, 1])
    with records_a_fault(buffer):
        buffer.update_priorities([0, 1, 1, 2], target.tensor([bad, 2, bad, 3]))
    buffer.add({"x": 3})
    assert buffer.priorities([0, 1, 2, 3]).tolist() == [1, 2, 3, 3]
    assert sorted(buffer.sample(9).ids.tolist()) == [0, 1, 1, 2, 2, 2, 3, 3, 3]


def test_a_new_row_without_a_finite_priority_gets_the_largest_before_it(target):
    buffer = target.replay(8, num_envs=2, priority=PROPORTIONAL)
    with records_a_fault(buffer):
        buffer.extend(numbered(3, 2), priorities=[[np.nan, 4], [np.inf, 2], [-6, np.nan]])
    assert buffer.priorities(range(6)).tolist() == [1, 4, 4, 2, 6, 6]


def test_the_priority_of_a_masked_env_is_not_read(target):
    buffer = target.replay(8, num_envs=2, priority=PROPORTIONAL)
    buffer.add(numbered(2), mask=[True, False], priorities=[2, np.nan])
    buffer.check()
    assert buffer.priorities([0, 1]).tolist() == [2, 0]


def test_a_fault_warns_once_and_check_raises_it_once(target):
    buffer = filled(target.replay(4, priority=PROPORTIONAL), numbered(1))
    with pytest.warns(RuntimeWarning, match="priorit") as caught:
        buffer.update_priorities([0], [np.nan])
        assert target.defers_faults or len(caught) == 1
        buffer.ids()
        buffer.ids()
    assert len(caught) == 1
    with pytest.raises(BufferFault, match="priorit"):
        buffer.check()
    buffer.check()

    with records_a_fault(buffer):
        buffer.update_priorities([0], [np.nan])
