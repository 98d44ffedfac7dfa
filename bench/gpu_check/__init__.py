"""Checks and times the project on a real GPU, with what only a card can show first. Each stage is one run."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench import ROOT, results, timing
from bench.gpu_check.plan import WAVES, Wave
from bench.gpu_check.stages import run_stage, without_running
from bench.report import markdown
from bench.results import FAILED, NOT_RUN, PASSED, SKIPPED, Run

TOTAL_S = 540  # With imports and the last stage's grace, a run then ends within ten minutes.


def choose(names: Sequence[str] | None) -> list[Wave]:
    """Returns the waves with only the named stages, or all of them."""
    waves = (replace(wave, stages=tuple(s for s in wave.stages if not names or s.name in names)) for wave in WAVES)
    return [wave for wave in waves if wave.stages]


def check(
    waves: Sequence[Wave], earlier: list[Run], machine: dict[str, Any], out: Path, total_s: float, rehearse: bool
) -> bool:
    """Runs each stage, whatever happens to the others, and rewrites `out` after each. Returns whether all went well."""
    deadline, stamp = timing.now() + total_s, {"rehearsal": rehearse, "code": _hash_of_the_code()}
    runs, unfinished = {run.name: run for run in earlier}, []
    for wave in waves:
        left = deadline - timing.now()
        timeout_s = left if wave is waves[-1] or rehearse else min(wave.limit_s, left)
        with ThreadPoolExecutor(1 if rehearse else len(wave.stages)) as pool:
            running = {pool.submit(run_stage, stage, timeout_s, rehearse): stage for stage in wave.stages}
            for future in as_completed(running):
                error = future.exception()
                run = without_running(running[future], FAILED, repr(error)) if error else future.result()
                run, status = replace(run, machine=machine, settings=run.settings | stamp), run.results[0].status
                if status != NOT_RUN or run.name not in runs:
                    runs[run.name] = run
                results.write(out, [*runs.values()])
                print(markdown(run), flush=True)
                unfinished += [run.name] * (status not in (PASSED, SKIPPED))
    print(f"Wrote {out}" + f"\nTo go on, add: --stages {' '.join(unfinished)}" * bool(unfinished))
    return not unfinished


def _hash_of_the_code() -> str:
    """It tells which stages of a results file ran on the same sources. A copy of the checkout may have no git."""
    paths = (path for folder in ("gpureplay", "kernels") for path in sorted((ROOT / folder).rglob("*")))
    sources = (path.read_bytes() for path in paths if path.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]
