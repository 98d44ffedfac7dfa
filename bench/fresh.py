"""Large fresh batches, with each contender in a process of its own.

A process that has freed large blocks keeps later ones for reuse, which hides the page faults that users pay.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from bench.contenders import LIBRARIES, build
from bench.pairs import judged
from bench.processes import Entry, Process
from bench.results import ABSENT, FAILED, Result
from bench.timing import Timer, turns
from bench.workloads import ATARI, FRESH, OURS, OUT, RING, Setup

BATCH = 256
MOST_OVER_OUT = 1.3
# Episodes are so short that filling frees nothing as large as a batch.
WORKLOAD = replace(ATARI, rows=20_000, episode=50)


def measure(setup: Setup) -> Iterator[Result]:
    """The processes take turns at their rounds."""
    wanted = {OURS: (OURS, FRESH), f"`{OUT}`": (OURS, OUT)}
    wanted |= {name: (name, FRESH) for name in (RING, *LIBRARIES) if name in setup.peers}
    processes = {}
    with contextlib.ExitStack() as stack:
        for title, (name, variant) in wanted.items():
            process = stack.enter_context(Process(partial(_sampler, name, variant, setup), setup.round_seconds(0.05)))
            if error := process.advance().error:
                yield Result("fresh", "", name, status=FAILED if name == OURS else ABSENT, notes=[error])
                if name == OURS:
                    return
            else:
                processes[title] = process
        for process in turns(processes.values(), setup.rounds):
            process.round()
        timings = {title: process.summary() for title, process in processes.items()}
    yield from judged("fresh", f"{BATCH} fresh Atari stacks", timings, MOST_OVER_OUT)


def _sampler(name: str, variant: str, setup: Setup) -> list[Entry]:
    contender = build(name, replace(WORKLOAD, rows=400) if setup.tiny else WORKLOAD, setup)
    return [Entry(name, Timer(contender.sampler(BATCH, variant), contender.wait))]
