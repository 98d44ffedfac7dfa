"""`from_sb3` with options, and what it refuses. test_same_data.py converts buffers of every kind at random steps."""

import pickle

import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3 import SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.save_util import load_from_pkl

from gpureplay import Frames
from gpureplay.sb3 import HerReplayBuffer, ReplayBuffer, _arrays
from tests.sb3.test_buffers import ACTION, VECTOR, assert_same, held, stream
from tests.sb3.test_her import CYCLE, counted_rows, goals
from tests.sb3.test_subclasses import Doubling


@pytest.fixture
def theirs(target):
    def theirs(kind=buffers.ReplayBuffer, steps=17, **options):
        buffer = kind(24, VECTOR, ACTION, target.device, n_envs=2, **options)
        for step in stream(VECTOR, 2, steps):
            buffer.add(*step)
        return buffer

    return theirs


@pytest.fixture
def convert(target):
    return lambda buffer, kind=ReplayBuffer, **options: kind.from_sb3(buffer, backend=target.backend, **options)


@pytest.mark.parametrize("options", [{}, {"buffer_size": 100}, {"n_envs": 1}, {"frames": Frames(1, spare=2)}], ids=str)
def test_options_change_the_buffer_and_not_its_transitions(theirs, convert, options, monkeypatch):
    monkeypatch.setattr(_arrays, "CHUNK_BYTES", 200)  # Episodes then run on from one block to the next.
    source = theirs()
    before = pickle.dumps(source)
    ours = convert(source, n_steps=3, gamma=0.9, **options)
    assert_same(ours, theirs(buffers.NStepReplayBuffer, n_steps=3, gamma=0.9))
    assert ours.size() * ours.n_envs == 24 and pickle.dumps(source) == before
    assert set(ours.rewards[: ours.size()].ravel()) == set(source.rewards.ravel())


def test_an_empty_buffer(theirs, convert):
    assert convert(theirs(steps=0)).size() == 0


def test_the_row_that_a_memory_optimized_buffer_has_overwritten_is_left_out(theirs, convert):
    source = theirs(optimize_memory_usage=True, handle_timeout_termination=False)
    ours = convert(source, optimize_memory_usage=False)
    assert (ours.size(), ours.full) == (11, False)
    assert_same(ours, source)


def test_a_pickle_from_before_sb3_had_timeouts(theirs, convert):
    source, expected = (theirs(handle_timeout_termination=False) for _ in range(2))
    del source.timeouts, source.handle_timeout_termination
    source.actions = source.actions.astype(np.float64)
    assert_same(convert(source), expected)


def test_a_model_goes_on_from_the_file_of_sb3s_hindsight_buffer(convert, target, tmp_path):
    def model(kind):
        options = {"buffer_size": 99, "learning_starts": 2 * CYCLE, "batch_size": 4, "device": target.device}
        options |= {"replay_buffer_kwargs": {"copy_info_dict": True}, "policy_kwargs": {"net_arch": []}, "seed": 0}
        return SAC("MultiInputPolicy", goals(), replay_buffer_class=kind, **options)

    first, second = model(stable_baselines3.HerReplayBuffer).learn(2 * CYCLE), model(HerReplayBuffer)
    first.replay_buffer.her_ratio = 0.5
    first.save_replay_buffer(tmp_path / "buffer")
    second.replay_buffer = convert(load_from_pkl(tmp_path / "buffer"), env=second.env)
    assert (type(second.replay_buffer), second.replay_buffer.her_ratio) == (HerReplayBuffer, 0.5)
    assert set(counted_rows(second)) == set(counted_rows(first))
    assert second.learn(2 * CYCLE + 2).replay_buffer.size() == 2 * CYCLE + 1


def test_a_subclass_converts_to_a_subclass(theirs, convert):
    source = theirs(type("Theirs", (Doubling, buffers.ReplayBuffer), {}))
    with pytest.raises(TypeError, match="Theirs overrides _get_samples, which the result would lack"):
        convert(source)
    ours = convert(source, type("Ours", (Doubling, ReplayBuffer), {}))
    torch.testing.assert_close(held(ours)["rewards"], 2 * held(theirs())["rewards"])


def test_what_cannot_be_converted_is_refused(theirs, convert):
    for other in ("buffer.pkl", buffers.RolloutBuffer(4, VECTOR, ACTION), convert(theirs())):
        with pytest.raises(TypeError, match="takes a replay buffer of Stable-Baselines3's own"):
            convert(other)
    with pytest.raises(ValueError, match="buffer_size=23 would lose transitions: pass at least 24"):
        convert(theirs(), buffer_size=23)
    with pytest.raises(ValueError, match="is not 3 frames sliding"):
        convert(theirs(), frames=Frames(3))
    source = theirs()
    source.dones[3] = 0.5
    with pytest.raises(ValueError, match=r"dones holds 0\.5"):
        convert(source)
