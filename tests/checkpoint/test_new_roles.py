"""`load(keys=)` gives the buffer that the same writes would have given under those keys."""

import dataclasses
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpureplay import CheckpointError, Field, Frames, Keys, Prioritized, ReplayBuffer, SequenceBuffer
from gpureplay._checkpoint import checks
from tests.behaviour.helpers import assert_same, everything, filled, transitions
from tests.checkpoint.helpers import ON_TARGET, PLACE, split

ENVS = 2
SAVED = Keys(terminated=None, truncated=None)
CHANGES = {
    "flag": {"terminated": "done"},
    "episode": {"episode": "run"},
    "sums": {"sums": ["cost"], "discount": "run"},
    "no next_obs": {"next_obs": None},
    "all": {"truncated": "done", "episode": "run", "sums": ["cost"], "next_obs": None},
}
FRAMES = [None, Frames(2, spare=4), *(Frames(3, stacked=False, padding=way, spare=6) for way in ("repeat", "zero"))]


def random_steps(rng, count):
    """Stacks of two frames, with resets that no flag marks, flags without a reset, and ids that change as they like."""
    frames = np.arange(count)[:, None] + 50 * (rng.random((count, ENVS)) < 0.2).cumsum(0)
    obs = np.stack([frames + 1, frames + 2], -1).astype(np.int16)
    steps = {"obs": obs, "next_obs": obs + 1, "ns": obs + 1, "cost": rng.random((count, ENVS))}
    return steps | {"done": rng.random((count, ENVS)) < 0.2, "run": (rng.random((count, ENVS)) < 0.2).cumsum(0)}


@given(
    seed=st.integers(0, 2**16),
    change=st.sampled_from([*CHANGES.values(), {"next_obs": "ns"}]),
    boundary=st.sampled_from([None, "inside", "pad", "cross"]),
    frames=st.sampled_from(FRAMES),
    chunk=st.sampled_from([2, 1 << 16]),
)
def test_the_state_is_that_of_the_same_writes_under_the_new_keys(seed, change, boundary, frames, chunk):
    rng = np.random.default_rng(seed)
    saved_keys = SAVED
    if change == {"next_obs": "ns"}:
        saved_keys, frames = dataclasses.replace(SAVED, next_obs=None), None
    new_keys, steps = dataclasses.replace(saved_keys, **change), random_steps(rng, 16)
    mask, cut = rng.random((16, ENVS)) < [0.9, rng.choice([0, 0.9])], rng.random(ENVS) < 0.5
    kind, sizes = (SequenceBuffer, {"length": 2, "boundary": boundary, "stride": 2}) if boundary else (ReplayBuffer, {})

    def write(buffer, piece):
        buffer.extend({name: value[piece] for name, value in steps.items()}, mask=mask[piece], priorities=2)

    saved, expected = (
        kind(16 * ENVS, num_envs=ENVS, priority=Prioritized(), frames=frames, keys=keys, **sizes, **ON_TARGET)
        for keys in (saved_keys, new_keys)
    )
    for buffer in (saved, expected):
        write(buffer, slice(5))
        buffer.end_episodes(cut)
        write(buffer, slice(5, 12))
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(checks, "CHUNK_ITEMS", chunk):
        saved.save(path := Path(folder, "saved"))
        loaded = kind.load(path, keys=new_keys, **PLACE)
    for _ in range(2):
        (description, tensors), (expected_description, expected_tensors) = split(loaded), split(expected)
        assert description == expected_description
        assert_same(tensors, expected_tensors)
        for buffer in (loaded, expected):
            write(buffer, slice(12, 16))


def reloaded(buffer, folder, keys):
    buffer.save(folder / "saved")
    return type(buffer).load(folder / "saved", keys=keys, **PLACE)


def test_a_wrapped_buffer_keeps_its_ids_priorities_draws_and_strides(tmp_path):
    steps = {"obs": np.arange(11), "done": np.arange(11) == 7}
    options = {"boundary": "inside", "stride": 2, "priority": Prioritized(), "keys": SAVED}
    saved = filled(SequenceBuffer(8, 2, **options, **ON_TARGET), steps, priorities=steps["obs"])
    saved.sample(1)
    loaded = reloaded(saved, tmp_path, Keys(truncated="done", terminated=None))
    assert (len(loaded), loaded.added, loaded.ids().tolist()) == (8, 11, [4, 6, 8])
    assert loaded.priorities([4, 6, 8]).tolist() == [4, 6, 8]
    assert loaded.sample(9).ids.tolist() == saved.sample(9).ids.tolist()


