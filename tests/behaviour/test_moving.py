"""`episodes` and `extend_episodes`: where rows go, what is refused, and what is warned of."""

import collections
import contextlib
import io
import pickle
import sys
import threading

import numpy as np
import pytest
import torch

from gpureplay import CheckpointError, Field, Frames, Keys
from gpureplay import _moving as moving
from gpureplay import _progress as progress
from gpureplay._moving import destination, states
from tests.behaviour.helpers import (
    PROPORTIONAL,
    assert_same,
    everything,
    filled,
    numbered,
    transitions,
    warns_once,
)


@pytest.fixture(params=[1 << 16, 4], ids=["one-block", "blocks-of-4"])
def block_rows(request, monkeypatch):
    monkeypatch.setattr(destination, "CHUNK_ITEMS", request.param)
    monkeypatch.setattr(states, "CHUNK_ITEMS", request.param)


def runs(*lengths):
    """Episodes without flags, whose `x` counts up through all of them."""
    starts = np.cumsum([0, *lengths])
    return [numbered(length, start=start) for length, start in zip(lengths, starts, strict=False)]


def by_env(buffer, name="x"):
    found = collections.defaultdict(list)
    for episode in buffer.episodes([name]):
        found[int(episode.ids[0]) % (buffer.num_envs or 1)].append(episode[name].tolist())
    return [found[env] for env in range(buffer.num_envs or 1)]


def test_each_episode_goes_whole_to_the_env_with_the_most_room(target, block_rows):
    buffer = target.replay(30, num_envs=3)
    buffer.extend(numbered(2, start=100), env=0)
    buffer.extend_episodes(runs(6, 1, 2, 3))
    assert by_env(buffer) == [[[100, 101], [9, 10, 11]], [[0, 1, 2, 3, 4, 5]], [[6], [7, 8]]]


def test_what_does_not_fit_goes_on_in_another_env(target, block_rows):
    buffer = target.replay(9, num_envs=3)
    buffer.extend_episodes(runs(7, 2), overflow="newest")
    assert by_env(buffer) == [[[0, 1, 2]], [[3, 4, 5]], [[6], [7, 8]]]


def test_no_return_joins_an_episode_to_earlier_or_later_rows(target):
    buffer = filled(target.replay(10), transitions([0, 1]))
    buffer.extend_episodes([transitions([2, 3], reward=10), transitions([4], reward=100)])
    buffer.extend(transitions([5, 6], reward=1000))
    assert everything(buffer, n_step=3, gamma=1.0)["reward"].tolist() == [2, 1, 20, 10, 100, 2000, 1000]


def test_envs_that_get_no_episode_keep_their_streams(target):
    buffer = target.replay(20, num_envs=2)
    buffer.extend(numbered(2, start=100), env=0)
    buffer.extend_episodes(runs(2))
    buffer.add(numbered(2, start=102))
    assert by_env(buffer) == [[[100, 101, 102]], [[0, 1], [103]]]


@pytest.mark.parametrize("form", [list, iter], ids=["list", "iterator"])
@pytest.mark.parametrize("num_envs", [None, 3])
def test_beyond_the_room_the_newest_rows_stay(target, form, num_envs):
    buffer = target.replay(12, num_envs=num_envs)
    with warns_once(r"newest 12 rows, so 19 of the source's 31 .* raise capacity to 3[13]$"):
        buffer.extend_episodes(form(runs(5, 9, 1, 11, 2, 3)), overflow="newest")
    assert sorted(everything(buffer)["x"].tolist()) == list(range(19, 31))


def test_an_endless_episode_stays_unbroken_in_one_env(target, block_rows):
    buffer = target.replay(7, frames=Frames(3, stacked=False))
    with warns_once("capacity"):
        buffer.extend_episodes(iter([transitions(np.arange(23))]), overflow="newest")
    [episode] = buffer.episodes()
    assert episode["obs"].tolist() == [[t - 2, t - 1, t] for t in range(16, 23)]


def test_a_full_buffer_loses_its_oldest_rows_in_every_env_and_says_nothing(target):
    buffer = filled(target.replay(12, num_envs=3), numbered(4, 3, start=100))
    for episode in runs(2, 2, 2):
        buffer.extend_episodes([episode])
    assert by_env(buffer) == [[[106, 109], [0, 1]], [[107, 110], [2, 3]], [[108, 111], [4, 5]]]


def test_too_few_frames_are_blamed_on_spare(target):
    buffer = target.replay(20, frames=Frames(4, stacked=False, spare=0))
    with warns_once(r"newest 8 rows, so 12 of the source's 20 .* raise Frames\(spare"):
        buffer.extend_episodes([transitions([10 * k, 10 * k + 1]) for k in range(10)], overflow="newest")
    assert everything(buffer)["obs"][:, -1].tolist() == [60, 61, 70, 71, 80, 81, 90, 91]


