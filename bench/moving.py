"""Writes to one env, short episodes and mixed batches, each beside the plain call that bounds it.

python -m bench.moving [--rounds 11] [--tiny] [--out FILE]
"""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from bench import machine
from bench.timing import Timer
from gpureplay import Frames, Image, Mix, Prioritized, ReplayBuffer, SequenceBuffer

Call = Callable[[], object]


class Pair(NamedTuple):
    name: str
    call: Call
    baseline_name: str
    baseline: Call
    target: float  # the most that `call` may take, in baselines


def control_rows(*lead: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    widths = {"obs": (17,), "action": (6,), "reward": (), "next_obs": (17,)}
    rows = {name: rng.random((*lead, *width), np.float32) for name, width in widths.items()}
    return rows | {"terminated": np.zeros(lead, bool)}


def one_env(device: torch.device, rows: int) -> Iterator[Pair]:
    kinds: dict[str, Callable[..., Any]] = {
        "rows": ReplayBuffer,
        "prioritized rows": functools.partial(ReplayBuffer, priority=Prioritized()),
        "windows of 64": functools.partial(SequenceBuffer, length=64, boundary="inside"),
    }
    chunk = {name: torch.from_numpy(leaf).to(device) for name, leaf in control_rows(40).items()}
    for kind, make in kinds.items():
        calls = []
        for envs in (256, 4):
            buffer = make(max(rows, 256 * 64), num_envs=envs, device=device)
            buffer.extend(control_rows(buffer.capacity // envs, envs))
            calls.append(functools.partial(buffer.extend, chunk, env=1))
        yield Pair(f"`extend(env=)` of 40 {kind}, at 256 envs", calls[0], "at 4 envs", calls[1], 1.5)


def short_episodes(device: torch.device, rows: int) -> Iterator[Pair]:
    flat = control_rows(rows)
    flat["terminated"][9::10] = True
    episodes = [{name: leaf[start : start + 10] for name, leaf in flat.items()} for start in range(0, rows, 10)]

    def load(method: str, source: Any, envs: int | None = None) -> None:
        getattr(ReplayBuffer(rows, num_envs=envs, device=device), method)(source)

    plain = functools.partial(load, "extend", flat)
    for name, source, envs in [("a list", episodes, None), ("a list", episodes, 10), ("one mapping", flat, 10)]:
        call = functools.partial(load, "extend_episodes", source, envs)
        yield Pair(
            f"{rows:,} rows in episodes of 10, from {name} to {envs or 1} env(s)", call, "one `extend`", plain, 10
        )


def mixes(device: torch.device, rows: int) -> Iterator[Pair]:
    reel = np.random.default_rng(0).integers(256, size=(503, 3, 84, 84), dtype=np.uint8)
    stacks = np.concatenate([reel[:-2], reel[1:-1], reel[2:]], 1)
    buffers = [ReplayBuffer(max(rows // 100, 500), device=device, frames=Frames(3)) for _ in range(2)]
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


def measure(pair: Pair, device: torch.device, rounds: int) -> dict[str, Any]:
    wait: Callable[[], None] = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    timers = [Timer(call, wait) for call in (pair.call, pair.baseline)]
    for timer in timers:
        timer.call()
        timer.calibrate(0.05)
    for _ in range(rounds):
        for timer in timers:
            timer.round()
    ours, baseline = (timer.summary() for timer in timers)
    names = {"name": pair.name, "baseline_name": pair.baseline_name, "target": pair.target}
    return names | {"call": ours, "baseline": baseline, "ratio": ours["median_us"] / baseline["median_us"]}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--tiny", action="store_true", help="check that it runs")
    parser.add_argument("--out", type=Path, help="the results file (default: under bench/results)")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    found, records = machine.describe(args.device), []
    print("| Call | Time | Beside | Ratio | At most |\n|---|---|---|---|---|")
    for pairs in (one_env, short_episodes, mixes):
        for pair in pairs(args.device, 1000 if args.tiny else 1_000_000):
            records.append(record := measure(pair, args.device, args.rounds))
            time, ratio = record["call"]["median_us"], record["ratio"]
            shown = f"{time:.0f} µs" if time < 1000 else f"{time / 1000:.3g} ms"
            print(f"| {pair.name} | {shown} | {pair.baseline_name} | {ratio:.2f} | {pair.target} |", flush=True)
    machine.write_json(args.out or machine.results_path("moving", found), {"machine": found, "pairs": records})


if __name__ == "__main__":
    main()
