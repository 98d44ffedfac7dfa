"""Large fresh batches, with each contender in a process of its own.

A process that has freed large blocks keeps later ones for reuse, which hides the page faults that users pay.
"""

import contextlib
import multiprocessing
from dataclasses import replace
from multiprocessing.connection import Connection

import torch

from bench.contenders import LIBRARIES, build
from bench.contenders.base import Absent
from bench.pairs import judged
from bench.results import Result
from bench.timing import Timer, summary, turns
from bench.workloads import ATARI, FRESH, OURS, OUT, RING, Setup

BATCH = 256
MOST_OVER_OUT = 1.3
# Episodes are so short that filling frees nothing as large as a batch.
WORKLOAD = replace(ATARI, rows=20_000, episode=50)


def measure(setup: Setup) -> list[Result]:
    """The processes take turns at their rounds."""
    entries = {OURS: (OURS, FRESH), f"`{OUT}`": (OURS, OUT)}
    entries |= {name: (name, FRESH) for name in (RING, *LIBRARIES) if name in setup.peers}
    context, workers, counts = multiprocessing.get_context("spawn"), {}, {}
    with contextlib.ExitStack() as stack:
        for title, (name, variant) in entries.items():
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(name, variant, setup, theirs))
            process.start()
            stack.callback(process.join)
            stack.enter_context(ours)
            theirs.close()
            if count := ours.recv():
                workers[title], counts[title] = ours, count
        seconds: dict[str, list[float]] = {title: [] for title in workers}
        for title in turns(workers, setup.rounds):
            workers[title].send(None)
            seconds[title].append(workers[title].recv())
    timings = {title: summary(seconds[title], count) for title, count in counts.items()}
    return judged("fresh", f"{BATCH} fresh Atari stacks", timings, MOST_OVER_OUT)


def _serve(name: str, variant: str, setup: Setup, connection: Connection) -> None:
    """Sends the calls in a round, or 0 for an absent peer. Then times a round for each message, until the end."""
    torch.set_num_threads(1)
    try:
        contender = build(name, replace(WORKLOAD, rows=400) if setup.tiny else WORKLOAD, setup)
    except Absent:
        connection.send(0)
        return
    timer = Timer(contender.sampler(BATCH, variant), contender.wait)
    timer.call()
    timer.calibrate(setup.round_seconds(0.05))
    connection.send(timer.count)
    with contextlib.suppress(EOFError):
        while True:
            connection.recv()
            timer.round()
            connection.send(timer.seconds[-1])
