"""`extend_episodes` loses nothing: overflow, `ends`, T + 1 observations, and the breaks of a saved source."""

import collections
import itertools
import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from gpureplay import Field, Frames, Keys
from gpureplay._moving import destination
from gpureplay._store import Store
from tests.behaviour.helpers import assert_same, everything, filled, numbered, transitions
from tests.behaviour.test_moving import block_rows, by_env, runs  # noqa: F401

pytestmark = pytest.mark.usefixtures("block_rows")


def episodes_of(buffer, name="x"):
    return sorted(itertools.chain.from_iterable(by_env(buffer, name)))


def advice(buffer, source, **options):
    """The sizes that the refusal names."""
    with pytest.raises(ValueError, match=r'do not fit whole.*overflow="newest"') as caught:
        buffer.extend_episodes(source, **options)
    return {name: int(size) for name, size in re.findall(r"(capacity|num_envs)=(\d+)", str(caught.value))}


def flagged(*lengths):
    t = np.arange(sum(lengths))
    return {"x": t, "terminated": np.isin(t + 1, np.cumsum(lengths))}


# Overflow


@pytest.mark.parametrize("route", ["list", "deque", "mapping", "buffer", "state", "path"])
def test_a_sized_source_that_is_too_large_adds_nothing(target, tmp_path, route):
    steps = flagged(5, 5, 5)
    items = [{name: leaf[start : start + 5] for name, leaf in steps.items()} for start in (0, 5, 10)]
    (old := filled(target.replay(15), steps)).save(tmp_path / "saved")
    source = {"list": items, "deque": collections.deque(items), "mapping": steps, "buffer": old}
    source = (source | {"state": old.state_dict(), "path": tmp_path / "saved"})[route]
    empty, used = target.replay(10), filled(target.replay(10), flagged(2) | {"x": [100, 101]})
    assert advice(empty, source) == advice(used, source) == {"capacity": 15}
    used.extend(flagged(1))
    assert (empty.nbytes, by_env(used)) == (0, [[[100, 101], [0]]])
    (large := target.replay(15)).extend_episodes(source)
    assert episodes_of(large) == episodes_of(old)


def test_an_episode_is_not_cut_and_either_remedy_holds_it(target):
    assert advice(target.replay(12, num_envs=4), runs(5, 2, 4)) == {"capacity": 20, "num_envs": 2}
    for buffer in (target.replay(20, num_envs=4), target.replay(12, num_envs=2)):
        buffer.extend_episodes(runs(5, 2, 4))
        assert episodes_of(buffer) == [[0, 1, 2, 3, 4], [5, 6], [7, 8, 9, 10]]


def test_an_iterator_keeps_its_earlier_episodes(target):
    buffer = target.replay(8, num_envs=2)
    assert advice(buffer, iter(runs(3, 2, 3))) == {"capacity": 10, "num_envs": 1}
    assert by_env(buffer) == [[[0, 1, 2]], [[3, 4]]]


def test_older_rows_make_room_for_a_whole_episode(target):
    buffer = filled(target.replay(8, num_envs=2), numbered(2, 2, start=100))
    buffer.extend_episodes(runs(4))
    assert by_env(buffer) == [[[0, 1, 2, 3]], [[101, 103]]]


@pytest.mark.parametrize("form", [list, iter], ids=["list", "iterator"])
def test_an_env_that_is_full_of_the_source_is_passed_over(target, form):
    buffer = target.replay(8, num_envs=2)
    buffer.extend(numbered(4, start=100), env=1)
    buffer.extend_episodes(form(runs(3, 2, 2, 1)))
    assert by_env(buffer) == [[[0, 1, 2], [7]], [[3, 4], [5, 6]]]


def test_long_episodes_choose_first_if_the_order_given_does_not_fit(target):
    buffer = target.replay(8, num_envs=2)
    buffer.extend_episodes(runs(2, 2, 4))
    assert by_env(buffer) == [[[4, 5, 6, 7]], [[0, 1], [2, 3]]]


