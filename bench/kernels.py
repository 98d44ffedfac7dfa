"""How long each kernel of each workload runs on a GPU, as the profiler sees it in a replayed graph.

Kernels that start early overlap, so they are profiled with that turned off. The replay is timed both ways.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from unittest import mock

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from bench.calls import make_call
from bench.contenders import build, variants
from bench.results import Figures, Result
from bench.timing import Call, Timer
from bench.workloads import GRAPH, GROUPS, OURS, Case, Setup, cases_of
from gpureplay_kernels.gpu import driver

REPLAYS = 30


def kernel_times(call: Call, setup: Setup) -> Figures:
    """Returns the microseconds that a call spends in each kernel, in the order of their launches."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        for _ in range(REPLAYS):
            call()
        setup.wait()
    times = defaultdict(list)
    for event in trace.events():
        if event.device_type == DeviceType.CUDA:
            times[event.name].append(event.device_time)
    return {f"{name}_us": statistics.median(found) * round(len(found) / REPLAYS) for name, found in times.items()}


def _replay(case: Case, setup: Setup) -> tuple[Call, float]:
    """Returns the case as a graph, and its microseconds."""
    timer = Timer(make_call(build(OURS, case.workload, setup), case, GRAPH), setup.wait)
    timer.calibrate(setup.round_seconds(0.01))
    for _ in range(setup.rounds):
        timer.round()
    return timer.call, timer.summary()["median_us"]


def _figures(case: Case, setup: Setup) -> Figures:
    _, overlapped = _replay(case, setup)
    with mock.patch.object(driver, "starts_early", lambda device: False):
        replay, in_turn = _replay(case, setup)
    kernels = {} if setup.rehearse_gpu else kernel_times(replay, setup)
    return {"replay_us": overlapped, "in_turn_us": in_turn, **kernels}


def measure(group: str, backends: Sequence[str], setup: Setup) -> Iterator[Result]:
    for backend in backends:
        for case in cases_of(GROUPS[group], setup):
            if GRAPH in variants(OURS, case, setup):
                figures = _figures(case, replace(setup, backend=backend))
                yield Result("kernels", f"{group}: {case.name}", backend, figures, case.workload.rows)
