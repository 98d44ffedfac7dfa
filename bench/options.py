"""The suite's one parser. `pytest bench` takes the options that make a `Setup` from it."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from bench import checkpoint, drq, gpu_check, suite
from bench.contenders import CONTENDERS
from bench.workloads import GROUPS, OURS, Op

AddOption = Callable[..., object]

PEERS = [name for name in CONTENDERS if name != OURS]
PROFILED = [name for name, group in GROUPS.items() if not group.growth and group.cases[0].op is not Op.TRAIN]
TINY_ROUNDS = 3


def add_setup_options(add: AddOption, threads: int = 1) -> None:
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--threads", type=int, default=threads, help=f"torch threads, and on a CPU cores (default: {threads})")
    add("--tiny", action="store_true", help="small buffers and short rounds, to see that everything runs")


def add_backend_option(add: AddOption) -> None:
    add("--backend", help="gpureplay's backend (default: the best for the device)")


def _add_names(add: AddOption, option: str, names: Sequence[str], default: Sequence[str] = ()) -> None:
    add(option, nargs="+", choices=names, default=[*(default or names)], metavar="NAME", help="%(choices)s")


def _rounds(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError("a spread needs at least 2 rounds")
    return int(text)


def _checkout(text: str) -> Path:
    if not all(Path(text, package).is_dir() for package in ("gpureplay", "kernels/gpureplay_kernels")):
        raise argparse.ArgumentTypeError(f"{text} is not a checkout of gpureplay")
    return Path(text).resolve()


def _add_against(add: AddOption) -> None:
    add("--against", type=_checkout, metavar="PATH", help="time only gpureplay, beside the checkout at this path")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bench", description="The benchmarks of gpureplay. Options without a command go to `run`."
    )
    parser.set_defaults(backend=None, rehearse_gpu=False, peers=[], rounds=None, against=None)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> AddOption:
        return commands.add_parser(name, help=summary, description=summary).add_argument

    def benchmark(name: str, summary: str, rounds: int | None, threads: int = torch.get_num_threads()) -> AddOption:
        add = command(name, summary)
        commands.choices[name].set_defaults(usual_rounds=rounds)
        add_setup_options(add, threads)
        if rounds:
            add("--rounds", type=_rounds, help=f"rounds of timing (default: {rounds}, or {TINY_ROUNDS} with --tiny)")
        add("--out", type=Path, help="the results file (default: under bench/results)")
        add("--no-progress", action="store_true", help="show no progress bar")
        return add

    add = benchmark("run", "Times gpureplay beside its peers.", rounds=21, threads=1)
    _add_names(add, "--workloads", [*suite.WORKLOADS])
    add("--peers", nargs="*", choices=PEERS, default=PEERS, metavar="NAME", help="%(choices)s")
    _add_against(add)
    add_backend_option(add)
    add("--rehearse-gpu", action="store_true", help="run the GPU's cases on any device; use with --tiny")
    add("--no-chart", action="store_true", help="draw no chart beside the results file")

    add = benchmark("drq", "Times the DrQ example's step, with and without Image.", rounds=11, threads=1)
    _add_names(add, "--sizes", [*drq.SIZES])

    add = benchmark("checkpoint", "Times save, load and extend_episodes beside a plain write and read.", rounds=None)
    _add_names(add, "--workloads", [*checkpoint.BUFFERS])
    add("--gigabytes", type=float, help="of rows in the buffer (default: 1, or 0.02 with --tiny)")
    add("--folder", type=Path, default=".", help="on the disk to measure; nothing is left in it")

    add = benchmark("kernels", "Times each kernel on a GPU.", rounds=5)
    _add_names(add, "--workloads", [*GROUPS], PROFILED)
    add("--backends", nargs="+", default=["triton"])
    add("--rehearse-gpu", action="store_true", help="run on any device, without kernel times; use with --tiny")

    add = benchmark("host-cost", "Times the host's share of a GPU call, on the simulator.", rounds=101, threads=1)
    _add_against(add)

    add = command("gpu-check", "Runs the tests and benchmarks on a real GPU, with what only a card can show first.")
    stages = [stage.name for wave in gpu_check.WAVES for stage in wave.stages]
    add("--stages", nargs="+", choices=stages, help="run only these, and keep the file's other stages")
    add("--out", type=Path, help="the results file (default: under bench/results)")
    add("--seconds", type=float, help=f"the time for all stages (default: {gpu_check.TOTAL_S}, on a card)")
    add("--rehearse", action="store_true", help="run the stages in turn on the simulator")

    add = command("report", "Prints the tables of a results file.")
    add("file", type=Path)
    add("--chart", type=Path, metavar="FILE", help="also draw its chart")
    return parser


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    has_command = argv and (not argv[0].startswith("-") or argv[0] in ("-h", "--help"))
    args = parser.parse_args(argv if has_command else ["run", *argv])
    if getattr(args, "usual_rounds", None) and not args.rounds:
        args.rounds = TINY_ROUNDS if args.tiny else args.usual_rounds
    return args
