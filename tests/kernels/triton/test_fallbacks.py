"""Triton may lose its undocumented names, or be unable to compile. Run apart from interpreted tests."""

import contextlib
import os
import subprocess
import sys
import sysconfig

import pytest
import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from bench.stubs import triton_driver
from bench.stubs.scenarios import ON_META, ids, meta
from gpureplay import ReplayBuffer
from gpureplay_kernels.triton import probe


@pytest.fixture(scope="module", autouse=True)
def compiled_only(target):
    if target.name != "cpu":
        pytest.skip("needs the compiler, and replaces the driver")


def launches():
    """The kernels that we launch, and those that Triton does, on an H100."""
    driver, buffer = triton_driver.install(90), ReplayBuffer(8, **ON_META)
    buffer.add({"obs": meta(4)})
    buffer.get(ids(2))
    return driver.launches, driver.triton_launches


def test_without_compiling_ahead_triton_makes_the_same_launches(monkeypatch):
    ours, _ = launches()
    for owner in triton.JITFunction.__mro__:
        if "warmup" in vars(owner):
            monkeypatch.delattr(owner, "warmup")
    assert ours and launches() == ([], ours)


@pytest.mark.parametrize("name", ["metadata", "asm", "kernel", "name"])
def test_without_a_compiled_kernels_insides_triton_makes_the_same_launches(monkeypatch, name):
    class Renamed:
        def __init__(self, compiled):
            self.compiled = compiled

        def __getitem__(self, grid):
            return self.compiled[grid]

        def __getattr__(self, wanted):
            if wanted == name:
                raise AttributeError(name)
            return getattr(self.compiled, wanted)

    (ours, _), warmup = launches(), triton.JITFunction.warmup
    monkeypatch.setattr(triton.JITFunction, "warmup", lambda *given, **options: Renamed(warmup(*given, **options)))
    assert ours and launches() == ([], ours)


def test_a_kernel_that_cannot_wait_for_the_one_ahead_is_not_started_early():
    script = (
        "import sys, triton; del sys.modules['triton.language.extra.cuda'].gdc_wait;"
        f"from {__name__} import launches; ours, tritons = launches(); print(ours, *(x.name for x in tritons))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == "[] place scatter draw gather"


@pytest.fixture
def failure(monkeypatch, tmp_path):
    """Probes a GPU with an empty cache."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    return lambda: probe.failure_on.__wrapped__(torch.device("cuda", 0))


def test_the_probe_passes_a_working_triton_and_launches_nothing(failure):
    driver = triton_driver.install(90)
    assert failure() is None
    assert driver.launches == driver.triton_launches == []


def test_the_probe_finds_a_cache_that_cannot_be_written_to(failure, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file"))
    triton_driver.install(90)
    assert failure().startswith("Triton cannot compile here (NotADirectoryError")


def test_the_probe_names_missing_python_headers(failure, monkeypatch, tmp_path):
    """Triton's real driver runs the real C compiler."""
    paths = sysconfig.get_paths() | {"include": str(tmp_path / "include")}
    monkeypatch.setattr(sysconfig, "get_paths", lambda *given, **options: paths)
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.setattr(type(triton.runtime.driver), "active", property(lambda _: CudaDriver()))
    assert failure().startswith(f"Triton needs Python.h, which is not in {tmp_path / 'include'} (install")
