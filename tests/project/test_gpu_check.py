"""`bench.gpu_check` spends its time in order, survives failures, and adds stages to one results file."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from bench import ROOT, gpu_check, machine
from bench.__main__ import parse
from bench.gpu_check import WAVES, Benchmarks, Wave
from tests.simulator import build

pytestmark = pytest.mark.needs("cpu")
STAGES = {stage.name: stage for wave in WAVES for stage in wave.stages}


def test_every_stage_names_tests_or_workloads_that_exist():
    for stage in STAGES.values():
        if isinstance(stage, Benchmarks):
            assert parse([*stage.args, "--rehearse-gpu"]).workloads == [*stage.args[3:]]
        else:
            assert all((ROOT / path).exists() for path in stage.args)


@pytest.mark.slow
@pytest.mark.skipif(build.obstacle() is not None, reason=f"the simulator cannot start: {build.obstacle()}")
def test_a_rehearsal_carries_on_past_a_failure_and_a_rerun_replaces_only_its_stage(tmp_path, monkeypatch):
    planted, out = tmp_path / "test_planted.py", tmp_path / "check.json"
    planted.write_text("def test_planted():\n    raise ValueError('planted')\n")
    monkeypatch.setattr(machine, "cores", lambda: 2)
    tests = replace(STAGES["cupy-gpu"], args=("tests/gpu/test_driver.py", str(planted)), core_share=1)
    timed = Benchmarks("new-benchmarks", ("--workloads", "prioritized", "--peers", "plain torch"))
    waves = [Wave((tests,), 0), Wave((timed,), 0)]
    assert gpu_check.main(["--rehearse", f"--out={out}"], waves) == 1
    first = json.loads(out.read_text())["stages"]
    assert [record["status"] for record in first.values()] == ["failed", "passed"], first
    assert [*first["cupy-gpu"]["failed"].values()] == ["ValueError: planted"]
    assert first["new-benchmarks"]["failed"] == {} and "_us" not in out.read_text() and str(ROOT) not in out.read_text()

    planted.write_text("def test_planted():\n    assert True\n")
    assert gpu_check.main(["--rehearse", f"--out={out}", "--stages", "cupy-gpu"], waves) == 0
    second = json.loads(out.read_text())["stages"]
    assert second["cupy-gpu"]["passed"] == first["cupy-gpu"]["passed"] + 1 == 9
    assert second["new-benchmarks"] == first["new-benchmarks"]


def test_a_sanitizer_wraps_its_stage_or_is_skipped_by_name(tmp_path, monkeypatch):
    stage = STAGES["racecheck"]
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "compute-sanitizer is not installed" in gpu_check.run_stage(stage, 60, rehearse=False)["reason"]

    tool = tmp_path / "compute-sanitizer"
    tool.write_text('#!/bin/sh\necho "$@"\nexit 1\n')
    tool.chmod(0o755)
    record = gpu_check.run_stage(stage, 60, rehearse=False)
    assert record["status"] == "failed"
    assert {"--tool=racecheck", "--target=triton", *stage.args} <= set(record["output"][0].split())


def test_an_adapter_without_its_library_is_skipped_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    record = gpu_check.run_stage(STAGES["sb3"], 60, rehearse=False)
    assert record == {"status": "skipped", "reason": "stable_baselines3 is not installed"}


def test_it_ends_in_ten_minutes_though_every_stage_overruns_and_says_how_to_go_on(tmp_path, monkeypatch, capsys):
    """The clock stands still during a wave, and is at its end when the next one asks."""
    clock, begun = SimpleNamespace(now=0, end=0), []

    def monotonic():
        clock.now = clock.end
        return clock.now

    def overrun(commands, env, timeout_s, folder):
        clock.end = clock.now + timeout_s + gpu_check.GRACE_S
        begun.append(clock.now)
        return {"status": "timed out", "seconds": timeout_s}

    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=monotonic))
    monkeypatch.setattr(gpu_check, "_execute", overrun)
    earlier = {"status": "passed", "seconds": 1}
    results = {"rehearsal": False, "stages": {"behaviour": earlier}}
    assert not gpu_check.check(WAVES, results, tmp_path / "check.json", gpu_check.TOTAL_S)
    assert len(set(begun)) == 3 and clock.end < 570
    statuses = {name: record["status"] for name, record in results["stages"].items()}
    assert [statuses[name] for name in ("gpu", "new-benchmarks", "feed", "checkpoint", "prefetch")] == ["timed out"] * 5
    assert (statuses["cupy-behaviour"], results["stages"]["behaviour"]) == ("not run", earlier)
    assert "behaviour" in capsys.readouterr().out.partition("--stages")[2].split()


def test_stages_are_not_added_to_the_results_of_another_device(tmp_path, capsys):
    (out := tmp_path / "check.json").write_text(json.dumps({"machine": {"device": "H100"}, "rehearsal": False}))
    with pytest.raises(SystemExit):
        gpu_check.main(["--rehearse", f"--out={out}", "--stages", "gpu"])
    assert "another device" in capsys.readouterr().err and "H100" in out.read_text()


def test_a_stage_that_overruns_is_stopped(monkeypatch):
    monkeypatch.setattr(gpu_check, "LEAST_S", 0)
    assert gpu_check.run_stage(Benchmarks("endless"), 0.01, rehearse=False)["status"] == "timed out"
