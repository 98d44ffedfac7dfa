"""The workloads of `python -m bench run`, with the longest last in case a run is cut short."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec

from bench import actors, boundaries, draws, first_call, fresh, groups, moving, pairs, steps, writes
from bench.results import Result
from bench.workloads import GROUPS, Setup, cases_of

Measure = Callable[[Setup], Iterable[Result]]


def _slices(setup: Setup) -> Iterable[Result]:
    """Nothing is measured where TorchRL is not installed."""
    if find_spec("torchrl") is not None:
        from bench.contenders.torchrl import slice_pairs

        yield from pairs.measure("slices", slice_pairs, setup)


WORKLOADS: dict[str, Measure] = {
    "first-call": first_call.measure,
    **{name: partial(groups.measure, name) for name in GROUPS},
    "steps": steps.measure,
    "writes": partial(pairs.measure, "writes", writes.pairs),
    "moving": partial(pairs.measure, "moving", moving.pairs),
    "boundaries": partial(pairs.measure, "boundaries", boundaries.pairs),
    "draws": partial(pairs.measure, "draws", draws.pairs),
    "slices": _slices,
    "fresh": fresh.measure,
    "actors": actors.measure,
}


def choose(names: Iterable[str], setup: Setup) -> dict[str, Measure]:
    """Returns the named workloads, without those that need a GPU which the setup lacks."""
    return {name: WORKLOADS[name] for name in names if name not in GROUPS or cases_of(GROUPS[name], setup)}