def test_of_a_buffer_the_last_rows_of_each_env_stay(target):
    old = filled(target.replay(30, num_envs=3), numbered(10, 3))
    new = target.replay(7)
    with warns_once("so 23 of the source's 30"):
        new.extend_episodes(old, overflow="newest")
    assert by_env(new) == [[[21, 24, 27], [25, 28], [26, 29]]]


def test_what_was_old_in_the_source_is_evicted_first(target):
    steps = numbered(12, 2)
    old = filled(target.replay(24, num_envs=2), steps | {"terminated": steps["x"] // 2 % 3 == 2})
    new = target.replay(24)
    new.extend_episodes(old)
    new.keep_newest(12)
    assert sorted(everything(new)["x"].tolist()) == list(range(12, 24))


@pytest.mark.parametrize("lazily", [False, True])
def test_a_buffer_can_be_its_own_source(target, block_rows, lazily):
    buffer = target.replay(40, num_envs=2)
    buffer.extend_episodes(runs(5, 3))
    buffer.extend_episodes(buffer.episodes() if lazily else buffer)
    episodes = [episode for env in by_env(buffer) for episode in env]
    assert sorted(episodes) == [[0, 1, 2, 3, 4]] * 2 + [[5, 6, 7]] * 2


def test_rows_without_a_priority_get_the_largest_so_far(target):
    old = filled(target.replay(4, priority=PROPORTIONAL), numbered(2), priorities=[0.5, 7])
    new = target.replay(8, priority=PROPORTIONAL)
    new.extend_episodes(old)
    new.extend_episodes(runs(1))
    new.add({"x": 3})
    assert new.priorities(new.ids()).tolist() == [0.5, 7, 7, 7]


def test_one_mapping_is_cut_at_its_flags(target, block_rows):
    t = np.arange(14)
    buffer = target.replay(30, num_envs=3, keys=Keys(terminated="terminals", truncated="timeouts"))
    buffer.extend_episodes({"x": t, "terminals": (t == 1) * 1.0, "timeouts": np.isin(t, [7, 10])})
    assert by_env(buffer) == [[[0, 1], [11, 12, 13]], [[2, 3, 4, 5, 6, 7]], [[8, 9, 10]]]


def test_flags_without_a_role_refuse_the_reads_of_episodes(target):
    buffer = target.replay(9)
    buffer.extend_episodes([{"x": np.arange(4), "terminals": np.arange(4) == 1}])
    with pytest.raises(ValueError, match=r"Keys\(terminated='terminals'\)"):
        buffer.episodes()


Pair = collections.namedtuple("Pair", "x y")


def test_episodes_as_users_hold_them_give_the_same_rows(target):
    x, y = np.arange(24, dtype=np.float32).reshape(4, 2, 3), np.arange(4)
    forms = [
        {"x": x, "y": y},
        {"y": y[:, None].astype(np.int8), "x": np.asfortranarray(x, np.float64)},
        {"x": target.tensor(x).requires_grad_(), "y": target.tensor(y)},
        Pair(x.tolist(), range(4)),
        pickle.loads(pickle.dumps({"x": x[::-1].copy()[::-1], "y": torch.from_numpy(y)})),
    ]
    buffer = target.replay(20)
    buffer.extend_episodes([{"x": x[:0], "y": []}, *forms, {"x": x[:0], "y": y[:0]}])
    for episode, _ in zip(buffer.episodes(), forms, strict=True):
        assert_same(episode, forms[0])


@pytest.mark.parametrize("form", [list, iter], ids=["list", "iterator"])
@pytest.mark.parametrize("as_tensors", [False, True])
def test_episodes_whose_lengths_cancel_out_or_whose_dtypes_differ_are_not_run_together(target, form, as_tensors):
    def episodes(*pairs):
        held = target.tensor if as_tensors else np.array
        return form([{"x": held(x), "more": (held(y),)} for x, y in pairs])

    buffer, large = target.replay(9), 2**60 + 1
    buffer.extend_episodes(episodes(([1], [large]), ([2, 3], [True, False])))
    with pytest.raises(TypeError, match="episode 1"):
        buffer.extend_episodes(episodes(([4], [large]), ([5], [0.5])))
    with pytest.raises(ValueError, match=r"episode 0: field \('more', 0\)"):
        buffer.extend_episodes(episodes(([6], [7, 7]), ([8, 8], [9])))
    assert by_env(buffer) == [[[1], [2, 3], [4]]]
    assert everything(buffer)["more"][0].tolist() == [large, 1, 0, large]


def test_a_generator_may_reuse_its_arrays(target):
    def episodes(x):
        for _ in range(3):
            yield {"x": x}
            x += 2

    buffer = target.replay(9)
    buffer.extend_episodes(episodes(np.arange(2)))
    assert by_env(buffer) == [[[0, 1], [2, 3], [4, 5]]]


STORAGE = {
    "state": Field(batch_dim=1),
    "small": Field(store=torch.int8),
    "half": Field(store=torch.bfloat16),
    "level": Field(quantize=(0, 255)),
}


@pytest.mark.parametrize("route", ["buffer", "episodes"])
@pytest.mark.parametrize(("before", "after"), [(STORAGE, STORAGE), (STORAGE, {}), ({}, STORAGE)])
def test_fields_are_stored_as_the_destination_says(target, block_rows, route, before, after):
    t = np.arange(6)
    steps = {"small": t, "half": t / 2, "level": t * 1.0, "nothing": np.zeros((6, 0)), "gamma": t.astype("f2") / 8}
    steps |= {"state": np.arange(36).reshape(2, 6, 3), "terminated": t == 4, "reward": np.ones(6, "f4")}
    state, keys = {"state": STORAGE["state"]}, Keys(discount="gamma")
    old = filled(target.sequences(6, 2, boundary="inside", fields=state | before), steps)
    new = target.replay(6, fields=state | after, keys=keys)
    new.extend_episodes(old if route == "buffer" else old.episodes())
    assert_same(everything(new), steps)
    assert everything(new, gamma=0.5).discounts.tolist() == (t / 16 * (t != 4)).tolist()


@pytest.mark.parametrize("padding", ["repeat", "zero"])
def test_single_frames_are_stacked_as_add_stacks_them(target, block_rows, padding):
    steps = transitions([1, 2, 3, 4, 5, 6, 7, 20, 21, 22, 23], terminated=np.arange(11) == 8)
    added, moved = (target.replay(11, frames=Frames(3, stacked=False, padding=padding, spare=1)) for _ in range(2))
    added.extend(steps)
    moved.extend_episodes([steps])
    assert_same(everything(moved, n_step=3, gamma=0.5), dict(everything(added, n_step=3, gamma=0.5)))


def test_stacks_that_the_destination_cannot_give_back_are_refused(target):
    old = filled(target.replay(4, frames=Frames(3, stacked=False)), transitions([1, 2]))
    for source in (old, old.episodes()):
        with pytest.raises(ValueError, match=r"episode 0.*'obs' holds stacks of 3 .* use Frames\(3, stacked=False\)"):
            target.replay(4, frames=Frames(2, stacked=False)).extend_episodes(source)
    jumpy = transitions([[1, 2, 3]], [[7, 8, 9]]) | {"reward": [0], "terminated": [False], "truncated": [False]}
    with pytest.raises(ValueError, match=r"episode 0: field 'next_obs' is not always its obs moved on"):
        old.extend_episodes([jumpy])


class Unreadable:
    def __array__(self, *arguments, **options):
        raise OSError("bad block")


SPOILED = {
    "missing": ({}, ValueError, r"missing \['x'\]"),
    "unknown": ({"x": np.arange(9), "z": np.arange(9)}, ValueError, r"unknown \['z'\]"),
    "shape": ({"x": np.zeros((9, 2), int)}, ValueError, "'x' must have shape"),
    "length": ({"x": np.arange(8)}, ValueError, "'x' (must have shape|has 8 steps)"),
    "kind": ({"x": np.ones(9) / 2}, TypeError, "'x' is torch.int64"),
    "late-value": ({"x": np.arange(9) * 16}, ValueError, "'x' is torch.int8, from -128 to 127"),
    "text": ({"x": np.array(["a"] * 9)}, TypeError, "'x' must hold numbers"),
    "unreadable": ({"x": Unreadable()}, OSError, "'x' cannot be read: bad block"),
}


@pytest.mark.parametrize(("fields", "error", "message"), SPOILED.values(), ids=SPOILED)
@pytest.mark.parametrize("form", [list, iter], ids=["list", "iterator"])
def test_a_bad_episode_is_named_and_only_those_before_it_stay(target, block_rows, form, fields, error, message):
    buffer = target.replay(40, fields={"x": Field(store=torch.int8)})
    good = [{"y": episode["x"], **episode} for episode in runs(2, 3)]
    with pytest.raises(error, match=f"cannot add episode 2: .*{message}"):
        buffer.extend_episodes(form([*good, {"y": np.arange(9), **fields}, *good]))
    assert by_env(buffer) == [[[0, 1], [2, 3, 4]]]


def test_a_bad_first_episode_fixes_no_schema(target):
    buffer = target.replay(9, fields={"x": Field(store=torch.int8)})
    with pytest.raises(ValueError, match="episode 0"):
        buffer.extend_episodes([{"x": [[300]]}])
    buffer.extend_episodes(runs(2))
    assert by_env(buffer) == [[[0, 1]]]


@pytest.mark.parametrize("route", ["mapping", "buffer"])
def test_a_bad_value_deep_in_a_source_is_named_by_its_episode(target, block_rows, route):
    t = np.arange(20)
    steps = {"x": np.where(t == 14, 300, t), "terminated": np.isin(t, [1, 2, 8, 15])}
    buffer = target.replay(40, fields={"x": Field(store=torch.int8)})
    where = "episode 3, rows 9 to 15" if route == "mapping" else "the episode of env 0 that begins at id 9"
    with pytest.raises(ValueError, match=f"{where}.*'x'.*got 300"):
        buffer.extend_episodes(steps if route == "mapping" else filled(target.replay(20), steps))
    assert by_env(buffer) == [[[0, 1], [2], [3, 4, 5, 6, 7, 8]]]


def test_episodes_before_an_error_of_the_iterable_stay(target):
    def episodes():
        yield from runs(2, 1)
        raise KeyError("mine")

    buffer = target.replay(9)
    with pytest.raises(KeyError, match="mine"):
        buffer.extend_episodes(episodes())
    assert by_env(buffer) == [[[0, 1], [2]]]


def test_a_buffer_with_other_fields_is_refused(target):
    buffer = filled(target.replay(9), numbered(1))
    for steps, message in [({"y": [1]}, r"missing \['x'\]"), (numbered(1, 3), r"'x' must have rows of shape \(\)")]:
        with pytest.raises(ValueError, match=f"episode 0.*{message}"):
            buffer.extend_episodes(filled(target.replay(9), steps))
    assert len(buffer) == 1


def test_a_damaged_checkpoint_adds_nothing(target, tmp_path, block_rows):
    filled(target.replay(20), {"x": np.full(20, 0x1122334455667788)}).save(path := tmp_path / "saved")
    data = bytearray(path.read_bytes())
    data[data.rindex(b"\x88\x77\x66")] ^= 1
    path.write_bytes(data)
    buffer = target.replay(20)
    with pytest.raises(CheckpointError, match=r"cannot add the episodes of .*saved.*checksum, in field 'x'"):
        buffer.extend_episodes(str(path))
    assert len(buffer) == 0


def test_sources_of_no_known_kind_are_refused_and_empty_ones_change_nothing(target):
    buffer = target.replay(4)
    for source, message in [(3, "takes an iterable of episodes"), ([np.arange(3)], "episode 0: .* must be a mapping")]:
        with pytest.raises(TypeError, match=message):
            buffer.extend_episodes(source)
    for source in ([], target.replay(3), {"x": np.arange(0)}):
        buffer.extend_episodes(source)
    assert buffer.nbytes == 0
    assert list(buffer.episodes()) == []


def test_episodes_leaves_out_rows_that_come_or_go_while_it_runs(target):
    buffer = filled(target.replay(8, num_envs=2), numbered(4, 2))
    with pytest.raises(ValueError, match="'y'"):
        buffer.episodes(["y"])
    episodes = buffer.episodes()
    assert next(episodes)["x"].tolist() == [0, 2, 4, 6]
    buffer.extend(numbered(3, 2, start=8))
    assert [episode["x"].tolist() for episode in episodes] == [[7]]


def test_episodes_leaves_out_rows_that_an_earlier_state_lacks(target):
    buffer = filled(target.replay(9), numbered(2))
    earlier = buffer.state_dict()
    buffer.extend_episodes(runs(3))
    episodes = buffer.episodes()
    buffer.load_state_dict(earlier)
    assert [episode["x"].tolist() for episode in episodes] == [[0, 1]]


def test_an_episode_owns_its_memory(target):
    buffer = target.replay(9)
    buffer.extend_episodes(runs(2, 3))
    assert [episode["x"].untyped_storage().nbytes() for episode in buffer.episodes()] == [16, 24]


def test_a_write_between_two_blocks_is_not_joined_to_the_episode(target, monkeypatch):
    monkeypatch.setattr(destination, "CHUNK_ITEMS", 2)
    buffer = target.replay(9)

    def write_meanwhile(done, total):
        thread = threading.Thread(target=buffer.add, args=[{"x": -1}])
        thread.start()
        thread.join()

    monkeypatch.setattr(moving, "counting", lambda *_: contextlib.nullcontext(write_meanwhile))
    buffer.extend_episodes(runs(4))
    assert by_env(buffer) == [[[0, 1], [-1], [2, 3], [-1]]]


def test_a_long_run_shows_a_bar_on_a_terminal_only(target, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)
    for is_terminal in (True, False):
        monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
        screen.isatty = lambda is_terminal=is_terminal: is_terminal
        target.replay(9).extend_episodes(runs(3))
        assert ("adding episodes" in screen.getvalue()) == is_terminal
