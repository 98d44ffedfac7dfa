"""Whole training steps, each with gpureplay and with the buffer that people use for that algorithm."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from bench.contenders.base import Absent
from bench.graphs import capture
from bench.steps import sources
from bench.steps.learner import Learner
from bench.steps.sources import Source
from bench.timing import Timer
from bench.workloads import CONTROL, GRAPH, HINDSIGHT, OURS, PIXELS, RING, Setup, Workload

EAGER = "eager"
SOURCES = {OURS: sources.ours, "TorchRL": sources.torchrl, "SB3": sources.sb3, RING: sources.plain}
MOST_SECONDS = 20  # of timed rounds for a task; it gets at least three


class Task(NamedTuple):
    workload: Workload
    batch: int
    critic_widths: tuple[int, ...]
    actor_widths: tuple[int, ...]
    peer: str


TASKS = {
    "DrQ-v2": Task(replace(PIXELS, rows=12_000, n_step=3), 256, (1024, 1024), (1024, 1024), "TorchRL"),
    "HER": Task(HINDSIGHT, 256, (256, 256, 256), (256, 256, 256), "SB3"),
    "FastTD3": Task(
        Workload(2**20, obs=(64,), action=16, envs=1024, n_step=3), 32_768, (1024, 512, 256), (512, 256, 128), RING
    ),
    "TD3": Task(replace(CONTROL, host_inputs=False), 256, (256, 256), (256, 256), "TorchRL"),
}


class EagerStep:
    """On a CPU it also clocks the buffer's part in place, where the caches are cold."""

    def __init__(self, source: Source, learner: Learner) -> None:
        self._source, self._learner = source, learner
        self.data_seconds: list[float] = []

    def __call__(self) -> None:
        self._source.arrive()
        start = time.perf_counter()
        batch = self._source.draw()
        if batch["obs"].is_cpu:
            self.data_seconds.append(time.perf_counter() - start)
        self._learner.update(batch)


def _replayed_step(source: Source, learner: Learner, device: torch.device) -> Callable[[], None]:
    """One graph. A buffer that cannot be captured stays outside it, and its batch is copied in."""
    inputs = source.draw()
    replay = capture(lambda: learner.update(source.draw() if source.capturable else inputs), device)

    def step() -> None:
        source.arrive()
        if not source.capturable:
            for name, leaf in source.draw().items():
                inputs[name].copy_(leaf)
        replay()

    return step


def measure(setup: Setup, peers: list[str], rounds: int) -> list[dict[str, Any]]:
    return [record for name, task in TASKS.items() for record in _measure(name, task, setup, peers, rounds)]


def _measure(name: str, task: Task, setup: Setup, peers: list[str], rounds: int) -> list[dict[str, Any]]:
    workload, size = (task.workload.tiny(), 4) if setup.tiny else (task.workload, task.batch)
    wait: Callable[[], None] = torch.cuda.synchronize if setup.device.type == "cuda" else lambda: None
    timers: dict[str, dict[str, Timer]] = {mode: {} for mode in ([EAGER, GRAPH] if setup.gpu_plan else [EAGER])}
    for buffer in [OURS, *{task.peer} & {*peers}]:
        try:
            source = SOURCES[buffer](workload, size, setup)
        except Absent:
            continue
        learner = Learner(source.draw(), task.critic_widths, task.actor_widths)
        for mode, by_buffer in timers.items():
            step = EagerStep(source, learner) if mode == EAGER else _replayed_step(source, learner, setup.device)
            step()
            by_buffer[buffer] = Timer(step, wait)
            by_buffer[buffer].calibrate(0.001 if setup.tiny else 0.1)
    deadline = time.perf_counter() + MOST_SECONDS
    for done in range(rounds):
        if done >= 3 and time.perf_counter() > deadline:
            break
        for by_buffer in timers.values():
            for timer in by_buffer.values():
                timer.round(warm=False)
    return [
        {"name": name, "mode": mode, "timings": {buffer: _summary(timer) for buffer, timer in by_buffer.items()}}
        for mode, by_buffer in timers.items()
    ]


def _summary(timer: Timer) -> dict[str, float]:
    clocked = getattr(timer.call, "data_seconds", None)
    return timer.summary() | ({"buffer_us": 1e6 * statistics.median(clocked)} if clocked else {})
