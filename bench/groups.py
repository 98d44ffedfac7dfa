"""Runs one group of cases: builds the buffers, times the calls in turn, and records who was absent."""

import contextlib
import gc
import math
import traceback
from collections.abc import Iterator

import torch

from bench.calls import make_call
from bench.contenders import FLOORS, build, entrants, variants
from bench.contenders.base import Absent, Contender
from bench.machine import reason_for
from bench.results import ABSENT, FAILED, Figures, Result
from bench.timing import Timer, turns
from bench.verdicts import label, verdicts
from bench.workloads import GROUPS, OURS, Setup, Workload, cases_of


def measure(group: str, setup: Setup) -> list[Result]:
    results = list(_measure(group, setup))
    gc.collect()
    torch.cuda.empty_cache()
    return results


def _measure(group: str, setup: Setup) -> Iterator[Result]:
    cases = cases_of(GROUPS[group], setup)
    timers: dict[tuple[int, str], Timer] = {}
    described: dict[str, Result] = {}
    absences: dict[str, Result] = {}
    for name in entrants(GROUPS[group], [OURS, *setup.peers]):
        buffers: dict[Workload, Contender] = {}
        for index, case in enumerate(cases):
            for variant in variants(name, case, setup):
                with _recording_absence(absences, group, name):
                    if case.workload not in buffers:
                        contender = buffers[case.workload] = build(name, case.workload, setup)
                        if name not in FLOORS:
                            storage = Result(group, "", name, _storage(contender), notes=contender.notes)
                            described.setdefault(name, storage)  # Everyone is described by the first buffer.
                    contender = buffers[case.workload]
                    timer = Timer(make_call(contender, case, variant), contender.wait)
                    timer.calibrate(setup.round_seconds(0.02))
                    timers[index, label(name, variant)] = timer

    for key in turns(timers, setup.rounds, shuffled=True):
        with _recording_absence(absences, group, key[1]):
            timer = timers.pop(key)  # One that fails stays out.
            timer.round()
            timers[key] = timer

    for index, case in enumerate(cases):
        timings = {name: timer.summary() for (i, name), timer in timers.items() if i == index}
        judged = verdicts(case, timings, setup)
        for name in sorted(timings, key=lambda name: timings[name]["median_us"]):
            targets = {verdict["target"]: verdict["met"] for verdict in judged if verdict["of"] == name}
            yield Result(group, case.name, name, timings[name], case.workload.rows, targets)
    yield from described.values()
    yield from absences.values()


@contextlib.contextmanager
def _recording_absence(absences: dict[str, Result], group: str, name: str) -> Iterator[None]:
    """Keeps a contender's first failure, or else its first reason to be absent."""
    try:
        yield
    except Absent as reason:
        absences.setdefault(name, Result(group, "", name, status=ABSENT, notes=[str(reason)]))
    except Exception as error:
        if name not in absences or absences[name].status != FAILED:
            traceback.print_exc()
            absences[name] = Result(group, "", name, status=FAILED, notes=[reason_for(error)])


def _storage(contender: Contender) -> Figures:
    storage = {"live_rows": contender.rows, "bytes_a_row": contender.nbytes() / contender.rows}
    if contender.workload.stack:
        storage["frames_a_row"] = storage["bytes_a_row"] / math.prod(contender.workload.obs)
    return storage
