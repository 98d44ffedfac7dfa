"""Runs the manual's recipes for windows, frames, agents and threads, and checks what each leaves behind."""

import pytest
import torch

from tests.manual import run_block


def check_windows(batch, **_):
    obs = batch["obs"].cpu()
    assert obs.shape == batch.first.shape == (8, 256)
    assert torch.equal(obs, obs[0] + torch.arange(8)[:, None])
    # The ring keeps the last half of rollout 0, and rollout 2 wraps it.
    assert set(obs[0].tolist()) == {12, 100, 104, 108, 112, 200, 204, 208, 212}
    assert batch["terminated"][:-1].any()
    assert torch.equal(batch.first[1:], batch["terminated"][:-1])


def check_trajectories(batch, returns, pool, workers, **_):
    batch, steps = batch.to("cpu"), torch.arange(12)
    lengths = batch.lengths[:, None]
    assert sorted(batch.lengths.tolist()) == [1, 3, 9, 12]
    assert torch.equal(batch.mask, steps < lengths)
    assert torch.equal(batch["reward"], (steps + 1.0) * batch.mask)
    assert torch.equal(batch["obs"], (lengths * batch.mask).float()[..., None].expand(4, 12, 3))
    assert sorted(returns.tolist()) == [1, 6, 45, 78]
    assert len(pool.acquire(16, timeout=0)) == 16
    assert [worker.exitcode for worker in workers] == [0, 0]


def check_stacks(batch, buffer, **_):
    assert batch.mask.all()
    assert len(batch.ids.unique()) > 20
    rows, padded = buffer.get(buffer.ids()), 0
    assert len(rows.ids) == 120
    for row, stack, next_stack in zip(batch.ids.tolist(), batch["obs"], batch["next_obs"], strict=True):
        history = [row]
        for _ in range(3):
            before = history[0] - 3  # the same env's previous row
            history.insert(0, before if before >= 0 and not rows["terminated"][before] else history[0])
        padded += len(set(history)) < 4
        assert torch.equal(stack, rows["obs"][history, -1])
        assert torch.equal(next_stack[:-1], stack[1:])
    assert 0 < padded < 64


def check_agents(batch, target, loss, **_):
    # For each row and agent. The second episode, from id 4, is cut short with one agent left, who bootstraps.
    expected = torch.tensor([[1.5, 1.875], [1, 1.75], [0, 1.5], [0, 1], [1.5, 1.875], [1, 1.75], [0, 1.5]])
    ids = batch.ids.cpu()
    assert set(ids.tolist()) == set(range(7))
    assert torch.equal(target.cpu(), expected[ids])
    assert torch.equal(batch["alive"].cpu(), expected[ids] > 0)
    torch.testing.assert_close(loss.cpu(), (expected[ids][expected[ids] > 0] - 1).square().mean())


def check_lstm_state(batch, buffer, h, c, **_):
    last = batch["terminated"]
    assert len(buffer) == 11
    assert last.any() and torch.equal(last, batch.ids == 10)
    for stored, recomputed in zip(batch["next_state"], (h, c), strict=True):
        assert stored.shape == (2, 128, 16)
        torch.testing.assert_close(stored, recomputed * ~last[:, None], atol=1e-2, rtol=0)  # cuDNN may use TF32


def check_producers(batch, buffer, value, error, **_):
    assert buffer.ids().tolist() == list(range(151 * 50 - 2000, 151 * 50))
    rows = buffer.get(buffer.ids())
    assert len(rows["target"].unique()) <= 256
    torch.testing.assert_close(rows["target"][:, 0], rows["obs"].mean(1), atol=1.001 / 255, rtol=0)
    torch.testing.assert_close(value.weight, torch.full_like(value.weight, 0.25), atol=0.02, rtol=0)
    assert batch.weights.min() < batch.weights.max() == 1
    live = buffer.get(batch.ids).mask
    torch.testing.assert_close(buffer.priorities(batch.ids), error.abs() * live)


CHECKS = {
    ("sequences", "Sliding windows over rollouts"): check_windows,
    ("sequences", "Trajectories from worker processes"): check_trajectories,
    ("pixels", "Frame stacks"): check_stacks,
    ("transitions", "Agents that end early"): check_agents,
    ("transitions", "Transitions with LSTM state"): check_lstm_state,
    ("concurrency", "Threads, processes and ranks"): check_producers,
}


@pytest.mark.parametrize(("page", "heading"), CHECKS)
def test_recipe(target, page, heading, tmp_path):
    CHECKS[page, heading](**run_block(target, page, heading, tmp_path))
