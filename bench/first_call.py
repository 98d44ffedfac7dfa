"""What a new process pays, on top of importing torch, to reach its first batch."""

import os
import subprocess
import sys
import tempfile
import time

import torch

from bench import ROOT
from bench.data import next_steps
from bench.workloads import CONTROL, Setup


def measure(setup: Setup) -> dict[str, float]:
    """Seconds with empty compile caches, and then with the caches that this filled."""
    command = [sys.executable, "-m", "bench.first_call", str(setup.device), setup.backend or ""]
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | dict.fromkeys(("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"), cache)
        return {
            state: float(subprocess.check_output(command, cwd=ROOT, env=env, text=True).split()[-1])
            for state in ("cold_s", "warm_s")
        }


def _first_batch(device: torch.device, backend: str | None) -> float:
    step = {name: value[0].cpu().numpy() for name, value in next_steps(CONTROL, device)[0].items()}
    start = time.perf_counter()  # torch is imported and the device is awake
    import gpureplay

    buffer = gpureplay.ReplayBuffer(CONTROL.rows, device=device, backend=backend)
    buffer.add(step)
    buffer.sample(256)["obs"].cpu()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(_first_batch(torch.device(sys.argv[1]), sys.argv[2] or None))