def test_an_item_may_be_shared_among_envs_at_its_flags(target):
    buffer = target.replay(6, num_envs=2)
    buffer.extend_episodes([flagged(3, 3)])
    assert by_env(buffer) == [[[0, 1, 2]], [[3, 4, 5]]]


def test_a_full_buffer_fits_into_one_of_its_own_size(target):
    ends = np.stack([flagged(3, 3)["terminated"], flagged(2, 2, 2)["terminated"]], 1)
    old, new = (
        filled(target.replay(12, num_envs=2), numbered(6, 2) | {"terminated": ends}),
        target.replay(12, num_envs=2),
    )
    new.extend_episodes(old)
    assert by_env(new) == by_env(old)


def test_rows_that_too_few_frames_would_evict_are_refused(target):
    source, frames = [transitions([10 * k, 10 * k + 1]) for k in range(10)], Frames(4, stacked=False, spare=0)
    with pytest.raises(ValueError, match=r"Frames\(spare="):
        target.replay(20, frames=frames).extend_episodes(source)
    assert advice(target.replay(51, frames=frames), source) == {"capacity": 52}
    (buffer := target.replay(52, frames=frames)).extend_episodes(source)
    assert len(buffer) == 20


def test_a_flag_that_only_the_destination_knows_counts_towards_its_frames(target):
    steps, frames = transitions(np.arange(8)) | {"stop": np.ones(8, bool)}, Frames(4, stacked=False, spare=0)
    old = filled(target.replay(8, frames=frames), steps)
    assert advice(target.replay(8, frames=frames, keys=Keys(truncated="stop")), old) == {"capacity": 32}


def test_a_bad_first_row_of_a_saved_source_that_needs_frames_adds_nothing(target):
    old = filled(target.replay(4), transitions([0, 1]) | {"x": [300, 0]})
    new = target.replay(4, frames=Frames(1), fields={"x": Field(store=torch.int8)})
    with pytest.raises(ValueError, match=r"begins at id 0.*got 300"):
        new.extend_episodes(old)
    assert new.nbytes == 0


@pytest.mark.parametrize("lengths", [(3, 1), (1,)], ids=str)
def test_a_sequence_that_changes_between_passes_is_refused(target, lengths):
    class Changing(collections.UserList):
        passes = itertools.chain([runs(1, 3)] * 2, [runs(*lengths)])

        def __iter__(self):
            return iter(next(self.passes))

    with pytest.raises(RuntimeError, match=r"iter\(source\)"):
        target.replay(8, num_envs=2).extend_episodes(Changing(runs(1, 3)))


@pytest.mark.parametrize("kind", ["progress bar", "shuffling loader", "values"])
def test_a_length_is_no_promise_of_a_second_pass(target, kind):
    items, buffer = runs(1, 2, 3, 4, 5), target.replay(40, num_envs=2)
    if kind == "progress bar":
        source = pytest.importorskip("tqdm").tqdm(iter(items), total=5, disable=True)
    else:
        source = dict(enumerate(items)).values() if kind == "values" else DataLoader(items, None, shuffle=True)
    buffer.extend_episodes(source)
    assert episodes_of(buffer) == [item["x"].tolist() for item in items]


@pytest.mark.parametrize("padding", ["repeat", "zero"])
def test_single_frames_keep_their_stacks_where_newest_cuts_an_episode(target, padding):
    steps, frames = transitions([1, 2, 3, 4, 5, 6, 20, 21, 22]), Frames(3, stacked=False, padding=padding, spare=3)
    whole, cut = filled(target.replay(9, frames=frames), steps), target.replay(10, num_envs=5, frames=frames)
    cut.extend_episodes([steps], overflow="newest")
    for name in ("obs", "next_obs"):
        assert sorted(everything(cut)[name].tolist()) == sorted(everything(whole)[name].tolist())


