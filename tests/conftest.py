"""`--target` chooses the backend and device that the tests run on. docs/testing.md describes the targets."""

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings

import gpureplay
from tests import simulator
from tests.simulator import build

pytest.register_assert_rewrite("tests.behaviour.helpers", "tests.behaviour.history")


def checked_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
    from tests.kernels.triton.checked_interpreter import checked

    return checked()


@dataclass(frozen=True)
class Target:
    name: str
    backend: str
    device: str
    effort: float  # scales example counts and sample sizes
    context: Callable = contextlib.nullcontext  # surrounds the whole run
    simulated: tuple[int, ...] = ()  # the compute capability of each simulated GPU

    @property
    def defers_faults(self):
        return self.device != "cpu"

    @property
    def is_slow(self):
        return self.effort < 0.1

    def scaled(self, count, at_least=1):
        return max(at_least, round(count * self.effort))

    @property
    def place(self):
        return {"device": self.device, "backend": self.backend}

    def tensor(self, data, dtype=None):
        return torch.as_tensor(data, dtype=dtype, device=self.device)

    def replay(self, capacity, **options):
        return gpureplay.ReplayBuffer(capacity, **self._with_defaults(options))

    def sequences(self, capacity, length, **options):
        return gpureplay.SequenceBuffer(capacity, length, **self._with_defaults(options))

    def _with_defaults(self, options):
        return {**self.place, "seed": 0, **options}


TARGETS = {
    target.name: target
    for target in [
        Target("cpu", backend="cpu", device="cpu", effort=1),
        Target("interpreter", backend="triton", device="cpu", effort=0.01, context=checked_interpreter),
        Target("triton", backend="triton", device="cuda", effort=0.5),
        Target("cupy", backend="cupy", device="cuda", effort=0.5),
        Target("simulated-triton", backend="triton", device="cuda", effort=0.1, simulated=(90, 80)),
        Target("simulated-triton-sm80", backend="triton", device="cuda", effort=0.1, simulated=(80, 90)),
        Target("simulated-cupy", backend="cupy", device="cuda", effort=0.1, simulated=(90, 80)),
    ]
}


def pytest_addoption(parser):
    parser.addoption("--target", choices=list(TARGETS), default="cpu", help="where the buffers run")
    parser.addoption("--require-simulator", action="store_true", help="fail, rather than skip, if it cannot start")
    parser.addoption("--share", default="1/1", metavar="I/N", help="run every Nth test, from the Ith on")


def pytest_configure(config):
    target = TARGETS[config.getoption("target")]
    if target.simulated and not simulator.is_running():
        obstacle = build.obstacle()
        if obstacle is None:  # It must be loaded before torch, so this run starts again.
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], build.environment(target.simulated))
        if config.getoption("require_simulator"):
            raise pytest.UsageError(f"the simulator cannot start: {obstacle}")
    elif target.device == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(f"--target {target.name} needs a CUDA device")

    stack = contextlib.ExitStack()
    stack.enter_context(target.context())
    config.add_cleanup(stack.close)

    config.addinivalue_line("filterwarnings", "error")
    config.addinivalue_line("filterwarnings", "ignore:Guards may run slower")  # torch.compile, on Python 3.13.0
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=target.scaled(150),
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("share").split("/"))
    items[:] = items[first - 1 :: step]
    target = TARGETS[config.getoption("target")]
    lacks = {
        "gpu": target.device != "cuda" and "needs a GPU: pass --target simulated-triton, or another of its kind",
        "simulator": not target.simulated and "needs a simulated GPU",
        "card": (target.device != "cuda" or target.simulated) and "needs a real GPU",
        "triton": target.backend != "triton" and "is about the Triton backend",
        "cupy": target.backend != "cupy" and "is about the CuPy backend",
        "speed": target.simulated and "would take minutes on the simulator",
        "cpu": target.name != "cpu" and "does not depend on the target",
    }
    for item in items:
        if target.simulated and not simulator.is_running():
            item.add_marker(pytest.mark.skip(f"the simulator cannot start: {build.obstacle()}"))
        for needs in item.iter_markers("needs"):
            for reason in filter(None, map(lacks.__getitem__, needs.args)):
                item.add_marker(pytest.mark.skip(reason))


def pytest_report_header(config):
    target = TARGETS[config.getoption("target")]
    return f"target: {target.name} (backend={target.backend}, device={target.device})"


@pytest.fixture(scope="session")
def target(pytestconfig):
    return TARGETS[pytestconfig.getoption("target")]


@pytest.fixture(autouse=True)
def no_simulated_fault():
    """A test fails for a fault whose error was swallowed, and for one in work that it left queued."""
    yield
    if simulator.is_running() and torch.cuda.is_initialized():
        with contextlib.suppress(RuntimeError):  # It is among the faults.
            for index in range(torch.cuda.device_count()):
                torch.cuda.synchronize(index)
        assert simulator.take_faults() == []


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_raises():
    """A shell starts a background job with SIGINT ignored, and Python then installs no handler for it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def no_garbage_collection():
    """For timed interrupts: one that lands in a collection, in Hypothesis's callback or a finalizer, is swallowed."""
    gc.disable()
    yield
    gc.enable()
