"""Adapts torch and CuPy to the simulator as each is imported. Python runs this file when it starts.

So every process that a test starts has the same GPU, and one that imports neither library pays nothing.
"""

import ctypes
import hashlib
import importlib.machinery
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

BUILT = Path(os.environ["SIMULATOR_BUILD"])


def adapt_torch(torch):
    operators = ctypes.CDLL(str(BUILT / "operators.so"))
    operators.simulator_replace_operators()
    if "SIMULATOR_UNTRACKED" not in os.environ:
        operators.simulator_watch_allocator()
    torch.cuda._sleep = lambda cycles: operators.simulator_keep_busy()
    torch._C._set_cudnn_enabled(False)


class Nvrtc:
    """CuPy's binding of NVRTC, which here makes PTX in place of machine code, and keeps it between runs."""

    def __init__(self, real):
        self._real, self._recipes, self._results = real, {}, {}

    def __getattr__(self, name):
        return getattr(self._real, name)

    def createProgram(self, *sources):
        program = self._real.createProgram(*sources)
        self._recipes[program] = repr((self._real.getVersion(), sources))
        return program

    def compileProgram(self, program, options):
        options = [option.replace("=sm_", "=compute_") for option in (*options, "--generate-line-info")]
        recipe = self._recipes.pop(program) + repr(options)
        self._results[program] = result = BUILT / f"{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.ptx"
        if not result.exists():
            self._real.compileProgram(program, options)
            with tempfile.NamedTemporaryFile(dir=BUILT, delete=False) as file:  # Another process may be at it too.
                file.write(self._real.getPTX(program))
            os.replace(file.name, result)

    def getPTX(self, program):
        return self._results[program].read_bytes()

    getCUBIN = getPTX


class Module:
    """CuPy's own would first start the CUDA runtime that is linked into CuPy, which needs a real driver."""

    def load(self, image):
        self._handle = _ask_driver("cuModuleLoadData", image)

    def get_function(self, name):
        return SimpleNamespace(ptr=_ask_driver("cuModuleGetFunction", self._handle, name.encode()).value)


def _ask_driver(name, *arguments):
    driver, result, message = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_char_p()
    if status := getattr(driver, name)(ctypes.byref(result), *arguments):
        driver.cuGetErrorString(status, ctypes.byref(message))
        raise RuntimeError(message.value.decode())
    return result


def adapt_cupy(cupy):
    cupy.cuda.runtime.getDeviceCount = lambda: len(os.environ["SIMULATED_GPUS"].split())
    cupy.cuda.Module, cupy.cuda.nvrtc = Module, Nvrtc(cupy.cuda.nvrtc)


ADAPTERS = {"torch": adapt_torch, "cupy": adapt_cupy}


class AdaptingLoader(importlib.machinery.SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in ADAPTERS else None
        if spec is not None:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        super().exec_module(module)
        ADAPTERS[self.name](module)


sys.meta_path.insert(0, AdaptingLoader)
