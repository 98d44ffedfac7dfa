"""Every buffer of a whole step feeds the networks the same kind of batch."""

from dataclasses import replace

import pytest
import torch

from bench import results, steps
from bench.cli import main
from bench.contenders.base import Absent
from bench.steps import sources
from bench.workloads import OURS, Setup


@pytest.fixture
def setup(target):
    return Setup(torch.device(target.device), target.backend, tiny=True)


@pytest.mark.parametrize("task", steps.TASKS.values(), ids=steps.TASKS)
def test_a_peers_batch_has_the_form_and_range_of_ours(setup, task):
    try:
        ours, peer = (steps.SOURCES[name](task.workload.tiny(), 32, setup).draw() for name in (OURS, task.peer))
    except Absent as reason:
        pytest.skip(str(reason))
    assert {name: (x.shape, x.dtype) for name, x in ours.items()} == {n: (x.shape, x.dtype) for n, x in peer.items()}
    for name in ("obs", "next_obs", "discounts"):
        assert ours[name].max().item() == pytest.approx(peer[name].max().item(), abs=0.05)


def test_the_plain_ring_sums_the_returns_that_we_do(setup):
    workload = replace(steps.TASKS["FastTD3"].workload, rows=40, envs=2, episode=5)
    batches = []
    for make in (sources.ours, sources.plain):
        source = make(workload, 2000, setup)
        for _ in range(4):
            source.arrive()
            batch = source.draw()
        rows = torch.stack([batch["obs"][:, 0], batch["next_obs"][:, 0], batch["reward"], batch["discounts"]], 1)
        batches.append({first: rest for first, *rest in rows.tolist()})
    ours, plain = batches
    assert (len(ours), len(plain)) == (40, 36)  # it leaves out the rows that lack their later steps
    assert all(rest == pytest.approx(ours[first]) for first, rest in plain.items())


def test_each_step_is_timed_eagerly_and_replayed(setup, tmp_path, capsys):
    options = [f"--device={setup.device}", f"--threads={torch.get_num_threads()}", f"--out={tmp_path / 'run.json'}"]
    assert main(["--tiny", "--rehearse-gpu", "--no-progress", "--workloads", "steps", *options]) == 0
    cases = results.read(tmp_path / "run.json")[0].comparisons("steps")
    assert [step.case for step in cases] == [f"{name}, {mode}" for name in steps.TASKS for mode in ("eager", "graph")]
    assert "| FastTD3, graph |" in capsys.readouterr().out
