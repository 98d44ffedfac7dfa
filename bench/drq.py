"""The whole training step of examples/drq_pixels.py, with its images made ready by `Image` and by torch."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from bench.contenders import shifts
from bench.contenders.ring import STACKS
from bench.results import Result
from bench.timing import Timer, turns
from bench.workloads import GRAPH, GRID, SHIFT, Setup
from examples import drq_pixels
from examples.drq_pixels import ENVS, GAMMA, N_STEP, DrQ, Size
from gpureplay import Batch

SIZES = {
    "example": Size(),
    "DrQ-v2": Size(pixels=84, shift=4, strides=(2, 1, 1, 1), filters=32, hidden=1024, batch=256),
}
IMAGE, EAGER = "image", "eager"
ROWS = 12_000
ROUND_SECONDS = {"step": 0.05, "batch": 0.01}


class WithGridSample(DrQ):
    """Shifts as the original DrQ-v2 does."""

    def sample(self) -> Batch:
        batch = self.buffer.sample(self.size.batch, n_step=N_STEP, gamma=GAMMA)
        for name, corners in zip(STACKS, shifts.draw_corners(2, self.size.batch, self.device), strict=True):
            batch[name] = drq_pixels.scaled(shifts.by_grid_sample(batch[name], [(slice(None), corners)])[0])
        return batch


def _replayed(call: Callable[[], object]) -> Callable[[], None]:
    replay = drq_pixels.captured(call)
    return lambda agent=call: replay()  # The graph reads tensors that `call` keeps alive.


def _timers(size: Size, augment: str, mode: str, setup: Setup) -> dict[str, Timer]:
    """Returns timers for the whole step of a new agent with a full buffer, and for its batch alone."""
    rows = 10 * ENVS if setup.tiny else ROWS
    agent = (WithGridSample if augment == GRID else DrQ)(size, augment, setup.device, rows)
    agent.explore(rows // ENVS)
    timers = {}
    for part, call in {"step": agent.step, "batch": agent.sample}.items():
        call()
        timers[part] = Timer(_replayed(call) if mode == GRAPH else call, setup.wait)
        timers[part].calibrate(setup.round_seconds(ROUND_SECONDS[part]))
    return timers


def measure(name: str, setup: Setup) -> Iterator[Result]:
    size, modes = replace(SIZES[name], batch=2) if setup.tiny else SIZES[name], [EAGER]
    if setup.device.type == "cuda":
        torch.backends.cudnn.benchmark = True  # DrQ-v2 sets it too.
        modes.append(GRAPH)
    augments = [IMAGE, "torch", *([GRID] if size.shift == SHIFT else [])]
    agents = {(mode, augment): _timers(size, augment, mode, setup) for mode in modes for augment in augments}
    everyone = [timer for timers in agents.values() for timer in timers.values()]
    for timer in turns(everyone, setup.rounds, shuffled=True):
        timer.round()
    for mode, part, augment in itertools.product(modes, ROUND_SECONDS, augments):
        yield Result("drq", f"{name}, {mode}, {part}", augment, agents[mode, augment][part].summary())
