"""Picks a device and a backend. The only module that knows the backends' names."""

import importlib
import importlib.metadata
import importlib.util
import os
import shutil
import sys
from typing import NamedTuple

import torch

from . import builds
from .contract import Ring
from .warn import warn

OLDEST_TRITON = (3, 5)


class Choice(NamedTuple):
    device: torch.device
    backend: str
    ring_type: type[Ring]


class Obstacle(NamedTuple):
    reason: str
    broken: bool  # the backend is installed and meant for this machine, and yet it fails


class _Broken(Exception):
    """Its message is the whole reason."""


def _cpu_obstacle(device: torch.device) -> str | None:
    return None if device.type == "cpu" else "it runs on the CPU only"


def _triton_version() -> str:
    """From the module, since its package has several names. Triton 3.0 cannot be imported without setuptools."""
    try:
        return str(importlib.import_module("triton").__version__)
    except ImportError:
        versions = [package.version for package in importlib.metadata.distributions(name="triton")]
        if versions and builds.release(versions[0]) < OLDEST_TRITON:
            return versions[0]
        raise


def _triton_obstacle(device: torch.device) -> str | None:
    if sys.platform != "linux":
        return "Triton supports Linux only"
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs compute capability 8.0 or later"
    if importlib.util.find_spec("triton") is None:
        remedy = "reinstall torch's ROCm build, which brings its own" if torch.version.hip else "pip install triton"
        return f"Triton is not installed ({remedy})"
    if builds.release(version := _triton_version()) < OLDEST_TRITON:
        return f"Triton {version} is too old (torch 2.9 and later bring 3.5 or later)"
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if device.type != "cuda":
        return "it needs a CUDA device, or TRITON_INTERPRET=1 on the CPU"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler (install gcc or clang, or set CC)"
    from .triton.probe import failure_on

    if failure := failure_on(device):
        raise _Broken(failure)
    return None


def _cupy_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "it needs a CUDA device"
    if torch.version.hip:
        return "it runs on NVIDIA GPUs only, and this torch is built for ROCm"
    capability = torch.cuda.get_device_capability(device)
    install = builds.cupy_install(capability)
    if importlib.util.find_spec("cupy") is None:
        return f"CuPy is not installed ({install})"
    from .cupy.program import require_driver, target_for

    try:
        require_driver()
        target = target_for(capability)
    except Exception as error:
        remedy = f"uninstall it, then {install}"
        raise _Broken(f"the CuPy that is installed does not work ({remedy}): {str(error).strip()}") from error
    if target is None:
        return f"the CuPy that is installed cannot compile for a GPU this old (uninstall it, then {install})"
    return None


# For each backend, why it is not meant for a device, or None if it is. One that is broken raises.
OBSTACLES = {"triton": _triton_obstacle, "cupy": _cupy_obstacle, "cpu": _cpu_obstacle}
PREFERRED = {"cuda": ("triton", "cupy"), "cpu": ("cpu",)}


def _ring_type(backend: str) -> type[Ring]:
    ring_type: type[Ring] = importlib.import_module(f".{backend}", __package__).RING_TYPE
    return ring_type


def obstacle_to(backend: str, device: torch.device) -> Obstacle | None:
    """Why a backend cannot serve a device, or None if it can. Asking imports its library."""
    try:
        if reason := builds.torch_obstacle(device) or OBSTACLES[backend](device):
            return Obstacle(reason, broken=False)
        _ring_type(backend)
    except _Broken as error:
        return Obstacle(str(error), broken=True)
    except Exception as error:
        return Obstacle(f"it fails to load ({type(error).__name__}: {str(error).strip()})", broken=True)
    return None


def _indexed(device: torch.device) -> torch.device:
    """The device as its tensors report it."""
    if device.type != "cuda":
        return torch.device(device.type)
    if not torch.cuda.is_available():
        raise RuntimeError(f"device '{device}' was asked for, but torch finds no CUDA device: {builds.why_no_gpu()}")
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
    reasons: list[str] = []
    broken = False
    for name in names:  # in turn, since asking after CuPy imports it
        obstacle = obstacle_to(name, device)
        if obstacle is None:
            if broken:
                warn(f"using backend '{name}' in place of {'; '.join(reasons)}. Pass backend='{name}' to accept this")
            return Choice(device, name, _ring_type(name))
        reasons.append(f"backend '{name}': {obstacle.reason}")
        broken |= obstacle.broken
    problem = f"cannot serve device '{device}'. {'; '.join(reasons)}"
    if not may_fall_back:
        raise RuntimeError(problem)
    warn(f"using the CPU, since it {problem}. Pass device='cpu' to accept this")
    return choose("cpu", None)
