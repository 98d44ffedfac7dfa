"""The workloads of `python -m bench run`, with the longest last in case a run is cut short."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec

from bench import actors, against, boundaries, draws, first_call, fresh, groups, moving, pairs, steps, writes
from bench.results import ABSENT, Result
from bench.workloads import GROUPS, Setup, cases_of

Measure = Callable[[Setup], Iterable[Result]]


def _slices(setup: Setup) -> Iterable[Result]:
    if find_spec("torchrl") is None:
        return [Result("slices", "", "TorchRL", status=ABSENT, notes=["not installed (no module named torchrl)"])]
    from bench.contenders.torchrl import slice_pairs

    return pairs.measure("slices", slice_pairs, setup)


PAIRS = {"writes": writes.pairs, "moving": moving.pairs, "boundaries": boundaries.pairs, "draws": draws.pairs}
WORKLOADS: dict[str, Measure] = {
    "first-call": first_call.measure,
    **{name: partial(groups.measure, name) for name in GROUPS},
    "steps": steps.measure,
    **{name: partial(pairs.measure, name, source) for name, source in PAIRS.items()},
    "slices": _slices,
    "fresh": fresh.measure,
    "actors": actors.measure,
}
SEVERAL_PROCESSES = ("actors",)  # These get every core.
OWN_CALLS: dict[str, against.Source] = {  # These can be timed against another checkout.
    **{name: partial(against.group_entries, name) for name in GROUPS},
    **{name: partial(against.pair_entries, source) for name, source in PAIRS.items()},
}


def choose(names: Iterable[str], setup: Setup) -> dict[str, Measure]:
    """Returns the named workloads, without those that need a GPU which the setup lacks."""
    return {name: WORKLOADS[name] for name in names if name not in GROUPS or cases_of(GROUPS[name], setup)}
