"""Triton may lose its undocumented names, or be unable to compile."""

import sysconfig
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaDriver

from gpureplay import ReplayBuffer
from gpureplay_kernels.gpu import driver
from gpureplay_kernels.triton import launch, probe
from gpureplay_kernels.triton.kernel import kernel
from gpureplay_kernels.triton.launch import TritonLauncher
from tests import simulator
from tests.concurrency import python
from tests.gpu.helpers import BATCH, Loop

pytestmark = pytest.mark.needs("simulator", "triton")


def launches():
    """The name and the grid of each kernel of a write and a read, and how many of them we launched ourselves."""
    buffer, own = ReplayBuffer(8, device="cuda", backend="triton"), driver.Kernel.launch
    with simulator.launches() as seen, mock.patch.object(driver.Kernel, "launch", autospec=True) as direct:
        direct.side_effect = own
        buffer.add({"obs": torch.arange(4, device="cuda")})
        assert buffer.get([0, 1])["obs"].tolist() == [[0, 1, 2, 3], [0, 0, 0, 0]]
    kernels = [each for each in seen if each.kind == "kernel"]
    assert direct.called or not any(each.starts_early for each in kernels)
    return [(each.name, each.blocks, each.threads) for each in kernels], direct.call_count


def test_a_direct_launch_passes_what_tritons_own_would(target):
    def arguments_of_a_turn():
        loop.buffer.add(loop.inputs)
        with simulator.launches() as seen:
            loop.buffer.add(loop.inputs)
            loop.buffer.update_priorities(loop.buffer.sample(BATCH, out=out, **loop.read).ids, out.weights)
        return [(each.name, each.blocks, each.arguments) for each in seen]

    loop = Loop(target, "frames")
    out = loop.turn()
    direct = arguments_of_a_turn()
    for launcher in loop.buffer._store.ring._launchers.values():
        launcher._variants.clear()
    loop.buffer._store.plans.clear()
    with (
        mock.patch.object(launch, "_takes_words", lambda compiled, count: False),
        mock.patch.object(driver.Kernel, "launch", pytest.fail),
    ):
        assert arguments_of_a_turn() == direct and len(direct) == 7


def test_a_kernel_with_other_parameters_is_left_to_triton():
    @kernel()
    def narrow(values: tl.tensor, count: tl.int32):
        tl.store(values, count)

    values = torch.zeros(1, device="cuda")
    assert TritonLauncher(narrow, values.device, {})(1, values=values, count=5) is None
    assert values.item() == 5


def test_without_compiling_ahead_triton_makes_the_same_launches(monkeypatch):
    ours, direct = launches()
    for owner in triton.JITFunction.__mro__:
        if "warmup" in vars(owner):
            monkeypatch.delattr(owner, "warmup")
    assert direct == 2 and launches() == (ours, 0)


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

    (ours, direct), warmup = launches(), triton.JITFunction.warmup
    monkeypatch.setattr(triton.JITFunction, "warmup", lambda *given, **options: Renamed(warmup(*given, **options)))
    assert direct == 2 and launches() == (ours, 0)


def test_a_kernel_that_cannot_wait_for_the_one_ahead_is_not_started_early():
    script = (
        "import sys, triton; del sys.modules['triton.language.extra.cuda'].gdc_wait;"
        f"from {__name__} import launches; kernels, direct = launches(); print(direct, *(x[0] for x in kernels))"
    )
    assert python("-c", script).strip() == "0 add read_rows"


@pytest.fixture
def failure(monkeypatch, tmp_path):
    """Probes a GPU with an empty cache."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(probe, "_probe", triton.jit(probe._probe.fn))  # The original has compiled already.
    return lambda: probe.failure_on.__wrapped__(torch.device("cuda", 0))


def test_the_probe_passes_a_working_triton_and_launches_nothing(failure):
    with simulator.launches() as seen:
        assert failure() is None
    assert seen == []


def test_the_probe_finds_a_cache_that_cannot_be_written_to(failure, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file"))
    assert failure().startswith("Triton cannot compile here (NotADirectoryError")


def test_the_probe_names_missing_python_headers(failure, monkeypatch, tmp_path):
    """Triton's real driver runs the real C compiler."""
    paths = sysconfig.get_paths() | {"include": str(tmp_path / "include")}
    monkeypatch.setattr(sysconfig, "get_paths", lambda *given, **options: paths)
    monkeypatch.setattr(type(triton.runtime.driver), "active", property(lambda _: CudaDriver()))
    assert failure().startswith(f"Triton needs Python.h, which is not in {tmp_path / 'include'} (install")
