"""Everything that needs a real GPU, in one command and under 8 minutes. Writes one results file."""

import argparse
import contextlib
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
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from bench import ROOT, machine
from bench.report import markdown
from gpureplay_kernels.backends import OBSTACLES

Record = dict[str, Any]


@dataclass(frozen=True)
class Tests:
    """A pytest run. These stages run side by side."""

    name: str
    args: tuple[str, ...]
    target: str = "triton"
    core_share: float = 0  # of the machine, as pytest-xdist workers: compiling is most of the time
    sanitizer: str | None = None
    needs: tuple[str, ...] = ()  # modules without which it is skipped
    timeout_s: float = 300


@dataclass(frozen=True)
class Benchmarks:
    """A run of `python -m bench`. It has the machine to itself, after the tests, for the time that they leave."""

    name: str
    args: tuple[str, ...] = ()
    timeout_s: float = 300


Stage = Tests | Benchmarks

# Those whose time is the GPU's or its launches'. The rest do not fit, and are left to `python -m bench`.
WORKLOADS = (
    "control",
    "parallel",
    "prioritized",
    "atari",
    "sequences",
    "rainbow",
    "bulk",
    "pixels",
    "offload",
    "steps",
)
STAGES: tuple[Stage, ...] = (
    Tests("behaviour", ("tests/behaviour",), core_share=0.85),
    Tests("gpu", ("tests/gpu",), core_share=0.15),
    Tests("training", ("tests/examples/test_drq.py", "tests/project/test_bench_pixels.py")),
    Tests("compiled", ("tests/buffer/test_full_graph.py", "tests/buffer/test_torch_compile.py"), core_share=0.15),
    Tests("gymnasium", ("tests/gymnasium",), core_share=0.15, needs=("gymnasium",)),
    Tests("sb3", ("tests/sb3",), core_share=0.15, needs=("stable_baselines3",)),
    Tests("torchrl", ("tests/torchrl",), core_share=0.15, needs=("torchrl", "gymnasium")),
    Tests("memcheck", ("tests/gpu/test_small.py",), sanitizer="memcheck"),
    Tests("racecheck", ("tests/gpu/test_small.py",), sanitizer="racecheck"),
    Tests("cupy", ("tests/behaviour", "tests/gpu"), "cupy", core_share=0.2),
    Tests("cupy-memcheck", ("tests/gpu/test_small.py",), "cupy", sanitizer="memcheck"),
    Tests("cupy-racecheck", ("tests/gpu/test_small.py",), "cupy", sanitizer="racecheck"),
    Benchmarks("benchmarks", ("--rounds", "7", "--workloads", *WORKLOADS)),
)
TOTAL_S = 450  # which leaves of the 8 minutes enough for imports and for the last stage's grace
GRACE_S = 10  # for an interrupted stage to write what it has


def check(stages: Sequence[Stage], out: Path | None, rehearse: bool) -> Record:
    """Runs every stage, whatever happens to the others, and rewrites the results file after each."""
    deadline = time.monotonic() + TOTAL_S
    found = machine.describe(torch.device("cpu" if rehearse else "cuda"))
    results: Record = {"machine": found, "rehearsal": rehearse, "stages": {}}
    out = out or machine.results_path("rehearsal" if rehearse else "gpu-check", found)
    tests = [stage for stage in stages if isinstance(stage, Tests)]
    for wave in [tests, *([stage] for stage in stages if isinstance(stage, Benchmarks))]:
        if not rehearse:  # whose stages take turns
            left = deadline - time.monotonic()
            wave = [replace(stage, timeout_s=min(stage.timeout_s, left)) for stage in wave]
        with ThreadPoolExecutor(1 if rehearse else max(1, len(wave))) as pool:
            running = {pool.submit(run_stage, stage, rehearse): stage.name for stage in wave}
            for future in as_completed(running):
                name, error = running[future], future.exception()
                record = (
                    {"status": "failed", "reason": machine.without_paths(repr(error))} if error else future.result()
                )
                results["stages"][name] = record
                machine.write_json(out, results)
                _show(name, record)
    print(f"Wrote {out}")
    return results


