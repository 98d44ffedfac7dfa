"""Episodes, hindsight, distinct draws and upkeep on a card: in graphs, and without waits."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_map

from bench.graphs import capture
from gpureplay import Hindsight, Prioritized
from tests.behaviour.helpers import assert_same
from tests.gpu.helpers import BATCH, CAPACITY, ENVS, Loop, every_kind, launches, no_waits


def choose(loop):
    batch = loop.turn()
    buffer = loop.buffer
    return (
        batch.ids,
        buffer.episode_bounds(batch.ids),
        buffer.goal_ids(batch.ids),
        buffer.sample(5, uniform=True, replace=False, **loop.read),
    )


@every_kind
def test_a_graph_follows_episodes_round_the_ring(target, kind):
    loop = Loop(target, kind)
    loop.advance()
    choose(loop)
    replay = capture(lambda: choose(loop), target.device)
    for _ in range(2 * CAPACITY // ENVS):
        loop.advance()
        ids, (first, last, ended), goals, distinct = replay()
        t, env = ids // ENVS, ids % ENVS
        start = t - (t + env) % 9
        assert torch.equal(first, start.clamp(min=max(0, loop.t - CAPACITY // ENVS)) * ENVS + env)
        assert torch.equal(last, (start + 8).clamp(max=loop.t - 1) * ENVS + env)
        assert torch.equal(ended, start + 8 < loop.t)
        assert ((ids <= goals) & (goals <= last) & (goals % ENVS == env)).all()
        assert len(distinct.ids.unique()) == 5
        loop.assert_right(distinct)
    loop.buffer.check()


@every_kind
def test_a_graph_draws_by_episode_and_among_ids_as_the_cpu_does_while_rows_come_and_leave(target, kind):
    def turn(loop):
        loop.buffer.add(loop.inputs)
        options = [{"by": "episode"}, {"among": among}, {"among": among, "replace": False}]
        return [loop.buffer.sample(4, uniform=True, **each, **loop.read) for each in options]

    loop, on_cpu = Loop(target, kind), Loop(target, kind, device="cpu", backend="cpu")
    among = torch.arange(4 * CAPACITY, device=target.device)
    for each in (loop, on_cpu):
        each.advance()
        turn(each)
    replay = capture(lambda: turn(loop), target.device)
    for _ in range(2 * CAPACITY // ENVS):
        loop.advance()
        on_cpu.advance()
        for batch, expected in zip(replay(), turn(on_cpu), strict=True):
            assert batch.ids.tolist() == expected.ids.tolist()
            loop.assert_right(batch)
    loop.buffer.check()


@every_kind
def test_no_such_call_waits(target, kind):
    loop = Loop(target, kind)
    buffer, one = loop.buffer, {name: value[1] for name, value in loop.inputs.items()}

    def every_call():
        ids = choose(loop)[0]
        buffer.goal_ids(ids, "geometric", gamma=0.9)
        buffer.sample(4, among=ids, replace=False, uniform=True)
        buffer.sample(4, among=ids)
        buffer.sample(4, by="episode", uniform=True)
        buffer.add(one, env=1)
        buffer.end_episodes(env=range(2))
        buffer.keep_newest(15)
        buffer.reseed(5)
        if kind != "plain":
            buffer.reset_max_priority()
        if kind == "windows":
            buffer.update(ids, {"action": ids[:, None]}, start=1)

    every_call()
    with no_waits():
        every_call()


def test_hindsight_is_captured_and_never_waits(target):
    t = torch.arange(64.0, device=target.device)
    buffer = target.replay(64, priority=Prioritized())
    seen = [{"achieved_goal": at, "desired_goal": t * 0 - 1} for at in (t, t + 1)]
    buffer.extend({"obs": seen[0], "next_obs": seen[1], "reward": 99, "terminated": t % 8 == 7})
    hindsight, gamma = Hindsight(torch.sub, terminated=torch.eq), target.tensor(0.5)
    out = buffer.sample(BATCH, hindsight=hindsight, gamma=gamma)
    replay, goals = (
        capture(lambda: buffer.sample(BATCH, hindsight=hindsight, gamma=gamma, out=out), target.device),
        set(),
    )
    for _ in range(3):
        replay()
        relabelled = out.goal_ids >= 0
        assert torch.equal(out["reward"], (out.ids - out.goal_ids).float().where(relabelled, 99))
        assert torch.equal(out.discounts, 0.5 * (out.ids != out.goal_ids).where(relabelled, out.ids % 8 != 7))
        goals.add(tuple(out.goal_ids.tolist()))
    assert len(goals) == 3
    with no_waits():
        buffer.sample(BATCH, hindsight=hindsight, gamma=gamma)


def test_hindsight_adds_two_launches_and_one_torch_kernel_to_a_sample(target):
    t, buffer = torch.arange(64.0, device=target.device), target.replay(64)
    seen = [{"achieved_goal": at, "desired_goal": t * 0 - 1} for at in (t, t + 1)]
    buffer.extend({"obs": seen[0], "next_obs": seen[1], "reward": 99, "terminated": t % 8 == 7})
    one = {name: {key: x[0] for key, x in seen[0].items()} for name in ("obs", "next_obs")}
    one |= {"reward": t[0], "terminated": t[0] == 0}
    hindsight = Hindsight(lambda achieved, goal: goal)  # It launches nothing.
    plain, add = launches(lambda: buffer.sample(BATCH)), launches(lambda: buffer.add(one))
    own = [*plain, "number_episodes", "choose_goals", "torch"]
    for out in (None, buffer.sample(BATCH, hindsight=hindsight)):
        sample = functools.partial(buffer.sample, BATCH, hindsight=hindsight, out=out)
        assert launches(sample) == own
    assert launches(lambda: (buffer.add(one), sample())) == [*add, "link", *own]


def test_a_graph_relabels_as_the_cpu_does_while_rows_come_and_leave(target):
    def step(t):
        at = torch.arange(2.0)[:, None] + torch.tensor([t, -t, 7])
        moved = at + torch.tensor([1, -1, 0])
        obs, next_obs = ({"achieved_goal": x, "desired_goal": at * 0} for x in (at, moved))
        return {
            "obs": obs,
            "next_obs": next_obs,
            "reward": -torch.ones(2),
            "terminated": (torch.arange(2) + t) % 5 == 0,
        }

    def turn(buffer, inputs):
        buffer.add(inputs)
        return buffer.sample(BATCH, hindsight=hindsight)

    hindsight = Hindsight(lambda achieved, goal: (achieved - goal)[:, 0], strategy="episode")
    buffer, on_cpu = target.replay(14, num_envs=2), target.replay(14, num_envs=2, device="cpu", backend="cpu")
    inputs = tree_map(lambda x: x.to(target.device), step(0))
    turn(buffer, inputs)
    turn(on_cpu, step(0))
    replay = capture(lambda: turn(buffer, inputs), target.device)
    for t in range(1, 16):
        tree_map(torch.Tensor.copy_, inputs, step(t))
        batch, expected = replay(), turn(on_cpu, step(t))
        assert_same((batch, batch.goal_ids), (expected, expected.goal_ids))


def test_state_that_is_made_on_first_use_is_refused_where_a_graph_would_miss_it(target):
    loop = Loop(target, "windows")
    ids = loop.buffer.ids()
    with pytest.raises(RuntimeError, match="before a graph is captured"):
        capture(lambda: (ids.clone(), loop.buffer.goal_ids(ids)), target.device)
    with pytest.raises(RuntimeError, match="before a graph is captured"):
        capture(lambda: (ids.clone(), loop.buffer.sample(2, by="episode", uniform=True)), target.device)
    capture(loop.turn, target.device)
    with pytest.raises(RuntimeError, match="draw once before capturing"):
        loop.buffer.sample(2, uniform=True)
