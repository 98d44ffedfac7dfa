"""The libraries that are really installed would serve a GPU. `make test-versions` repeats this on other stacks."""

import importlib.metadata
from unittest import mock

import pytest
import torch

from gpureplay_kernels import backends, builds
from gpureplay_kernels.cupy import program
from gpureplay_kernels.cupy.launch import FEW_COLUMNS
from tests.kernels.gpus import one_gpu


def test_the_triton_that_torch_brought_serves_or_leaves_the_gpu_to_cupy():
    with one_gpu(), mock.patch.object(program, "require_driver"):
        if builds.release(torch.__version__) >= (2, 9):
            with mock.patch("gpureplay_kernels.triton.probe.failure_on", lambda device: None):
                assert backends.choose(None, None).backend == "triton"
        else:
            assert backends.choose(None, None).backend == "cupy"
            with pytest.raises(RuntimeError, match=f"Triton {importlib.metadata.version('triton')} is too old"):
                backends.choose(None, "triton")


@pytest.mark.parametrize("file", sorted(set(program.FILES.values())))
@pytest.mark.slow
def test_cupy_compiles_with_the_nvrtc_that_torch_brought(file):
    assert program._cuda().nvrtc.getVersion() == builds.release(torch.version.cuda)
    cubin = program.compile_file(file, program.target_for((8, 0)), FEW_COLUMNS)
    assert cubin.startswith(b"\x7fELF")
    assert all(name.encode() in cubin for name, own in program.FILES.items() if own == file)
