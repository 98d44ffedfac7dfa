"""A short run of examples/recurrent_q.py."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "examples" / "recurrent_q.py"


@pytest.fixture
def example(target):
    if target.is_slow:
        pytest.skip("the example takes the default backend")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield runpy.run_path(str(SCRIPT))
    torch.set_num_threads(threads)


def test_memory_soon_beats_chance(example):
    assert example["train"](memory=True, seed=0, updates=350) > 0.25  # chance is 1 / 7


@pytest.mark.parametrize("memory", [True, False])
def test_only_the_recurrent_network_sees_earlier_frames(example, memory):
    network, state = example["QNetwork"](memory), torch.zeros(1, 1, example["HIDDEN"])
    obs = torch.rand(3, 1, 2 * example["CELLS"], requires_grad=True)
    network(obs, state)[0][-1].sum().backward()
    assert obs.grad.any(-1)[:, 0].tolist() == [memory, memory, True]


def test_the_script_reports_both_learners(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), "--updates", "2"])
    example["main"]()
    output = capsys.readouterr()
    assert "recurrent" in output.out and "memoryless" in output.out
    assert "2/2" in output.err