def run_stage(stage: Stage, rehearse: bool) -> Record:
    env = os.environ | {"PYTHONUNBUFFERED": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), env.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        if isinstance(stage, Benchmarks):
            command = [sys.executable, "-m", "bench", "--no-progress", "--no-chart", f"--out={report}"]
            command += [*stage.args, "--device=cpu" if rehearse else "--device=cuda"]
            command += ["--tiny", "--rehearse-gpu", "--rounds=2"] if rehearse else []
        else:
            if missing := [name for name in stage.needs if importlib.util.find_spec(name) is None]:
                return {"status": "skipped", "reason": f"{missing[0]} is not installed"}
            if not rehearse and (obstacle := _obstacle(stage.target)):
                return {"status": "skipped", "reason": machine.without_paths(obstacle)}
            command = _pytest(stage, report, rehearse)
            env["OMP_NUM_THREADS"] = "1"
            if stage.sanitizer and not rehearse:
                if (tool := _find_sanitizer()) is None:
                    return {"status": "skipped", "reason": "compute-sanitizer is not installed"}
                command = [tool, f"--tool={stage.sanitizer}", "--error-exitcode=1", "--report-api-errors=no", *command]
                env["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # or an overrun lands inside torch's own pool

        record = _execute(command, env, stage.timeout_s, Path(folder, "log"))
        if report.exists():
            is_bench = isinstance(stage, Benchmarks)
            record |= {"results": json.loads(report.read_text())} if is_bench else _read_junit(report)
        return record


def _pytest(stage: Tests, report: Path, rehearse: bool) -> list[str]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-p", "no:benchmark"]  # it warns under xdist, and warnings are errors
    command += [f"--junitxml={report}", f"--target={'cpu' if rehearse else stage.target}", *stage.args]
    workers = int(stage.core_share * machine.cores())
    if workers > 1 and importlib.util.find_spec("xdist"):
        command += ["-n", str(workers), "--dist=worksteal"]
    return command


def _obstacle(backend: str) -> str | None:
    return OBSTACLES[backend](torch.device("cuda", 0)) if torch.cuda.is_available() else None


def _find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), str(toolkit)]))


def _execute(command: list[str], env: dict[str, str], timeout_s: float, log: Path) -> Record:
    start = time.monotonic()
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        status = "failed" if process.wait(timeout_s) else "passed"
    except subprocess.TimeoutExpired:
        status = "timed out"
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S)
    finally:
        with contextlib.suppress(ProcessLookupError):  # no worker may outlive its stage
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    record = {"status": status, "seconds": round(time.monotonic() - start, 1)}
    if status != "passed":
        record["output"] = machine.without_paths(log.read_text(errors="replace")).splitlines()[-300:]
    return record


def _read_junit(report: Path) -> Record:
    record: Record = {"passed": 0, "failed": {}, "skipped": {}}
    for test in ElementTree.parse(report).iterfind(".//testcase[@name]"):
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


def main(argv: Sequence[str] | None = None, stages: Sequence[Stage] = STAGES) -> int:
    names = [stage.name for stage in stages]
    parser = argparse.ArgumentParser("python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, help="the results file (default: under bench/results)")
    parser.add_argument("--rehearse", action="store_true", help="run the stages on the CPU, at tiny scale")
    parser.add_argument("--stages", nargs="+", choices=names, default=names)
    args = parser.parse_args(argv)
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --rehearse runs the stages on the CPU")
    results = check([stage for stage in stages if stage.name in args.stages], args.out, args.rehearse)
    return int(any(record["status"] not in ("passed", "skipped") for record in results["stages"].values()))


if __name__ == "__main__":
    sys.exit(main())
