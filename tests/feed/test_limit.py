"""The rate limit's rule, over sizes of batch, chunk and slack, with no threads."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpureplay._feed.limit import RateLimit

ratios = st.sampled_from([0.1, 0.25, 1 / 3, 1, 1.5, 8, 32])
slacks = st.none() | st.sampled_from([0, 0.5]) | st.integers(0, 2000)
sizes = st.sampled_from([1, 32, 256]) | st.integers(1, 500)
turns = st.lists(st.tuples(sizes, sizes, st.booleans()), min_size=1, max_size=200)


def try_write(limit, rows):
    if admitted := limit.admits_write(rows):
        limit.count_write(rows)
    return admitted


def try_draw(limit, entries):
    if admitted := limit.admits_sample(entries):
        limit.count_sample(entries)
    return admitted


@given(ratios, st.integers(0, 1000), slacks, turns)
def test_both_sides_never_wait_at_once(ratio, min_size, slack, turns):
    limit = RateLimit(ratio, min_size, slack)
    largest = max(max(rows * ratio, entries) for rows, entries, _ in turns)
    for rows, entries, writer_first in turns:
        calls = [(try_write, rows), (try_draw, entries)]
        assert any(call(limit, size) for call, size in (calls if writer_first else calls[::-1]))
        if limit.inserted >= min_size:
            lead = (limit.inserted - min_size) * ratio - limit.sampled
            assert abs(lead) <= limit.slack + largest + 1e-3
        else:
            assert limit.sampled == 0


@given(ratios, st.integers(0, 1000), st.integers(0, 100), turns)
def test_with_room_for_a_call_of_each_side_exactly_those_beyond_slack_wait(ratio, min_size, extra, turns):
    slack = max(rows * ratio for rows, _, _ in turns) + max(entries for _, entries, _ in turns) + extra
    limit, inserted, sampled = RateLimit(ratio, min_size, slack), 0, 0
    for rows, entries, writes in turns * 3:
        if writes:
            expected = (inserted + rows - min_size) * ratio - sampled <= slack + 1e-6
            assert try_write(limit, rows) == expected
            inserted += rows * expected
        else:
            expected = inserted >= min_size and (inserted - min_size) * ratio - sampled - entries >= -slack - 1e-6
            assert try_draw(limit, entries) == expected
            sampled += entries * expected


@given(ratios, st.integers(0, 2000), sizes, sizes, st.integers(1, 8))
def test_spare_credit_that_is_never_used_takes_nobody_beyond_slack(ratio, extra, rows, entries, writers):
    slack = rows * ratio + entries + extra
    limit, idle = RateLimit(ratio, 0, slack), []
    assert try_draw(limit, entries)
    for _ in range(50):
        if limit.admits_write(rows, sum(idle)):
            limit.count_write(rows)
            if len(idle) < writers:
                idle.append(limit.spare_rows(sum(idle), writers))
        else:
            assert try_draw(limit, entries)
        assert limit.lead >= -slack - 1e-3 and limit.lead + sum(idle) * ratio <= slack + 1e-3


@pytest.mark.parametrize("oversized", ["write", "draw"])
def test_a_call_that_gave_up_does_not_free_the_other_side_for_good(oversized):
    limit = RateLimit(1, 0, 10)
    gives_up, goes_on = (try_write, try_draw) if oversized == "write" else (try_draw, try_write)
    assert not gives_up(limit, 1000)
    assert sum(goes_on(limit, 1) for _ in range(100)) == 11


def test_a_ratio_that_floats_round_up_loses_no_row():
    limit = RateLimit(0.1, 0, 3)
    assert sum(try_write(limit, 1) for _ in range(100)) == 30
