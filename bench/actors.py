"""Actor processes that feed one buffer: through a `Feed`, and by pickling their steps through pipes.

The same processes serve both, in interleaved rounds. A round ends when its last row is in the buffer.
"""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np
import torch

from bench.timing import summary
from bench.workloads import Setup
from gpureplay import Feed, ReplayBuffer

ACTORS, TARGET = 4, 3
FEED, PIPES = "Feed", "pipes"


@dataclass(frozen=True)
class Load:
    name: str
    shape: tuple[int, ...]
    dtype: type
    rows: int  # a call; 1 is `add`
    calls: int  # of each actor in a round, enough to fill a queue several times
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
    """Each actor's connection for orders, and the pipe from it."""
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


def _compare(
    load: Load, setup: Setup, rounds: int, orders: list[Connection], pipes: list[Connection]
) -> dict[str, Any]:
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

    def seconds_a_call(contender: str) -> float:
        start = time.perf_counter()
        for connection in orders:
            connection.send(contender)
        if contender == PIPES:
            drain_pipes()
        for connection in orders:
            connection.recv()
        len(buffers[contender])  # waits for the device
        return (time.perf_counter() - start) / (ACTORS * calls)

    seconds: dict[str, list[float]] = {FEED: [], PIPES: []}
    with Feed(buffers[FEED]) as feed:
        for env, connection in enumerate(orders):
            connection.send((load, calls, feed.writer(env=env)))
        for _ in range(1 + rounds):  # the first compiles, and touches the memory
            for contender, times in seconds.items():
                times.append(seconds_a_call(contender))
        for connection in orders:
            connection.send(None)

    ids = buffers[PIPES].ids()
    assert buffers[FEED].added == buffers[PIPES].added == (1 + rounds) * ACTORS * calls * load.rows
    assert torch.equal(buffers[FEED].get(ids)["obs"], buffers[PIPES].get(ids)["obs"])
    timings = {name: summary(times[1:], ACTORS * calls) for name, times in seconds.items()}
    return {"name": load.name, "rows": load.rows, "target": load.target, "timings": timings}


def measure(setup: Setup, rounds: int) -> list[dict[str, Any]]:
    """For each load, each contender's time for one call of any actor."""
    with _actors() as (orders, pipes):
        return [_compare(load, setup, rounds, orders, pipes) for load in LOADS]
