"""Every contender of the hindsight and goals workloads does the same work."""

import pytest
import torch

from bench import results
from bench.cli import main
from bench.contenders import build, variants
from bench.contenders.base import Absent
from bench.contenders.hindsight import NEAR, SHARE
from bench.data import chunks
from bench.workloads import ADAPTER, GAMMA, GOALS, HINDSIGHT, NUMPY, OURS, RING, TAKE, Case, Op, Setup

SETUP, WORKLOAD = Setup(torch.device("cpu"), tiny=True, rehearse_gpu=True), HINDSIGHT.tiny()


def position(stored, values):
    """The row that each of the values [B, n] came from, or -1."""
    found, rows = (values[:, None] == stored).all(2).max(1)
    return rows.where(found, -1)


@pytest.mark.parametrize("name", [OURS, ADAPTER, "SB3", RING])
def test_contenders_relabel_alike(name):
    try:
        contender = build(name, WORKLOAD, SETUP)
    except Absent as reason:
        pytest.skip(f"{name}: {reason}")
    (data,) = ({key: value[:, 0] for key, value in chunk.items()} for chunk in chunks(WORKLOAD, SETUP.device))
    for variant in variants(name, Case(WORKLOAD, Op.SAMPLE), SETUP):
        batch = contender.sampler(2000, variant)()
        obs, next_obs = batch["obs"], batch["next_obs"]
        rows = position(data["obs"][:, :10], obs["observation"])
        assert rows.min() >= 0 and len(rows.unique()) > 700
        assert torch.equal(batch["action"], data["action"][rows])
        assert torch.equal(batch["terminated"].flatten().bool(), data["terminated"][rows])
        assert torch.equal(next_obs["achieved_goal"], data["next_obs"][rows, 10:13])

        goal_rows = position(data["next_obs"][:, 10:13], obs["desired_goal"])
        new = goal_rows >= 0
        assert new.float().mean().item() == pytest.approx(SHARE, abs=0.04)
        assert torch.equal(
            next_obs["desired_goal"], obs["desired_goal"].where(new[:, None], data["next_obs"][rows, 13:])
        )
        missed = (next_obs["achieved_goal"] - obs["desired_goal"]).norm(dim=1) > NEAR
        assert torch.equal(batch["reward"].flatten(), (-missed.float()).where(new, data["reward"][rows]))

        last = (rows // WORKLOAD.episode * WORKLOAD.episode + WORKLOAD.episode - 1).clamp(max=WORKLOAD.rows - 1)
        share_of_the_way = ((goal_rows - rows + 0.5) / (last - rows + 1))[new]
        assert share_of_the_way.min() > 0 and share_of_the_way.max() < 1
        assert share_of_the_way.mean().item() == pytest.approx(0.5, abs=0.03)


def test_both_ways_in_are_held_to_the_target(tmp_path, capsys):
    pytest.importorskip("stable_baselines3")
    out, threads = tmp_path / "run.json", f"--threads={torch.get_num_threads()}"
    assert main(["--tiny", "--device=cpu", threads, f"--out={out}", "--no-chart", "--workloads", "hindsight"]) == 0
    (case,) = results.read(out)[0].comparisons("hindsight")
    judged = [name for name, result in case.results.items() for met in result.targets.values() if met is not None]
    assert sorted(judged) == [OURS, OURS, ADAPTER]
    assert "Over SB3" in capsys.readouterr().out


@pytest.mark.parametrize("name", [OURS, NUMPY, TAKE])
def test_contenders_choose_two_sets_of_goals_alike(name):
    workload = GOALS.tiny()
    (data,) = ({key: value[:, 0] for key, value in chunk.items()} for chunk in chunks(workload, SETUP.device))
    contender, stored = build(name, workload, SETUP), data["obs"][:, :3]
    for variant in variants(name, Case(workload, Op.SAMPLE), SETUP):
        batch = contender.sampler(2000, variant)()
        rows, value, actor = (position(stored, batch[key][:, :3]) for key in ("obs", "value_goal", "actor_goal"))
        assert rows.min() >= 0 and len(rows.unique()) > 700
        goals = {"value_goal": data["obs"][value], "actor_goal": data["obs"][actor]}
        torch.testing.assert_close(dict(batch), {key: x[rows] for key, x in data.items()} | goals, rtol=0, atol=0)

        last = (rows // workload.episode * workload.episode + workload.episode - 1).clamp(max=workload.rows - 1)
        assert all(((rows <= goal) & (goal <= last)).all() for goal in (value, actor))
        assert ((actor - rows + 0.5) / (last - rows + 1)).mean().item() == pytest.approx(0.5, abs=0.03)
        expected = GAMMA * (1 - GAMMA ** (last - rows)) / (1 - GAMMA)  # the mean of a geometric that is cut short
        assert (value - rows - expected).mean().item() == pytest.approx(0, abs=1.5)


def test_the_goals_are_held_to_their_target(tmp_path, capsys):
    out, threads = tmp_path / "run.json", f"--threads={torch.get_num_threads()}"
    assert main(["--tiny", "--device=cpu", threads, f"--out={out}", "--no-chart", "--workloads", "goals"]) == 0
    (case,) = results.read(out)[0].comparisons("goals")
    assert case.results[OURS].targets[f"1.5x {NUMPY}"] is not None
    assert f"Over {NUMPY}" in capsys.readouterr().out
