"""`Sharded` across real processes. ranks.py runs the scenarios, once for all these tests."""

import copy
import pickle
import re
import sys

import numpy as np
import pytest
import torch

from gpureplay import EmptyBufferError, ReplayBuffer
from gpureplay.distributed import Sharded
from tests.concurrency import only_rank, python

from .ranks import ALPHA, BETA, KINDS, MISMATCHES, RANKS, State, make, values_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks its ranks")
ALL_VALUES = np.concatenate([values_of(rank) for rank in range(RANKS)])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    python("-m", "tests.distributed.ranks", folder)
    return lambda name, ranks=RANKS: [pickle.loads((folder / f"{name}-{r}").read_bytes()) for r in range(ranks)]


@pytest.fixture
def one_rank(tmp_path):
    with only_rank("cpu", tmp_path):
        yield


def assert_blank(batch):
    assert batch.ids.tolist() == [-1] * len(batch.ids)
    assert not batch.mask.any()
    assert not batch.weights.any()


@pytest.mark.parametrize(("kind", "normalize"), KINDS)
def test_weights_follow_the_formula(results, kind, normalize):
    def mass(values):
        return np.asarray(values, float) ** (ALPHA if normalize else 0)

    for *batches, empty in zip(*(rank[kind, normalize] for rank in results("weights")), strict=True):
        drawn = [batch["x"].reshape(4, -1)[:, 0].numpy() for batch in batches]
        smallest = mass(ALL_VALUES if normalize == "buffer" else np.concatenate(drawn)).min()
        for rank, (batch, values) in enumerate(zip(batches, drawn, strict=True)):
            assert np.isin(values, values_of(rank)).all()
            share = RANKS * mass(values_of(rank)).sum() / mass(ALL_VALUES).sum()
            np.testing.assert_allclose(batch.weights, share * (mass(values) / smallest) ** -BETA, rtol=1e-5)
        assert_blank(empty)
        assert empty["x"].shape == batches[0]["x"].shape


@pytest.mark.parametrize("normalize", [None, "batch", "buffer"])
def test_the_mean_over_ranks_is_one_big_buffers(results, normalize):
    def estimate(batch):
        return (batch.weights * batch["x"]).mean().item()

    batches = [rank[normalize] for rank in results("estimates")]
    whole = make("rows", normalize, ALL_VALUES).sample(10**6, beta=BETA)
    assert np.mean([estimate(batch) for batch in batches]) == pytest.approx(estimate(whole), rel=0.01)


def test_a_draw_by_episode_weighs_each_shard_by_its_episodes(results):
    one, two, empty = results("episodes")
    assert (one.weights.tolist(), two.weights.tolist()) == ([1] * 4, [2] * 4)
    assert_blank(empty)


def test_every_shard_reads_offsets(results):
    *written, empty = results("offsets")
    for rank, batch in enumerate(written):
        values = torch.tensor([*values_of(rank), 0])[batch.ids[:, None] + torch.arange(2)]
        assert (batch["x"].tolist(), batch.valid["x"].tolist()) == (values.tolist(), (values != 0).tolist())
    assert empty["x"].tolist() == empty.valid["x"].tolist() == [[0, 0]] * 9


def test_a_shard_that_was_never_written_returns_zeros_of_the_right_shapes(results):
    for rank, (before, first, in_place, second, cleared) in enumerate(results("unwritten")):
        assert isinstance(before, EmptyBufferError)
        assert (first["obs"].shape, first["obs"].dtype) == ((2, 2, 3), torch.uint8)
        assert isinstance(first["state"], State)
        if rank == 1:
            assert first.weights.tolist() == [RANKS] * 2
        else:
            assert_blank(first)
            assert not first["obs"].any() and not first.discounts.any()
        assert in_place
        assert second.weights.tolist() == [1, 1]
        assert second["state"].c.tolist() == [2, 2]
        assert isinstance(cleared, EmptyBufferError)


def test_shards_that_become_empty_drop_out(results):
    cleared, massless, full = results("emptied")
    assert_blank(cleared)
    assert_blank(massless)
    assert full.weights.tolist() == [RANKS] * 2


@pytest.mark.parametrize("case", ["first", "wrapped first", "from rank 1"])
def test_equal_seeds_give_each_rank_its_own_draws(results, case):
    assert len({tuple(ids) for rank in results("draws") for ids in rank[case]}) == 2 * RANKS


def test_a_loaded_shard_continues_exactly(results):
    for rank in results("draws"):
        assert rank["loaded"] == rank["continued"] != rank["first"] == rank["wrapped first"]


