"""A Triton driver for machines with no GPU: kernels are really specialized and compiled, but never run."""

import contextlib
import ctypes
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from bench.stubs.cuda_driver import FakeLibrary


@dataclass
class Launch:
    name: str
    programs: int
    words: list  # every parameter that the kernel declares


class StubDriver:
    """Our launches go to `library`. Those that Triton makes itself are kept in `triton_launches`."""

    def __init__(self, arch):
        self.arch = arch
        self.launches, self.triton_launches = [], []
        self.binaries = []  # (name, cubin), one for each kernel variant that was loaded
        self.library = FakeLibrary(self._launch, self._load)
        self.utils = SimpleNamespace(
            load_binary=lambda name, cubin, shared, device: (self._load(name, cubin), 0, 0, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 48 * 1024},
        )
        self._device = next(_devices)

    def _load(self, name, cubin):
        self.binaries.append((name, cubin))
        return name

    def _launch(self, name, config, parameters, size):
        self.launches.append(Launch(name, config.grid[0], [ctypes.c_int64.from_address(p).value for p in parameters]))

    def launcher_cls(self, source, metadata):
        def launch(programs, _y, _z, _stream, _function, _packed, _metadata, _enter, _exit, *arguments):
            words = _words(tuple(source.signature.values()), arguments)
            self.triton_launches.append(Launch(metadata.name, programs, [*words, 0, 0]))  # and its two scratches

        return launch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self._device

    def get_current_stream(self, device):
        return 0

    @contextlib.contextmanager
    def launched(self):
        """A list that holds, after the block, the names of the kernels that it launched."""
        names, start = [], len(self.launches)
        yield names
        names += [launch.name for launch in self.launches[start:]]


# Triton keeps compiled kernels for each device, so each driver poses as a new one.
_devices = iter(range(2**31))


def _words(kind, argument):
    """What Triton's own launcher passes for an argument whose type in the signature is `kind`."""
    if isinstance(kind, tuple):
        return [word for pair in zip(kind, argument, strict=True) for word in _words(*pair)]
    return [] if kind == "constexpr" else [argument.data_ptr() if isinstance(argument, torch.Tensor) else argument]


_installed = contextlib.ExitStack()


def install(arch=90):
    """It stays active: Triton asks the active driver to unload kernels as they are collected."""
    driver = StubDriver(arch)
    triton.runtime.driver.set_active(driver)
    _installed.close()
    _installed.enter_context(driver.library.installed())
    return driver


@dataclass
class Machinery:
    stack_bytes: int
    instructions: Counter  # of loads and stores, by their full names, such as LDG.E.128
    waits_first: bool  # for the kernel ahead, before any access to global memory

    @property
    def spills(self):
        return self.stack_bytes > 0 or any(name.startswith(("LDL", "STL")) for name in self.instructions)

    def count(self, operation, width=""):
        return sum(n for name, n in self.instructions.items() if name.startswith(operation) and width in name)


def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    stack_bytes = max(map(int, re.findall(r"STACK:(\d+)", listing)))
    accesses = Counter(re.findall(r"\b(?:LDG|STG|LDL|STL)[.\w]*", listing))
    # ACQBULK is what griddepcontrol.wait becomes.
    firsts = [re.search(r"\b(ACQBULK|LDG?|STG?|ATOMG?|REDG?)[. ]", code) for code in listing.split("Function : ")[1:]]
    return Machinery(stack_bytes, accesses, all(first[1] == "ACQBULK" for first in firsts))
