"""Runs the CuPy backend on CPU tensors: its own sources and argument packing, built by the host's compiler.

Under `on_host()` a launch raises KernelFault for an access that is misaligned or outside the tensors that
it may use, for a barrier or a warp exchange that not every thread reaches, and for arguments of the wrong
size. Blocks, warps and lanes run in shuffled order, so that a race shows as a wrong result.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import tempfile
import threading
import weakref
from functools import cache
from pathlib import Path
from unittest import mock

from torch import Tensor

from bench.stubs.cuda_driver import FakeLibrary
from gpureplay_kernels import backends
from gpureplay_kernels.cupy import program
from gpureplay_kernels.cupy.launch import CupyLauncher
from gpureplay_kernels.cupy.table import CupyTable
from gpureplay_kernels.gpu.launch import BoundLaunch
from gpureplay_kernels.gpu.read import GpuRead

HERE = Path(__file__).parent
BUILDS = HERE / "__pycache__"
FLAGS = (
    "-std=c++17",
    "-O1",
    "-fPIC",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-semantic-interposition",
)
LIBRARY = ("-shared", "-Wl,-Bsymbolic", "-Wl,--no-undefined")


class KernelFault(AssertionError):
    pass


def _compiled(suffix, text, *options):
    """The output for the source `text`. It is kept between runs, under a hash of all that it is made from."""
    recipe = text + repr((FLAGS, options)) + (HERE / "cuda_on_host.h").read_text()
    built = BUILDS / (hashlib.sha256(recipe.encode()).hexdigest()[:16] + suffix)
    if not built.exists():
        BUILDS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as folder:  # other processes may be building it too
            output = Path(folder, built.name)
            command = ["g++", *FLAGS, f"-I{HERE}", *options, "-o", output, "-x", "c++", "-"]
            subprocess.run(command, input=text, text=True, check=True)
            os.replace(output, built)
    return built


def _with_headers(file, seen):
    """The file's text, with each of our headers written out where it is first included."""
    lines = []
    for line in (program.SOURCES / file).read_text().splitlines():
        if line.startswith('#include "'):
            header = line.split('"')[1]
            lines += [] if header in seen else [_with_headers(header, seen)]
            seen.add(header)
        elif line != "#pragma once":
            lines.append(line)
    return "\n".join(lines)


@cache
def _library(file, carried, planted):
    text = _with_headers(file, set())
    if planted:
        text = text.replace(*planted)
    exports = "".join(f"EXPORT({name})\n" for name, own in program.FILES.items() if own == file)
    if "CARRIED" in text:
        text = f"#define CARRIED {carried}\n{text}"
    kernels = _compiled(".o", f'#include "cuda_on_host.h"\n{text}\n{exports}', "-c", "-fsanitize=thread,alignment")
    runner = _compiled(".o", (HERE / "grid_on_host.cpp").read_text(), "-c", "-O2")
    library = ctypes.PyDLL(_compiled(".so", "", *LIBRARY, kernels, runner))  # the GIL keeps grids apart
    pointer, number = ctypes.c_void_p, ctypes.c_long
    library.run_grid.argtypes = [pointer, number, ctypes.c_int, pointer, number, pointer, number]
    library.run_grid.restype = ctypes.c_char_p
    return library


def _spans(tensors):
    """The starts and stops of their memory, merged and ascending."""
    edges = []
    for start, stop in sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors if t is not None):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], stop)
        else:
            edges += (start, stop)
    return (ctypes.c_uint64 * len(edges))(*edges)


@contextlib.contextmanager
def on_host(planted=None):
    """`planted` is a text of the sources, and the fault to put in its place."""
    if planted:
        assert any(planted[0] in path.read_text() for path in program.SOURCES.glob("*.cu*"))
    tables, current, lock = weakref.WeakSet(), threading.local(), threading.Lock()
    make_table, launch, launch_bound = CupyTable.__init__, CupyLauncher.launch, BoundLaunch.__call__
    run_read = GpuRead.run

    def load(name, device, carried):
        return fake.register((name, _library(program.FILES[name], carried, planted)))

    def run(kernel, config, parameters, size):
        (name, library), spans = kernel, _spans(current.tensors)
        entry = ctypes.addressof(ctypes.c_char.in_dll(library, f"entry_{name}"))
        fault = library.run_grid(entry, config.grid[0], config.block[0], *parameters, size, spans, len(spans) // 2)
        if fault:
            raise KernelFault(f"{name}: {fault.decode()}")

    fake = FakeLibrary(run)

    def new_table(self, *arguments):
        make_table(self, *arguments)
        with lock:
            tables.add(self)

    def offloaded_stores(table):
        return [store for store, column in zip(table.stores, table.columns, strict=True) if column.offloaded]

    def using(given, function, *arguments):
        """A launch may use what it is given, and what tables hold."""
        outer = getattr(current, "tensors", ())
        with lock:
            held = [tensor for table in tables for tensor in (*table.streams.held, *offloaded_stores(table))]
        current.tensors = [*held, *given]
        try:
            return function(*arguments)
        finally:
            current.tensors = outer

    def checked_launch(self, programs, columns, tensors, numbers):
        return using([*columns, *tensors], launch, self, programs, columns, tensors, numbers)

    def checked_bound_launch(self, values, words):
        return using([value for value in values if isinstance(value, Tensor)], launch_bound, self, values, words)

    def checked_read(self, output, *arguments):
        return using(output.tensors, run_read, self, output, *arguments)

    with (
        fake.installed(),
        mock.patch.dict(backends.OBSTACLES, cupy=lambda device: None),
        mock.patch.object(program, "load", load),
        mock.patch.object(CupyTable, "__init__", new_table),
        mock.patch.object(CupyLauncher, "launch", checked_launch),
        mock.patch.object(BoundLaunch, "__call__", checked_bound_launch),
        mock.patch.object(GpuRead, "run", checked_read),
    ):
        yield
