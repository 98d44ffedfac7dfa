"""Writes to one env, short episodes, frames that grow and mixed batches, each beside the plain call that bounds it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from bench.pairs import Pair, control_rows
from bench.workloads import Setup
from gpureplay import Frames, Image, Mix, Prioritized, ReplayBuffer, SequenceBuffer


def pairs(setup: Setup) -> Iterator[Pair]:
    for some in (_one_env, _short_episodes, _growth, _narrow_mix, _mixes):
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
    place: dict[str, Any] = {"device": setup.device, "backend": setup.backend}
    few, many = (
        functools.partial(ReplayBuffer(rows, num_envs=envs, **place).extend_episodes, episodes[:1])
        for envs in (4, rows // 10)
    )
    yield Pair(f"One episode of 10 to {rows // 10:,} envs", many, "to 4 envs", few, 3)


def _growth(setup: Setup, rows: int) -> Iterator[Pair]:
    """A lap of long episodes, and then one of short ones, which need twice the frames."""

    def two_laps(capacity: int, spare: float | None) -> None:
        frames = Frames(4, stacked=False, spare=spare)
        buffer = ReplayBuffer(capacity, frames=frames, device=setup.device, backend=setup.backend)
        for length in (100, 4):
            steps = {"obs": reel[:-1], "next_obs": reel[1:], "terminated": np.arange(1, 101) % length == 0}
            for _ in range(capacity // 100):
                buffer.extend(steps)

    reel = np.random.default_rng(0).integers(256, size=(101, 32, 32), dtype=np.uint8)
    for capacity in (max(rows // 100, 100), max(rows // 10, 200)):
        calls = (functools.partial(two_laps, capacity, spare) for spare in (None, 1.0))
        yield Pair(
            f"{capacity:,} rows of frames that double", next(calls), "with that `spare` at once", next(calls), 10
        )


def _narrow_mix(setup: Setup, rows: int) -> Iterator[Pair]:
    buffers = [ReplayBuffer(rows // 10, device=setup.device, backend=setup.backend) for _ in range(2)]
    for buffer in buffers:
        buffer.extend(control_rows(buffer.capacity))

    def by_hand() -> dict[str, torch.Tensor]:
        first, second = buffers[0].sample(128), buffers[1].sample(128)
        return {name: torch.cat([first[name], second[name]]) for name in first}

    mixed = functools.partial(Mix(buffers, [1, 1]).sample, 256)
    yield Pair("`Mix` of 256 narrow rows", mixed, "two samples and `torch.cat`", by_hand, 0.8)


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
