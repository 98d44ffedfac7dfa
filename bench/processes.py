"""Timers in a process of their own, which may import gpureplay from another checkout.

A new process imports this module first, so it must not import gpureplay.
"""

import contextlib
import importlib
import multiprocessing
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench import ROOT
from bench.machine import reason_for
from bench.results import Figures
from bench.timing import Timer
from bench.workloads import MAX_OVER_RELEASE

NEXT, ROUND, SUMMARY = "next", "round", "summary"


class Entry(NamedTuple):
    """A call to time. It may take `over_release` times as long as in the release that it is compared with."""

    name: str
    timer: Timer
    over_release: float = MAX_OVER_RELEASE


class Ready(NamedTuple):
    """An entry that the process has reached. With an `error` it cannot be timed, and without a name none follows."""

    name: str = ""
    over_release: float = 0
    error: str = ""


Entries = Callable[[], Iterable[Entry]]


class Process:
    """Goes through `entries` on request. Only the latest entry can be timed."""

    def __init__(self, entries: Entries, round_seconds: float, checkout: Path = ROOT) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        arguments = pickle.dumps(entries), round_seconds, checkout, torch.get_num_threads(), theirs
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *error: object) -> None:
        self._connection.close()
        self._process.join()

    def _ask(self, request: str) -> Any:
        self._connection.send(request)
        return self._connection.recv()

    def advance(self) -> Ready:
        return self._ask(NEXT)

    def round(self) -> None:
        self._ask(ROUND)

    def summary(self) -> Figures:
        return self._ask(SUMMARY)


def _serve(entries: bytes, round_seconds: float, checkout: Path, threads: int, connection: Connection) -> None:
    """`entries` comes pickled, since its module imports gpureplay."""
    sys.path[:0] = [str(checkout), str(checkout / "kernels")]
    importlib.import_module("gpureplay")
    del sys.path[:2]  # The benchmarks and the simulator stay this checkout's.
    torch.set_num_threads(threads)
    warmed, timer = _warmed(entries, round_seconds), None
    with contextlib.suppress(EOFError), contextlib.closing(warmed):
        while True:
            request = connection.recv()
            if request == NEXT:
                timer = None  # Its buffer may go before the next is filled.
                ready, timer = next(warmed, (Ready(), None))
                connection.send(ready)
            else:
                connection.send(timer.round() if request == ROUND else timer.summary())


def _warmed(entries: bytes, round_seconds: float) -> Iterator[tuple[Ready, Timer | None]]:
    """An old release may lack what one call needs, or what is needed to make the rest of the entries."""
    try:
        for name, timer, over_release in pickle.loads(entries)():
            try:
                timer.call()
                timer.calibrate(round_seconds)
            except Exception as error:
                yield Ready(name, error=reason_for(error)), None
            else:
                yield Ready(name, over_release), timer
    except Exception as error:
        yield Ready(error=reason_for(error)), None
