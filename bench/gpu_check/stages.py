"""Runs one stage of the GPU check in processes of its own, and stops them at its time limit."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import torch

from bench import ROOT, machine, results, timing
from bench.gpu_check.plan import Benchmarks, Stage, Tests
from bench.results import FAILED, NOT_RUN, PASSED, SKIPPED, STAGE, TIMED_OUT, Result, Run
from gpureplay_kernels.backends import obstacle_to

GRACE_S = 10  # An interrupted stage has this long to write what it has.
LEAST_S = 20  # No stage is begun with less time than this.


def without_running(stage: Stage, status: str, reason: str) -> Run:
    return Run(
        stage.name, results=[Result(STAGE, stage.name, "", status=status, notes=[machine.without_paths(reason)])]
    )


def run_stage(stage: Stage, timeout_s: float, rehearse: bool) -> Run:
    """The first result is the outcome of the whole stage."""
    if timeout_s < LEAST_S:
        return without_running(stage, NOT_RUN, "no time was left")
    env = os.environ | {"PYTHONUNBUFFERED": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), env.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(stage, Benchmarks):
            return _run_benchmarks(stage, env, timeout_s, rehearse, Path(folder))
        if reason := _reason_to_skip(stage, rehearse):
            return without_running(stage, SKIPPED, reason)
        return _run_tests(stage, env | {"OMP_NUM_THREADS": "1"}, timeout_s, rehearse, Path(folder))


def _run_benchmarks(stage: Benchmarks, env: dict[str, str], timeout_s: float, rehearse: bool, folder: Path) -> Run:
    report = folder / "report"
    command = [sys.executable, *["-m", "tests.simulator"] * rehearse, "-m", "bench", "--no-progress", "--no-chart"]
    command += [f"--out={report}", "--device=cuda", *stage.args, *["--tiny", "--rounds=2"] * rehearse]
    outcome = _execute(stage.name, [command], env, timeout_s, folder)
    (timed,) = results.read(report) if report.exists() else [Run(stage.name)]
    # A simulated time is no figure, so a rehearsal keeps only what went wrong.
    kept = [result for result in timed.results if result.status == FAILED or not rehearse]
    return Run(stage.name, settings=timed.settings, results=[outcome, *kept])


def _reason_to_skip(stage: Tests, rehearse: bool) -> str | None:
    if missing := [name for name in stage.needs if importlib.util.find_spec(name) is None]:
        return f"{missing[0]} is not installed"
    if stage.sanitizer and not rehearse and _find_sanitizer() is None:
        return "compute-sanitizer is not installed"
    obstacle = obstacle_to(stage.backend, torch.device("cuda", 0)) if torch.cuda.is_available() else None
    return obstacle.reason if obstacle and not obstacle.broken else None


def _run_tests(stage: Tests, env: dict[str, str], timeout_s: float, rehearse: bool, folder: Path) -> Run:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *stage.args]
    command += (
        [f"--target=simulated-{stage.backend}", "--require-simulator"] if rehearse else [f"--target={stage.backend}"]
    )
    if stage.sanitizer and not rehearse:
        options = [f"--tool={stage.sanitizer}", "--error-exitcode=1", "--report-api-errors=no"]
        command = [str(_find_sanitizer()), *options, *command]
        env["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # Or an overrun would land inside torch's own pool.
    count = max(1, int(stage.core_share * machine.cores()))
    shares = [[*command, f"--share={index + 1}/{count}", f"--junitxml={folder}/{index}.xml"] for index in range(count)]
    outcome = _execute(stage.name, shares, env, timeout_s, folder)
    outcome.figures["passed_tests"], others = _read_junit(stage.name, sorted(folder.glob("*.xml")))
    return Run(stage.name, results=[outcome, *others])


def _find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), str(toolkit)]))


def _execute(name: str, commands: list[list[str]], env: dict[str, str], timeout_s: float, folder: Path) -> Result:
    """Runs the commands side by side. The notes are the end of the output of each that went wrong."""
    start, logs, processes = timing.now(), [folder / f"{index}.log" for index in range(len(commands))], []
    try:
        for command, log in zip(commands, logs, strict=True):
            with log.open("wb") as output:
                options = {"stdout": output, "stderr": subprocess.STDOUT, "start_new_session": True}
                processes.append(subprocess.Popen(command, cwd=ROOT, env=env, **options))
        overrunning = _still_running(processes, start + timeout_s)
        for process in overrunning:
            os.killpg(process.pid, signal.SIGINT)
        _still_running(overrunning, timing.now() + GRACE_S)
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):  # No child of theirs may outlive the stage.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    troubled = [log for log, process in zip(logs, processes, strict=True) if process.returncode]
    status = TIMED_OUT if overrunning else FAILED if troubled else PASSED
    texts = (machine.without_paths(log.read_text(errors="replace")) for log in troubled)
    output = [line for text in texts for line in text.splitlines()[-300 // len(troubled) :]]
    return Result(STAGE, name, "", {"seconds": round(timing.now() - start, 1)}, status=status, notes=output)


def _still_running(processes: list[subprocess.Popen[bytes]], deadline: float) -> list[subprocess.Popen[bytes]]:
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - timing.now()))
    return [process for process in processes if process.poll() is None]


def _read_junit(stage: str, reports: list[Path]) -> tuple[int, list[Result]]:
    """Returns the number of tests that passed, and a result for each that failed or was skipped."""
    passed, others = 0, {}
    for test in (test for report in reports for test in ElementTree.parse(report).iterfind(".//testcase[@name]")):
        name = machine.without_paths(f"{test.get('classname')}::{test.get('name')}")
        outcomes = [child for child in test if child.tag in ("failure", "error", "skipped")]
        passed += not outcomes
        for outcome in outcomes:
            status = SKIPPED if outcome.tag == "skipped" else FAILED
            reason = machine.without_paths(outcome.get("message", ""))[:500]
            others[name, status] = Result(STAGE, stage, name, status=status, notes=[reason])
    return passed, [*others.values()]
