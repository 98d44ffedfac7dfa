"""Lists the devices and the backends that can serve each, and runs a self-check on those that can."""

import argparse
import sys
import time
from collections.abc import Sequence

import numpy as np
import torch

from gpureplay_kernels.backends import PREFERRED, obstacle_to
from gpureplay_kernels.builds import why_no_gpu

from ._self_check import self_check

__all__: list[str] = []


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    gpu = torch.cuda.get_device_properties(device)
    return f"{device}: {gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 1e9:.0f} GB"


def _passes(device: torch.device, backend: str) -> bool:
    start = time.perf_counter()
    try:
        self_check(device, backend)
    except Exception as error:  # the other backends still get their turn
        print(f"FAILED with {type(error).__name__}: {error}")
        return False
    print(f"passed in {time.perf_counter() - start:.1f} s")
    return True


def _main(argv: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser("python -m gpureplay", description=__doc__).parse_args(argv)
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    print(f"torch {torch.__version__}, NumPy {np.__version__}, Python {sys.version.split()[0]}, {sys.platform}")
    if not gpus:
        print(f"cuda: {' and '.join(PREFERRED['cuda'])} cannot run: {why_no_gpu()}")
    failed = False
    for device in (*gpus, torch.device("cpu")):
        print(_describe(device))
        role = " (default)"
        for backend in PREFERRED[device.type]:
            if obstacle := obstacle_to(backend, device):
                print(f"  {backend}: cannot run: {obstacle.reason}")
                failed |= obstacle.broken
                continue
            print(f"  {backend}{role}: self-check ", end="", flush=True)
            failed |= not _passes(device, backend)
            role = ""
    return int(failed)


if __name__ == "__main__":
    sys.exit(_main())
