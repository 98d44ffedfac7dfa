"""Stands in for the CUDA driver's library, and reads each launch out of memory as the driver would."""

import contextlib
import ctypes
import functools
import threading
from unittest import mock

from gpureplay_kernels.gpu import driver

CONTEXT, STREAM, INVALID_CONTEXT = 0xC0, 0x57, 201


class Config(ctypes.Structure):
    """CUlaunchConfig, as cuda.h declares it."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(ctypes.c_int)),
        ("attribute_count", ctypes.c_uint),
    )


class Contexts(threading.local):
    def __init__(self):
        self.stack = [CONTEXT if threading.current_thread() is threading.main_thread() else None]


class FakeLibrary:
    """`run(kernel, config, parameters, size)` gets each launch: what was registered, a Config, the address of
    each parameter, and the bytes of them all. Only the main thread starts with a current context.
    """

    def __init__(self, run, load=None):
        self.run, self._load = run, load
        self._kernels, self._images, self._contexts = [None], [None], Contexts()

    def register(self, kernel):
        self._kernels.append(kernel)
        return len(self._kernels) - 1

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        if self._contexts.stack[-1] != CONTEXT:
            return INVALID_CONTEXT
        size = len(config._obj) - ctypes.sizeof(Config)
        return self.run(self._kernels[function.value], Config.from_buffer(config._obj), list(parameters._obj), size)

    def cuModuleLoadData(self, result, image):
        self._images.append(image)
        result[0] = len(self._images) - 1

    def cuModuleGetFunction(self, result, module, name):
        result[0] = self.register(self._load(name.decode(), self._images[module.value]))

    def cuDeviceGet(self, result, index):
        result[0] = 0

    def cuDevicePrimaryCtxRetain(self, result, device):
        result[0] = CONTEXT

    def cuCtxGetCurrent(self, result):
        result._obj.value = self._contexts.stack[-1]

    def cuCtxPushCurrent_v2(self, context):
        self._contexts.stack.append(context.value)

    def cuCtxPopCurrent_v2(self, result):
        result[0] = self._contexts.stack.pop()

    def cuGetErrorString(self, status, result):
        result._obj.value = b"a planted error"

    @contextlib.contextmanager
    def installed(self):
        with (
            mock.patch.object(driver, "library", lambda: self),
            mock.patch.object(driver, "current_stream", lambda: lambda index: STREAM),
            mock.patch.object(driver, "_context", driver._context.__wrapped__),
            mock.patch.object(driver, "load", functools.cache(driver.load.__wrapped__)),
        ):
            yield self
