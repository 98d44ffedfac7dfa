"""Picks a device and a backend. The only module that knows the backends' names."""

import importlib
import importlib.util
import os
import shutil
import sys
from typing import NamedTuple

import torch

from .contract import Ring
from .warn import warn


class Choice(NamedTuple):
    device: torch.device
    backend: str
    ring_type: type[Ring]


def _cpu_obstacle(device: torch.device) -> str | None:
    return None if device.type == "cpu" else "it runs on the CPU only"


def _triton_obstacle(device: torch.device) -> str | None:
    if sys.platform != "linux":
        return "Triton supports Linux only"
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs compute capability 8.0 or later"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    if device.type == "cuda":
        has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
        return None if has_compiler else "Triton needs a C compiler (install gcc or clang, or set CC)"
    if device.type == "meta" or (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return None
    return "it needs a CUDA device, or TRITON_INTERPRET=1 on the CPU"


def _cupy_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "it needs a CUDA device"
    if torch.version.hip:
        return "it runs on NVIDIA GPUs only, and this torch is built for ROCm"
    capability = torch.cuda.get_device_capability(device)
    # The CuPy that matches torch finds the NVRTC that torch brought. CUDA 13 dropped GPUs before 7.5.
    extra = "cuda12" if capability < (7, 5) or str(torch.version.cuda).startswith("12.") else "cuda13"
    install = f"pip install cupy-{extra}x, which is gpureplay[{extra}]"
    if importlib.util.find_spec("cupy") is None:
        return f"CuPy is not installed ({install})"
    from .cupy.program import require_driver, target_for

    try:
        require_driver()
        target = target_for(capability)
    except (ImportError, OSError, RuntimeError) as error:
        return f"the CuPy that is installed does not work (uninstall it, then {install}): {str(error).strip()}"
    if target is None:
        return f"the CuPy that is installed cannot compile for a GPU this old (uninstall it, then {install})"
    return None


# For each backend, why it cannot serve a device, or None if it can.
OBSTACLES = {"triton": _triton_obstacle, "cupy": _cupy_obstacle, "cpu": _cpu_obstacle}
PREFERRED = {"cuda": ("triton", "cupy"), "cpu": ("cpu",)}


def _indexed(device: torch.device) -> torch.device:
    """The device as its tensors report it."""
    if device.type != "cuda":
        return torch.device(device.type)
    if not torch.cuda.is_available():
        raise RuntimeError(f"device '{device}' was asked for, but torch finds no CUDA device")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise RuntimeError(f"device '{device}' was asked for, but there are {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def choose(device: torch.device | str | int | None, backend: str | None) -> Choice:
    if backend is not None and backend not in OBSTACLES:
        raise ValueError(f"backend must be one of {list(OBSTACLES)} or None, got {backend!r}")
    may_fall_back = device is None and backend is None
    if device is None:
        device = "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"
    device = _indexed(torch.device(device))
    names = (backend,) if backend else PREFERRED.get(device.type, ())
    if not names:
        raise ValueError(f"device must be a CUDA device or the CPU, got '{device}'")
    reasons = []
    for name in names:  # in turn, since asking after CuPy imports it
        obstacle = OBSTACLES[name](device)
        if obstacle is None:
            return Choice(device, name, importlib.import_module(f".{name}", __package__).RING_TYPE)
        reasons.append(f"backend '{name}': {obstacle}")
    problem = f"cannot serve device '{device}'. {'; '.join(reasons)}"
    if not may_fall_back:
        raise RuntimeError(problem)
    warn(f"using the CPU, since it {problem}. Pass device='cpu' to accept this")
    return choose("cpu", None)
