"""Checks and times the project on a real GPU, with what only a card can show first. It writes one results file."""

import argparse
import contextlib
import datetime
import hashlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from bench import ROOT, machine
from bench.report import markdown
from gpureplay_kernels.backends import obstacle_to

Record = dict[str, Any]


@dataclass(frozen=True)
class Tests:
    """A run of pytest."""

    name: str
    args: tuple[str, ...]
    backend: str = "triton"
    core_share: float = 0  # Its tests are dealt out to processes on this part of the cores, since most compile.
    sanitizer: str | None = None
    needs: tuple[str, ...] = ()  # Without these modules it is skipped.


@dataclass(frozen=True)
class Benchmarks:
    """A run of `python -m bench`."""

    name: str
    args: tuple[str, ...] = ()


Stage = Tests | Benchmarks


@dataclass(frozen=True)
class Wave:
    """Stages that run side by side. They are stopped at the limit if a later wave still needs the time."""

    stages: tuple[Stage, ...]
    limit_s: float


def _timed(name: str, *workloads: str) -> tuple[Stage]:
    return (Benchmarks(name, ("--rounds", "7", "--workloads", *workloads)),)


_SMALL = ("tests/gpu/test_small.py",)
WAVES = (
    Wave(
        (
            Tests("gpu", ("tests/gpu",), core_share=0.4),
            Tests("cupy-gpu", ("tests/gpu",), "cupy", core_share=0.15),
            Tests("training", ("tests/examples/test_control.py", "tests/examples/test_drq.py"), core_share=0.2),
            Tests("memcheck", _SMALL, sanitizer="memcheck"),
            Tests("racecheck", _SMALL, sanitizer="racecheck"),
            Tests("cupy-memcheck", _SMALL, "cupy", sanitizer="memcheck"),
            Tests("cupy-racecheck", _SMALL, "cupy", sanitizer="racecheck"),
        ),
        limit_s=180,
    ),
    # No card has a figure for these workloads yet.
    Wave(
        _timed("new-benchmarks", "pixels", "offload", "steps", "hindsight", "boundaries", "moving", "writes"),
        limit_s=200,
    ),
    Wave(
        (
            Tests("feed", ("tests/feed",), core_share=0.15),
            Tests("checkpoint", ("tests/checkpoint",), core_share=0.15),
            Tests("prefetch", ("tests/buffer/test_prefetch.py",)),
            Tests(
                "compiled", ("tests/buffer/test_full_graph.py", "tests/buffer/test_torch_compile.py"), core_share=0.2
            ),
            Tests("contenders", ("tests/project/test_bench_pixels.py",)),
            Tests("gymnasium", ("tests/gymnasium",), core_share=0.15, needs=("gymnasium",)),
            Tests("sb3", ("tests/sb3",), core_share=0.15, needs=("stable_baselines3",)),
            Tests("torchrl", ("tests/torchrl",), core_share=0.15, needs=("torchrl", "gymnasium")),
        ),
        limit_s=120,
    ),
    Wave(_timed("benchmarks", "control", "parallel", "prioritized", "atari", "sequences", "rainbow", "bulk"), 150),
    # The simulator runs all of these too, so they come last.
    Wave(
        (
            Tests("behaviour", ("tests/behaviour",), core_share=0.8),
            Tests("cupy-behaviour", ("tests/behaviour",), "cupy", core_share=0.2),
        ),
        limit_s=300,
    ),
)
TOTAL_S = 540  # With imports and the last stage's grace, a run then ends within ten minutes.
GRACE_S = 10  # An interrupted stage has this long to write what it has.
LEAST_S = 20  # No stage is begun with less time than this.


def check(waves: Sequence[Wave], results: Record, out: Path, total_s: float) -> bool:
    """Runs each stage, whatever happens to the others, and rewrites `out` after each. Returns whether all went well."""
    deadline, rehearse = time.monotonic() + total_s, results["rehearsal"]
    stamp, unfinished = {"date": datetime.date.today().isoformat(), "code": _hash_of_the_code()}, []
    for wave in waves:
        left = deadline - time.monotonic()
        timeout_s = left if wave is waves[-1] or rehearse else min(wave.limit_s, left)
        with ThreadPoolExecutor(1 if rehearse else len(wave.stages)) as pool:
            running = {pool.submit(run_stage, stage, timeout_s, rehearse): stage.name for stage in wave.stages}
            for future in as_completed(running):
                name, error = running[future], future.exception()
                record = (
                    {"status": "failed", "reason": machine.without_paths(repr(error))} if error else future.result()
                )
                if record["status"] != "not run" or name not in results["stages"]:
                    results["stages"][name] = record | stamp
                machine.write_json(out, results)
                _show(name, record)
                unfinished += [name] * (record["status"] not in ("passed", "skipped"))
    print(f"Wrote {out}" + f"\nTo go on, add: --stages {' '.join(unfinished)}" * bool(unfinished))
    return not unfinished


def _hash_of_the_code() -> str:
    """It tells which stages of a results file ran on the same sources. A copy of the checkout may have no git."""
    paths = (path for folder in ("gpureplay", "kernels") for path in sorted((ROOT / folder).rglob("*")))
    sources = (path.read_bytes() for path in paths if path.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]


def run_stage(stage: Stage, timeout_s: float, rehearse: bool) -> Record:
    if timeout_s < LEAST_S:
        return {"status": "not run", "reason": "no time was left"}
    env = os.environ | {"PYTHONUNBUFFERED": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), env.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(stage, Benchmarks):
            return _run_benchmarks(stage, env, timeout_s, rehearse, Path(folder))
        if reason := _reason_to_skip(stage, rehearse):
            return {"status": "skipped", "reason": machine.without_paths(reason)}
        return _run_tests(stage, env | {"OMP_NUM_THREADS": "1"}, timeout_s, rehearse, Path(folder))


