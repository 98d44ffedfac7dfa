"""What it costs to compare each obs with the previous next_obs, beside the same calls with `Keys(next_obs=None)`."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from bench import data
from bench.pairs import Pair
from bench.timing import Call
from bench.workloads import CONTROL, GAMMA, MAX_OVER_RELEASE, PARALLEL, Setup, Workload
from gpureplay import Keys, ReplayBuffer, SequenceBuffer

STEPS, WINDOW = 8, 8  # The timed adds go round so many steps, the last of which is truncated.
N_STEP = {"n_step": 3, "gamma": GAMMA}


def pairs(setup: Setup) -> Iterator[Pair]:
    many, one = (each.tiny() if setup.tiny else replace(each, rows=2**20) for each in (PARALLEL, CONTROL))
    envs = f"{many.envs:,} envs"
    for name, workload, batch, options, windows, target in [
        (f"`add`, {envs}", many, 0, {}, False, 1.1),
        (f"`add` and a 3-step sample of 8,192, {envs}", many, 8192, N_STEP, False, 1.25),
        ("`add` and a 3-step sample of 256, one env", one, 256, N_STEP, False, 1.25),
        (f"`add` and 1,024 windows of {WINDOW}, {envs}", many, 1024, {}, True, 1.25),
    ]:
        ours, plain = (_turn(workload, setup, keys, batch, options, windows) for keys in (Keys(), Keys(next_obs=None)))
        yield Pair(name, ours, "nothing compared", plain, target, 1.25 if batch == 8192 else MAX_OVER_RELEASE)


def _turn(workload: Workload, setup: Setup, keys: Keys, batch: int, options: dict[str, Any], windows: bool) -> Call:
    made: dict[str, Any] = {"num_envs": workload.envs, "keys": keys, "device": setup.device, "backend": setup.backend}
    rows = workload.rows
    buffer = SequenceBuffer(rows, WINDOW, boundary="inside", **made) if windows else ReplayBuffer(rows, **made)
    episode = data.steps(workload, 0, STEPS, torch.Generator(setup.device).manual_seed(0))
    episode["truncated"][-1] = True
    for _ in range(workload.steps // STEPS + 1):
        buffer.extend(episode)
    steps = itertools.cycle([{name: leaf[t] for name, leaf in episode.items()} for t in range(STEPS)])

    def turn() -> None:
        buffer.add(next(steps))
        if batch:
            buffer.sample(batch, **options)

    return turn
