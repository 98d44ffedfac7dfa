"""The commands of `python -m bench`. Each returns the exit status."""

import contextlib
import importlib.util
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from bench import against, checkpoint, drq, gpu_check, machine, options, results, suite
from bench.report import markdown
from bench.results import FAILED, Run
from bench.workloads import GROUPS, OURS, Setup


class UsageError(Exception):
    """The options ask for something that cannot be done here."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = options.make_parser()
    args = options.parse(parser, sys.argv[1:] if argv is None else argv)
    try:
        return COMMANDS[args.command](args)
    except UsageError as error:
        parser.error(str(error))


def _run(args: Namespace) -> int:
    if not (workloads := suite.choose(args.workloads, _setup(args))):
        raise UsageError("these workloads need a GPU, or --rehearse-gpu")
    if args.against:
        sources = {name: suite.OWN_CALLS[name] for name in workloads if name in suite.OWN_CALLS}
        if not sources:
            raise UsageError(f"--against takes these workloads: {', '.join(suite.OWN_CALLS)}")
        workloads = {name: partial(against.measure, name, source, args.against) for name, source in sources.items()}
    return _measure(args, workloads, chart=not args.no_chart)


def _drq(args: Namespace) -> int:
    return _measure(args, {size: partial(drq.measure, size) for size in args.sizes})


def _checkpoint(args: Namespace) -> int:
    if not args.folder.is_dir():
        raise UsageError(f"{args.folder} is not a folder")
    size = int(1e9 * (args.gigabytes or (0.02 if args.tiny else 1)))
    return _measure(args, {name: partial(checkpoint.measure, name, size, args.folder) for name in args.workloads})


def _kernels(args: Namespace) -> int:
    if not _setup(args).gpu_plan:
        raise UsageError("kernels are timed on a CUDA device")
    from bench import kernels

    return _measure(args, {name: partial(kernels.measure, name, args.backends) for name in args.workloads})


def _host_cost(args: Namespace) -> int:
    from bench import host_cost

    if not host_cost.is_simulated():
        raise UsageError("run it on the simulator: python -m tests.simulator --untracked -m bench host-cost")
    measure: suite.Measure = host_cost.measure
    if args.against:
        measure = partial(
            against.measure, "host-cost", host_cost.entries, args.against, round_seconds=host_cost.ROUND_SECONDS
        )
    return _measure(args, {"host-cost": measure})


def _gpu_check(args: Namespace) -> int:
    if not args.rehearse and not torch.cuda.is_available():
        raise UsageError("there is no CUDA device; --rehearse runs the stages on the simulator")
    found = machine.describe(torch.device("cpu" if args.rehearse else "cuda"))
    out = args.out or results.default_path("rehearsal" if args.rehearse else "gpu-check", found)
    earlier = _read(out) if args.stages and out.exists() else []
    if any(
        (run.machine["device"], run.settings.get("rehearsal")) != (found["device"], args.rehearse) for run in earlier
    ):
        raise UsageError(f"{out} has the results of another device; choose another file with --out")
    total_s = args.seconds or (24 * 3600 if args.rehearse else gpu_check.TOTAL_S)
    return int(not gpu_check.check(gpu_check.choose(args.stages), earlier, found, out, total_s, args.rehearse))


def _report(args: Namespace) -> int:
    runs = _read(args.file)
    print("\n\n".join(map(markdown, runs)))
    if args.chart:
        if not any(run.comparisons(*GROUPS) for run in runs):
            raise UsageError(f"{args.file} has no workload that is charted")
        _chart(replace(runs[0], results=[result for run in runs for result in run.results]), args.chart)
    return 0


COMMANDS = {
    "run": _run,
    "drq": _drq,
    "checkpoint": _checkpoint,
    "kernels": _kernels,
    "host-cost": _host_cost,
    "gpu-check": _gpu_check,
    "report": _report,
}


def _setup(args: Namespace) -> Setup:
    return Setup(args.device, args.backend, args.tiny, args.rehearse_gpu, args.rounds or 1, tuple(args.peers))


def _measure(args: Namespace, workloads: Mapping[str, suite.Measure], chart: bool = False) -> int:
    """Rewrites the results file after each workload. Returns 1 if gpureplay failed, but not for a missed target."""
    setup = _setup(args)
    torch.set_num_threads(args.threads)
    if setup.device.type == "cuda":
        if not torch.cuda.is_available():
            raise UsageError("there is no CUDA device")
        torch.cuda.set_device(setup.device.index or 0)
    settings = {name: getattr(args, name) for name in ("backend", "threads", "rounds", "tiny")}
    times_the_host = setup.device.type == "cpu" or args.command == "host-cost"
    settings |= {"gpu_plan": setup.gpu_plan, "pinned": machine.CAN_PIN and times_the_host}
    if args.against:
        settings["against"] = machine.revision(args.against)
    run = Run(args.command, machine.describe(setup.device), settings)
    prefix = (
        "tiny-" * setup.tiny + ("bench" if args.command == "run" else args.command) + "-against" * bool(args.against)
    )
    out = args.out or results.default_path(prefix, run.machine)

    for name in workloads if args.no_progress else _with_progress([*workloads]):
        pins = settings["pinned"] and name not in suite.SEVERAL_PROCESSES
        with machine.pinned(args.threads) if pins else contextlib.nullcontext():
            run.results += workloads[name](setup)
        results.write(out, [run])

    print(markdown(run))
    print(f"Wrote {out}", file=sys.stderr)
    if chart and run.comparisons(*GROUPS):
        _chart(run, out.with_suffix(".png"))
    return int(any(result.status == FAILED and result.contender.startswith(OURS) for result in run.results))


def _with_progress(names: list[str]) -> Iterator[str]:
    if importlib.util.find_spec("tqdm") is None:
        yield from names
        return
    from tqdm import tqdm

    for name in (bar := tqdm(names, unit="workload")):
        bar.set_description(name)
        yield name


def _chart(run: Run, path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        print("No chart: matplotlib is not installed", file=sys.stderr)
        return
    from bench.chart import draw

    draw(run, path)
    print(f"Wrote {path}", file=sys.stderr)


def _read(path: Path) -> list[Run]:
    try:
        return results.read(path)
    except (OSError, ValueError) as error:
        raise UsageError(error) from error
