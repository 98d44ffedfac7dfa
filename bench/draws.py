"""What it costs to draw an episode first, to keep to a horizon, and to pass over the ids of `among` that have left."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from bench.pairs import Pair, control_rows
from bench.workloads import Setup
from gpureplay import Keys, ReplayBuffer, SequenceBuffer

BATCH, WINDOW = 256, 8


def pairs(setup: Setup) -> Iterator[Pair]:
    rows, many = (2**12, 64) if setup.tiny else (2**20, 4096)
    for name, envs, episode, windows in [
        ("episodes of 1,000", 1, 1000, False),
        ("episodes of 10", 1, 10, False),
        (f"episodes of 50, {many:,} envs", many, 50, False),
        (f"windows of {WINDOW}, episodes of 50, 8 envs", 8, 50, True),
    ]:
        sample = partial(_two_laps(setup, rows, envs, episode, windows).sample, BATCH)
        yield Pair(f'`by="episode"`, {name}', partial(sample, by="episode"), "a plain draw", sample, 2)
    for name, windows in [("rows", False), (f"windows of {WINDOW}", True)]:
        buffer = _two_laps(setup, rows, 8, 50, windows)
        live = buffer.ids()
        half = live.where(torch.arange(len(live), device=live.device) % 2 == 0, live - rows)
        for replace in (True, False):
            ours, plain = (partial(buffer.sample, BATCH, among=ids, replace=replace) for ids in (half, live))
            yield Pair(f"`among`, half of the {name} live, `{replace=}`", ours, "all of them live", plain, 2, 2)
    # These come last, since 0.2.0 cannot make their buffers.
    for envs in (1, many):
        ours, plain = (_two_laps(setup, rows, envs, 50, False, horizon=n, short="never").sample for n in (WINDOW, 1))
        name = f"`horizon={WINDOW}`, episodes of 50, {envs:,} env(s)"
        yield Pair(name, partial(ours, BATCH), "a plain draw", partial(plain, BATCH), 2)


def _two_laps(
    setup: Setup, rows: int, envs: int, episode: int, windows: bool, **made: Any
) -> ReplayBuffer | SequenceBuffer:
    """Episodes have this mean length."""
    made |= {"num_envs": envs, "device": setup.device, "backend": setup.backend}
    made["keys"] = Keys(next_obs=None)  # The observations are random.
    buffer = SequenceBuffer(rows, WINDOW, boundary="inside", **made) if windows else ReplayBuffer(rows, **made)
    lead = rows // envs // 4, envs
    steps = control_rows(*lead) | {"terminated": np.random.default_rng(1).random(lead) < 1 / episode}
    for _ in range(8):
        buffer.extend(steps)
    return buffer
