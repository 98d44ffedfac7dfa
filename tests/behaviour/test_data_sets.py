"""`extend_episodes` of data as people hold it: on disk, or with a first axis that is not time."""

import collections

import numpy as np
import pytest
import torch

from gpureplay import Field, Frames, Keys
from gpureplay._moving import destination
from tests.behaviour.helpers import assert_same, everything, filled, numbered, transitions, warns_once
from tests.behaviour.test_moving import by_env

ROWS = np.random.default_rng(0).random((9, 4), np.float32)
STACKS = np.stack([ROWS[:-2], ROWS[1:-1], ROWS[2:]], 1)
IMAGES = np.random.default_rng(1).random((4, 4, 8, 8), np.float32)

TRANSITIONS = {
    "vectors": lambda t: {"obs": ROWS[t], "action": 1, "reward": 1.0, "next_obs": ROWS[t + 1], "terminated": False},
    "no action": lambda t: {"obs": ROWS[t], "reward": np.float32(1), "next_obs": ROWS[t + 1]},
    "as long an action": lambda t: {"obs": ROWS[t], "action": ROWS[t], "reward": 1.0, "next_obs": ROWS[t + 1]},
    "a shorter action": lambda t: {"obs": ROWS[t], "action": ROWS[t, :2], "reward": 1.0},
    "no next_obs": lambda t: {"obs": ROWS[t].tolist(), "action": 2},
    "zeros": lambda t: {"obs": torch.zeros(4), "next_obs": torch.zeros(4), "terminated": False},
    "other names": lambda t: {"state": STACKS[t], "next_state": STACKS[t] + 1, "done": False},
    "stacks": lambda t: {"obs": STACKS[t], "action": 0, "reward": 0.0, "next_obs": STACKS[t + 1]},
    "nested": lambda t: {"obs": {"a": STACKS[t], "b": ROWS[t, :3]}, "reward": 0.0},
    "one more than the action": lambda t: {"obs": ROWS[t], "action": ROWS[t, :3], "reward": 1.0, "terminated": False},
    "two floats": lambda t: {"obs": ROWS[t, :2], "action": ROWS[t, :1], "reward": 1.0},
    "images": lambda t: {"obs": IMAGES[t], "action": ROWS[t], "reward": 1.0, "next_obs": IMAGES[t + 1]},
    "an image": lambda t: {"obs": IMAGES[t], "action": ROWS[t], "reward": 1.0},
    "one more channel": lambda t: {"obs": IMAGES[t], "action": ROWS[t, :3], "reward": 1.0},
    "a matrix": lambda t: {"obs": IMAGES[t, 0], "action": IMAGES[t, 0, 0], "done": 0, "next_obs": IMAGES[t + 1, 0]},
    "Dict": lambda t: {"obs": {"image": IMAGES[t], "place": ROWS[t]}, "action": ROWS[t], "done": False},
    "unknown names": lambda t: {"obs": ROWS[t], "a": 1, "r": 1.0, "next_obs": ROWS[t + 1]},
    "no number": lambda t: {"obs": ROWS[t], "action": ROWS[t], "next_obs": ROWS[t + 1]},
    "numbers": lambda t: {"obs": t, "reward": 0.0},
}


@pytest.mark.parametrize("transition", TRANSITIONS.values(), ids=TRANSITIONS)
@pytest.mark.parametrize("form", [list, iter], ids=["list", "iterator"])
def test_single_transitions_are_refused(target, form, transition):
    buffer = target.replay(40)
    with pytest.raises(ValueError, match=r"buffer\.add\(transition\)"):
        buffer.extend_episodes(form([transition(t) for t in range(3)]))
    assert buffer.nbytes == 0
    buffer.add(transition(0))
    with pytest.raises(ValueError, match="episode 0"):
        buffer.extend_episodes(form([transition(1)]))
    assert len(buffer) == 1


