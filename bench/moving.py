"""Writes to one env, short episodes and mixed batches, each beside the plain call that bounds it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from bench.pairs import Pair, control_rows
from bench.workloads import Setup
from gpureplay import Frames, Image, Mix, Prioritized, ReplayBuffer, SequenceBuffer


def pairs(setup: Setup) -> Iterator[Pair]:
    for some in (_one_env, _short_episodes, _mixes):
        yield from some(setup, 1000 if setup.tiny else 1_000_000)


def _one_env(setup: Setup, rows: int) -> Iterator[Pair]:
    kinds: dict[str, Callable[..., Any]] = {
        "rows": ReplayBuffer,
        "prioritized rows": functools.partial(ReplayBuffer, priority=Prioritized()),
        "windows of 64": functools.partial(SequenceBuffer, length=64, boundary="inside"),
    }
    chunk = {name: torch.from_numpy(leaf).to(setup.device) for name, leaf in control_rows(40).items()}
    for kind, make in kinds.items():
        calls = []
        for envs in (256, 4):
            buffer = make(max(rows, 256 * 64), num_envs=envs, device=setup.device, backend=setup.backend)
            buffer.extend(control_rows(buffer.capacity // envs, envs))
            calls.append(functools.partial(buffer.extend, chunk, env=1))
        yield Pair(f"`extend(env=)` of 40 {kind}, at 256 envs", calls[0], "at 4 envs", calls[1], 1.5)


def _short_episodes(setup: Setup, rows: int) -> Iterator[Pair]:
    flat = control_rows(rows)
    flat["next_obs"], flat["terminated"][9::10] = np.roll(flat["obs"], -1, 0), True
    episodes = [{name: leaf[start : start + 10] for name, leaf in flat.items()} for start in range(0, rows, 10)]

    def load(method: str, source: Any, envs: int | None = None) -> None:
        getattr(ReplayBuffer(rows, num_envs=envs, device=setup.device, backend=setup.backend), method)(source)

    plain = functools.partial(load, "extend", flat)
    for name, source, envs in [("a list", episodes, None), ("a list", episodes, 10), ("one mapping", flat, 10)]:
        call = functools.partial(load, "extend_episodes", source, envs)
        yield Pair(
            f"{rows:,} rows in episodes of 10, from {name} to {envs or 1} env(s)", call, "one `extend`", plain, 10
        )


def _mixes(setup: Setup, rows: int) -> Iterator[Pair]:
    reel = np.random.default_rng(0).integers(256, size=(503, 3, 84, 84), dtype=np.uint8)
    stacks = np.concatenate([reel[:-2], reel[1:-1], reel[2:]], 1)
    buffers = [
        ReplayBuffer(max(rows // 100, 500), device=setup.device, backend=setup.backend, frames=Frames(3))
        for _ in range(2)
    ]
    for buffer in buffers:
        for _ in range(buffer.capacity // 500):
            buffer.extend(control_rows(500) | {"obs": stacks[:-1], "next_obs": stacks[1:]})
    mix, image = Mix(buffers, [1, 1]), Image(shift=4, dtype=torch.float32, scale=1 / 255)
    size = min(256, rows // 100)
    for name, axes, options in [
        ("uint8", size, {}),
        ("shifted float32", size, {"images": {"obs": image, "next_obs": image}}),
        ("uint8, in 4 slices", (4, size), {}),
    ]:
        calls = [functools.partial(source.sample, axes, **options) for source in (mix, buffers[0])]
        yield Pair(f"`Mix` of {size} stacks of 9x84x84, {name}", calls[0], "one buffer's `sample`", calls[1], 1.2)
