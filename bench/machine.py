"""The hardware and versions behind a result."""

import datetime
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

from bench import ROOT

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
    return len(os.sched_getaffinity(0)) if platform.system() == "Linux" else os.cpu_count() or 1


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.processor() or platform.machine()


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def without_paths(text: str) -> str:
    """Results get published: keeps paths within the checkout, and only the file name of others."""
    return re.sub(r"(?<![\w./])(?:\.\./)*(?:\.\.)?/(?:[\w.+@-]+/)+", "", text.replace(f"{ROOT}/", ""))
