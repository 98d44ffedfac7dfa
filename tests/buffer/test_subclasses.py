"""A subclass keeps its own attributes, and its overrides run once, with only the options that the user gave."""

import pickle

import pytest
import torch

from gpureplay import ReplayBuffer, SequenceBuffer
from gpureplay.distributed import Sharded
from tests.concurrency import only_rank


class Rows(ReplayBuffer):
    """Its overrides take only some of the options."""

    def sample(self, batch_size, *, n_step=1, gamma=None, beta=0.4, among=None, out=None):
        return scaled(super().sample(batch_size, n_step=n_step, gamma=gamma, beta=beta, among=among, out=out))

    def get(self, ids, *, n_step=1, gamma=None, out=None):
        return scaled(super().get(torch.as_tensor(ids), n_step=n_step, gamma=gamma, out=out))


class Windows(SequenceBuffer):
    def __init__(self, capacity, **options):
        super().__init__(capacity, 1, boundary="pad", **options)

    def sample(self, batch_size, *, time_major=False, beta=0.4, among=None, out=None):
        return scaled(super().sample(batch_size, time_major=time_major, beta=beta, among=among, out=out))

    def get(self, ids, *, time_major=False, out=None):
        return scaled(super().get(torch.as_tensor(ids), time_major=time_major, out=out))


class AnyOptions(ReplayBuffer):
    def sample(self, *arguments, **options):
        return scaled(super().sample(*arguments, **options))

    def get(self, *arguments, **options):
        return scaled(super().get(*arguments, **options))


def scaled(batch):
    batch["x"].mul_(10)
    return batch


@pytest.fixture(params=[Rows, Windows, AnyOptions])
def buffer(request):
    buffer = request.param(4, device="cpu")
    buffer.extend({"x": torch.ones(4)})
    return buffer


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_override_runs_once_under_the_compiler(buffer):
    torch.compiler.reset()
    step = torch.compile(lambda: buffer.sample(2)["x"] + buffer.get([0, 1])["x"], backend="eager")
    assert step().flatten().tolist() == [20, 20]


def test_iterators_read_through_the_overrides(buffer):
    with buffer.batches(2) as batches:
        assert next(batches)["x"].flatten().tolist() == [10, 10]
    assert [batch["x"].flatten().tolist() for batch in buffer.epochs(3)] == [[10, 10, 10], [10]]


def test_an_empty_shard_reads_through_the_override(buffer, tmp_path):
    with only_rank("cpu", tmp_path):
        sharded = Sharded(buffer)
        assert sharded.sample(2)["x"].flatten().tolist() == [10, 10]
        buffer.clear()
        sharded._all_reduce_stats = lambda stats, may_wait: (stats, True)  # as if another rank had rows
        assert sharded.sample(2).ids.tolist() == [-1, -1]


def test_a_subclass_keeps_its_own_attributes(buffer):
    buffer.note, buffer._count = "mine", 3
    buffer.add({"x": 2.0})
    assert vars(pickle.loads(pickle.dumps(buffer))) == {"note": "mine", "_count": 3}


class Loads(ReplayBuffer):
    @classmethod
    def load(cls, path):
        return super().load(path, "cpu")


def test_load_is_refused_on_a_buffer_whether_or_not_it_is_overridden(buffer, tmp_path):
    for each in (buffer, Loads(4, device="cpu")):
        each.add({"x": 2.0})
        each.save(path := tmp_path / "saved")
        kind = type(each)
        with pytest.raises(TypeError, match=rf"buffer = {kind.__name__}\.load\(path\)"):
            each.load(path)
        loaded = kind.load(path)
        assert type(loaded) is kind and len(loaded) == len(each)
