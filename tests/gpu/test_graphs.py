"""Calls captured in a CUDA graph replay as if they were made again."""

import gc
import weakref
from functools import partial

import pytest
import torch

from bench.graphs import capture
from gpureplay import Hindsight, Mix, Prioritized
from tests.gpu.helpers import BATCH, CAPACITY, ENVS, Loop, every_kind, launches, no_waits


def test_the_ring_wraps_under_replay(target):
    buffer, x = target.replay(8), target.tensor(0)

    def add_and_sample():
        buffer.add({"x": x})
        x.add_(1)
        return buffer.sample(16)

    add_and_sample()
    add_and_sample()
    replay = capture(add_and_sample, target.device)
    assert len(buffer) == 2

    draws = []
    for size in range(3, 33):
        batch = replay()
        assert batch["x"].tolist() == batch.ids.tolist()
        assert size - 8 <= batch.ids.min() <= batch.ids.max() < size
        draws.append(tuple((size - batch.ids).tolist()))
    assert len(set(draws)) == 30
    assert sum(1 in ages for ages in draws) > 15  # the row added in the same replay
    assert len(buffer) == 8
    assert buffer.ids().tolist() == list(range(24, 32))


@every_kind
def test_replays_match_eager_calls_and_mix_with_them(target, kind):
    captured, eager = Loop(target, kind), Loop(target, kind)
    replay = capture(captured.turn, target.device)
    for turn in range(2 * CAPACITY // ENVS):
        captured.advance()
        eager.advance()
        batch, expected = captured.turn() if turn % 7 == 6 else replay(), eager.turn()
        captured.assert_right(batch)
        assert torch.equal(batch.ids, expected.ids)
        assert torch.equal(batch.weights, expected.weights)
    assert torch.equal(captured.buffer.ids(), eager.buffer.ids())
    captured.buffer.check()


@every_kind
def test_a_replay_refills_out(target, kind):
    loop = Loop(target, kind)
    out = loop.buffer.sample(BATCH, **loop.read)
    replay = capture(lambda: loop.turn(out), target.device)
    for _ in range(CAPACITY // ENVS):
        loop.advance()
        replay()
        loop.assert_right(out)


@every_kind
def test_a_graph_outlives_clear(target, kind):
    loop = Loop(target, kind)
    add = capture(lambda: loop.buffer.add(loop.inputs), target.device)
    replay = capture(loop.turn, target.device)
    loop.buffer.clear()
    first_new_id = loop.t * ENVS
    for _ in range(8):
        loop.advance()
        add()
    loop.advance()
    batch = replay()
    loop.assert_right(batch)
    assert batch.ids.min() >= first_new_id
    assert len(loop.buffer) == 9 * ENVS


def test_beta_and_gamma_in_tensors_change_between_replays(target):
    buffer = target.replay(2, priority=Prioritized(alpha=1, eps=0))
    steps = {"reward": target.tensor([1.0, 1.0]), "terminated": target.tensor([False, False])}
    buffer.extend(steps, priorities=target.tensor([1.0, 4.0]))
    beta, gamma = target.tensor(0.0), target.tensor(0.0)

    def sample():
        return buffer.sample(20, n_step=2, beta=beta, gamma=gamma)

    sample()
    replay = capture(sample, target.device)
    for new_beta, new_gamma in [(1.0, 0.5), (0.5, 0.25)]:
        beta.fill_(new_beta)
        gamma.fill_(new_gamma)
        batch = replay()
        older = batch.ids == 0
        assert 0 < older.sum() < 20
        torch.testing.assert_close(batch.weights, torch.where(older, 1.0, 4**-new_beta))
        torch.testing.assert_close(batch["reward"], torch.where(older, 1 + new_gamma, 1.0))
        torch.testing.assert_close(batch.discounts, torch.where(older, new_gamma**2, new_gamma))


def test_masks_episode_ends_updates_and_gets_replay(target):
    buffer = target.replay(16, num_envs=2)
    step = {"reward": target.tensor([1.0, 1.0]), "terminated": target.tensor([False, False])}
    adding, ending = target.tensor([True, True]), target.tensor([False, False])
    ids, rewards = target.tensor([0, 1]), target.tensor([1.0, 1.0])

    def turn():
        buffer.end_episodes(ending)
        buffer.extend({name: value[None] for name, value in step.items()}, mask=adding[None])
        buffer.update(ids, {"reward": rewards})
        return buffer.get(ids, n_step=8, gamma=1.0)

    turn()
    turn()
    replay = capture(turn, target.device)
    adding.copy_(target.tensor([True, False]))
    assert replay()["reward"].tolist() == [3, 2]
    adding.fill_(True)
    ending.copy_(target.tensor([True, False]))
    rewards.fill_(10)
    assert replay()["reward"].tolist() == [12, 12]


def test_rows_become_drawable_under_replay_with_no_waits_and_no_further_launch(target):
    buffer, x, ends = target.replay(8, horizon=3), target.tensor(0), target.tensor(False)

    def turn():
        buffer.add({"x": x})
        buffer.end_episodes(ends)
        x.add_(1)
        return buffer.sample(99), buffer.sample(99, by="episode")

    buffer.extend({"x": target.tensor([0, 1])})
    x.fill_(2)
    turn()
    with no_waits():
        turn()
    replay = capture(turn, target.device)
    for size in range(5, 16):
        ends.fill_(size % 5 == 0)
        expected = {t for t in range(max(0, size - 8), size) if t + 3 <= size or t < size // 5 * 5}
        assert [set(batch["x"].tolist()) for batch in replay()] == [expected] * 2
    assert launches(lambda: buffer.sample(8)) == ["draw", "gather"]
    assert launches(lambda: buffer.sample(8, by="episode")) == ["list_episodes", "read_rows"]


def goal_buffer(target, **options):
    t = torch.arange(16.0)
    seen = [{"achieved_goal": at, "desired_goal": t * 0 - 1} for at in (t, t + 1)]
    buffer = target.replay(16, **options)
    buffer.extend({"obs": seen[0], "next_obs": seen[1], "reward": 9.0, "terminated": t % 8 == 7, "x": t})
    return buffer


# Each gives the call to capture, which alone refers to the buffers.
READS = {
    "sample": lambda target: partial(goal_buffer(target).sample, 64, gamma=0.5),
    "get": lambda target: partial(goal_buffer(target).get, target.tensor(range(16))),
    "offload": lambda target: partial(goal_buffer(target, offload=["x"]).sample, 64),
    "hindsight": lambda target: partial(goal_buffer(target).sample, 64, hindsight=Hindsight(torch.sub)),
    "mix": lambda target: partial(Mix([goal_buffer(target), goal_buffer(target)], [1, 1]).sample, 64),
}


@pytest.fixture(params=["as it is", "before retain_object"])
def any_torch(request, monkeypatch):
    if request.param != "as it is":
        monkeypatch.delattr(torch.cuda.CUDAGraph, "retain_object", raising=False)


@pytest.mark.parametrize("same_stream", [False, True], ids=["new stream", "the buffer's stream"])
@pytest.mark.parametrize("read", READS)
def test_a_graph_keeps_alive_all_that_it_writes(target, any_torch, read, same_stream):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream if same_stream else None):
        call = READS[read](target)
        batch = call()
    with torch.cuda.graph(graph, stream=stream):
        call(out=batch)
    x, ids, inputs = batch["x"], batch.ids.data_ptr(), call.args
    del batch
    with torch.cuda.stream(stream if same_stream else None):
        fresh = call()
        drawn = fresh.ids.tolist()
        del call
        gc.collect()
        others = [torch.zeros(size, dtype=torch.uint8, device="cuda") for size in (64, 512, 2048, 32768) * 20]
        x.fill_(-1)
        graph.replay()
        assert fresh.ids.tolist() == drawn and fresh.ids.data_ptr() != ids and not torch.cat(others).any()
        assert x.min() >= 0 and len(x.unique()) > 8 and inputs


def test_a_graph_that_is_dropped_lets_go_of_the_batch_and_the_buffers_memory(target, any_torch):
    unrelated, graph, x = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), target.tensor(0)
    with torch.cuda.graph(unrelated):
        x.add_(1)
    buffer = goal_buffer(target)
    batch = buffer.sample(8)
    with torch.cuda.graph(graph):
        buffer.sample(8, out=batch)
    kept = [weakref.ref(batch["x"]), weakref.ref(buffer._store.ring.table.memory)]
    del buffer, batch
    gc.collect()
    assert all(each() is not None for each in kept)
    del graph
    gc.collect()
    assert all(each() is None for each in kept)