def _run_benchmarks(stage: Benchmarks, env: dict[str, str], timeout_s: float, rehearse: bool, folder: Path) -> Record:
    report = folder / "report"
    command = [sys.executable, *["-m", "tests.simulator"] * rehearse, "-m", "bench", "--no-progress", "--no-chart"]
    command += [f"--out={report}", "--device=cuda", *stage.args, *["--tiny", "--rounds=2"] * rehearse]
    record = _execute([command], env, timeout_s, folder)
    if not report.exists():
        return record
    results = json.loads(report.read_text())
    # A simulated time is no figure, so a rehearsal keeps only what went wrong.
    failed = {name: group["failed"] for name, group in results["groups"].items() if group["failed"]}
    return record | ({"failed": failed} if rehearse else {"results": results})


def _reason_to_skip(stage: Tests, rehearse: bool) -> str | None:
    if missing := [name for name in stage.needs if importlib.util.find_spec(name) is None]:
        return f"{missing[0]} is not installed"
    if stage.sanitizer and not rehearse and _find_sanitizer() is None:
        return "compute-sanitizer is not installed"
    obstacle = obstacle_to(stage.backend, torch.device("cuda", 0)) if torch.cuda.is_available() else None
    return obstacle.reason if obstacle and not obstacle.broken else None


def _run_tests(stage: Tests, env: dict[str, str], timeout_s: float, rehearse: bool, folder: Path) -> Record:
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
    return _execute(shares, env, timeout_s, folder) | _read_junit(sorted(folder.glob("*.xml")))


def _find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), str(toolkit)]))


def _execute(commands: list[list[str]], env: dict[str, str], timeout_s: float, folder: Path) -> Record:
    """Runs the commands side by side. The record has the end of the output of each that went wrong."""
    start, logs, processes = time.monotonic(), [folder / f"{index}.log" for index in range(len(commands))], []
    try:
        for command, log in zip(commands, logs, strict=True):
            with log.open("wb") as output:
                options = {"stdout": output, "stderr": subprocess.STDOUT, "start_new_session": True}
                processes.append(subprocess.Popen(command, cwd=ROOT, env=env, **options))
        overrunning = _still_running(processes, start + timeout_s)
        for process in overrunning:
            os.killpg(process.pid, signal.SIGINT)
        _still_running(overrunning, time.monotonic() + GRACE_S)
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):  # No child of theirs may outlive the stage.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    troubled = [log for log, process in zip(logs, processes, strict=True) if process.returncode]
    status = "timed out" if overrunning else "failed" if troubled else "passed"
    record: Record = {"status": status, "seconds": round(time.monotonic() - start, 1)}
    if troubled:
        texts = (machine.without_paths(log.read_text(errors="replace")) for log in troubled)
        record["output"] = [line for text in texts for line in text.splitlines()[-300 // len(troubled) :]]
    return record


def _still_running(processes: list[subprocess.Popen[bytes]], deadline: float) -> list[subprocess.Popen[bytes]]:
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
    return [process for process in processes if process.poll() is None]


def _read_junit(reports: list[Path]) -> Record:
    record: Record = {"passed": 0, "failed": {}, "skipped": {}}
    for test in (test for report in reports for test in ElementTree.parse(report).iterfind(".//testcase[@name]")):
        name = machine.without_paths(f"{test.get('classname')}::{test.get('name')}")
        outcomes = [child for child in test if child.tag in ("failure", "error", "skipped")]
        record["passed"] += not outcomes
        for outcome in outcomes:
            reason = machine.without_paths(outcome.get("message", ""))[:500]
            record["skipped" if outcome.tag == "skipped" else "failed"][name] = reason
    return record


def _show(name: str, record: Record) -> None:
    detail = record.get("reason") or f"{record['seconds']} s"
    if "passed" in record:
        detail += f"; {record['passed']} passed, {len(record['failed'])} failed, {len(record['skipped'])} skipped"
    lines = [f"{name}: {record['status']} ({detail})", *(f"    {s}" for s in record.get("output", [])[-25:])]
    if "results" in record:
        lines += ["", markdown(record["results"]), ""]
    print("\n".join(lines), flush=True)


def main(argv: Sequence[str] | None = None, waves: Sequence[Wave] = WAVES) -> int:
    names = [stage.name for wave in waves for stage in wave.stages]
    parser = argparse.ArgumentParser("python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, help="the results file (default: under bench/results)")
    parser.add_argument("--stages", nargs="+", choices=names, help="run only these, and keep the file's other stages")
    parser.add_argument("--seconds", type=float, help=f"the time for all of them (default: {TOTAL_S}, on a card)")
    parser.add_argument("--rehearse", action="store_true", help="run the stages in turn on the simulator")
    args = parser.parse_args(argv)
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --rehearse runs the stages on the simulator")
    found = machine.describe(torch.device("cpu" if args.rehearse else "cuda"))
    out = args.out or machine.results_path("rehearsal" if args.rehearse else "gpu-check", found)
    results: Record = {"machine": found, "rehearsal": args.rehearse, "stages": {}}
    if args.stages and out.exists():
        earlier = json.loads(out.read_text())
        if (earlier["machine"]["device"], earlier["rehearsal"]) != (found["device"], args.rehearse):
            parser.error(f"{out} has the results of another device; choose another file with --out")
        results["stages"] = earlier["stages"]
    chosen = [Wave(tuple(s for s in w.stages if s.name in (args.stages or names)), w.limit_s) for w in waves]
    total_s = args.seconds or (24 * 3600 if args.rehearse else TOTAL_S)
    return int(not check([wave for wave in chosen if wave.stages], results, out, total_s))


if __name__ == "__main__":
    sys.exit(main())
