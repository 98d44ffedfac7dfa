"""Times gpureplay beside its peers, prints Markdown tables, and writes JSON and a chart."""

import argparse
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from bench import actors, boundaries, first_call, fresh, machine, moving, pairs, steps, writes
from bench.contenders import CONTENDERS
from bench.report import markdown
from bench.run import run_group
from bench.workloads import GROUPS, OURS, Setup, cases_of

FIRST_CALL, STEPS, FRESH, ACTORS = "first-call", "steps", "fresh", "actors"
PAIRS = {"writes": writes.pairs, "moving": moving.pairs, "boundaries": boundaries.pairs}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    workloads = [FIRST_CALL, *GROUPS, STEPS, *PAIRS, FRESH, ACTORS]  # the longest last, in case a run is cut short
    peers = [name for name in CONTENDERS if name != OURS]
    add("--workloads", nargs="+", choices=workloads, default=workloads, metavar="NAME", help="%(choices)s")
    add("--peers", nargs="*", choices=peers, default=peers, metavar="NAME", help="%(choices)s")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--backend", help="gpureplay's backend (default: the best for the device)")
    add("--threads", type=int, default=1, help="torch threads (default: 1)")
    add("--rounds", type=int, help="rounds of timing (default: 21, or 3 with --tiny)")
    add("--tiny", action="store_true", help="small buffers and short rounds, to see that everything runs")
    add("--rehearse-gpu", action="store_true", help="run the GPU's cases on any device; use with --tiny")
    add("--out", type=Path, help="the JSON file; the chart goes beside it (default: under bench/results)")
    add("--no-chart", action="store_true")
    add("--no-progress", action="store_true")
    args = parser.parse_args(argv)
    if args.rounds is None:
        args.rounds = 3 if args.tiny else 21
    if args.rounds < 2:
        parser.error("a spread needs at least 2 rounds")
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    args.workloads = [name for name in args.workloads if _applies(name, args)]
    if not args.workloads:
        parser.error("these workloads need a GPU, or --rehearse-gpu")
    return args


def _setup(args: argparse.Namespace) -> Setup:
    return Setup(args.device, args.backend, args.tiny, args.rehearse_gpu)


def _applies(name: str, args: argparse.Namespace) -> bool:
    return name not in GROUPS or bool(cases_of(GROUPS[name], _setup(args)))


def _with_progress(names: list[str]) -> Iterator[str]:
    from tqdm import tqdm

    for name in (bar := tqdm(names, unit="workload")):
        bar.set_description(name)
        yield name


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if gpureplay itself failed. A missed target or a failing peer is only reported."""
    args = parse(argv)
    setup = _setup(args)
    torch.set_num_threads(args.threads)
    if setup.device.type == "cuda":
        torch.cuda.set_device(setup.device.index or 0)
    settings = {name: getattr(args, name) for name in ("backend", "threads", "rounds", "tiny")}
    results: dict[str, Any] = {
        "machine": machine.describe(setup.device),
        "settings": settings | {"gpu_plan": setup.gpu_plan},
        "groups": {},
        "pairs": {},
    }
    out = args.out or machine.results_path("tiny" if setup.tiny else "bench", results["machine"])

    for name in args.workloads if args.no_progress else _with_progress(args.workloads):
        if name == FIRST_CALL:
            results["first_call"] = first_call.measure(setup)
        elif name == ACTORS:
            results["actors"] = actors.measure(setup, args.rounds)
        elif name == STEPS:
            results["steps"] = steps.measure(setup, args.peers, args.rounds)
        elif name == FRESH:
            results["pairs"][name] = fresh.measure(setup, args.peers, args.rounds)
        elif name in PAIRS:
            results["pairs"][name] = pairs.measure(PAIRS[name](setup), setup, args.rounds)
        else:
            results["groups"][name] = run_group(name, [OURS, *args.peers], setup, args.rounds)
        machine.write_json(out, results)

    print(markdown(results))
    print(f"Wrote {out}", file=sys.stderr)
    if results["groups"] and not args.no_chart:
        _chart(results, out.with_suffix(".png"))
    return int(any(name.startswith(OURS) for group in results["groups"].values() for name in group["failed"]))


def _chart(results: dict[str, Any], path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        print("No chart: matplotlib is not installed", file=sys.stderr)
        return
    from bench.chart import draw

    draw(results, path)
    print(f"Wrote {path}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
