"""Picks a device and a backend. The only module that knows the backends' names."""

import importlib
import importlib.util
import os
from typing import NamedTuple

import torch

from .contract import Ring


class Choice(NamedTuple):
    device: torch.device
    backend: str
    ring_type: type[Ring]


def _cpu_obstacle(device: torch.device) -> str | None:
    return None if device.type == "cpu" else "it runs on the CPU only"


def _triton_obstacle(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (it supports Linux only)"
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device) < (8, 0):
            return "Triton needs compute capability 8.0 or later"
        return None
    if device.type == "meta" or (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return None
    return "it needs a CUDA device, or TRITON_INTERPRET=1 on the CPU"


# For each backend, why it cannot serve a device, or None if it can.
OBSTACLES = {"triton": _triton_obstacle, "cpu": _cpu_obstacle}
PREFERRED = {"cuda": ("triton",), "cpu": ("cpu",)}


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
    if device is None:
        device = "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"
    device = _indexed(torch.device(device))
    names = (backend,) if backend else PREFERRED.get(device.type, ())
    if not names:
        raise ValueError(f"device must be a CUDA device or the CPU, got '{device}'")
    obstacles = {name: OBSTACLES[name](device) for name in names}
    for name, obstacle in obstacles.items():
        if obstacle is None:
            return Choice(device, name, importlib.import_module(f".{name}", __package__).RING_TYPE)
    reasons = "; ".join(f"backend '{name}': {obstacle}" for name, obstacle in obstacles.items())
    raise RuntimeError(f"cannot serve device '{device}'. {reasons}")
