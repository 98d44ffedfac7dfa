"""Finds out whether Triton works on a GPU, by compiling the least of kernels."""

import subprocess
import sysconfig
from functools import cache
from pathlib import Path

import torch
import triton
import triton.language as tl

from ..compat.triton import compile_ahead
from .turns import wait_for_previous_kernel


@triton.jit
def _probe(value: tl.tensor) -> None:
    wait_for_previous_kernel()
    tl.store(value, 0)


@cache
def failure_on(device: torch.device) -> str | None:
    """On the way Triton builds its C module, finds the driver, writes to its cache and runs its assembler."""
    try:
        with torch.cuda.device(device):
            compile_ahead(_probe, torch.empty(1, dtype=torch.int32, device="meta"), enable_fp_fusion=True)
    except Exception as error:
        headers = Path(sysconfig.get_path("include"))
        if isinstance(error, subprocess.CalledProcessError) and not (headers / "Python.h").exists():
            package = f"python{sysconfig.get_python_version()}-dev"
            return f"Triton needs Python.h, which is not in {headers} (install Python's headers, such as {package})"
        return f"Triton cannot compile here ({type(error).__name__}: {str(error).strip()})"
    return None
