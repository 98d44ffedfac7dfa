"""replace=False, beside TorchRL's SamplerWithoutReplacement."""

import io
import pickle

import pytest
import torch
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer

from gpureplay import EmptyBufferError
from tests.torchrl.streams import stream


@pytest.fixture
def pair(make):
    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(10), sampler=SamplerWithoutReplacement(), batch_size=4)
    return make(10, batch_size=4, replace=False), theirs


def shown(*batches):
    return [int(number) for batch in batches for number in batch["observation"].flatten()]


def test_an_epoch_gives_each_row_once_in_a_new_order(pair):
    for buffer in pair:
        buffer.extend(stream(range(13))[0])
        first, second = list(buffer), [buffer.sample() for _ in range(3)]
        assert [len(batch) for batch in first + second] == [4, 4, 2] * 2
        assert sorted(shown(*first)) == sorted(shown(*second)) == list(range(3, 13))
    assert len({tuple(shown(*pair[0])) for _ in range(5)}) == 5


@pytest.mark.filterwarnings("ignore:Got conflicting batch_sizes")
def test_iteration_finishes_the_epoch_that_sample_began(pair):
    for buffer in pair:
        buffer.extend(stream(range(10))[0])
        assert sorted(shown(buffer.sample(3), *buffer)) == list(range(10))
        assert len(buffer.sample(99)) == 10


def test_growing_or_emptying_starts_a_new_epoch(pair):
    for buffer in pair:
        buffer.extend(stream(range(6))[0])
        buffer.sample()
        buffer.extend(stream([6, 7])[0])
        assert sorted(shown(*buffer)) == list(range(8))
        buffer.sample()
        buffer.empty()
        buffer.extend(stream(range(20, 28))[0])
        assert sorted(shown(*buffer)) == list(range(20, 28))


def test_a_new_row_takes_over_the_turn_of_the_one_it_replaces(pair):
    for buffer in pair:
        buffer.extend(stream(range(10))[0])
        seen = shown(buffer.sample())
        buffer.extend(stream(range(10, 15))[0])
        rest = shown(*buffer)
        assert sorted(number % 10 for number in seen + rest) == list(range(10)) and min(rest) >= 5


def test_n_step_rows_of_many_envs_come_once(make):
    buffer = make(9, num_envs=2, n_step=2, gamma=1, batch_size=3, replace=False)
    buffer.extend(torch.cat([stream(range(5)), stream(range(10, 15))]))
    rows = torch.cat(list(buffer))
    steps = dict(zip(shown(rows), rows["steps_to_next_obs"].tolist(), strict=True))
    assert (len(rows), steps) == (8, {1: 2, 2: 2, 3: 2, 4: 1, 11: 2, 12: 2, 13: 2, 14: 1})


@pytest.mark.parametrize("way", ["state_dict", "pickle"])
def test_a_restored_buffer_goes_on_with_its_epoch(make, way):
    first, second = (make(10, batch_size=4, replace=False) for _ in range(2))
    first.extend(stream(range(10))[0])
    first.sample()
    if way == "pickle":
        second = pickle.loads(pickle.dumps(first))
    else:
        torch.save(first.state_dict(), file := io.BytesIO())
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    rest = shown(*first, *first)
    assert (len(rest), shown(*second, *second)) == (16, rest)


def test_misuse_names_the_cause(make):
    with pytest.raises(ValueError, match="takes no alpha"):
        make(10, replace=False, alpha=0.6)
    with pytest.raises(EmptyBufferError):
        make(10, replace=False).sample(2)
