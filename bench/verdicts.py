"""Ratios within one run, and whether they meet the targets."""

from typing import Any

from bench.contenders import LIBRARIES
from bench.workloads import CUPY, FRESH, GRAPH, LIBRARY, MAX_CUPY_OVER_TRITON, OURS, OUT, Case, Setup

Timings = dict[str, dict[str, float]]


def label(contender: str, variant: str) -> str:
    return contender if variant == FRESH else f"{contender} {variant}"


def fastest_library(timings: Timings) -> str | None:
    return min((n for n in LIBRARIES if n in timings), key=lambda n: timings[n]["median_us"], default=None)


def speedup(timings: Timings, name: str, against: str) -> float | None:
    """Returns how many times as fast `name` is, or None if either did not run."""
    other = fastest_library(timings) if against == LIBRARY else against
    if name not in timings or other is None or other not in timings:
        return None
    return timings[other]["median_us"] / timings[name]["median_us"]


def verdicts(case: Case, timings: Timings, setup: Setup) -> list[dict[str, Any]]:
    """Returns one entry a target. `met` is None where a side is missing."""
    found = []
    for target in case.gpu if setup.gpu_plan else case.cpu:
        name = label(OURS, target.variant)
        ratio = speedup(timings, name, target.against)
        met = None if ratio is None else ratio >= target.speedup
        found.append({"of": name, "target": f"{target.speedup:g}x {target.against}", "met": met})
    if case.gpu_limit and setup.gpu_plan:
        variant, limit_us = case.gpu_limit
        name = label(OURS, variant)
        met = timings[name]["median_us"] <= limit_us if name in timings else None
        found.append({"of": name, "target": f"{limit_us:g} us on an H100", "met": met})
    for variant in (FRESH, OUT, GRAPH):
        name = label(CUPY, variant)
        if name in timings:
            ratio = speedup(timings, label(OURS, variant), name)
            met = None if ratio is None else ratio <= MAX_CUPY_OVER_TRITON
            found.append({"of": name, "target": f"within {MAX_CUPY_OVER_TRITON:g}x of Triton's time", "met": met})
    return found
