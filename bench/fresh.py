"""Large fresh batches, with each contender in a process of its own.

A process that has freed large blocks keeps later ones for reuse, which hides the page faults that users pay.
"""

import contextlib
import subprocess
import sys
from dataclasses import replace
from typing import Any

import torch

from bench import ROOT
from bench.contenders import LIBRARIES, build
from bench.contenders.base import Absent
from bench.timing import Timer, summary
from bench.workloads import ATARI, FRESH, OURS, OUT, RING, Setup

BATCH = 256
MOST_OVER_OUT = 1.3
# Episodes are so short that filling frees nothing as large as a batch.
WORKLOAD = replace(ATARI, rows=20_000, episode=50)


def measure(setup: Setup, peers: list[str], rounds: int) -> list[dict[str, Any]]:
    """Records as `bench.pairs` makes them. The processes take turns at their rounds."""
    others = {f"`{OUT}`": (OURS, OUT)} | {name: (name, FRESH) for name in (RING, *LIBRARIES) if name in peers}
    with contextlib.ExitStack() as stack:
        workers, counts = {}, {}
        for title, (name, variant) in ({OURS: (OURS, FRESH)} | others).items():
            arguments = [name, variant, str(setup.device), setup.backend or "", "tiny" * setup.tiny]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            worker = subprocess.Popen([sys.executable, "-m", __name__, *arguments], cwd=ROOT, text=True, **pipes)  # type: ignore[call-overload]
            if count := int(stack.enter_context(worker).stdout.readline()):
                workers[title], counts[title] = worker, count
        seconds: dict[str, list[float]] = {title: [] for title in workers}
        for _ in range(rounds):
            for title, worker in workers.items():
                print(file=worker.stdin, flush=True)
                seconds[title].append(float(worker.stdout.readline()))
    timings = {title: summary(seconds[title], count) for title, count in counts.items()}
    ours = {"name": f"{BATCH} fresh Atari stacks", "call": timings.pop(OURS)}
    return [
        ours | {"baseline_name": title, "baseline": timing, "target": MOST_OVER_OUT if OUT in title else None}
        for title, timing in timings.items()
    ]


def _serve(name: str, variant: str, setup: Setup) -> None:
    """Prints the calls in a round, or 0 for an absent peer. Then times a round for each line that it reads."""
    torch.set_num_threads(1)
    try:
        contender = build(name, replace(WORKLOAD, rows=400) if setup.tiny else WORKLOAD, setup)
    except Absent:
        print(0, flush=True)
        return
    timer = Timer(contender.sampler(BATCH, variant), contender.wait)
    timer.call()
    timer.calibrate(0.001 if setup.tiny else 0.05)
    print(timer.count, flush=True)
    for _ in sys.stdin:
        timer.round()
        print(timer.seconds[-1], flush=True)


if __name__ == "__main__":
    name, variant, device, backend, tiny = sys.argv[1:]
    _serve(name, variant, Setup(torch.device(device), backend or None, bool(tiny)))
