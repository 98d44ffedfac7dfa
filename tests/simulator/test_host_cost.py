"""`python -m bench host-cost` times each call in a loop, cold, with both launchers, and against a checkout."""

import pytest
import torch

from bench import ROOT, results
from bench.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.needs("simulator", "triton")]


@pytest.fixture
def threads():
    return f"--threads={torch.get_num_threads()}"


def test_each_call_is_timed_warm_and_cold_and_with_both_launchers(threads, tmp_path, capsys):
    assert main(["host-cost", "--tiny", threads, f"--out={tmp_path / 'run.json'}"]) == 0
    calls = results.read(tmp_path / "run.json")[0].comparisons("host-cost")
    assert [len(call.results) for call in calls] == [3] * 12
    assert all(call.results["gpureplay"].notes for call in calls)
    assert capsys.readouterr().out.count("| within 1.5x: ") == 3


def test_adds_and_refills_are_held_to_two_thirds_of_another_checkouts_time(threads, tmp_path, capsys):
    assert main(["host-cost", "--tiny", threads, f"--against={ROOT}", f"--out={tmp_path / 'run.json'}"]) == 0
    calls = results.read(tmp_path / "run.json")[0].comparisons("against")
    assert [call.case for call in calls[:2]] == ["host-cost: one NumPy row: add", "host-cost: one NumPy row: add, cold"]
    printed = capsys.readouterr().out
    assert (len(calls), printed.count("| within 0.67x: "), printed.count("| within 1.1x: ")) == (24, 14, 10)
