"""A buffer that was saved, pickled or copied continues exactly as the original would have."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

from gpureplay import BufferFault, EmptyBufferError, Frames, Prioritized, ReplayBuffer
from tests.behaviour.helpers import PROPORTIONAL, assert_close, assert_same, everything, filled, numbered, transitions
from tests.behaviour.history import History
from tests.behaviour.test_histories import TOURS, describe


def through_a_file(buffer, blank, path):
    buffer.save(path)
    return type(buffer).load(path, buffer.device, backend=buffer.backend)


def through_a_state_dict(buffer, blank, path):
    stream = io.BytesIO()
    torch.save(buffer.state_dict(), stream)
    stream.seek(0)
    blank.load_state_dict(torch.load(stream, weights_only=True, map_location=buffer.device))
    return blank


def through_a_pickle(buffer, blank, path):
    return pickle.loads(pickle.dumps(buffer))


def through_deepcopy(buffer, blank, path):
    return copy.deepcopy(buffer)


ROUTES = [through_a_file, through_a_state_dict, through_a_pickle, through_deepcopy]


def assert_same_state(actual, expected):
    actual, expected = actual.state_dict(), expected.state_dict()
    assert actual.pop("description") == expected.pop("description")
    assert_same(actual, expected)


@pytest.mark.filterwarnings("ignore:.*spare:RuntimeWarning")
@pytest.mark.parametrize("setup", TOURS, ids=describe)
def test_a_history_follows_the_model_across_saves(target, setup, tmp_path):
    number = TOURS.index(setup)
    calls = ["add", "overflow", "update_priorities", "sample", "add", "end_episodes", "extend", "clear", "extend"]
    if target.is_slow:
        if number not in (4, 11):
            pytest.skip("too slow for this target")
        calls = ["add", "extend"]
    history = History(target, setup)
    for at, call in enumerate(calls):
        rng = np.random.default_rng([number, at])
        getattr(history, call)(rng)
        original, route = history.buffer, ROUTES[(number + at) % len(ROUTES)]
        history.buffer = route(original, History(target, setup).buffer, tmp_path / "buffer")
        history.has_drawn = False
        assert (history.buffer.device, history.buffer.backend) == (original.device, original.backend)
        assert_same_state(history.buffer, original)
        assert_same(history.buffer.ids(), np.array(history.model.ids(), np.int64))
        history.audit(rng)


@pytest.mark.parametrize("route", [*ROUTES, lambda buffer, blank, path: copy.copy(buffer)])
def test_a_copy_of_a_buffer_in_use_shares_nothing_with_it(target, route, tmp_path):
    buffer = target.replay(8, priority=Prioritized())
    for x in range(3):
        buffer.add({"x": np.full(2, x), "y": x})
        buffer.update_priorities(buffer.sample(2).ids, 2.0)
    assert buffer.__getstate__()["attributes"] == {}  # whatever a call keeps must be made anew
    twin = route(buffer, target.replay(8, priority=Prioritized()), tmp_path / "buffer")
    twin.add({"x": np.full(2, 77), "y": 77})
    buffer.add({"x": np.full(2, 3), "y": 3})
    for each, last in [(twin, 77), (buffer, 3)]:
        batch = each.get(each.ids())
        assert batch["x"][:, 1].tolist() == batch["y"].tolist() == [0, 1, 2, last]


def wrapped_mid_episode(make):
    buffer = make(8, num_envs=2, priority=Prioritized(), frames=Frames(1, spare=1), seed=7)
    obs = np.arange(12).reshape(2, 6).T
    buffer.extend(transitions(obs, terminated=obs == 3), priorities=obs + 1.0)
    buffer.sample(3)
    return buffer


def play_round(buffer, number):
    buffer.add(transitions([6 + number, 12 + number], truncated=[number == 4, False]))
    batch = buffer.sample(5, n_step=3, gamma=0.5)
    buffer.update_priorities(batch.ids, batch["obs"] % 5)
    return {**batch, "ids": batch.ids, "weights": batch.weights, "discounts": batch.discounts}


@pytest.mark.parametrize("route", ROUTES)
def test_the_next_rounds_match_an_uninterrupted_run(target, route, tmp_path):
    if target.is_slow and route is not through_a_file:
        pytest.skip("too slow for this target")
    original = wrapped_mid_episode(target.replay)
    blank = target.replay(8, num_envs=2, priority=Prioritized(), frames=Frames(1, spare=1))
    restored = route(original, blank, tmp_path / "buffer")
    for number in range(target.scaled(10)):
        assert_same(play_round(restored, number), play_round(original, number))


def test_a_checkpoint_moves_between_this_backend_and_the_cpu(target, tmp_path):
    original = wrapped_mid_episode(target.replay)
    original.save(tmp_path / "there")
    on_cpu = ReplayBuffer.load(tmp_path / "there", "cpu")
    assert (on_cpu.device.type, on_cpu.backend) == ("cpu", "cpu")
    on_cpu.save(tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == (tmp_path / "there").read_bytes()

    actual, expected = play_round(on_cpu, 0), play_round(original, 0)
    assert_close(actual.pop("weights"), expected.pop("weights"))
    assert_same(actual, expected)
    on_cpu.save(tmp_path / "back")
    assert_same_state(ReplayBuffer.load(tmp_path / "back", target.device, backend=target.backend), original)


@pytest.mark.parametrize("route", ROUTES)
def test_a_buffer_saved_before_its_first_write_keeps_its_options_and_seed(target, route, tmp_path):
    original = target.sequences(8, 2, boundary="pad", stride=None, seed=2**64 - 3)
    restored = route(original, target.sequences(8, 2, boundary="pad", stride=None), tmp_path / "buffer")
    assert repr(restored) == repr(original)
    with pytest.raises(EmptyBufferError):
        restored.sample(1)
    assert_same_state(filled(restored, numbered(3)), filled(original, numbered(3)))


@pytest.mark.parametrize("route", ROUTES)
def test_a_copy_shares_nothing_with_its_original(target, route, tmp_path):
    original = filled(target.replay(2), numbered(2))
    restored = route(original, target.replay(2), tmp_path / "buffer")
    original.extend(numbered(2, start=10))
    assert everything(restored)["x"].tolist() == [0, 1]


def test_load_state_dict_rewinds_a_buffer_in_place(target):
    buffer = filled(target.replay(4, priority=PROPORTIONAL), numbered(3), priorities=[1, 2, 3])
    state = buffer.state_dict()
    batch = buffer.sample(6)
    drawn = batch["x"].clone()
    buffer.extend(numbered(3, start=3), priorities=100)

    def addresses():
        return [tensor.data_ptr() for tensor in (buffer._store.ring.table.memory, *buffer._store.ring.state.values())]

    before = addresses()
    buffer.load_state_dict(state)
    assert addresses() == before
    batch["x"].fill_(-1)
    assert_same(buffer.sample(6, out=batch)["x"], drawn)
    assert buffer.priorities(buffer.add({"x": 3}, return_ids=True)).tolist() == [3]


def test_an_unchecked_fault_is_saved_and_warns_only_once(target, tmp_path):
    buffer = target.replay(4, priority=PROPORTIONAL)
    with pytest.warns(RuntimeWarning, match="NaN"):
        buffer.add({"x": 0}, priorities=float("nan"))
        buffer.save(tmp_path / "buffer")
    restored = ReplayBuffer.load(tmp_path / "buffer", target.device, backend=target.backend)
    assert len(restored) == 1
    with pytest.raises(BufferFault, match="NaN"):
        restored.check()
    restored.check()
