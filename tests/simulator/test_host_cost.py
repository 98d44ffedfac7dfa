"""`python -m bench host-cost` times each call with both launchers."""

import pytest

from bench import results
from bench.cli import main


@pytest.mark.slow
def test_each_call_is_timed_with_both_launchers(target, tmp_path, capsys):
    if target.name != "simulated-triton":
        pytest.skip("it measures the Triton backend on the simulator")
    assert main(["host-cost", "--tiny", f"--out={tmp_path / 'run.json'}"]) == 0
    calls = results.read(tmp_path / "run.json")[0].comparisons("host-cost")
    assert [len(call.results) for call in calls] == [2] * 11
    assert all(call.results["gpureplay"].notes for call in calls)
    assert capsys.readouterr().out.count("| within 1.5x: ") == 3
