"""gpureplay's own calls beside the same calls in another checkout, such as that of a release.

Both run this checkout's benchmarks, each in a new process, and take turns round by round.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from bench.calls import make_call
from bench.contenders import build, variants
from bench.pairs import Pair, judged
from bench.processes import Entry, Process
from bench.results import ABSENT, FAILED, Result
from bench.timing import Timer, turns
from bench.verdicts import label
from bench.workloads import GROUPS, OURS, Setup, cases_of

AGAINST, OTHER = "against", "the other checkout"
Source = Callable[[Setup], Iterable[Entry]]


def group_entries(group: str, setup: Setup) -> Iterator[Entry]:
    latest_buffer = functools.lru_cache(maxsize=1)(build)
    for case in cases_of(GROUPS[group], setup):
        contender = latest_buffer(OURS, case.workload, setup)
        name = f"{case.name}, {case.workload.rows:,} rows" if GROUPS[group].growth else case.name
        for variant in variants(OURS, case, setup):
            timer = Timer(make_call(contender, case, variant), contender.wait)
            yield Entry(label(name, variant), timer, case.over_release)


def pair_entries(pairs: Callable[[Setup], Iterable[Pair]], setup: Setup) -> Iterator[Entry]:
    return (Entry(pair.name, Timer(pair.call, setup.wait), pair.over_release) for pair in pairs(setup))


def measure(
    workload: str, source: Source, checkout: Path, setup: Setup, round_seconds: float = 0.02
) -> Iterator[Result]:
    """What the other checkout cannot do is named, and left out."""
    entries, seconds = functools.partial(source, setup), setup.round_seconds(round_seconds)
    with Process(entries, seconds) as ours, Process(entries, seconds, checkout) as other:
        while True:
            own, its = ours.advance(), other.advance()
            if own.error or its.error:
                who, ready, status = (OURS, own, FAILED) if own.error else (OTHER, its, ABSENT)
                yield Result(workload, "", who, status=status, notes=[ready.error])
            if not (own.name and its.name):
                return
            if not (own.error or its.error):
                for process in turns([ours, other], setup.rounds, shuffled=True):
                    process.round()
                timings = {OURS: ours.summary(), OTHER: other.summary()}
                yield from judged(AGAINST, f"{workload}: {own.name}", timings, own.over_release)
