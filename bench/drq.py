"""The whole training step of examples/drq_pixels.py, with its images made ready by `Image` and by torch.

python -m bench.drq [--sizes example DrQ-v2] [--rounds 11] [--out FILE]
"""

import argparse
import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bench import machine
from bench.contenders import shifts
from bench.contenders.ring import STACKS
from bench.timing import Timer
from bench.workloads import GRAPH, GRID, SHIFT
from examples import drq_pixels
from examples.drq_pixels import ENVS, GAMMA, N_STEP, DrQ, Size
from gpureplay import Batch

SIZES = {
    "example": Size(),
    "DrQ-v2": Size(pixels=84, shift=4, strides=(2, 1, 1, 1), filters=32, hidden=1024, batch=256),
}
IMAGE, EAGER = "image", "eager"
ROWS = 12_000

Record = dict[str, Any]


class WithGridSample(DrQ):
    """Shifts as the original DrQ-v2 does."""

    def sample(self) -> Batch:
        batch = self.buffer.sample(self.size.batch, n_step=N_STEP, gamma=GAMMA)
        for name, corners in zip(STACKS, shifts.draw_corners(2, self.size.batch, self.device), strict=True):
            batch[name] = drq_pixels.scaled(shifts.by_grid_sample(batch[name], [(slice(None), corners)])[0])
        return batch


def _replayed(call: Callable[[], object]) -> Callable[[], None]:
    replay = drq_pixels.captured(call)
    return lambda agent=call: replay()  # the graph reads tensors that `call` keeps alive


def _timers(size: Size, augment: str, mode: str, device: torch.device, rows: int) -> dict[str, Timer]:
    """For the whole step of a new agent with a full buffer, and for its batch alone."""
    agent = (WithGridSample if augment == GRID else DrQ)(size, augment, device, rows)
    agent.explore(rows // ENVS)
    wait: Callable[[], None] = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    timers = {}
    for part, call in {"step": agent.step, "batch": agent.sample}.items():
        call()
        timers[part] = Timer(_replayed(call) if mode == GRAPH else call, wait)
        timers[part].calibrate(0.05 if part == "step" else 0.01)
    return timers


def measure(size: Size, modes: Sequence[str], device: torch.device, rounds: int, rows: int) -> list[Record]:
    augments = [IMAGE, "torch", *([GRID] if size.shift == SHIFT else [])]
    build = functools.partial(_timers, size, device=device, rows=rows)
    entries = {(mode, augment): build(augment, mode) for mode in modes for augment in augments}
    everyone, shuffler = [timer for timers in entries.values() for timer in timers.values()], random.Random(0)
    for _ in range(rounds):
        for timer in shuffler.sample(everyone, len(everyone)):
            timer.round()
    return [
        {"mode": mode, "augment": augment, **{part: timer.summary() for part, timer in timers.items()}}
        for (mode, augment), timers in entries.items()
    ]


def markdown(sizes: dict[str, list[Record]]) -> str:
    def milliseconds(timing: Record) -> str:
        return f"{timing['median_us'] / 1e3:,.3f} ±{(timing['q3_us'] - timing['q1_us']) / 2 / timing['median_us']:.0%}"

    lines = ["| Size | Step | Shifted by | Whole step, ms | Over `Image`'s | Its batch alone, ms |", "|---" * 6 + "|"]
    for name, entries in sizes.items():
        ours = {entry["mode"]: entry["step"]["median_us"] for entry in entries if entry["augment"] == IMAGE}
        for entry in entries:
            mode, augment, step = entry["mode"], entry["augment"].replace(IMAGE, "`Image`"), entry["step"]
            cells = [name, mode, augment, milliseconds(step), f"{step['median_us'] / ours[mode]:.2f}x"]
            lines.append(f"| {' | '.join(cells)} | {milliseconds(entry['batch'])} |")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.drq", description=__doc__)
    add = parser.add_argument
    add("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--threads", type=int, default=1, help="torch threads (default: 1)")
    add("--rounds", type=int, default=11, help="rounds of timing (default: 11)")
    add("--tiny", action="store_true", help="small buffers and batches, to see that everything runs")
    add("--out", type=Path, help="the JSON file (default: under bench/results)")
    args = parser.parse_args(argv)
    if args.rounds < 2:
        parser.error("a spread needs at least 2 rounds")
    torch.set_num_threads(args.threads)
    modes = [EAGER]
    if args.device.type == "cuda":
        torch.cuda.set_device(args.device.index or 0)
        torch.backends.cudnn.benchmark = True  # as DrQ-v2 sets it
        modes.append(GRAPH)

    sizes = {}
    for name in args.sizes:
        size, rows = (replace(SIZES[name], batch=2), 10 * ENVS) if args.tiny else (SIZES[name], ROWS)
        sizes[name] = measure(size, modes, args.device, args.rounds, rows)
    found = machine.describe(args.device)
    settings = {name: getattr(args, name) for name in ("threads", "rounds", "tiny")}
    out = args.out or machine.results_path("tiny-drq" if args.tiny else "drq", found)
    machine.write_json(out, {"machine": found, "settings": settings, "sizes": sizes})
    print(markdown(sizes))


if __name__ == "__main__":
    main()
