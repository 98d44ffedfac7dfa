"""A read that depends on episodes is refused while most rows do not follow the row before them."""

import copy
import pickle

import numpy as np
import pytest
import torch

from gpureplay import Frames, Hindsight, Keys, ReplayBuffer
from tests.behaviour.helpers import (
    advised_keys,
    assert_same,
    everything,
    filled,
    not_interpreted,
    transitions,
)

REFUSAL = r"(?s)no stream.*num_envs=.*extend_episodes.*keys=Keys\(.*next_obs=None"
TWO_ENVS = np.arange(6)[:, None] + [0, 100]


def walk(steps, seed=0):
    """One stream, of observations that never repeat."""
    path = np.random.default_rng(seed).random((steps + 1, 2), np.float32)
    return {"obs": path[:-1], "next_obs": path[1:], "reward": np.ones(steps, "f4"), "terminated": np.zeros(steps, bool)}


def two_walks(target):
    buffer = target.replay(40, num_envs=2)
    for env in range(2):
        buffer.extend(walk(20, env), env=env)
    return buffer


def is_refused(buffer):
    """On a GPU that has found a stream before, the first read may go ahead and leave a fault."""
    try:
        buffer.episode_bounds([0])
        buffer.check()
    except (ValueError, RuntimeError) as error:
        assert "no stream" in str(error)
        return True
    return False


def test_two_envs_in_one_stream_are_refused_and_num_envs_mends_that(target):
    buffer = target.replay(20)
    for step in TWO_ENVS:
        buffer.extend(transitions(step, reward=step))
    with pytest.raises(ValueError, match=REFUSAL) as refusal:
        buffer.get([0], n_step=2, gamma=1)
    assert "in 11 of them 'obs'" in str(refusal.value) and "only 0 follow" in str(refusal.value)
    mended = filled(target.replay(20, num_envs=2), transitions(TWO_ENVS, reward=TWO_ENVS))
    assert mended.get([0, 1], n_step=2, gamma=1)["reward"].tolist() == [1, 201]


