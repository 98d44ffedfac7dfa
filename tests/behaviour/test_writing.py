"""Ids, cursors, masks and the size of a buffer."""

import numpy as np
import pytest
import torch

from gpureplay import ReplayBuffer
from tests.behaviour.helpers import assert_same, everything, filled, numbered


def test_a_new_buffer_is_empty(target):
    buffer = target.replay(4, num_envs=2)
    assert len(buffer) == 0
    assert_same(buffer.ids(), np.zeros(0, np.int64))


def test_the_buffer_says_where_it_runs(target):
    buffer = target.replay(4)
    assert buffer.backend == target.backend
    assert buffer.device.type == target.device


def test_the_default_is_cuda_where_there_is_one():
    buffer = ReplayBuffer(4)
    expected = "cpu", "cpu"
    if torch.cuda.is_available():  # An old torch brings a Triton that is too old for the kernels.
        release = tuple(map(int, pytest.importorskip("triton").__version__.split(".")[:2]))
        expected = "cuda", "triton" if release >= (3, 5) else "cupy"
    assert (buffer.device.type, buffer.backend) == expected


def test_ids_count_the_rows_of_each_env(target):
    buffer = target.replay(30, num_envs=3)
    assert buffer.add(numbered(3)) is None
    assert buffer.add(numbered(3), mask=[True, False, True], return_ids=True).tolist() == [3, -1, 5]
    assert buffer.add(numbered(3), return_ids=True).tolist() == [6, 4, 8]
    assert buffer.ids().tolist() == [0, 1, 2, 3, 4, 5, 6, 8]
    assert len(buffer) == 8


def test_a_busy_env_does_not_evict_a_quiet_one(target):
    buffer = target.replay(5, num_envs=2)
    buffer.extend(numbered(6, 2), mask=[[True, True]] + [[True, False]] * 5)
    assert buffer.ids().tolist() == [1, 8, 10]
    assert everything(buffer)["x"].tolist() == [1, 8, 10]


def test_a_capacity_of_one_keeps_the_newest_row(target):
    buffer = filled(target.replay(1), numbered(3))
    assert buffer.add({"x": 3}, return_ids=True).tolist() == 3
    batch = buffer.sample(4)
    assert batch.ids.tolist() == batch["x"].tolist() == [3] * 4


@pytest.mark.parametrize("count", [0, 4, 11])
def test_extend_keeps_the_newest_rows_of_any_number(target, count):
    buffer = filled(target.replay(4), numbered(2))
    ids = buffer.extend(numbered(count, start=2), return_ids=True)
    assert_same(ids, np.arange(2, 2 + count))
    assert everything(buffer)["x"].tolist() == list(range(2 + count))[-4:]


def test_a_write_that_is_all_masked_adds_nothing(target):
    buffer = target.replay(4, num_envs=2)
    assert buffer.add(numbered(2), mask=[False, False], return_ids=True).tolist() == [-1, -1]
    assert len(buffer) == 0
    assert buffer.add(numbered(2), return_ids=True).tolist() == [0, 1]


def test_ids_that_are_not_live_read_as_zeros(target):
    buffer = filled(target.replay(4), numbered(6))
    dead = [1, 6, -1, -3, 2**32 + 3, 2**63 - 1, -(2**63)]
    batch = buffer.get([3, *dead])
    assert batch.ids.tolist() == [3, *dead]
    assert batch["x"].tolist() == [3] + [0] * len(dead)
    for attribute in (batch.mask, batch.weights, batch.steps):
        assert attribute.tolist() == [1] + [0] * len(dead)


def test_getting_no_ids_gives_an_empty_batch(target):
    batch = filled(target.replay(4), numbered(2)).get([])
    assert_same(batch, numbered(0))
    assert batch.ids.shape == batch.weights.shape == (0,)


def test_clear_drops_the_rows_but_never_reuses_their_ids(target):
    buffer = filled(target.replay(4), numbered(3))
    buffer.clear()
    assert len(buffer) == 0
    assert buffer.add({"x": 3}, return_ids=True).tolist() == 3
    assert buffer.get([2, 3]).mask.tolist() == [False, True]


def test_clear_keeps_the_schema_and_the_storage(target):
    buffer = filled(target.replay(4), numbered(3))
    held = buffer.nbytes
    buffer.clear()
    assert buffer.nbytes == held
    with pytest.raises(ValueError, match="other"):
        buffer.add({"other": 1})


def test_the_first_write_allocates_the_storage(target):
    buffer = target.replay(1000)
    assert buffer.nbytes < 100_000
    buffer.add({"obs": np.zeros(1031, np.uint8)})
    assert 1_031_000 <= buffer.nbytes < 1_150_000


def test_repr_summarises_the_buffer(target):
    buffer = target.replay(731)
    assert "731" in repr(buffer)
    buffer.extend(numbered(19))
    for part in ("ReplayBuffer", "731", "19", target.device):
        assert part in repr(buffer)
