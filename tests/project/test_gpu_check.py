"""`bench.gpu_check` spends its time in order, survives failures, and adds stages to one results file."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from bench import ROOT, gpu_check, machine, options, results, suite, timing
from bench.cli import main
from bench.gpu_check import stages
from bench.gpu_check.plan import WAVES, Benchmarks, Wave
from bench.results import STAGE, Result, Run
from bench.workloads import Setup
from tests.simulator import build

pytestmark = pytest.mark.needs("cpu")
STAGES = {stage.name: stage for wave in WAVES for stage in wave.stages}


def saved(path):
    return {run.name: run for run in results.read(path)}


def test_every_stage_names_tests_or_workloads_that_exist():
    for stage in STAGES.values():
        if isinstance(stage, Benchmarks):
            args = options.parse(options.make_parser(), stage.args)
            assert [*suite.choose(args.workloads, Setup(args.device, rehearse_gpu=True))] == [*stage.args[3:]]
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
    monkeypatch.setattr(gpu_check, "WAVES", [Wave((tests,), 0), Wave((timed,), 0)])
    assert main(["gpu-check", "--rehearse", f"--out={out}"]) == 1
    first = saved(out)
    assert [run.results[0].status for run in first.values()] == ["failed", "passed"], first
    assert [test.notes for test in first["cupy-gpu"].results[1:] if test.status == "failed"] == [
        ["ValueError: planted"]
    ]
    assert first["new-benchmarks"].results[1:] == []
    assert "_us" not in out.read_text() and str(ROOT) not in out.read_text()

    planted.write_text("def test_planted():\n    assert True\n")
    assert main(["gpu-check", "--rehearse", f"--out={out}", "--stages", "cupy-gpu"]) == 0
    second = saved(out)
    before, after = (runs["cupy-gpu"].results[0].figures["passed_tests"] for runs in (first, second))
    assert after == before + 1 == 9
    assert second["new-benchmarks"] == first["new-benchmarks"]


def test_it_runs_under_its_own_name_without_the_optional_libraries(tmp_path):
    missing = ["psutil", "tqdm", "matplotlib", "gymnasium", "stable_baselines3", "torchrl", "cpprb"]
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({missing})); "
    code += "runpy.run_module('bench.gpu_check', run_name='__main__')"
    arguments = ["--rehearse", f"--out={tmp_path / 'check.json'}", "--stages", "sb3"]
    printed = subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=ROOT, text=True)
    assert "sb3: skipped (stable_baselines3 is not installed)" in printed
    assert [*saved(tmp_path / "check.json")] == ["sb3"]


def test_a_stage_of_benchmarks_keeps_its_figures_and_prints_its_tables(tmp_path, monkeypatch, capsys):
    (timed,) = results.read(ROOT / "bench/results/bench-nvidia-h100-80gb-hbm3.json")

    def execute(name, commands, env, timeout_s, folder):
        results.write(folder / "report", [timed])
        return Result(STAGE, name, "", {"seconds": 1})

    monkeypatch.setattr(stages, "_execute", execute)
    assert gpu_check.check(gpu_check.choose(["benchmarks"]), [], timed.machine, tmp_path / "check.json", 60, False)
    assert saved(tmp_path / "check.json")["benchmarks"].results[1:] == timed.results
    printed = capsys.readouterr().out
    assert "benchmarks: passed (1 s)" in printed and "| rainbow: sample + update 32, graph |" in printed


def test_a_sanitizer_wraps_its_stage_or_is_skipped_by_name(tmp_path, monkeypatch):
    stage = STAGES["racecheck"]
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "compute-sanitizer is not installed" in stages.run_stage(stage, 60, rehearse=False).results[0].notes[0]

    tool = tmp_path / "compute-sanitizer"
    tool.write_text('#!/bin/sh\necho "$@"\nexit 1\n')
    tool.chmod(0o755)
    outcome = stages.run_stage(stage, 60, rehearse=False).results[0]
    assert outcome.status == "failed"
    assert {"--tool=racecheck", "--target=triton", *stage.args} <= set(outcome.notes[0].split())


def test_an_adapter_without_its_library_is_skipped_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    (outcome,) = stages.run_stage(STAGES["sb3"], 60, rehearse=False).results
    assert (outcome.status, outcome.notes) == ("skipped", ["stable_baselines3 is not installed"])


def test_it_ends_in_ten_minutes_though_every_stage_overruns_and_says_how_to_go_on(tmp_path, monkeypatch, capsys):
    """The clock stands still during a wave, and is at its end when the next one asks."""
    clock, begun = SimpleNamespace(now=0, end=0), []

    def now():
        clock.now = clock.end
        return clock.now

    def overrun(name, commands, env, timeout_s, folder):
        clock.end = clock.now + timeout_s + stages.GRACE_S
        begun.append(clock.now)
        return Result(STAGE, name, "", {"seconds": timeout_s}, status="timed out")

    monkeypatch.setattr(timing, "now", now)
    monkeypatch.setattr(stages, "_execute", overrun)
    earlier = Run("behaviour", results=[Result(STAGE, "behaviour", "", {"seconds": 1})])
    assert not gpu_check.check(WAVES, [earlier], {}, tmp_path / "check.json", gpu_check.TOTAL_S, rehearse=False)
    assert len(set(begun)) == 3 and clock.end < 570
    runs = saved(tmp_path / "check.json")
    statuses = {name: run.results[0].status for name, run in runs.items()}
    assert [statuses[name] for name in ("gpu", "new-benchmarks", "feed", "checkpoint", "prefetch")] == ["timed out"] * 5
    assert (statuses["cupy-behaviour"], runs["behaviour"]) == ("not run", earlier)
    assert "behaviour" in capsys.readouterr().out.partition("--stages")[2].split()


def test_stages_are_not_added_to_the_results_of_another_device(tmp_path, capsys):
    results.write(out := tmp_path / "check.json", [Run("gpu", {"device": "H100"}, {"rehearsal": False})])
    with pytest.raises(SystemExit):
        main(["gpu-check", "--rehearse", f"--out={out}", "--stages", "gpu"])
    assert "another device" in capsys.readouterr().err and "H100" in out.read_text()


def test_a_stage_that_overruns_is_stopped(monkeypatch):
    monkeypatch.setattr(stages, "LEAST_S", 0)
    assert stages.run_stage(Benchmarks("endless"), 0.01, rehearse=False).results[0].status == "timed out"
