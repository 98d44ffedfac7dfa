"""What reaches the CUDA driver when a kernel is launched. The simulator reads it by CUDA's own headers."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from gpureplay_kernels.gpu import driver
from tests import simulator

pytestmark = pytest.mark.needs("simulator")

SOURCE = b"""
.version 8.0
.target sm_80
.address_size 64
.entry kernel(.param .u64 first, .param .u64 second, .param .u64 fixed) { ret; }
"""


def kernel_on(capability):
    (index,) = (index for index in range(2) if torch.cuda.get_device_capability(index) == capability)
    device = torch.device("cuda", index)
    return driver.Kernel(driver.load(SOURCE, "kernel", device), device, 128, 24, "2q", struct.pack("q", 7), [0, 8, 16])


def launched(kernel, programs=1, words=(0, 0)):
    with simulator.dry_run(), simulator.launches() as seen:
        kernel.launch(programs, words)
    (launch,) = seen
    return launch


@pytest.mark.parametrize(("programs", "words"), [(3, (2**47, -1)), (2**31 - 1, (5, 6))])
def test_a_launch_carries_its_grid_and_words(programs, words):
    launch = launched(kernel_on((8, 0)), programs, words)
    assert (launch.blocks, launch.threads) == (programs, 128)
    assert struct.unpack("3q", bytes.fromhex(launch.arguments)) == (*words, 7)


def test_a_launch_is_on_torchs_current_stream():
    kernel, x = kernel_on(torch.cuda.get_device_capability()), torch.empty(1, device="cuda")
    default = launched(kernel).stream
    with torch.cuda.stream(torch.cuda.Stream()):
        with simulator.launches() as torchs:
            x.zero_()
        assert launched(kernel).stream == torchs[0].stream != default


@pytest.mark.parametrize(
    ("capability", "version", "starts_early"), [((9, 0), 12030, True), ((9, 0), 12020, False), ((8, 0), 13000, False)]
)
def test_only_kernels_that_wait_their_turn_start_early(capability, version, starts_early):
    with mock.patch.object(driver.library(), "cuDriverGetVersion", lambda result: result.__setitem__(0, version)):
        assert launched(kernel_on(capability)).starts_early == starts_early


def test_a_thread_without_a_context_borrows_the_gpus():
    def launch():
        return launched(kernel).name, driver.ask("cuCtxGetCurrent", kind=ctypes.c_void_p).value

    kernel = kernel_on((9, 0))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(launch).result() == ("kernel", None)


def test_a_refused_launch_raises():
    with pytest.raises(RuntimeError, match=r"CUDA error 1 in cuLaunchKernelEx: .*no such grid"):
        kernel_on((8, 0)).launch(0, [0, 0])
