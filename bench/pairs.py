"""One of our calls, timed in turn with the plainer call that bounds it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bench.results import Figures, Result
from bench.timing import Call, Timer, turns
from bench.workloads import MAX_OVER_RELEASE, OURS, Setup


class Pair(NamedTuple):
    name: str
    call: Call
    baseline_name: str
    baseline: Call
    target: float  # `call` may take at most this many baselines.
    over_release: float = MAX_OVER_RELEASE


def control_rows(*lead: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    widths = {"obs": (17,), "action": (6,), "reward": (), "next_obs": (17,)}
    rows = {name: rng.random((*lead, *width), np.float32) for name, width in widths.items()}
    return rows | {"terminated": np.zeros(lead, bool)}


def measure(workload: str, pairs: Callable[[Setup], Iterable[Pair]], setup: Setup) -> Iterator[Result]:
    for pair in pairs(setup):
        timers = {OURS: Timer(pair.call, setup.wait), pair.baseline_name: Timer(pair.baseline, setup.wait)}
        for timer in timers.values():
            timer.call()
            timer.calibrate(setup.round_seconds(0.02))
        for timer in turns(timers.values(), setup.rounds):
            timer.round()
        yield from judged(workload, pair.name, {name: timer.summary() for name, timer in timers.items()}, pair.target)


def judged(workload: str, case: str, timings: dict[str, Figures], target: float) -> list[Result]:
    """The first timing is ours, and may take `target` times as long as the second."""
    ours, baseline, *others = (Result(workload, case, name, timing) for name, timing in timings.items())
    ours.targets[f"within {target:g}x"] = ours.figures["median_us"] / baseline.figures["median_us"] <= target
    return [ours, baseline, *others]
