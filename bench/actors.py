"""Actor processes that feed one buffer: through a `Feed`, and by pickling their steps through pipes.

The same processes serve both, in interleaved rounds. A round ends when its last row is in the buffer.
"""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np
import torch

from bench.results import Result
from bench.timing import Stopwatch, summary, turns
from bench.verdicts import speedup
from bench.workloads import Setup
from gpureplay import Feed, ReplayBuffer

ACTORS, TARGET = 4, 3
FEED, PIPES = "Feed", "pipes"


@dataclass(frozen=True)
class Load:
    name: str
    shape: tuple[int, ...]
    dtype: type
    rows: int  # A call writes this many, and 1 means `add`.
    calls: int  # Each actor makes this many in a round, which fills a queue several times.
    target: float | None = None

    def steps(self, seed: int) -> dict[str, Any]:
        lead = () if self.rows == 1 else (self.rows,)
        return {"obs": np.random.default_rng(seed).integers(256, size=(*lead, *self.shape)).astype(self.dtype)}


LOADS = (
    Load("17 floats", (17,), np.float32, 40, 2000, TARGET),
    Load("84x84 bytes", (84, 84), np.uint8, 40, 150, TARGET),
    Load("17 floats", (17,), np.float32, 1, 4000),
    Load("84x84 bytes", (84, 84), np.uint8, 1, 3000),
)


def _act(env: int, orders: Connection, pipe: Connection) -> None:
    torch.set_num_threads(1)
    while order := orders.recv():
        load, calls, writer = order
        steps = load.steps(env)
        send = {PIPES: pipe.send, FEED: writer.add if load.rows == 1 else writer.extend}
        with writer:
            while contender := orders.recv():
                for _ in range(calls):
                    send[contender](steps)
                if contender == FEED:
                    writer.flush()
                orders.send(None)


@contextlib.contextmanager
def _actors() -> Iterator[tuple[list[Connection], list[Connection]]]:
    """Yields each actor's connection for orders, and the pipe from it."""
    context, orders, pipes, processes = multiprocessing.get_context("spawn"), [], [], []
    try:
        for env in range(ACTORS):
            (ours, theirs), (reading, writing) = context.Pipe(), context.Pipe(duplex=False)
            processes.append(context.Process(target=_act, args=(env, theirs, writing), daemon=True))
            processes[-1].start()
            theirs.close()
            writing.close()
            orders.append(ours)
            pipes.append(reading)
        yield orders, pipes
    finally:
        for process in processes:
            process.kill()
            process.join()


def _compare(load: Load, setup: Setup, orders: list[Connection], pipes: list[Connection]) -> list[Result]:
    calls = 5 if setup.tiny else load.calls
    options = {"num_envs": ACTORS, "device": setup.device, "backend": setup.backend}
    buffers = {name: ReplayBuffer(400 if setup.tiny else 40_000, **options) for name in (FEED, PIPES)}

    def drain_pipes() -> None:
        write: Callable[..., None] = buffers[PIPES].add if load.rows == 1 else buffers[PIPES].extend
        envs, left = {pipe: env for env, pipe in enumerate(pipes)}, ACTORS * calls
        while left:
            for pipe in wait(pipes):
                write(pipe.recv(), env=envs[pipe])
                left -= 1

    def run_round(contender: str) -> None:
        for connection in orders:
            connection.send(contender)
        if contender == PIPES:
            drain_pipes()
        for connection in orders:
            connection.recv()
        len(buffers[contender])  # This waits for the device.

    watches = {FEED: Stopwatch(), PIPES: Stopwatch()}
    with Feed(buffers[FEED]) as feed:
        for env, connection in enumerate(orders):
            connection.send((load, calls, feed.writer(env=env)))
        for contender in turns(watches, 1 + setup.rounds):  # The first round compiles, and touches the memory.
            with watches[contender]:
                run_round(contender)
        for connection in orders:
            connection.send(None)

    ids = buffers[PIPES].ids()
    assert buffers[FEED].added == buffers[PIPES].added == (1 + setup.rounds) * ACTORS * calls * load.rows
    assert torch.equal(buffers[FEED].get(ids)["obs"], buffers[PIPES].get(ids)["obs"])
    count = ACTORS * calls
    timings = {name: summary([lap / count for lap in watch.laps[1:]], count) for name, watch in watches.items()}
    feed, piped = (Result("actors", load.name, name, timing, load.rows) for name, timing in timings.items())
    if load.target:
        feed.targets[f"{load.target:g}x"] = speedup(timings, FEED, PIPES) >= load.target
    return [feed, piped]


def measure(setup: Setup) -> list[Result]:
    """Returns, for each load, each contender's time for one call of any actor."""
    with _actors() as (orders, pipes):
        return [result for load in LOADS for result in _compare(load, setup, orders, pipes)]
