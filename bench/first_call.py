"""What a new process pays, on top of importing torch, to reach its first batch."""

import os
import subprocess
import sys
import tempfile

import torch

from bench import ROOT
from bench.data import next_steps
from bench.results import Result
from bench.timing import Stopwatch
from bench.workloads import CONTROL, MAX_WARM_START_S, OURS, Setup


def measure(setup: Setup) -> list[Result]:
    """Times a process with empty compile caches, and then one with the caches that this filled."""
    code = f"from {__name__} import first_batch; print(first_batch({str(setup.device)!r}, {setup.backend!r}))"
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | dict.fromkeys(("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"), cache)
        outputs = [subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env) for _ in range(2)]
    cold, warm = (float(output.split()[-1]) for output in outputs)
    targets: dict[str, bool | None] = {f"at most {MAX_WARM_START_S} s": warm <= MAX_WARM_START_S}
    return [
        Result("first-call", "Cold", OURS, {"seconds": cold}),
        Result("first-call", "Warm", OURS, {"seconds": warm}, targets=targets),
    ]


def first_batch(device: str, backend: str | None) -> float:
    """The clock starts when torch is imported and the device is awake."""
    step = {name: value[0].cpu().numpy() for name, value in next_steps(CONTROL, torch.device(device))[0].items()}
    with Stopwatch() as watch:
        import gpureplay

        buffer = gpureplay.ReplayBuffer(CONTROL.rows, device=device, backend=backend)
        buffer.add(step)
        buffer.sample(256)["obs"].cpu()
    return watch.laps[0]