@pytest.mark.parametrize(
    "episode",
    [
        {"obs": ROWS, "task": 3},
        {"obs": ROWS, "reward": 1.0, "terminated": np.arange(9) == 8},
        {"obs": ROWS, "action": ROWS[:, 0], "reward": 0.0, "terminated": False},
        {"obs": np.arange(9), "next_obs": torch.arange(1, 10), "reward": 1.0},
    ],
    ids=["a constant", "flags", "two fields", "a stream"],
)
def test_a_number_stands_for_every_step_of_what_is_plainly_an_episode(target, episode):
    buffer = target.replay(9)
    buffer.extend_episodes([episode])
    assert [len(each.ids) for each in buffer.episodes()] == [9]


@pytest.mark.parametrize(
    ("episode", "steps"),
    [
        ({"obs": ROWS[:2], "action": ROWS[:1, 0], "reward": 1.0, "terminated": True}, 1),
        ({"obs": np.arange(2), "action": [1], "reward": 1.0}, 1),
        ({"obs": ROWS[:1], "action": 1, "reward": 1.0, "next_obs": ROWS[1:2]}, 1),
        ({"obs": IMAGES[0], "action": np.arange(3), "reward": 1.0}, 3),
        ({"obs": IMAGES[0], "action": ROWS[:4], "reward": 1.0}, 4),
        ({"obs": ROWS[:-1, 0], "action": ROWS[1:, 1], "next_obs": ROWS[1:, 0]}, 8),
    ],
)
def test_short_episodes_are_not_taken_for_transitions(target, episode, steps):
    buffer = target.replay(9)
    buffer.extend_episodes([episode])
    assert len(buffer) == steps


OBS = np.arange(36.0).reshape(3, 6, 2)
PAIR = {"obs": OBS[:, :-1], "next_obs": OBS[:, 1:]}
STACKED = {
    "a pair": PAIR,
    "a pair and rewards": PAIR | {"reward": np.ones((3, 5)), "success": np.ones(3)},
    "one episode": {name: leaf[:1] for name, leaf in PAIR.items()},
    "flags": PAIR | {"terminated": np.zeros((3, 5), bool)},
    "one more obs": {"obs": OBS, "action": np.ones((3, 5, 1))},
}


@pytest.mark.parametrize("data", STACKED.values(), ids=STACKED)
def test_stacked_episodes_are_refused_with_advice_that_works(target, data):
    buffer, episodes = target.replay(15), len(data["obs"])
    with pytest.raises(ValueError, match=r"\[episodes, 5, \.\.\.\]") as caught:
        buffer.extend_episodes(data)
    assert buffer.nbytes == 0
    if "success" not in data:
        buffer.extend_episodes(eval(str(caught.value).split("one by one: ")[1], {"data": data, "episodes": episodes}))
        assert [len(episode.ids) for episode in buffer.episodes()] == [5] * episodes


def test_rows_that_have_a_second_axis_are_no_stacked_episodes(target):
    stream = {"obs": OBS[:-1], "next_obs": OBS[1:]}
    for data, ends in [(stream, None), (PAIR | {"reward": np.ones(3)}, None), (PAIR, [3])]:
        (buffer := target.replay(3)).extend_episodes(data, ends=ends)
        assert_same(everything(buffer)["obs"], data["obs"])


def test_a_batch_is_cut_where_its_ids_do_not_follow_and_refused_if_most_do_not(target):
    old, new = filled(target.replay(12, num_envs=2), numbered(6, 2) | {"terminated": False}), target.replay(12)
    for ids, message in [(old.ids(), "pass the buffer"), ([8, 10, 12], "not real")]:
        with pytest.raises(ValueError, match=message):
            new.extend_episodes(old.get(ids))
    new.extend_episodes(old.get([0, 2, 4, 7, 9]))
    new.extend_episodes(old.get([5, 1]), ends=[2])
    assert by_env(new) == [[[0, 2, 4], [7, 9], [5], [1]]]


