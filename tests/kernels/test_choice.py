"""Which backend a machine gets, and what `python -m gpureplay` says of it. Machines are mocked."""

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from gpureplay import ReplayBuffer
from gpureplay import __main__ as command
from gpureplay_kernels import backends, builds
from gpureplay_kernels.cupy import program
from gpureplay_kernels.triton import probe
from tests.kernels.gpus import one_gpu

pytestmark = pytest.mark.needs("cpu")

NVRTC_12, NVRTC_13 = (50, 60, 70, 75, 80, 90), (75, 80, 90)
TORCH_12, TORCH_13 = "sm_50 sm_70 sm_86 sm_90a", "sm_75 sm_80 sm_90 sm_100 sm_120"  # PyPI's, in part


@contextlib.contextmanager
def machine(
    platform="linux",
    missing=(),
    cuda="13.0",
    hip=None,
    archs=NVRTC_13,
    broken=None,
    numpy="2.0.0",
    triton="3.6.0",
    triton_failure=None,
    **gpu,
):
    """One GPU, and the libraries around it. Yields the mock of `cupy.cuda`."""
    find_spec, cupy_cuda = importlib.util.find_spec, mock.Mock()
    cupy_cuda.nvrtc.getSupportedArchs.return_value = archs
    cupy_cuda.runtime.getDeviceCount.side_effect = broken
    with (
        one_gpu(**gpu),
        mock.patch.multiple(torch.version, cuda=cuda, hip=hip),
        mock.patch.object(backends, "sys", SimpleNamespace(platform=platform)),
        mock.patch.multiple(builds, sys=SimpleNamespace(platform=platform), np=SimpleNamespace(__version__=numpy)),
        mock.patch("triton.__version__", triton),
        mock.patch.object(probe, "failure_on", lambda device: triton_failure),
        mock.patch.object(importlib.util, "find_spec", lambda name: None if name in missing else find_spec(name)),
        mock.patch.object(shutil, "which", lambda name: None if "cc" in missing else name),
        mock.patch.dict(os.environ, CC=""),
        mock.patch.object(program, "_cuda", lambda: cupy_cuda),
    ):
        yield cupy_cuda


def unimportable(module, error):
    import_module = importlib.import_module

    def failing(name, package=None):
        if name == module:
            raise error
        return import_module(name, package)

    return mock.patch.object(importlib, "import_module", failing)


@pytest.mark.parametrize(
    ("traits", "backend"),
    [
        ({}, "triton"),
        ({"capability": (8, 0), "missing": ["cupy"]}, "triton"),
        ({"capability": (9, 4), "cuda": None, "hip": "7.0"}, "triton"),
        ({"capability": (7, 5)}, "cupy"),
        ({"capability": (7, 0), "cuda": "12.6", "archs": NVRTC_12}, "cupy"),
        ({"platform": "win32"}, "cupy"),
        ({"missing": ["triton"]}, "cupy"),
        ({"missing": ["cc"]}, "cupy"),
        ({"triton": "3.4.0"}, "cupy"),
        ({"triton": "3.5.0"}, "triton"),
        ({"triton": "3.10.0+git1a2b"}, "triton"),
        ({"capability": (12, 1), "built_for": TORCH_13}, "triton"),
        ({"capability": (12, 0), "built_for": f"{TORCH_12} compute_90"}, "triton"),
    ],
)
@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_gpu_gets_triton_where_it_is_supported_and_else_cupy(traits, backend, device):
    with machine(**traits) as cupy_cuda:
        buffer = ReplayBuffer(4, device=device)
    assert (buffer.backend, buffer.device) == (backend, torch.device("cuda", 0))
    assert bool(cupy_cuda.mock_calls) == (backend == "cupy")


@pytest.mark.parametrize(
    ("traits", "cause"),
    [
        (
            {"platform": "win32", "missing": ["cupy"]},
            r"Linux only.*pip install cupy-cuda13x, or gpureplay\[cuda13\]",
        ),
        ({"capability": (7, 5), "missing": ["cupy"], "cuda": "12.8"}, r"8\.0.*gpureplay\[cuda12\]"),
        ({"capability": (7, 0)}, r"a GPU this old.*gpureplay\[cuda12\]"),
        ({"capability": (7, 5), "broken": RuntimeError("old driver")}, r"does not work.*cuda13.*old driver"),
        ({"capability": (7, 5), "broken": ImportError("no DLL")}, "does not work.*no DLL"),
        ({"cuda": None, "hip": "7.0", "missing": ["triton"]}, "torch's ROCm build.*built for ROCm"),
        (
            {"triton": "3.3.0", "missing": ["cupy"], "cuda": "12.8", "numpy": "1.26.4"},
            r'Triton 3.3.0 is too old \(torch 2.9.*pip install "cupy-cuda12x<14" "numpy<2"',
        ),
        ({"triton": "3.0.0", "missing": ["cupy"], "cuda": "11.8"}, r"pip install cupy-cuda11x\)"),
        ({"triton_failure": "no headers", "broken": ValueError("dtype size changed")}, "no headers.*size changed"),
        ({"capability": (7, 0), "built_for": TORCH_13}, r'no code for compute capability 7.0.*12.6.*"torch<2.11"'),
        ({"capability": (12, 0), "built_for": TORCH_12}, "no code for compute capability 12.0.*a later CUDA"),
    ],
)
def test_with_neither_only_an_unnamed_device_falls_back_to_the_cpu(traits, cause):
    with machine(**traits):
        with pytest.warns(RuntimeWarning, match=f"using the CPU.*{cause}") as caught:
            buffer = ReplayBuffer(4)
        assert [warning.filename for warning in caught] == [__file__]
        assert (buffer.backend, buffer.device.type) == ("cpu", "cpu")
        with pytest.raises(RuntimeError, match=cause):
            ReplayBuffer(4, device="cuda")
        for backend in ("triton", "cupy"):
            with pytest.raises(RuntimeError, match=f"backend '{backend}'"):
                ReplayBuffer(4, backend=backend)
        assert ReplayBuffer(4, device="cpu").backend == "cpu"


