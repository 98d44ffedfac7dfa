"""slice_len, beside TorchRL's SliceSampler."""

import collections
import pickle
import re

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

from gpureplay import EmptyBufferError, Frames, Keys
from tests.torchrl.streams import stream

EPISODES = [0] * 3 + [1] * 2 + [2] * 6  # slices of 3 start at 0, 5, 6, 7 and 8
ENDS = [[t in (2, 4)] for t in range(11)]


def starts(sample, length=3):
    shown = sample["observation"].reshape(-1, length)
    assert (shown.diff() == 1).all()
    return shown[:, 0].long().tolist()


def by_start(sample):
    return dict(zip(starts(sample), sample.cpu().reshape(-1, 3), strict=True))


@pytest.mark.parametrize("flags", [True, False], ids=["flags", "ids alone"])
def test_slices_are_laid_out_as_torchrls(make, flags):
    torch.manual_seed(0)
    entries = {("collector", "traj_ids"): EPISODES, "is_init": [[t in (0, 3, 5)] for t in range(11)]}
    data = stream(range(11), entries | {("next", "done"): ENDS, ("next", "terminated"): ENDS})[0]
    data["agents"] = TensorDict(x=torch.rand(11, 2, 4), batch_size=[11, 2])
    data = data if flags else data.exclude(("next", "done"), ("next", "terminated"))
    ours = make(20, slice_len=3)
    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(20), sampler=SliceSampler(slice_len=3))
    for buffer in (ours, theirs):
        buffer.extend(data.clone())
    got, expected = by_start(ours.sample(300)), by_start(theirs.sample(300))
    assert got.keys() == expected.keys() == {0, 5, 6, 7, 8}
    for start, one in got.items():
        assert one["agents"].batch_size == (3, 2)
        torch.testing.assert_close(
            one.to_dict(), expected[start].set("index", expected[start]["index"].flatten()).to_dict()
        )
    torch.testing.assert_close(ours[:].cpu().exclude("index").to_dict(), data.to_dict())


def test_every_slice_is_equally_likely(make):
    buffer = make(20, slice_len=3)
    buffer.extend(stream(range(11), {"episode": EPISODES})[0])
    counts = collections.Counter(starts(buffer.sample(3 * 2000)))
    assert len(counts) == 5 and all(330 < count < 470 for count in counts.values())  # 4 standard deviations


@pytest.mark.parametrize("chunk", [1, 4, 11])
@pytest.mark.parametrize("num_envs", [None, 1])
@pytest.mark.parametrize("name", [("next", "done"), ("next", "truncated"), "over", "episode"], ids=str)
def test_episodes_continue_across_writes_and_end_where_the_data_says(make, name, num_envs, chunk):
    data = stream(range(11), {name: EPISODES if name == "episode" else ENDS}).select("observation", name)
    buffer = make(20, slice_len=3, num_envs=num_envs, keys=Keys(terminated="over") if name == "over" else Keys())
    for part in data.split(chunk, 1):
        buffer.extend(part if num_envs else part[0])
    assert set(starts(buffer.sample(300))) == {0, 5, 6, 7, 8}


@pytest.mark.parametrize(("num_envs", "expected"), [(2, {0, 1, 2, 3, 10, 11, 12, 13}), (None, {0, 3, 10, 13})])
def test_no_slice_joins_two_envs(make, num_envs, expected):
    data, buffer = (
        torch.cat([stream(range(6)), stream(range(10, 16))]).select("observation"),
        make(20, slice_len=3, num_envs=num_envs),
    )
    index = torch.cat([buffer.extend(part) for part in data.split(3, 1)], 1)
    sample = buffer.sample(300)
    assert set(starts(sample)) == expected
    assert buffer[sample["index"]]["observation"].equal(sample["observation"])
    assert buffer[index]["observation"].cpu().equal(data["observation"])


def test_a_slice_has_its_first_rows_priority(make):
    buffer = make(20, slice_len=3, alpha=1, beta=1)
    buffer.extend(stream(range(4))[0])
    buffer.update_priority([0, 1, 2, 3], [1.0, 4.0, 9.0, 9.0])
    weights = {start: one["priority_weight"].tolist() for start, one in by_start(buffer.sample(60)).items()}
    assert weights == {0: [1] * 3, 1: [pytest.approx(0.25)] * 3}


def test_each_slice_comes_once_an_epoch(make):
    buffer = make(20, slice_len=3, batch_size=6, replace=False)
    buffer.extend(stream(range(11), {"episode": EPISODES})[0])
    batches = list(buffer)
    assert ([len(batch) for batch in batches], sorted(starts(torch.cat(batches)))) == ([6, 6, 3], [0, 5, 6, 7, 8])


def test_stacks_stay_in_their_episode_also_after_a_pickle(make):
    buffer = make(20, slice_len=2, frames=Frames(2, stacked=False, spare=1))
    buffer.extend(stream(range(4), {"episode": [0, 0, 1, 1]})[0])
    buffer = pickle.loads(pickle.dumps(buffer))
    assert buffer[:]["observation"].flatten(1).tolist() == [[0, 0], [0, 1], [2, 2], [2, 3]]
    assert buffer.sample(60)["observation"].reshape(-1, 4).unique(dim=0).tolist() == [[0, 0, 0, 1], [2, 2, 2, 3]]


def test_misuse_names_the_cause(make):
    short = make(20, slice_len=3)
    short.extend(stream(range(2))[0])
    for call, error, message in [
        (lambda: make(20, slice_len=3, batch_size=4), ValueError, "a multiple of slice_len=3"),
        (lambda: short.sample(4), ValueError, "a multiple of slice_len=3"),
        (lambda: short.sample(3), EmptyBufferError, "no window of 3 steps"),
        (lambda: make(20, slice_len=3, num_envs=1, n_step=2, gamma=1), ValueError, "takes no n_step"),
        (lambda: make(20, slice_len=0), ValueError, "slice_len must be at least 1"),
        (lambda: make(20, slice_len=3, keys=Keys(truncated="over")).extend(stream([0])), ValueError, "'over'"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(
    ("name", "values", "keys"),
    [
        ("episode_index", EPISODES, Keys(episode="episode_index")),
        ("done", ENDS, Keys(truncated="done")),
    ],
)
def test_an_entry_that_may_mark_episodes_is_refused_until_it_has_a_role(make, name, values, keys):
    data = stream(range(11), {name: values})[0].select("observation", name)
    unnamed, named = make(20, slice_len=3), make(20, slice_len=3, keys=keys)
    for buffer in (unnamed, named):
        buffer.extend(data)
    with pytest.raises(ValueError, match=re.escape(f"keys={keys!r}")):
        unnamed.sample(3)
    assert set(starts(named.sample(300))) == {0, 5, 6, 7, 8}


def test_the_info_can_be_left_out(make):
    buffer = make(20, slice_len=3, alpha=1)
    buffer.extend(stream(range(4))[0])
    sample, info = buffer.sample(6, return_info=True, include_info=False)
    assert set(info) == {"index", "priority_weight"} and set(sample.keys()) == {"observation", "next"}
