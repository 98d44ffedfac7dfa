"""Episode boundaries cost a GPU no wait and at most one launch, and hold in CUDA graphs."""

import numpy as np
import pytest
import torch

from gpureplay import BufferFault, Frames, Keys
from tests.gpu.helpers import launches, no_waits

ENVS = 3


def step(obs):
    """Each env goes from `obs` to `obs + 1`, with no flag."""
    obs = torch.full((ENVS, 5), float(obs), device="cuda")
    zeros = torch.zeros(ENVS, device="cuda")
    return {"obs": obs, "next_obs": obs + 1, "reward": zeros + 1, "terminated": zeros != 0, "run": zeros}


def fed(buffer, *observations):
    for obs in observations:
        buffer.add(step(obs))
    return buffer


def test_only_a_read_of_episodes_after_a_write_takes_a_launch_more(target):
    buffer, one = fed(target.replay(60, num_envs=ENVS, keys=Keys(episode="run")), 0), step(0)
    one["next_obs"], ids = one["obs"], torch.arange(2, device="cuda")
    fed(buffer, 1, 2, 3)

    def after_an_add(read):
        return launches(lambda: (buffer.add(one), read()))[1:]

    assert launches(lambda: buffer.add(one)) == ["add"]
    assert after_an_add(lambda: buffer.sample(8, gamma=0.5)) == ["read_rows"]
    assert after_an_add(lambda: buffer.sample(8, n_step=3, gamma=0.5)) == ["link", "read_rows"]
    assert launches(lambda: buffer.sample(8, n_step=3, gamma=0.5)) == ["read_rows"]
    assert after_an_add(lambda: buffer.goal_ids(ids)) == ["link", "number_episodes", "choose_goals"]
    assert launches(lambda: buffer.add(one)) == ["add"]


def test_windows_and_frames_compare_in_the_write_and_not_in_the_read(target):
    one, keys = step(0) | {"next_obs": step(0)["obs"]}, Keys(episode="run")
    windows = fed(target.sequences(60, 2, boundary="inside", num_envs=ENVS, keys=keys), 0, 1, 2, 3)
    frames = fed(target.replay(60, num_envs=ENVS, frames=Frames(1), keys=keys), 0, 1, 2, 3)
    turn = launches(lambda: (windows.add(one), windows.sample(8)))
    assert turn == ["compare", "place", "scatter", "refresh", "draw", "gather"]
    turn = launches(lambda: (frames.add(one), frames.sample(8, n_step=3, gamma=0.5)))
    assert turn == ["compare", "place", "scatter", "read_rows"]


KINDS = {
    "replay": (lambda target: target.replay(60, num_envs=ENVS), {"n_step": 3, "gamma": 1.0}),
    "frames": (lambda target: target.replay(60, num_envs=ENVS, frames=Frames(1, spare=1)), {"n_step": 3, "gamma": 1.0}),
    "windows": (lambda target: target.sequences(60, 3, boundary="pad", num_envs=ENVS), {}),
}
every_kind = pytest.mark.parametrize(("make", "read"), KINDS.values(), ids=KINDS)


def steps_of(batch):
    return (batch.steps if batch.mask.ndim == 1 else batch.lengths).tolist()


@every_kind
def test_later_reads_do_not_wait_and_rows_that_are_no_stream_become_a_fault(target, make, read):
    buffer, ids = fed(make(target), 0, 1, 2), torch.arange(0, 4 * ENVS, ENVS, device="cuda")
    buffer.get(ids, **read)
    coming = [step(obs) for obs in (10, 20, 30, 40)]
    with no_waits():
        for each in coming:
            buffer.add(each)
            batch = buffer.get(ids, **read)
    assert steps_of(batch) == [3, 2, 1, 1]
    with pytest.raises(BufferFault, match=r"no stream.*num_envs.*extend_episodes.*Keys\(next_obs=None\)"):
        buffer.check()
    with pytest.raises(ValueError, match="no stream"):
        buffer.get(ids, **read)
    buffer.check()


@every_kind
@pytest.mark.parametrize("captured", ["add", "read", "both"])
def test_a_graph_sees_each_reset_whichever_calls_it_holds(target, make, read, captured):
    buffer, inputs = fed(make(target), 0), step(1)
    ids = torch.arange(0, 8 * ENVS, ENVS, device="cuda")
    batch = buffer.get(ids, **read)
    calls = {"add": lambda: buffer.add(inputs), "read": lambda: buffer.get(ids, out=batch, **read)}
    for name in calls if captured == "both" else [captured]:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            calls[name]()
        calls[name] = graph.replay

    def play(observations):
        for obs in observations:
            for name, value in step(obs).items():
                inputs[name].copy_(value)
            calls["add"]()
            calls["read"]()

    play([1, 2, 3, 50, 51, 70, 71, 72, 73])
    assert steps_of(batch) == [3, 3, 2, 1, 2, 1, 3, 3]
    buffer.check()
    play(np.arange(100, 200, 10))
    with pytest.raises(BufferFault, match="no stream"):
        buffer.check()


def test_an_update_of_next_obs_does_not_wait_and_can_be_captured(target):
    buffer = fed(target.replay(60, num_envs=ENVS), 0, 1)
    ids, values = torch.arange(3 * ENVS, device="cuda"), {"next_obs": torch.full((3 * ENVS, 5), 9.0, device="cuda")}
    buffer.update(ids, values)
    with no_waits():
        buffer.update(ids, values)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        buffer.update(ids, values)
    fed(buffer, 2)
    graph.replay()
    assert fed(buffer, 3).get(ids[:1], n_step=9, gamma=1).steps.item() == 4


@pytest.mark.parametrize(("envs", "rows", "width"), [(1, 40_000, 1), (700, 40, 3), (5, 30, 20_000)])
def test_many_workers_share_a_first_read_and_each_later_one(target, envs, rows, width):
    rng, buffer = np.random.default_rng(0), target.replay(envs * rows, num_envs=envs)
    total = 3 * rows
    resets = rng.random((total, envs)) < 0.3
    obs = (np.arange(total)[:, None] + 1000 * resets.cumsum(0)).astype(np.int32)
    head = 0
    for stop in (rows // 2, rows + 7, 2 * rows + 9, total):
        wide = np.zeros((2, stop - head, envs, width), np.int32)
        wide[..., -1] = obs[head:stop], obs[head:stop] + 1
        buffer.extend({"obs": wide[0], "next_obs": wide[1]})
        head, ids = stop, buffer.ids()
        expected = resets[max(stop - rows, 0) : stop].copy()
        expected[0] = True
        assert (buffer.episode_bounds(ids)[0] == ids).tolist() == expected.ravel().tolist()
        buffer.check()


def test_rows_that_become_no_stream_again_are_a_fault_again_with_the_same_counts(target):
    buffer = target.replay(4 * ENVS, num_envs=ENVS)
    for _ in range(2):
        fed(buffer, 0, 1, 2, 3).episode_bounds([0])
        fed(buffer, 10, 20, 30, 40).episode_bounds([0])
        with pytest.raises(BufferFault, match="no stream"):
            buffer.check()