@pytest.mark.parametrize("route", ["list", "buffer"])
def test_newest_passes_over_an_env_that_has_rows_to_spare_but_no_frames(target, route):
    source = [transitions(np.arange(length) + 10 * k) for k, length in enumerate([5, 1, 1, 1, 1])]
    if route == "buffer":
        (old := target.replay(9, frames=Frames(4, stacked=False, spare=3))).extend_episodes(source)
    buffer = target.replay(16, num_envs=2, frames=Frames(4, stacked=False, spare=0))
    buffer.extend_episodes(old if route == "buffer" else source, overflow="newest")
    assert episodes_of(buffer, "reward") == [[1]] * 4 + [[1] * 5]


def test_overflow_has_two_values(target):
    with pytest.raises(ValueError, match='"error" or "newest"'):
        target.replay(4).extend_episodes(runs(1), overflow="oldest")


def test_many_envs_take_their_episodes_in_one_write(target):
    buffer, lengths = target.sequences(40, 2, num_envs=8, boundary="inside"), [3, 1, 2, 5, 2, 2, 4, 1, 3, 2]
    buffer.extend_episodes(runs(*lengths))
    assert episodes_of(buffer) == [each["x"].tolist() for each in runs(*lengths)]
    assert len(buffer.ids()) == sum(lengths) - len(lengths)


# One mapping