@pytest.mark.parametrize("form", [list, collections.deque])
@pytest.mark.parametrize("kind", ["batch_dim", "lists", "one more obs"])
def test_exactly_the_newest_rows_of_a_sequence_longer_than_a_block_stay(target, monkeypatch, form, kind):
    def episode(x):
        if kind == "batch_dim":
            return {"state": np.stack([x, x]), "x": x}
        return {"x": x.tolist()} if kind == "lists" else {"obs": np.append(x, -1), "x": x}

    monkeypatch.setattr(destination, "CHUNK_ITEMS", 4)
    buffer = target.replay(12, num_envs=3, fields={"state": Field(batch_dim=1)} if kind == "batch_dim" else None)
    with warns_once("so 19 of the source's 31"):
        buffer.extend_episodes(
            form(map(episode, np.split(np.arange(31), [2, 4, 5, 14, 15, 26, 28]))), overflow="newest"
        )
    assert sorted(everything(buffer)["x"].tolist()) == list(range(19, 31))


class OnDisk:
    """It is read as HDF5 and zarr arrays are, and notes the size of each read."""

    def __init__(self, array, chunks):
        self._array, self.shape, self.chunks, self.reads = array, array.shape, chunks, []

    def __getitem__(self, index):
        self.reads.append(self._array[index].size)
        return self._array[index].copy()

    def __array__(self, *arguments, **options):
        return self[...]


@pytest.mark.parametrize("chunk", [None, 7, 200])
@pytest.mark.parametrize("flat", [False, True], ids=["an episode", "flat"])
def test_arrays_on_disk_are_read_by_blocks_and_no_chunk_is_read_for_each_block(target, monkeypatch, flat, chunk):
    monkeypatch.setattr(destination, "CHUNK_ITEMS", 10)
    obs, state = np.arange(201.0), np.arange(400).reshape(2, 200)
    steps = {"obs": obs[:-1], "next_obs": obs[1:]} if flat else {"obs": obs}
    steps = {name: OnDisk(array, chunk and (chunk,)) for name, array in steps.items()}
    steps["state"] = OnDisk(state, chunk and (1, chunk))
    buffer = target.replay(200, fields={"state": Field(batch_dim=1)})
    buffer.extend_episodes(steps if flat else [steps])
    assert_same(everything(buffer), {"obs": obs[:-1], "next_obs": obs[1:], "state": state})
    assert max(steps["state"].reads) <= 2 * (200 if chunk == 200 else 21) and sum(steps["state"].reads) < 8 * state.size


@pytest.fixture(params=["h5py", "zarr"])
def group(request, tmp_path):
    library = pytest.importorskip(request.param)
    if request.param == "zarr":
        yield library.open_group(tmp_path / "data", mode="w")
    else:
        with library.File(tmp_path / "data", "w") as file:
            yield file


def test_a_flat_group_needs_ends_or_flags(target, group):
    group["x"], group.create_group("more")["y"], buffer = np.arange(5), ROWS[:5], target.replay(5)
    with pytest.raises(ValueError, match="nothing in it shows where episodes end"):
        buffer.extend_episodes(group)
    buffer.extend_episodes(group, ends=[2, 5])
    assert by_env(buffer) == [[[0, 1], [2, 3, 4]]]
    assert_same(everything(buffer)["more"], {"y": ROWS[:5]})


@pytest.mark.parametrize("form", [list, iter], ids=["list", "iterator"])
def test_groups_are_episodes(target, group, form):
    for name, obs in {"a": [1, 2, 3], "b": [7, 8]}.items():
        episode = group.create_group(name)
        episode.create_group("seen")["frame"], episode["reward"] = np.array(obs), np.ones(len(obs) - 1)
    buffer = target.replay(9, keys=Keys(obs="seen"), frames=Frames(2, stacked=False))
    buffer.extend_episodes(form([group["a"], {"seen": group["b/seen"], "reward": group["b/reward"]}]))
    assert everything(buffer)["next_obs", "frame"].tolist() == [[1, 2], [2, 3], [7, 8]]


def test_an_array_that_cannot_be_read_is_named_and_earlier_episodes_stay(target):
    class Damaged(OnDisk):
        def __getitem__(self, index):
            if index[0].stop > 3:
                raise OSError("bad chunk")
            return super().__getitem__(index)

    steps, buffer = transitions([0, 1, 5, 6, 7]), target.replay(9)
    with pytest.raises(OSError, match=r"episode 1.*'obs' cannot be read: bad chunk"):
        buffer.extend_episodes(steps | {"obs": Damaged(steps["obs"], (1,))})
    assert by_env(buffer, "obs") == [[[0, 1]]]
