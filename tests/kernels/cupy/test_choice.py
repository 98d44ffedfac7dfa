"""Which backend a machine gets, and what `python -m gpureplay` says of it. Machines are mocked."""

import contextlib
import importlib.util
import os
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

NVRTC_12, NVRTC_13 = (50, 60, 70, 75, 80, 90), (75, 80, 90)


@contextlib.contextmanager
def machine(
    capability=(9, 0),
    platform="linux",
    missing=(),
    cuda="13.0",
    hip=None,
    archs=NVRTC_13,
    broken=None,
    torch_archs=NVRTC_12,
    numpy="2.0.0",
    triton="3.6.0",
    triton_failure=None,
):
    """One GPU. Yields the mock of `cupy.cuda`."""
    find_spec, cupy_cuda = importlib.util.find_spec, mock.Mock()
    cupy_cuda.nvrtc.getSupportedArchs.return_value = archs
    cupy_cuda.runtime.getDeviceCount.side_effect = broken
    card = SimpleNamespace(name="A card", major=capability[0], minor=capability[1], total_memory=16e9)
    with (
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            current_device=lambda: 0,
            device_count=lambda: 1,
            get_device_capability=lambda device: capability,
            get_arch_list=lambda: [f"sm_{arch}" for arch in torch_archs],
            get_device_properties=lambda device: card,
        ),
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
            r"Linux only.*pip install cupy-cuda13x, which is gpureplay\[cuda13\]",
        ),
        ({"capability": (7, 5), "missing": ["cupy"], "cuda": "12.8"}, r"8\.0.*gpureplay\[cuda12\]"),
        ({"capability": (7, 0)}, r"a GPU this old.*gpureplay\[cuda12\]"),
        ({"capability": (7, 5), "broken": RuntimeError("old driver")}, r"does not work.*cuda13.*old driver"),
        ({"capability": (7, 5), "broken": ImportError("no DLL")}, "does not work.*no DLL"),
        ({"cuda": None, "hip": "7.0", "missing": ["triton"]}, "torch's ROCm build.*built for ROCm"),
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
    with machine((7, 5)), mock.patch.object(command, "self_check", side_effect=[RuntimeError("planted"), None]):
        assert command._main([]) == 1
    assert capsys.readouterr().out.splitlines()[1:5] == [
        "cuda:0: A card, compute capability 7.5, 16 GB",
        "  triton: cannot run: Triton needs compute capability 8.0 or later",
        "  cupy (default): self-check FAILED with RuntimeError: planted",
        "cpu",
    ]
