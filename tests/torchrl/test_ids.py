"""With a capacity an index is an id. Where a program means TorchRL's positions, it is refused."""

import pytest
import torch

from tests.torchrl.streams import stream


@pytest.fixture
def wrapped(make):
    """It has the ids 2 to 5."""
    buffer = make(4, alpha=1, beta=1)
    buffer.extend(stream(range(6))[0])
    return buffer


def is_uniform(buffer):
    return (buffer.sample(40)["priority_weight"] == 1).all()


def test_a_pair_of_env_and_time_is_refused(make):
    buffer = make(10, num_envs=2)
    buffer.extend(torch.cat([stream(range(3)), stream(range(10, 13))]))
    for call in (lambda: buffer[1, 2], lambda: buffer[:, 0], lambda: buffer.__setitem__((1, 2), buffer[[1, 2]])):
        with pytest.raises(TypeError, match=r"no env axis.*ndim=2"):
            call()


@pytest.mark.parametrize("sampled", [False, True])
def test_all_positions_are_refused_after_a_wrap(wrapped, target, sampled):
    if sampled:
        wrapped.sample(2)
    for index in (torch.arange(4, device=target.device), range(4), [0, 1]):
        with pytest.raises(IndexError, match=r"not a position"):
            wrapped.update_priority(index, torch.arange(len(index)) + 1.0)
    assert is_uniform(wrapped)
    wrapped.update_priority(wrapped[:]["index"][[0, 1]], 0.0)  # as the message says
    assert set(wrapped.sample(40)["index"].tolist()) == {4, 5}


@pytest.mark.parametrize("index", [1, [3, 0], torch.tensor([[1], [2]])], ids=repr)
def test_any_evicted_position_is_refused_before_the_first_sample(wrapped, index):
    with pytest.raises(IndexError, match="not a position"):
        wrapped.update_priority(index, 5.0)
    assert is_uniform(wrapped)


@pytest.mark.parametrize("source", ["extend", "the data", "indexing", "sample"])
def test_a_late_update_still_skips_evicted_ids(make, source):
    buffer, data = make(4, alpha=1, beta=1), stream(range(4))[0]
    index = buffer.extend(data)
    index = {"extend": index, "the data": data["index"][:3], "indexing": buffer[:]["index"]}.get(source)
    index = buffer.sample(9)["index"].tolist() if index is None else index
    buffer.extend(stream(range(4))[0])
    buffer.update_priority(index, 5.0)
    assert is_uniform(buffer)