def test_stacks_that_need_more_frames_get_them_and_no_row_leaves(tmp_path):
    steps = {"obs": np.arange(1, 41), "done": np.arange(40) % 2 == 1}
    saved = SequenceBuffer(40, 1, boundary="inside", frames=Frames(3, stacked=False, spare=0), keys=SAVED, **ON_TARGET)
    stacks = everything(reloaded(filled(saved, steps), tmp_path, Keys(terminated="done")))["obs"][:, 0]
    assert stacks.tolist() == [stack for t in range(1, 41, 2) for stack in ([t, t, t], [t, t, t + 1])]


def test_a_next_obs_that_is_no_longer_frames_keeps_its_compact_form(tmp_path):
    options = {"frames": Frames(1), "fields": {"obs": Field(quantize=(0, 255))}}
    saved = filled(ReplayBuffer(9, **options, **ON_TARGET), transitions([0, 1, 5]))
    assert everything(reloaded(saved, tmp_path, Keys(next_obs=None)))["next_obs"].tolist() == [1, 2, 6]


def test_a_buffer_without_rows_takes_the_keys(tmp_path):
    cleared = filled(ReplayBuffer(9, frames=Frames(1), **ON_TARGET), transitions([0]) | {"cost": [1]})
    cleared.clear()
    for saved in (ReplayBuffer(9, **ON_TARGET), cleared):
        loaded = filled(reloaded(saved, tmp_path, Keys(sums=["cost"])), transitions([0, 1]) | {"cost": [1, 1]})
        assert everything(loaded, n_step=2, gamma=1)["cost"].tolist() == [2, 1]


def test_keys_that_do_not_fit_are_refused_by_name(tmp_path):
    steps = transitions([0, 1]) | {"other": np.float32([0, 1]), "wide": np.ones((3, 2))}
    saved = filled(ReplayBuffer(9, frames=Frames(1), fields={"wide": Field(batch_dim=1)}, **ON_TARGET), steps)
    for keys, message in [
        (Keys(episode="run"), "Keys.episode needs field 'run'"),
        (Keys(sums=["wide"]), "'wide' is in Keys.sums.*batch_dim"),
        (Keys(obs="other"), "other fields as frames.*extend_episodes"),
        ({"episode": "other"}, r"keys must be Keys\(\.\.\.\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            reloaded(saved, tmp_path, keys)


def test_damage_is_found_before_roles_change(tmp_path):
    filled(ReplayBuffer(9, **ON_TARGET), transitions([0, 1])).save(path := tmp_path / "saved")
    path.write_bytes(path.read_bytes()[:-1] + b"\x07")
    with pytest.raises(CheckpointError, match="checksum"):
        ReplayBuffer.load(path, keys=Keys(next_obs=None), **PLACE)


def test_a_state_of_this_release_still_needs_the_same_keys():
    state = filled(ReplayBuffer(9, **ON_TARGET), transitions([0, 1])).state_dict()
    with pytest.raises(CheckpointError, match=r"it has keys=Keys\(\).*load\(path, keys=Keys\(next_obs=None\)\)"):
        ReplayBuffer(9, keys=Keys(next_obs=None), **ON_TARGET).load_state_dict(state)


@pytest.mark.parametrize(
    "field", [Field(store=torch.half), Field(quantize=(0, 255)), Field(dtype=torch.int32)], ids=repr
)
def test_a_field_that_gains_a_role_is_stored_as_the_role_needs(tmp_path, field):
    info = {"cost": [1.0, 2, 4], "done": [0.0, 1, 0], "kept": [1.0, 1, 1], "run": [3.0, 3, 3], "other": [7.0, 8, 9]}
    steps = {"obs": [0, 1, 2], "next_obs": [1, 2, 3], "reward": [1, 1, 1], "info": info}
    saved = filled(ReplayBuffer(9, fields={"info": field}, **ON_TARGET), steps)
    roles = {"truncated": ("info", "done"), "discount": ("info", "kept"), "episode": ("info", "run")}
    loaded = reloaded(saved, tmp_path, Keys(sums=[("info", "cost")], terminated=None, **roles))
    for buffer in (loaded, reloaded(loaded, tmp_path, None)):
        batch = everything(buffer, n_step=3, gamma=1)
        assert (batch["info", "cost"].tolist(), batch["info", "other"].tolist()) == ([3, 2, 4], [7, 8, 9])


@pytest.mark.parametrize("saved_keys", [Keys(), Keys(next_obs=None)], ids=repr)
@pytest.mark.parametrize("frames", [None, Frames(1, spare=1)], ids=repr)
def test_extend_episodes_compares_a_pair_that_the_source_did_not(saved_keys, frames):
    steps = transitions([0, 1, 50, 51], reward=[1, 1, 100, 100])
    steps["ns"] = steps.pop("next_obs")
    moved = ReplayBuffer(9, frames=frames, keys=Keys(next_obs="ns"), **ON_TARGET)
    moved.extend_episodes(filled(ReplayBuffer(9, keys=saved_keys, **ON_TARGET), steps))
    assert everything(moved, n_step=3, gamma=1)["reward"].tolist() == [2, 1, 200, 100]
