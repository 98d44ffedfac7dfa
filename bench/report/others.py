"""The tables of the workloads that have one each."""

from collections.abc import Callable

from bench.report.cells import spread, table, targets, time, times, us
from bench.results import Comparison, Figures
from bench.verdicts import speedup
from bench.workloads import OURS


def _steps(steps: list[Comparison]) -> str:
    rows = []
    for step in steps:
        timings = step.timings
        peer = next((name for name in timings if name != OURS), "")
        parts = [us(timing["buffer_us"]) for timing in timings.values() if "buffer_us" in timing]
        cells = time(timings[OURS]), peer, time(timings.get(peer)), times(speedup(timings, OURS, peer))
        rows.append([step.case, *cells, " against ".join(parts)])
    return table(["Step", OURS, "Beside", "Its step", "Times as fast", "The buffers' part"], rows)


def _pairs(pairs: list[Comparison]) -> str:
    """A call's target is against the first of its baselines."""
    rows = []
    for pair in pairs:
        ours, *baselines = pair.results.values()
        for baseline in baselines:
            ratio = speedup(pair.timings, baseline.contender, OURS)
            cells = time(ours.figures), baseline.contender, time(baseline.figures), times(ratio)
            rows.append([pair.case, *cells, targets(ours) if baseline is baselines[0] else ""])
    return table(["Call", OURS, "Beside", "Its time", "Ours over its", "Target"], rows)


def _actors(loads: list[Comparison]) -> str:
    rows = []
    for load in loads:
        feed, pipes = load.results.values()
        ratio, rate = speedup(load.timings, *load.results), 1e6 * load.rows / feed.figures["median_us"]
        cells = time(feed.figures), time(pipes.figures), times(ratio), f"{rate:,.0f}"
        rows.append([load.case, str(load.rows), *cells, targets(feed)])
    return table(["Row", "Rows a call", "Feed", "Pipes", "Over pipes", "Rows a second", "Target"], rows)


def _first_call(states: list[Comparison]) -> str:
    rows = ([state.case, f"{state.timings[OURS]['seconds']:.2f}", targets(state.results[OURS])] for state in states)
    return table(["Compile cache", "Seconds from `import gpureplay` to the first batch", "Target"], rows)


def _drq(cases: list[Comparison]) -> str:
    """The cases are each a whole step and then its batch alone, with `Image` first."""

    def milliseconds(timing: Figures) -> str:
        return f"{timing['median_us'] / 1e3:,.3f} {spread(timing)}"

    rows = []
    for step, batch in zip(cases[::2], cases[1::2], strict=True):
        (size, mode, _), ours = step.case.split(", "), next(iter(step.results))
        for name, timing in step.timings.items():
            cells = milliseconds(timing), times(speedup(step.timings, ours, name)), milliseconds(batch.timings[name])
            rows.append([size, mode, "`Image`" if name == ours else name, *cells])
    return table(["Size", "Step", "Shifted by", "Whole step, ms", "Over `Image`'s", "Its batch alone, ms"], rows)


def _checkpoint(buffers: list[Comparison]) -> str:
    def cell(cost: Figures) -> str:
        memory = f" ({max(cost['extra_bytes'], 0) / 1e6:.0f} MB)" if "extra_bytes" in cost else ""
        return f"{cost['seconds']:.1f} s{memory}"

    rows = []
    for buffer in buffers:
        size = f"{buffer.timings['save']['file_bytes'] / 1e9:.1f} GB"
        rows.append([buffer.case, f"{buffer.rows:,}", size, *map(cell, buffer.timings.values())])
    return table(["Buffer", "Rows", "File", *buffers[0].results], rows)


def _kernels(cases: list[Comparison]) -> str:
    rows = []
    for case in cases:
        for backend, figures in case.timings.items():
            (_, replay), (_, in_turn), *kernels = figures.items()
            listed = ", ".join(f"{name.removesuffix('_us')} {value:.1f}" for name, value in kernels)
            rows.append([case.case, backend, f"{replay:.1f}", f"{in_turn:.1f}", listed])
    return table(["Case", "Backend", "Replay µs", "Without early starts", "Kernels, µs"], rows)


def _host_cost(calls: list[Comparison]) -> str:
    rows = []
    for call in calls:
        ours, cold, tritons = call.results.values()
        ratio = speedup(call.timings, OURS, tritons.contender)
        cells = *(time(result.figures) for result in (ours, cold, tritons)), times(ratio)
        launches = f"{len(ours.notes)}: {', '.join(ours.notes)}"
        rows.append([call.case, *cells, launches, times(ours.figures.get("times_out")), targets(ours)])
    columns = ["Call", "Host µs, in a loop", "Cold", "With Triton's cached launcher", "Over the loop's", "Launches"]
    return table([*columns, "Over `out=`", "Target"], rows)


TABLES: dict[str, tuple[str, Callable[[list[Comparison]], str]]] = {
    "steps": ("Whole steps", _steps),
    **{name: (name.capitalize(), _pairs) for name in ("writes", "moving", "boundaries", "draws", "slices", "fresh")},
    "against": ("Against another checkout", _pairs),
    "actors": ("Actors", _actors),
    "first-call": ("First call", _first_call),
    "drq": ("The DrQ example's step", _drq),
    "checkpoint": ("Checkpoints, with the extra memory in brackets", _checkpoint),
    "kernels": ("Kernels", _kernels),
    "host-cost": ("Host cost of the Triton backend", _host_cost),
}