def test_a_rank_that_fails_counts_as_empty_and_stays_in_step(results):
    full, unwritten, failing = results("failures")
    for error, named in zip(failing[:-1], ["batch_size", "beta", "among", "colour", "out"], strict=True):
        assert isinstance(error, TypeError | ValueError) and named in str(error)
    assert [batch.weights[0].item() for batch in full] == [3] * 5 + [1.5]
    assert failing[-1].weights.tolist() == [1.5, 1.5]
    for batch in unwritten:
        assert_blank(batch)


def test_a_sample_is_one_collective_once_all_know_the_fields(results):
    assert results("collectives") == [[3, 1, 1]] * RANKS


@pytest.mark.parametrize("case", MISMATCHES)
def test_shards_that_differ_are_refused_on_every_rank_each_time(results, case):
    for rank in results("mismatches"):
        for error in rank[case]:
            assert isinstance(error, ValueError) and "rank 2 has" in str(error) and MISMATCHES[case][-1] in str(error)


def test_shards_may_differ_in_size_storage_and_the_order_of_their_fields(results):
    assert [batch.weights.tolist() for batch in results("variations")] == [[1, 1]] * RANKS


def test_a_shard_that_gets_other_fields_after_a_first_empty_sample_is_refused(results):
    for before, after in results("late_fields"):
        assert isinstance(before, EmptyBufferError) and isinstance(after, ValueError)


def test_ranks_must_agree_on_uniform(results):
    for mixed, agreed in results("partly_uniform"):
        assert isinstance(mixed, ValueError) and "uniform=" in str(mixed)
        assert agreed.weights.tolist() == [1, 1]


def test_all_ranks_or_none_sample_by_episode(results):
    for mixed in results("partly_by_episode"):
        assert isinstance(mixed, ValueError) and "same by=" in str(mixed)


@pytest.mark.parametrize("case", ["new", "unsharded"])
def test_of_ranks_that_save_to_one_path_at_once_the_first_keeps_it(results, case):
    ranks = [rank[case] for rank in results("one_path")]
    [winner] = [rank for rank, (errors, _, _) in enumerate(ranks) if errors == [None, None]]
    for rank, (errors, saved, files) in enumerate(ranks):
        assert (saved, files) == ([winner], ["replay"])
        for error in errors if rank != winner else ():
            assert isinstance(error, ValueError) and f"shard of rank {winner}" in str(error)


def test_a_subgroup(results):
    outsider, empty, full = results("subgroup")
    assert isinstance(outsider, ValueError) and "not a member" in str(outsider)
    assert_blank(empty)
    assert full.weights.tolist() == [2, 2]


@pytest.mark.parametrize("scenario", ["stalled", "dead"])
def test_a_lost_rank_is_an_error_on_the_others(results, scenario):
    errors = results(scenario, ranks=2)
    assert all(isinstance(error, RuntimeError) and not isinstance(error, EmptyBufferError) for error in errors)
    if scenario == "stalled":
        assert any("Timed out" in str(error) for error in errors)


def test_an_empty_shard_takes_fields_from_an_iterator(one_rank, monkeypatch):
    sharded = Sharded(make("rows", "batch", [1.0]))
    sharded.sample(2)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda stats, group: stats[1].fill_(1))
    sharded._ranks = 2
    sharded.clear()
    assert list(sharded.sample(2, fields=iter(["x"]))) == ["x"]


def test_a_signal_handler_may_save_a_shard(one_rank, tmp_path):
    class Interrupting:
        def __array__(self, dtype=None, copy=None):
            sharded.save(tmp_path / "shard")
            return np.zeros((), np.float32)

    (sharded := Sharded(make(values=[1.0]))).add({"x": Interrupting()})
    assert (len(ReplayBuffer.load(tmp_path / "shard", "cpu")), len(sharded)) == (1, 2)


def test_misuse(one_rank):
    with pytest.raises(TypeError, match="ReplayBuffer"):
        Sharded([])
    sharded = Sharded(buffer := make(values=[1.0, 2.0]))
    assert (sharded.buffer, len(sharded), sharded.capacity) == (buffer, 2, 99)
    assert "rank=0" in repr(sharded)
    with pytest.raises(AttributeError, match=r"\.buffer"):
        sharded.batches(2)
    with pytest.raises(TypeError, match=r"\.buffer"):
        copy.deepcopy(sharded)


@pytest.mark.slow
def test_the_example_learns_values_that_span_both_shards(tmp_path):
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    example = ["examples/data_parallel.py", "--updates", 200, "--checkpoints", tmp_path]
    output = python("-m", "torch.distributed.run", "--nproc-per-node", 2, *loopback, *example)
    reports = sorted(re.findall(r"rank (\d): (\d+) rows, largest error of a value (\S+)", output))
    assert [report[:2] for report in reports] == [("0", "800"), ("1", "1600")]
    assert all(float(report[2]) < 0.05 for report in reports)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["replay-0.safetensors", "replay-1.safetensors"]
