"""How long each kernel of each workload runs on a GPU, as the profiler sees it in a replayed graph.

Kernels that start early overlap, so they are profiled with that turned off. The replay is timed both ways.

python -m bench.kernels [--backends triton cupy] [--workloads ...]
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from unittest import mock

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from bench.calls import make_call
from bench.contenders import build, variants
from bench.timing import Timer
from bench.workloads import GRAPH, GROUPS, OURS, Case, Op, Setup
from gpureplay_kernels.gpu import driver

REPLAYS = 30


def kernel_times(call: Callable[[], object]) -> dict[str, float]:
    """Microseconds that a call spends in each kernel, in the order of their launches."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        for _ in range(REPLAYS):
            call()
        torch.cuda.synchronize()
    times = defaultdict(list)
    for event in trace.events():
        if event.device_type == DeviceType.CUDA:
            times[event.name].append(event.device_time)
    return {name: statistics.median(found) * round(len(found) / REPLAYS) for name, found in times.items()}


def _replay(case: Case, setup: Setup) -> tuple[Callable[[], object], float]:
    """The case as a graph, and its microseconds."""
    timer = Timer(make_call(build(OURS, case.workload, setup), case, GRAPH), torch.cuda.synchronize)
    timer.calibrate(0.01)
    for _ in range(5):
        timer.round()
    return timer.call, timer.summary()["median_us"]


def _row(case: Case, setup: Setup) -> str:
    _, overlapped = _replay(case, setup)
    with mock.patch.object(driver, "starts_early", lambda device: False):
        replay, in_turn = _replay(case, setup)
    kernels = ", ".join(f"{kernel} {us:.1f}" for kernel, us in kernel_times(replay).items())
    return f"{overlapped:.1f} | {in_turn:.1f} | {kernels}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.kernels", description=__doc__)
    names = [name for name, group in GROUPS.items() if not group.growth and group.cases[0].op is not Op.TRAIN]
    parser.add_argument("--workloads", nargs="+", choices=list(GROUPS), default=names)
    parser.add_argument("--backends", nargs="+", default=["triton"])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    print("| Case | Backend | Replay µs | Without early starts | Kernels, µs |\n|---|---|---:|---:|---|")
    for name in args.workloads:
        for backend in args.backends:
            setup = Setup(torch.device("cuda"), backend)
            for case in GROUPS[name].cases:
                if GRAPH in variants(OURS, case, setup):
                    print(f"| {name}: {case.name} | {backend} | {_row(case, setup)} |", flush=True)


if __name__ == "__main__":
    main()
