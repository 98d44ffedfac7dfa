"""The tables of the workloads that are groups of cases, where gpureplay meets its peers."""

from collections.abc import Iterable

from bench.contenders import CONTENDERS
from bench.report.cells import VERDICT, table, targets, time, times, us
from bench.results import FAILED, PASSED, Comparison, Figures, Run
from bench.verdicts import fastest_library, label, speedup
from bench.workloads import (
    COPY,
    CUPY,
    FLOOR,
    GRAPH,
    GROUPS,
    LIBRARY,
    MAX_FRAMES_A_ROW,
    MAX_GPU_GROWTH,
    OURS,
    RING,
    RING_GRAPH,
)

TITLES = {"sac": "SAC with an env on the CPU"}


def sections(run: Run) -> dict[str, str]:
    growing = [name for name, group in GROUPS.items() if group.growth]
    apart = [name for name, group in GROUPS.items() if group.peers]
    usual = run.comparisons(*GROUPS.keys() - {*growing, *apart})
    return {
        "Speed": _speed(usual),
        "Every contender": _everyone(usual),
        **{TITLES.get(name, name.capitalize()): _against_own_peers(run.comparisons(name)) for name in apart},
        "Share of a training step": _training(run.comparisons("sac")),
        "Growth with capacity": _growth([run.comparisons(name) for name in growing], run.settings["gpu_plan"]),
        "Bytes a transition": _storage(run, GROUPS.keys() - growing),
    }


def remarks(run: Run) -> dict[str, str]:
    absences, notes = [], []
    for result in (result for result in run.results if not result.case):
        if result.status == PASSED:
            notes += [(f"{result.contender} {note}", result.workload) for note in result.notes]
        else:
            failed = " **failed**" if result.status == FAILED else ""
            absences.append((f"{result.contender}{failed}: {result.notes[0]}", result.workload))
    return {"Absent or failed": _listed(absences), "Where a contender does less, or differently": _listed(notes)}


def _listed(remarks: Iterable[tuple[str, str]]) -> str:
    """Returns each remark once, with the workloads that it applies to."""
    where: dict[str, list[str]] = {}
    for remark, workload in remarks:
        where.setdefault(remark, []).append(workload)
    return "\n".join(
        f"- {remark} ({', '.join(dict.fromkeys(workloads))})." for remark, workloads in sorted(where.items())
    )


def _in_order(names: Iterable[str]) -> list[str]:
    """Returns labels by contender, each followed by its variants. Those of contenders that have gone come last."""
    found = sorted(set(names), key=lambda name: (len(name), name))
    return list(dict.fromkeys(name for first in (*CONTENDERS, "") for name in found if name.startswith(first)))


def _ours(case: Comparison) -> list[str]:
    return _in_order(name for name in case.results if name.startswith(OURS))


def _title(case: Comparison, name: str = OURS) -> str:
    return ", ".join([f"{case.workload}: {case.case}", *name.replace(CUPY, "CuPy").removeprefix(OURS).split()])


def _speed(cases: list[Comparison]) -> str:
    rows = []
    for case in cases:
        timings = case.timings
        for name in _ours(case):
            library = fastest_library(timings)
            rows.append(
                [
                    _title(case, name),
                    time(timings[name]),
                    f"{times(speedup(timings, name, LIBRARY))} {library}" if library else "",
                    times(speedup(timings, name, RING_GRAPH if name.endswith(GRAPH) else RING)),
                    *(_share(speedup(timings, name, floor)) for floor in (COPY, FLOOR)),
                    targets(case.results[name]),
                ]
            )
    columns = f"Over the {LIBRARY}", f"Over {RING}", "Of copy bandwidth", f"Of the {FLOOR}'s speed"
    return table(["Case", OURS, *columns, "Target"], rows)


def _share(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.0%}"


def _against_own_peers(cases: list[Comparison]) -> str:
    """Returns our speed over each peer's, a replay over a replay where the peer has one, and then everyone's time."""
    names = _in_order(name for case in cases for name in case.results)
    peers = [name for name in names if not name.startswith(OURS) and not name.endswith(GRAPH)]
    rows = []
    for case in cases:
        timings = case.timings
        for name in _ours(case):
            replays = {peer: f"{peer} {GRAPH}" for peer in peers if f"{peer} {GRAPH}" in timings}
            against = [replays.get(peer, peer) for peer in peers] if name.endswith(GRAPH) else peers
            ratios = (times(speedup(timings, name, peer)) for peer in against)
            rows.append([_title(case, name), time(timings[name]), *ratios, targets(case.results[name])])
    speed = table(["Case", OURS, *(f"Over {peer}" for peer in peers), "Target"], rows)
    return f"{speed}\n\n{_everyone(cases)}".strip()


def _everyone(cases: list[Comparison]) -> str:
    names = _in_order(name for case in cases for name in case.results)
    rows = ([_title(case), *(time(case.timings.get(name)) for name in names)] for case in cases)
    return table(["Case", *names], rows)


def _training(cases: list[Comparison]) -> str:
    rows = []
    for case in cases:
        for name in _in_order(case.results):
            timing, ratio = case.timings[name], speedup(case.timings, label(OURS, GRAPH), name)
            share = f"{timing['buffer_us'] / timing['median_us']:.1%}"
            rows.append([name, time(timing), us(timing["buffer_us"]), share, times(ratio)])
    return table(["Buffer", "Whole step", "The host's time in the buffer", "Share", "Over our graph's time"], rows)


def _growth(groups: list[list[Comparison]], gpu_plan: bool) -> str:
    rows, sizes = [], []
    for cases in filter(None, groups):
        sizes = [f"{case.rows:,} rows" for case in cases]
        for name in _in_order(name for case in cases for name in case.results):
            timings = [case.timings.get(name) for case in cases]
            ratio = timings[-1]["median_us"] / timings[0]["median_us"] if all(timings) else None
            growth = times(ratio)
            if gpu_plan and name.startswith(OURS):
                growth += f" (within {MAX_GPU_GROWTH}x: {VERDICT[ratio and ratio <= MAX_GPU_GROWTH]})"
            rows.append([_title(cases[0]).removeprefix("growth-"), name, *map(time, timings), growth])
    return table(["Case", "Buffer", *sizes, "Growth"], rows)


def _storage(run: Run, workloads: set[str]) -> str:
    def cell(name: str, storage: Figures | None) -> str:
        if storage is None:
            return ""
        text = f"{storage['bytes_a_row']:,.0f}"
        if frames := storage.get("frames_a_row"):
            target = f"; at most {MAX_FRAMES_A_ROW}: {VERDICT[frames <= MAX_FRAMES_A_ROW]}"
            text += f" ({frames:.3f} frames{target if name == OURS else ''})"
        return text

    stored: dict[str, dict[str, Figures]] = {}
    for result in run.results:
        if result.workload in workloads and "bytes_a_row" in result.figures:
            stored.setdefault(result.workload, {})[result.contender] = result.figures
    names = _in_order(name for buffers in stored.values() for name in buffers)
    rows: dict[tuple[str, ...], str] = {}
    for workload, buffers in stored.items():  # Groups with the same buffers share a row.
        rows.setdefault(tuple(cell(name, buffers.get(name)) for name in names), workload)
    return table(["Workload", *names], ([workload, *cells] for cells, workload in rows.items()))
