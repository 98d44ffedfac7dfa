"""Two simulated GPUs, on which torch makes real `cuda` tensors and the backends' compiled PTX runs on the CPU.

`pytest --target simulated-triton` and `python -m tests.simulator` start Python with them. This module controls them
from within such a process. docs/testing.md says what they check.

| Part | Job |
|---|---|
| `device/` | A CUDA runtime and driver: memory, streams, events and graphs |
| `ptx/` | The interpreter that runs a kernel, and finds its races |
| `operators.cpp` | Torch's CUDA operators, as their CPU twins |
| `site/` | What adapts torch, Triton and CuPy to all that |
| `build.py` | Compiles it, and gives the environment that loads it |
"""

import contextlib
import ctypes
import json
import os
import sys
from dataclasses import dataclass
from functools import cache


def is_running():
    return "SIMULATED_GPUS" in os.environ


@cache
def _driver():
    driver = ctypes.CDLL("libcuda.so.1")
    for function in (driver.simulator_take_faults, driver.simulator_take_log, driver.simulator_ptx):
        function.restype = ctypes.c_char_p
    driver.simulator_is_awaited.restype = ctypes.c_bool
    return driver


@dataclass(frozen=True)
class Launch:
    """One piece of work that was given to a GPU. The fields from `blocks` on are those of a kernel."""

    kind: str  # A "kernel" is PTX, an "operator" is one of torch's kernels, and a "copy" is the runtime's.
    name: str
    stream: int
    replayed: bool  # It came from a graph.
    blocks: int = 0
    threads: int = 0
    starts_early: bool = False
    function: int = 0  # The driver's handle, which differs for each compiled variant.
    arguments: str = ""  # Their bytes, in hexadecimal.

    @property
    def ptx(self):
        return _driver().simulator_ptx(ctypes.c_void_p(self.function)).decode()


@contextlib.contextmanager
def launches():
    """Gives a list that holds, after the block, all the work that was launched in it."""
    found = []
    _driver().simulator_set_logging(True)
    try:
        yield found
    finally:
        _driver().simulator_set_logging(False)
        found += [Launch(**json.loads(line)) for line in _driver().simulator_take_log().splitlines()]


@contextlib.contextmanager
def host_loads():
    """Gives a dict that holds, after the block, the bytes that its kernels loaded from host memory, by load width."""
    found, by_width, wait = {}, (ctypes.c_uint64 * 33)(), sys.modules["torch"].cuda.synchronize
    wait()
    _driver().simulator_count_host_loads(by_width)
    try:
        yield found
        wait()
    finally:
        _driver().simulator_count_host_loads(None)
    found |= {width: total for width, total in enumerate(by_width) if total}


def is_awaited(event):
    """Whether the host has waited for work that is ordered after the event. Any wait runs all streams' work here."""
    return _driver().simulator_is_awaited(ctypes.c_void_p(event.cuda_event))


def take_faults():
    """The faults since the last call, whether or not the errors that they raised were caught."""
    return _driver().simulator_take_faults().decode().splitlines()


@contextlib.contextmanager
def dry_run():
    """Work is launched and never run, and a GPU's memory has no limit. A value read from the device is garbage."""
    _driver().simulator_set_dry(True)
    try:
        yield
    finally:
        _driver().simulator_set_dry(False)
        sys.modules["torch"].cuda.empty_cache()  # Or its blocks would count against the limit from now on.


@contextlib.contextmanager
def replaced(launch, ptx):
    """Within the block, the kernel of an earlier launch is this PTX instead."""

    def replace(text):
        if status := _driver().simulator_replace_ptx(ctypes.c_void_p(launch.function), text.encode()):
            message = ctypes.c_char_p()
            _driver().cuGetErrorString(status, ctypes.byref(message))
            raise RuntimeError(message.value.decode())

    replace(ptx)
    try:
        yield
    finally:
        replace(launch.ptx)