READS = {
    "n_step": lambda buffer: buffer.sample(2, n_step=2, gamma=1),
    "epochs": lambda buffer: buffer.epochs(2, n_step=2, gamma=1),
    "bounds": lambda buffer: buffer.episode_bounds([0]),
    "goals": lambda buffer: buffer.goal_ids([0]),
    "hindsight": lambda buffer: buffer.sample(2, hindsight=Hindsight(torch.eq)),
    "episodes": lambda buffer: buffer.episodes(),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_every_read_of_episodes_is_refused_each_time_and_changes_nothing(target, read):
    steps = transitions(TWO_ENVS.ravel())
    steps |= {name: {"achieved_goal": steps[name], "desired_goal": steps[name]} for name in ("obs", "next_obs")}
    buffer, untouched = (filled(target.replay(20), steps) for _ in range(2))
    for _ in range(2):
        with pytest.raises(ValueError, match=REFUSAL):
            read(buffer)
    assert_same(buffer.sample(8, gamma=0.5).ids, untouched.sample(8).ids)
    buffer.check()


@pytest.mark.parametrize("boundary", ["inside", "pad", "cross"])
def test_windows_are_refused_for_that_and_not_as_an_empty_buffer(target, boundary):
    buffer = filled(target.sequences(20, 2, boundary=boundary), transitions(TWO_ENVS.ravel()))
    for read in (lambda: buffer.sample(1), lambda: buffer.get([0])):
        with pytest.raises(ValueError, match=REFUSAL):
            read()


@pytest.mark.parametrize("frames", [None, Frames(1, spare=1), Frames(1, stacked=False, spare=1)], ids=repr)
def test_no_other_read_is_refused(target, frames):
    buffer = filled(target.replay(20, frames=frames), transitions(TWO_ENVS.ravel()))
    assert everything(buffer, gamma=0.5)["next_obs"].flatten().tolist() == (TWO_ENVS.ravel() + 1).tolist()
    assert len(buffer.sample(4).ids) == len(next(buffer.epochs(4)).ids) == 4
    buffer.check()


def test_perturbed_observations_follow_the_advice_in_a_new_buffer_and_in_a_saved_one(target, tmp_path):
    steps = transitions(np.arange(4), np.arange(4) + 1.01, reward=[1, 2, 4, 8], truncated=[0, 0, 1, 0])
    buffer = filled(target.replay(9, keys=Keys(reward="reward")), steps)
    keys = advised_keys(lambda: buffer.sample(1, n_step=2, gamma=1), "perturbed")
    assert repr(keys) == "Keys(next_obs=None, reward='reward')"
    buffer.save(tmp_path / "saved")
    moved = target.replay(9, keys=keys)
    moved.extend_episodes(buffer)
    loaded = ReplayBuffer.load(tmp_path / "saved", keys=keys, **target.place)
    for mended in (filled(target.replay(9, keys=keys), steps), loaded, moved):
        batch = everything(mended, n_step=2, gamma=1)
        assert batch["reward"].tolist() == [3, 6, 4, 8]
        assert_same(batch["next_obs"], steps["next_obs"][[1, 2, 2, 3]])


def test_frames_that_are_normalized_afresh_at_each_write(target, tmp_path):
    steps, frames = transitions([1, 2, 3, 4], [2.5, 3.5, 4.5, 5.5]), Frames(3, stacked=False, spare=3)
    buffer = filled(target.replay(9, frames=frames), steps)
    assert everything(buffer, fields=["reward"])["reward"].tolist() == [1] * 4
    keys = advised_keys(lambda: buffer.sample(1), "perturbed")
    buffer.save(tmp_path / "saved")
    loaded = ReplayBuffer.load(tmp_path / "saved", keys=keys, **target.place)
    for mended in (filled(target.replay(9, frames=frames, keys=keys), steps), loaded):
        assert everything(mended)["obs"].tolist() == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4]]
        assert everything(mended)["next_obs"].tolist() == [2.5, 3.5, 4.5, 5.5]


NOT_STREAMS = {
    "interleaved": lambda target: everything(two_walks(target)),
    "drawn": lambda target: filled(target.replay(20), walk(20)).sample(9),
    "n-step": lambda target: everything(filled(target.replay(9), walk(9)), n_step=2, gamma=1.0),
}


@not_interpreted
@pytest.mark.parametrize("make", NOT_STREAMS.values(), ids=NOT_STREAMS)
@pytest.mark.parametrize("write", ["extend", "flat data set", "one item"])
def test_another_buffers_rows_are_no_stream_however_they_are_written(target, make, write):
    rows, buffer = make(target), target.replay(99)
    buffer.extend(rows) if write == "extend" else buffer.extend_episodes([rows] if write == "one item" else rows)
    assert is_refused(buffer)


def test_extend_episodes_mends_those_and_a_reshaped_data_set(target):
    from_a_buffer, from_arrays = target.replay(40), target.replay(160, num_envs=4)
    from_a_buffer.extend_episodes(two_walks(target))
    assert [len(episode.ids) for episode in from_a_buffer.episodes()] == [20, 20]
    reshaped = {name: leaf.reshape(10, 4, *leaf.shape[1:]) for name, leaf in walk(40).items()}
    assert is_refused(filled(target.replay(40, num_envs=4), reshaped))
    from_arrays.extend_episodes(walk(40))
    assert [len(episode.ids) for episode in from_arrays.episodes()] == [40]


def test_only_breaks_that_nothing_else_shows_count(target):
    unrelated = np.arange(8) * 10
    by_calls = target.replay(9)
    for obs in unrelated:
        by_calls.end_episodes()
        by_calls.extend(transitions([obs]))
    by_items = target.replay(9)
    by_items.extend_episodes([transitions([obs]) for obs in unrelated])
    by_flags = filled(target.replay(9), transitions(unrelated, truncated=True))
    by_ids = filled(target.replay(9, keys=Keys(episode="run")), transitions(unrelated) | {"run": unrelated})
    for buffer in (by_calls, by_items, by_flags, by_ids):
        assert everything(buffer, n_step=2, gamma=1).steps.tolist() == [1] * 8


