"""Runs one group of cases: builds the buffers, times the calls in turn, and records who was absent."""

import contextlib
import gc
import math
import random
import statistics
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from bench.calls import make_call
from bench.contenders import FLOORS, build, entrants, variants
from bench.contenders.base import Absent, Contender
from bench.machine import without_paths
from bench.sac import TrainingStep
from bench.timing import Timer
from bench.verdicts import label, verdicts
from bench.workloads import GROUPS, Case, Setup, Workload, cases_of

Record = dict[str, Any]


def run_group(name: str, names: Sequence[str], setup: Setup, rounds: int) -> Record:
    """The group's results, ready for JSON."""
    record = _measure(name, entrants(GROUPS[name], names), setup, rounds)
    gc.collect()
    torch.cuda.empty_cache()
    return record


def _measure(group_name: str, names: Sequence[str], setup: Setup, rounds: int) -> Record:
    group = GROUPS[group_name]
    cases = cases_of(group, setup)
    record: Record = {"growth": group.growth, "cases": [], "storage": {}, "notes": {}}
    record |= {"own_peers": bool(group.peers), "absent": {}, "failed": {}}

    timers: dict[tuple[int, str], Timer] = {}
    for name in names:
        buffers: dict[Workload, Contender] = {}
        for index, case in enumerate(cases):
            for variant in variants(name, case, setup):
                with _recording_absence(record, name):
                    if case.workload not in buffers:
                        buffers[case.workload] = build(name, case.workload, setup)
                        _describe(record, name, buffers[case.workload])
                    contender = buffers[case.workload]
                    timer = Timer(make_call(contender, case, variant), contender.wait)
                    timer.calibrate(0.001 if setup.tiny else 0.02)
                    timers[index, label(name, variant)] = timer

    shuffler = random.Random(0)
    for _ in range(rounds):
        for key in shuffler.sample(list(timers), len(timers)):
            with _recording_absence(record, key[1]):
                timer = timers.pop(key)  # one that fails stays out
                timer.round()
                timers[key] = timer

    for index, case in enumerate(cases):
        timings = {name: _summary(timer) for (i, name), timer in timers.items() if i == index}
        record["cases"].append(_case_record(case, timings, setup))
    return record


@contextlib.contextmanager
def _recording_absence(record: Record, name: str) -> Iterator[None]:
    try:
        yield
    except Absent as reason:
        record["absent"][name] = str(reason)
    except Exception as error:
        if name not in record["failed"]:
            traceback.print_exc()
            record["failed"][name] = without_paths(f"{type(error).__name__}: {error}".splitlines()[0])


def _describe(record: Record, name: str, contender: Contender) -> None:
    if name in FLOORS:
        return
    workload = contender.workload
    storage = {"live_rows": contender.rows, "bytes_a_row": contender.nbytes() / contender.rows}
    if workload.stack:
        storage["frames_a_row"] = storage["bytes_a_row"] / math.prod(workload.obs)
    record["storage"][name] = storage
    record["notes"][name] = contender.notes


def _summary(timer: Timer) -> dict[str, float]:
    if isinstance(timer.call, TrainingStep):
        return timer.summary() | {"buffer_us": 1e6 * statistics.median(timer.call.buffer_seconds)}
    return timer.summary()


def _case_record(case: Case, timings: Record, setup: Setup) -> Record:
    fastest_first = dict(sorted(timings.items(), key=lambda item: item[1]["median_us"]))
    return {
        "name": case.name,
        "rows": case.workload.rows,
        "timings": fastest_first,
        "verdicts": verdicts(case, timings, setup),
    }
