"""One of our calls, timed in turn with the plainer call that bounds it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from bench.timing import Timer
from bench.workloads import Setup

Call = Callable[[], object]


class Pair(NamedTuple):
    name: str
    call: Call
    baseline_name: str
    baseline: Call
    target: float  # the most that `call` may take, in baselines


def control_rows(*lead: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    widths = {"obs": (17,), "action": (6,), "reward": (), "next_obs": (17,)}
    rows = {name: rng.random((*lead, *width), np.float32) for name, width in widths.items()}
    return rows | {"terminated": np.zeros(lead, bool)}


def measure(pairs: Iterable[Pair], setup: Setup, rounds: int) -> list[dict[str, Any]]:
    wait: Callable[[], None] = torch.cuda.synchronize if setup.device.type == "cuda" else lambda: None
    records = []
    for pair in pairs:
        timers = [Timer(call, wait) for call in (pair.call, pair.baseline)]
        for timer in timers:
            timer.call()
            timer.calibrate(0.001 if setup.tiny else 0.02)
        for _ in range(rounds):
            for timer in timers:
                timer.round()
        names = {"name": pair.name, "baseline_name": pair.baseline_name, "target": pair.target}
        records.append(names | {"call": timers[0].summary(), "baseline": timers[1].summary()})
    return records