@pytest.mark.parametrize("form", [list, np.int32, torch.tensor])
def test_one_mapping_is_cut_at_ends_and_at_all_other_evidence(target, form):
    steps = transitions([0, 1, 2, 3, 4, 10, 11, 12, 13], truncated=np.arange(9) == 3) | {"run": np.arange(9) // 7}
    buffer = target.replay(10, num_envs=2, keys=Keys(episode="run"))
    buffer.extend_episodes(steps, ends=form([2, 2, 9]))
    assert episodes_of(buffer, "obs") == [[0, 1], [2, 3], [4], [10, 11], [12, 13]]


def test_one_mapping_without_evidence_is_refused(target):
    buffer = target.replay(12)
    with pytest.raises(ValueError, match=r"ends=.*Keys.*\[episode\]"):
        buffer.extend_episodes(numbered(3))
    assert buffer.nbytes == 0
    buffer.extend_episodes(numbered(3), ends=[1, 3])
    buffer.extend_episodes([numbered(2, start=3)])
    assert by_env(buffer) == [[[0], [1, 2], [3, 4]]]


@pytest.mark.parametrize("ends", [[], [2], [5], [3, 2, 4], [-1, 4], [2.0, 4.0], [[4]], [True] * 4, 4], ids=str)
def test_bad_ends_are_refused(target, ends):
    buffer = target.replay(4)
    with pytest.raises((TypeError, ValueError), match="ends must be"):
        buffer.extend_episodes(numbered(4), ends=ends)
    assert buffer.nbytes == 0


def test_ends_is_only_for_one_mapping(target):
    with pytest.raises(TypeError, match="ends is for one mapping"):
        target.replay(4).extend_episodes(runs(4), ends=[4])


# T + 1 observations


@pytest.mark.parametrize("form", [list, iter], ids=["list", "iterator"])
@pytest.mark.parametrize("frames", [None, Frames(2, stacked=False, spare=1)], ids=["plain", "frames"])
def test_one_more_observation_gives_next_obs(target, form, frames):
    whole = [transitions(obs) for obs in ([0, 1, 2, 3, 4], [10], [20, 21])]
    short = [each | {"obs": np.append(each["obs"], each["next_obs"][-1])} for each in whole]
    short = [{name: leaf for name, leaf in each.items() if name != "next_obs"} for each in short]
    given, expected = (target.replay(9, frames=frames) for _ in range(2))
    given.extend_episodes(form([short[0], whole[1], short[2]]))
    expected.extend_episodes(whole)
    assert_same(everything(given, n_step=2, gamma=0.5), dict(everything(expected, n_step=2, gamma=0.5)))
    assert len(short[0]["obs"]) == 6 and "next_obs" not in short[0]


def test_one_more_observation_may_be_nested_and_have_other_names(target):
    buffer = target.replay(4, keys=Keys(obs="seen", next_obs=("next", "seen")))
    buffer.extend_episodes([{"seen": {"a": target.tensor([0, 1, 2]), "b": [5, 6, 7]}, "next": {"r": [8, 9]}}])
    expected = {"seen": {"a": [0, 1], "b": [5, 6]}, "next": {"r": [8, 9], "seen": {"a": [1, 2], "b": [6, 7]}}}
    assert_same(everything(buffer), expected)


def test_other_lengths_of_obs_are_refused(target):
    for keys, episode in [
        (Keys(), {"obs": np.arange(4), "x": np.arange(2)}),
        (Keys(), {"obs": np.arange(3), "next_obs": np.arange(2), "x": np.arange(2)}),
        (Keys(next_obs=None), {"obs": np.arange(3), "x": np.arange(2)}),
    ]:
        with pytest.raises(ValueError, match="episode 0"):
            target.replay(9, keys=keys).extend_episodes([episode])


# A saved source


@pytest.mark.parametrize("route", ["buffer", "path"])
@pytest.mark.parametrize("num_envs", [None, 3])
@pytest.mark.parametrize("keys", [Keys(), Keys(episode="run")], ids=["same-keys", "new-keys"])
def test_cross_windows_run_over_the_flags_of_a_saved_source(target, tmp_path, route, num_envs, keys):
    steps = numbered(4, 2) | {"terminated": np.arange(8).reshape(4, 2) // 2 % 2 == 1, "run": np.zeros((4, 2), int)}
    old = filled(target.sequences(16, 3, num_envs=2, boundary="cross"), steps)
    old.end_episodes(env=0)
    old.extend(steps | numbered(4, 2, start=8))
    old.save(tmp_path / "saved")
    new = target.sequences(24, 3, num_envs=num_envs, boundary="cross", keys=keys)
    new.extend_episodes(old if route == "buffer" else tmp_path / "saved")
    assert sorted(everything(new)["x"].tolist()) == sorted(everything(old)["x"].tolist())
    assert episodes_of(new) == episodes_of(old)


def test_cross_windows_run_over_the_flags_of_a_replay_buffer_but_not_of_arrays(target):
    saved, arrays = (target.sequences(4, 2, boundary="cross") for _ in range(2))
    saved.extend_episodes(filled(target.replay(4), flagged(2, 2)))
    arrays.extend_episodes(flagged(2, 2))
    assert everything(saved)["x"].tolist() == [[0, 1], [1, 2], [2, 3]]
    assert everything(arrays)["x"].tolist() == [[0, 1], [2, 3]]


def test_updated_observations_break_no_window(target):
    old, new = filled(target.replay(4), transitions([0, 1, 2])), target.sequences(4, 3, boundary="inside")
    old.update([1], {"obs": [7.0]})
    new.extend_episodes(old)
    assert everything(new)["obs"].tolist() == [[0, 7, 2]]


@pytest.mark.parametrize("padding", ["repeat", "zero"])
def test_an_episode_whose_start_was_evicted_keeps_its_stacks(target, padding):
    frames = Frames(3, stacked=False, padding=padding)
    old, new = filled(target.replay(3, frames=frames), transitions(np.arange(1, 7))), target.replay(5, frames=frames)
    new.extend_episodes(old)
    new.extend(transitions([9]))
    assert everything(new)["obs"].tolist() == [[2, 3, 4], [3, 4, 5], [4, 5, 6], [9 * (padding == "repeat")] * 2 + [9]]


def test_an_interrupt_joins_no_episode_to_later_rows(target, monkeypatch):
    def interrupted(store, *arguments):
        monkeypatch.undo()
        raise KeyboardInterrupt

    buffer = target.replay(9)
    monkeypatch.setattr(destination, "CHUNK_ITEMS", 2)
    monkeypatch.setattr(Store, "end_episodes", interrupted)
    with pytest.raises(KeyboardInterrupt):
        buffer.extend_episodes(runs(4))
    buffer.add({"x": 9})
    assert by_env(buffer) == [[[0, 1], [9]]]
