"""Results as Markdown. `python -m bench.report FILE` prints a saved run."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from bench.actors import FEED, PIPES
from bench.contenders import CONTENDERS
from bench.verdicts import fastest_library, speedup
from bench.workloads import (
    COPY,
    CUPY,
    GRAPH,
    LIBRARY,
    MAX_FRAMES_A_ROW,
    MAX_GPU_GROWTH,
    MAX_WARM_START_S,
    OURS,
    RING,
    RING_GRAPH,
)

Record = dict[str, Any]
VERDICT = {True: "met", False: "**missed**", None: "not measured"}


def markdown(results: Record) -> str:
    groups = results["groups"]
    compared = {name: group for name, group in groups.items() if not group["growth"]}
    apart = {name: group for name, group in compared.items() if group.get("own_peers")}
    cases = _titled({name: group for name, group in compared.items() if name not in apart})
    sections = {
        "Whole steps": _steps(results.get("steps", [])),
        "Speed": _speed([(title, case) for title, case in cases if not _trains(case)]),
        "Every contender": _everyone(cases),
        **{name.capitalize(): _against_own_peers(_titled({name: group})) for name, group in apart.items()},
        "Share of a training step": _training([case for _, case in cases if _trains(case)]),
        "Growth with capacity": _growth(groups, results["settings"]["gpu_plan"]),
        "Bytes a transition": _storage(compared),
        **{name.capitalize(): _pairs(pairs) for name, pairs in results.get("pairs", {}).items()},
        "Actors": _actors(results.get("actors", [])),
        "First call": _first_call(results.get("first_call")),
        "Absent or failed": _remarks(_absences(groups)),
        "Where a contender does less, or differently": _remarks(_notes(groups)),
    }
    return "\n\n".join([_header(results), *(f"### {k}\n\n{text}" for k, text in sections.items() if text)])


def _titled(groups: Record) -> list[tuple[str, Record]]:
    return [(f"{name}: {case['name']}", case) for name, group in groups.items() for case in group["cases"]]


def _header(results: Record) -> str:
    machine, settings = results["machine"], results["settings"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items() if version)
    warning = "**Tiny scale: these figures only show that the suite runs.**\n\n" if settings["tiny"] else ""
    return (
        f"{warning}{machine['device']}; cores: {machine['cores']}; torch threads: {settings['threads']}; "
        f"{machine['date']}.\n{versions}.\n"
        f"Times are median microseconds a call over {settings['rounds']} rounds, "
        "± half the interquartile range."
    )


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = list(rows)
    lines = [columns, ["---"] * len(columns), *body]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if body else ""


def _us(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _time(timing: Record | None) -> str:
    if timing is None:
        return ""
    return f"{_us(timing['median_us'])} ±{(timing['q3_us'] - timing['q1_us']) / 2 / timing['median_us']:.0%}"


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x" if ratio < 10 else f"{ratio:,.1f}x"


def _trains(case: Record) -> bool:
    return any("buffer_us" in timing for timing in case["timings"].values())


def _in_order(names: Iterable[str]) -> list[str]:
    """Labels by contender, each followed by its variants."""
    found = sorted(set(names), key=lambda name: (len(name), name))
    return list(dict.fromkeys(name for contender in CONTENDERS for name in found if name.startswith(contender)))


def _speed(cases: list[tuple[str, Record]]) -> str:
    rows = []
    for title, case in cases:
        timings = case["timings"]
        for name in _in_order(name for name in timings if name.startswith(OURS)):
            library, share = fastest_library(timings), speedup(timings, name, COPY)
            rows.append(
                [
                    _row_title(title, name),
                    _time(timings[name]),
                    f"{_times(speedup(timings, name, LIBRARY))} {library}" if library else "",
                    _times(speedup(timings, name, RING_GRAPH if name.endswith(GRAPH) else RING)),
                    "" if share is None else f"{share:.0%}",
                    _targets(case, name),
                ]
            )
    return _table(["Case", OURS, f"Over the {LIBRARY}", f"Over {RING}", "Of copy bandwidth", "Target"], rows)


def _row_title(title: str, name: str) -> str:
    return ", ".join([title, *name.replace(CUPY, "CuPy").removeprefix(OURS).split()])


def _targets(case: Record, name: str) -> str:
    return "; ".join(f"{v['target']}: {VERDICT[v['met']]}" for v in case["verdicts"] if v["of"] == name)


def _against_own_peers(cases: list[tuple[str, Record]]) -> str:
    """Our speed over each peer's, a replay over a replay where the peer has one, and then everyone's time."""
    names = _in_order(name for _, case in cases for name in case["timings"])
    peers = [name for name in names if not name.startswith(OURS) and not name.endswith(GRAPH)]
    rows = []
    for title, case in cases:
        timings = case["timings"]
        for name in _in_order(name for name in timings if name.startswith(OURS)):
            replays = {peer: f"{peer} {GRAPH}" for peer in peers if f"{peer} {GRAPH}" in timings}
            against = [replays.get(peer, peer) for peer in peers] if name.endswith(GRAPH) else peers
            ratios = (_times(speedup(timings, name, peer)) for peer in against)
            rows.append([_row_title(title, name), _time(timings[name]), *ratios, _targets(case, name)])
    speed = _table(["Case", OURS, *(f"Over {peer}" for peer in peers), "Target"], rows)
    return f"{speed}\n\n{_everyone(cases)}".strip()


def _everyone(cases: list[tuple[str, Record]]) -> str:
    names = _in_order(name for _, case in cases for name in case["timings"])
    rows = ([title, *(_time(case["timings"].get(name)) for name in names)] for title, case in cases)
    return _table(["Case", *names], rows)


def _training(cases: list[Record]) -> str:
    rows = (
        [name, _time(timing), _us(timing["buffer_us"]), f"{timing['buffer_us'] / timing['median_us']:.1%}"]
        for case in cases
        for name, timing in sorted(case["timings"].items(), key=lambda item: item[1]["buffer_us"])
    )
    return _table(["Buffer", "Whole step", "Add and sample within it", "Share"], rows)


def _growth(groups: Record, gpu_plan: bool) -> str:
    rows, sizes = [], []
    for title, group in groups.items():
        if not group["growth"]:
            continue
        cases = group["cases"]
        sizes = [f"{case['rows']:,} rows" for case in cases]
        for name in _in_order(name for case in cases for name in case["timings"]):
            timings = [case["timings"].get(name) for case in cases]
            ratio = timings[-1]["median_us"] / timings[0]["median_us"] if all(timings) else None
            growth = _times(ratio)
            if gpu_plan and name.startswith(OURS):
                growth += f" (within {MAX_GPU_GROWTH}x: {VERDICT[ratio and ratio <= MAX_GPU_GROWTH]})"
            case_title = f"{title.removeprefix('growth-')}: {cases[0]['name']}"
            rows.append([case_title, name, *map(_time, timings), growth])
    return _table(["Case", "Buffer", *sizes, "Growth"], rows)


def _storage(groups: Record) -> str:
    def cell(name: str, storage: Record | None) -> str:
        if storage is None:
            return ""
        text = f"{storage['bytes_a_row']:,.0f}"
        if frames := storage.get("frames_a_row"):
            target = f"; at most {MAX_FRAMES_A_ROW}: {VERDICT[frames <= MAX_FRAMES_A_ROW]}"
            text += f" ({frames:.3f} frames{target if name == OURS else ''})"
        return text

    names = _in_order(name for group in groups.values() for name in group["storage"])
    rows: dict[tuple[str, ...], str] = {}
    for title, group in groups.items():  # groups that share a workload share a row
        rows.setdefault(tuple(cell(name, group["storage"].get(name)) for name in names), title)
    return _table(["Workload", *names], ([title, *cells] for cells, title in rows.items()))


def _steps(steps: list[Record]) -> str:
    rows = []
    for step in steps:
        timings = step["timings"]
        peer = next((name for name in timings if name != OURS), "")
        parts = [_us(timing["buffer_us"]) for timing in timings.values() if "buffer_us" in timing]
        times = _time(timings[OURS]), peer, _time(timings.get(peer)), _times(speedup(timings, OURS, peer))
        rows.append([f"{step['name']}, {step['mode']}", *times, " against ".join(parts)])
    return _table(["Step", OURS, "Beside", "Its step", "Times as fast", "The buffers' part"], rows)


def _pairs(pairs: list[Record]) -> str:
    rows = []
    for pair in pairs:
        ratio, target = pair["call"]["median_us"] / pair["baseline"]["median_us"], pair["target"]
        verdict = f"within {target:g}x: {VERDICT[ratio <= target]}" if target else ""
        times = _time(pair["call"]), pair["baseline_name"], _time(pair["baseline"])
        rows.append([pair["name"], *times, _times(ratio), verdict])
    return _table(["Call", OURS, "Beside", "Its time", "Ours over its", "Target"], rows)


def _actors(loads: list[Record]) -> str:
    rows = []
    for load in loads:
        timings, target = load["timings"], load["target"]
        ratio, rate = speedup(timings, FEED, PIPES), 1e6 * load["rows"] / timings[FEED]["median_us"]
        verdict = f"{target:g}x: {VERDICT[ratio >= target]}" if target else ""
        times = _time(timings[FEED]), _time(timings[PIPES])
        rows.append([load["name"], str(load["rows"]), *times, _times(ratio), f"{rate:,.0f}", verdict])
    return _table(["Row", "Rows a call", FEED, "Pipes", "Over pipes", "Rows a second", "Target"], rows)


def _first_call(seconds: Record | None) -> str:
    if seconds is None:
        return ""
    verdict = f"at most {MAX_WARM_START_S} s: {VERDICT[seconds['warm_s'] <= MAX_WARM_START_S]}"
    rows = [["Cold", f"{seconds['cold_s']:.2f}", ""], ["Warm", f"{seconds['warm_s']:.2f}", verdict]]
    return _table(["Compile cache", "Seconds from `import gpureplay` to the first batch", "Target"], rows)


def _absences(groups: Record) -> Iterator[tuple[str, str]]:
    for title, group in groups.items():
        yield from ((f"{name}: {why}", title) for name, why in group["absent"].items())
        yield from ((f"{name} **failed**: {why}", title) for name, why in group["failed"].items())


def _notes(groups: Record) -> Iterator[tuple[str, str]]:
    for title, group in groups.items():
        yield from ((f"{name} {note}", title) for name, notes in group["notes"].items() for note in notes)


def _remarks(remarks: Iterable[tuple[str, str]]) -> str:
    """Each remark once, with the workloads that it applies to."""
    where: dict[str, list[str]] = {}
    for remark, title in remarks:
        where.setdefault(remark, []).append(title)
    return "\n".join(f"- {remark} ({', '.join(titles)})." for remark, titles in sorted(where.items()))


if __name__ == "__main__":
    saved = json.loads(Path(sys.argv[1]).read_text())
    stages = saved["stages"].values() if "stages" in saved else [{"results": saved}]  # gpu_check's, or a run's
    print("\n\n".join(markdown(stage["results"]) for stage in stages if "results" in stage))