@pytest.mark.parametrize("kind", ["replay", "frames", "windows"])
def test_the_breaks_must_outnumber_the_live_rows_that_follow(target, kind):
    buffer = (
        target.sequences(5, 2, boundary="inside")
        if kind == "windows"
        else target.replay(5, frames=Frames(1, spare=1) if kind == "frames" else None)
    )
    verdicts = [is_refused(filled(buffer, transitions([obs]))) for obs in [0, 1, 2, 3, 4, 10, 20, 30, 31, 32, 33]]
    assert verdicts == [False] * 7 + [True, True, False, False]
    assert is_refused(filled(buffer, transitions([50, 60, 70, 80, 81])))
    for each in (copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))):
        assert is_refused(each)
    buffer.keep_newest(3)
    assert not is_refused(buffer)
    assert is_refused(filled(buffer, transitions([90])))
    buffer.clear()
    assert not is_refused(filled(buffer, transitions([0])))


def test_stacks_that_would_be_stacked_again_are_refused(target):
    frames = Frames(3, stacked=False)
    old = filled(target.replay(9, frames=frames), walk(9))
    for method in ("extend", "extend_episodes"):
        with pytest.raises(ValueError, match=r"already.*stacked=True"):
            getattr(target.replay(9, frames=frames), method)({k: v.cpu() for k, v in everything(old).items()})


@pytest.mark.parametrize("method", ["extend", "extend_episodes"])
def test_whole_episodes_may_be_read_in_any_order(target, method):
    old, new = filled(target.replay(9), transitions([0, 1, 5, 6], terminated=[0, 1, 0, 1])), target.replay(9)
    getattr(new, method)(old.get([2, 3, 0, 1]))
    assert [episode["obs"].tolist() for episode in new.episodes()] == [[5, 6], [0, 1]]


@pytest.mark.parametrize("name", ["ns", "s[1]", ("after", "obs")], ids=str)
def test_the_advice_keeps_a_next_observation_of_any_name_at_the_last_step(target, name):
    steps = transitions([0, 7, 14, 21], [1, 2, 51, 52])
    steps |= {name: steps.pop("next_obs")} if isinstance(name, str) else {"after": {"obs": steps.pop("next_obs")}}

    def read(keys):
        return filled(target.replay(9, keys=keys), steps).get([0], n_step=3, gamma=1)

    assert read(advised_keys(lambda: read(Keys(next_obs=name)), "perturbed"))[name].item() == 51


def test_a_next_observation_beside_obs_in_one_nested_field_is_to_be_moved_out(target):
    steps, keys = transitions([0, 7, 14]), Keys(obs=("seen", "now"), next_obs=("seen", "then"))
    steps["seen"] = {"now": steps.pop("obs"), "then": steps.pop("next_obs")}
    with pytest.raises(ValueError, match="as a top-level field 'next_obs'"):
        filled(target.replay(9, keys=keys), steps).get([0], n_step=3, gamma=1)
    steps["next_obs"] = steps["seen"].pop("then")
    mended = filled(target.replay(9, keys=Keys(obs=keys.obs, next_obs=None)), steps).get([0], n_step=3, gamma=1)
    assert (mended["seen", "now"].item(), mended["next_obs"].item()) == (0, 15)


def test_a_jump_from_a_row_that_has_left_is_not_carried_to_another_buffer(target):
    source, destination = filled(target.replay(3), transitions([0, 10, 11, 20])), target.replay(30)
    destination.extend_episodes([transitions([5])])
    destination.extend_episodes(source)
    assert not is_refused(source) and not is_refused(destination)
    assert [episode["obs"].tolist() for episode in destination.episodes()] == [[5], [10, 11], [20]]
