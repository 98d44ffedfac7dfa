"""`python -m gpureplay` runs every kernel, and would notice a wrong one."""

import contextlib
import re
from unittest import mock

import pytest
import torch

from gpureplay._self_check import WrongResult, self_check
from gpureplay_kernels.cupy.program import FILES
from gpureplay_kernels.gpu import driver
from tests import simulator

GPU = torch.device("cuda", 0)


def kernels_of(backend):
    return FILES.keys() - (["point"] if backend == "triton" else [])


@pytest.fixture(scope="module")
def checked(target):
    """The launches of a self-check, and for each kernel the bytes of arguments that the backend has packed."""
    packed, launch = {}, driver.Kernel.launch

    def measure(kernel, *arguments):
        packed[kernel._arguments[1].value] = len(kernel._memory) - driver.WORDS_AT
        launch(kernel, *arguments)

    with mock.patch.object(driver.Kernel, "launch", measure), simulator.launches() as seen:
        self_check(GPU, target.backend)
    return [each for each in seen if each.kind == "kernel"], packed


@pytest.mark.needs("card")
def test_it_passes(target):
    self_check(GPU, target.backend)


@pytest.mark.needs("simulator")
def test_it_runs_every_kernel_and_a_graph_and_a_second_stream(target, checked):
    kernels, packed = checked
    assert {each.name for each in kernels} == kernels_of(target.backend) and len(kernels_of("triton")) == 24
    assert any(each.replayed for each in kernels) and len({each.stream for each in kernels}) == 2
    assert {each.function: len(each.arguments) // 2 for each in kernels} == packed


@pytest.mark.slow
@pytest.mark.needs("simulator")
@pytest.mark.parametrize("name", sorted(FILES))
def test_it_fails_if_any_one_kernel_does_nothing(target, checked, name):
    if name not in kernels_of(target.backend):
        pytest.skip("this backend has no such kernel")
    variants = {each.function: each for each in checked[0] if each.name == name}
    with contextlib.ExitStack() as stack:
        for launch in variants.values():
            idle = re.sub(
                rf"(\.entry {name}\(.*?\{{)", r"\1 griddepcontrol.wait; ret;", launch.ptx, count=1, flags=re.S
            )
            stack.enter_context(simulator.replaced(launch, idle))
        with pytest.raises((WrongResult, RuntimeError, RuntimeWarning, IndexError)):
            self_check(GPU, target.backend)
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize()
    simulator.take_faults()  # A later kernel may have followed a plan that was never written.
