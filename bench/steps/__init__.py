"""Whole training steps, each with gpureplay and with the buffer that people use for that algorithm."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from bench.contenders.base import Absent
from bench.graphs import capture
from bench.results import ABSENT, Result
from bench.steps import sources
from bench.steps.learner import Learner
from bench.steps.sources import Source
from bench.timing import Step, Stopwatch, Timer, turns
from bench.workloads import CONTROL, GRAPH, HINDSIGHT, OURS, PIXELS, RING, Setup, Workload

EAGER = "eager"
SOURCES = {OURS: sources.ours, "TorchRL": sources.torchrl, "SB3": sources.sb3, RING: sources.plain}
MOST_SECONDS = 20  # This limits a task's timed rounds, of which it gets at least three.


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


class EagerStep(Step):
    """The buffer's part is kept only on a CPU, because the step does not wait for a GPU."""

    def __init__(self, source: Source, learner: Learner) -> None:
        self._source, self._learner, self.buffer_part = source, learner, Stopwatch()

    def __call__(self) -> None:
        self._source.arrive()
        with self.buffer_part:
            batch = self._source.draw()
        if not batch["obs"].is_cpu:
            self.buffer_part.laps.clear()
        self._learner.update(batch)


def _replayed_step(source: Source, learner: Learner, device: torch.device) -> Callable[[], None]:
    """Returns one graph. A buffer that cannot be captured stays outside it, and its batch is copied in."""
    inputs = source.draw()
    replay = capture(lambda: learner.update(source.draw() if source.capturable else inputs), device)

    def step() -> None:
        source.arrive()
        if not source.capturable:
            for name, leaf in source.draw().items():
                inputs[name].copy_(leaf)
        replay()

    return step


def measure(setup: Setup) -> Iterator[Result]:
    for name, task in TASKS.items():
        yield from _measure(name, task, setup)


def _measure(name: str, task: Task, setup: Setup) -> Iterator[Result]:
    workload, size = (task.workload.tiny(), 4) if setup.tiny else (task.workload, task.batch)
    timers: dict[str, dict[str, Timer]] = {mode: {} for mode in ([EAGER, GRAPH] if setup.gpu_plan else [EAGER])}
    for buffer in [OURS, *{task.peer} & {*setup.peers}]:
        try:
            source = SOURCES[buffer](workload, size, setup)
        except Absent as reason:
            yield Result("steps", "", buffer, status=ABSENT, notes=[f"{reason}, so {name} has no peer"])
            continue
        learner = Learner(source.draw(), task.critic_widths, task.actor_widths)
        for mode, by_buffer in timers.items():
            step = EagerStep(source, learner) if mode == EAGER else _replayed_step(source, learner, setup.device)
            step()
            by_buffer[buffer] = Timer(step, setup.wait)
            by_buffer[buffer].calibrate(setup.round_seconds(0.1))
    everyone = [timer for by_buffer in timers.values() for timer in by_buffer.values()]
    for timer in turns(everyone, setup.rounds, most_seconds=MOST_SECONDS):
        timer.round(warm=False)
    for mode, by_buffer in timers.items():
        for buffer, timer in by_buffer.items():
            yield Result("steps", f"{name}, {mode}", buffer, timer.summary())
