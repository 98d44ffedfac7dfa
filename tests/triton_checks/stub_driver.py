"""A Triton driver for machines with no GPU: kernels are really specialized and compiled, but never run."""

import contextlib
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget


@dataclass
class Launch:
    name: str
    programs: int
    signature: dict
    arguments: tuple


class StubDriver:
    def __init__(self, arch, record=True):
        self.arch = arch
        self.record = record
        self.launches = []
        self.binaries = []  # (name, cubin), one for each kernel variant that was loaded
        self.utils = SimpleNamespace(
            load_binary=self._load_binary,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 48 * 1024},
        )
        self._device = next(_devices)

    def _load_binary(self, name, cubin, shared, device):
        self.binaries.append((name, cubin))
        return object(), 0, 0, 0, 1024  # module, function, registers, spills, threads

    def launcher_cls(self, source, metadata):
        def launch(programs, _y, _z, _stream, _function, _packed, _metadata, _enter, _exit, *arguments):
            if self.record:
                self.launches.append(Launch(metadata.name, programs, source.signature, arguments))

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


def install(arch=90, record=True):
    """It stays active: Triton asks the active driver to unload kernels as they are collected."""
    driver = StubDriver(arch, record)
    triton.runtime.driver.set_active(driver)
    return driver


@dataclass
class Machinery:
    stack_bytes: int
    instructions: Counter  # of loads and stores, by their full names, such as LDG.E.128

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
    return Machinery(stack_bytes, Counter(re.findall(r"\b(?:LDG|STG|LDL|STL)[.\w]*", listing)))
