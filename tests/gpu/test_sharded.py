"""A shard on a GPU, in a group of one. Where a second rank is needed, a patched sum stands in for it."""

import numpy as np
import pytest
import torch

from gpureplay import BufferFault, EmptyBufferError, Prioritized
from gpureplay.distributed import Sharded
from tests.concurrency import only_rank
from tests.gpu.helpers import BATCH, no_waits


@pytest.fixture
def make(target, tmp_path):
    def make():
        buffer = target.replay(8, priority=Prioritized(eps=0))
        buffer.extend({"x": list(range(8))}, priorities=list(range(1, 9)))
        return buffer

    with only_rank(target.device, tmp_path):
        yield make


@pytest.fixture
def other_mass(monkeypatch):
    """A list whose one item is the mass of the second rank's shard. It needs no Gloo, which would wait for the GPU."""
    mass = [5.0]
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: 2)
    monkeypatch.setattr(
        torch.distributed, "all_reduce", lambda stats, group: (stats[1].copy_(stats[0]), stats[1, 0].fill_(*mass))
    )
    return mass


def test_a_warm_sample_does_not_wait(target, make, monkeypatch):
    if target.simulated:  # It has no NCCL, and a sum over one rank changes nothing.
        monkeypatch.setattr(torch.distributed, "all_reduce", lambda stats, group: None)
    sharded, twin, beta = Sharded(make()), make(), target.tensor(0.5)
    for buffer in (sharded, twin) * 2:
        buffer.sample(BATCH, beta=beta)
    with no_waits():
        batch = sharded.sample(BATCH, beta=beta)
    torch.testing.assert_close(batch.weights, twin.sample(BATCH, beta=beta).weights)


def test_shards_that_were_all_cleared_raise(make):
    sharded = Sharded(make())
    sharded.sample(2)
    sharded.clear()
    for _ in range(2):
        with pytest.raises(EmptyBufferError, match="any of the 1 ranks"):
            sharded.sample(2)
    sharded.add({"x": 9})
    assert sharded.sample(2)["x"].tolist() == [9, 9]
    sharded.check()


def test_an_empty_shard_waits_once_and_only_an_empty_whole_is_a_fault(make, other_mass):
    sharded = Sharded(make())
    sharded.sample(2)
    sharded.clear()
    assert sharded.sample(2).weights.tolist() == [0, 0]
    with no_waits():
        batch = sharded.sample(2)
    assert batch.weights.tolist() == [0, 0]
    sharded.check()
    for other_mass[0] in (0.0, 5.0):
        assert sharded.sample(2).weights.tolist() == [0, 0]
    with pytest.raises(BufferFault, match="nothing to draw"):
        sharded.check()


@pytest.mark.parametrize("replace", [False, np.False_, 0], ids=repr)
def test_a_shard_with_too_few_distinct_rows_has_no_mass(make, replace):
    sharded = Sharded(make())
    sharded.sample(2)
    sharded.sample(9, uniform=True, replace=replace)
    with pytest.raises(BufferFault, match="nothing to draw"):
        sharded.check()
