"""What reaches the CUDA driver when a kernel is launched."""

import ctypes
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from bench.stubs.cuda_driver import STREAM, FakeLibrary
from gpureplay_kernels.gpu import driver

GPU = torch.device("cuda", 0)


@pytest.fixture
def library():
    def record(kernel, config, parameters, size):
        attributes = [config.attributes[0], config.attributes[2]][: 2 * config.attribute_count]
        words = [ctypes.c_int64.from_address(address).value for address in parameters]
        fake.seen.append((list(config.grid), list(config.block), config.shared_bytes, config.stream, attributes, words))

    fake = FakeLibrary(record)
    fake.seen = []
    with fake.installed():
        yield fake


def kernel_on(library, capability=(8, 0), version=13000):
    library.cuDriverGetVersion = lambda result: result.__setitem__(0, version)
    with mock.patch.object(torch.cuda, "get_device_capability", lambda device: capability):
        return driver.Kernel(library.register("kernel"), GPU, 128, 24, "2q", struct.pack("q", 7), [0, 8, 16])


def test_a_launch_carries_its_grid_stream_and_words(library):
    kernel = kernel_on(library)
    kernel.launch(3, [2**47, -1])
    kernel.launch(2**31 - 1, [5, 6])
    assert library.seen == [
        ([3, 1, 1], [128, 1, 1], 24, STREAM, [], [2**47, -1, 7]),
        ([2**31 - 1, 1, 1], [128, 1, 1], 24, STREAM, [], [5, 6, 7]),
    ]


@pytest.mark.parametrize(
    ("capability", "version", "attributes"), [((9, 0), 12030, [6, 1]), ((9, 0), 12020, []), ((8, 9), 13000, [])]
)
def test_only_kernels_that_wait_their_turn_start_early(library, capability, version, attributes):
    kernel_on(library, capability, version).launch(1, [0, 0])
    assert library.seen[0][4] == attributes


def test_a_thread_without_a_context_borrows_the_gpus(library):
    def launch():
        kernel.launch(1, [0, 0])
        return library._contexts.stack

    kernel = kernel_on(library)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(launch).result() == [None]
    assert len(library.seen) == 1


def test_a_refused_launch_raises(library):
    library.run = lambda *launch: 700
    with pytest.raises(RuntimeError, match="CUDA error 700 in cuLaunchKernelEx: a planted error"):
        kernel_on(library).launch(1, [0, 0])


SHIM = """
#include <cuda.h>
long long seen[8];
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
    const CUlaunchAttribute* attribute = config->attrs;
    const int early = config->numAttrs == 1 && attribute->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        && attribute->value.programmaticStreamSerializationAllowed == 1;
    seen[0] = config->gridDimX * config->gridDimY * config->gridDimZ;
    seen[1] = config->blockDimX * config->blockDimY * config->blockDimZ;
    seen[2] = config->sharedMemBytes;
    seen[3] = (long long)config->hStream;
    seen[4] = early;
    seen[5] = (long long)function;
    seen[6] = *(long long*)parameters[1];
    seen[7] = (long long)extra;
    return CUDA_SUCCESS;
}
"""


def test_c_built_with_cudas_own_header_reads_the_same_launch(library, tmp_path):
    headers = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/include"
    command = ["gcc", "-shared", "-fPIC", f"-I{headers}", "-o", tmp_path / "shim.so", "-x", "c", "-"]
    subprocess.run(command, input=SHIM, text=True, check=True)
    shim = ctypes.CDLL(tmp_path / "shim.so")
    library.cuLaunchKernelEx, library.register = shim.cuLaunchKernelEx, lambda kernel: 2**40
    kernel_on(library, (9, 0)).launch(3, [0, 2**47])
    assert list((ctypes.c_int64 * 8).in_dll(shim, "seen")) == [3, 128, 24, STREAM, 1, 2**40, 2**47, 0]
