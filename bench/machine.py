"""The hardware and versions behind a result."""

import contextlib
import datetime
import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bench import ROOT

CAN_PIN = platform.system() == "Linux"
PACKAGES = ("torch", "triton", "numpy", "numba", "stable-baselines3", "cpprb", "torchrl", "flashbax", "jax")


def describe(device: torch.device) -> dict[str, Any]:
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return {
        "date": datetime.date.today().isoformat(),
        "device": gpu or _cpu_name(),
        "cpu": _cpu_name(),
        "cores": cores(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {
            "python": platform.python_version(),
            "cuda": torch.version.cuda if gpu else None,
            **{name: _version(name) for name in PACKAGES},
        },
    }


def cores() -> int:
    return len(os.sched_getaffinity(0)) if CAN_PIN else os.cpu_count() or 1


@contextlib.contextmanager
def pinned(count: int) -> Iterator[None]:
    """Keeps every thread of the process, and those that start within the block, on so many cores. It needs Linux."""
    if not CAN_PIN:
        yield
        return
    allowed = os.sched_getaffinity(0)
    _pin(set(sorted(allowed)[-count:]))  # The first core serves the most interrupts.
    try:
        yield
    finally:
        _pin(allowed)


def _pin(allowed: set[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):  # It has ended since.
            os.sched_setaffinity(int(thread), allowed)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.processor() or platform.machine()


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def revision(checkout: Path) -> str:
    """Returns the checkout's tag or commit, or the name of its folder if git knows neither."""
    if (checkout / ".git").exists():
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            return subprocess.check_output(["git", "describe", "--tags", "--always"], cwd=checkout, text=True).strip()
    return checkout.name


def reason_for(error: Exception) -> str:
    return without_paths(f"{type(error).__name__}: {error}".splitlines()[0])


def without_paths(text: str) -> str:
    """Results get published: keeps paths within the checkout, and only the file name of others."""
    return re.sub(r"(?<![\w./])(?:\.\./)*(?:\.\.)?/(?:[\w.+@-]+/)+", "", text.replace(f"{ROOT}/", ""))