@pytest.mark.parametrize(
    ("traits", "module", "cause"),
    [
        ({"triton_failure": "Triton needs Python.h"}, None, "Triton needs Python.h"),
        ({}, "triton", "fails to load .OSError: planted"),
        ({}, ".triton", "fails to load .OSError: planted"),
    ],
    ids=["compiling", "importing triton", "importing our kernels"],
)
def test_a_broken_triton_is_passed_over_with_the_reason(traits, module, cause):
    with machine(**traits), unimportable(module, OSError("planted")):
        with pytest.warns(RuntimeWarning, match=f"using backend 'cupy'.*{cause}") as caught:
            assert ReplayBuffer(4).backend == "cupy"
        assert [warning.filename for warning in caught] == [__file__]
        assert ReplayBuffer(4, backend="cupy").backend == "cupy"
        with pytest.raises(RuntimeError, match=cause):
            ReplayBuffer(4, backend="triton")


def test_a_broken_numba_is_named_and_leaves_the_gpu_alone():
    with machine(), unimportable(".cpu", ImportError("Numba needs NumPy 2.2 or less")):
        assert ReplayBuffer(4).backend == "triton"
        with pytest.raises(RuntimeError, match=r"backend 'cpu'.*Numba needs NumPy"):
            ReplayBuffer(4, device="cpu")


def test_cupy_can_be_asked_for_on_a_gpu_only():
    with machine():
        assert ReplayBuffer(4, backend="cupy").backend == "cupy"
        with pytest.raises(RuntimeError, match="needs a CUDA device"):
            ReplayBuffer(4, backend="cupy", device="cpu")


def test_nothing_imports_cupy_before_it_is_needed():
    script = "import sys, gpureplay.__main__, gpureplay_kernels.cupy; assert 'cupy' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True
    )


def test_the_command_checks_the_cpu_where_there_is_no_gpu(capsys):
    with mock.patch.object(torch.cuda, "is_available", lambda: False):
        assert command._main([]) == 0
    printed = capsys.readouterr().out
    assert "triton and cupy cannot run" in printed
    assert "cpu (default): self-check passed" in printed


def test_the_command_says_why_a_backend_cannot_run_and_carries_on_past_a_failure(capsys):
    with (
        machine(capability=(7, 5)),
        mock.patch.object(command, "self_check", side_effect=[RuntimeError("planted"), None]),
    ):
        assert command._main([]) == 1
    assert capsys.readouterr().out.splitlines()[1:5] == [
        "cuda:0: A card, compute capability 7.5, 16 GB",
        "  triton: cannot run: Triton needs compute capability 8.0 or later",
        "  cupy (default): self-check FAILED with RuntimeError: planted",
        "cpu",
    ]


@pytest.mark.parametrize(
    ("traits", "advice"),
    [
        ({"platform": "win32", "cuda": None}, "CPU-only on Windows (uninstall it, then install a CUDA build"),
        ({"platform": "darwin", "cuda": None}, "built without CUDA"),
        ({"cuda": "13.0"}, "needs driver 580 or later"),
    ],
)
def test_the_command_and_the_error_say_why_torch_finds_no_gpu(capsys, traits, advice):
    with machine(**traits), mock.patch.object(torch.cuda, "is_available", lambda: False):
        with mock.patch.object(command, "self_check"):
            assert command._main([]) == 0
        with pytest.raises(RuntimeError, match=re.escape(advice)):
            ReplayBuffer(4, device="cuda")
    assert advice in capsys.readouterr().out


@pytest.mark.parametrize(
    ("traits", "line", "status"),
    [
        ({"capability": (7, 0), "built_for": TORCH_13}, "cupy: cannot run: .*CUDA 12.6 build of torch 2.14", 0),
        ({"triton_failure": "no headers"}, r"triton: cannot run: no headers\n  cupy \(default\)", 1),
    ],
)
def test_the_command_says_what_a_gpu_needs_and_fails_for_a_broken_backend(capsys, traits, line, status):
    with machine(**traits), mock.patch.object(command, "self_check"):
        assert command._main([]) == status
    assert re.search(line, capsys.readouterr().out)
