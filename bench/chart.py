"""One chart of a run: a panel a case, a bar a contender."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from bench.contenders import LIBRARIES
from bench.workloads import OURS

COLUMNS = 3


def draw(results: dict[str, Any], path: Path) -> None:
    groups = results["groups"]
    compared = [name for name in groups if not groups[name]["growth"] and name != "batches"]
    panels = [(name, case) for name in compared or groups for case in groups[name]["cases"]]
    columns = 2 if len(panels) in (1, 2, 4) else COLUMNS
    rows = math.ceil(len(panels) / columns)
    most_bars = max(len(case["timings"]) for _, case in panels)
    height = max(2.4, 0.6 + 0.2 * most_bars)
    figure = Figure(figsize=(4.8 * columns, height * rows + 0.5), layout="constrained")
    for index, (group, case) in enumerate(panels, 1):
        names, timings = list(case["timings"]), case["timings"].values()
        medians = [t["median_us"] for t in timings]
        spread = [[t["median_us"] - t["q1_us"] for t in timings], [t["q3_us"] - t["median_us"] for t in timings]]
        axes = figure.add_subplot(rows, columns, index)
        bars = axes.barh(names, medians, xerr=spread, color=[_color(name) for name in names], ecolor="0.3")
        axes.bar_label(bars, [f"{m:,.0f}" if m >= 100 else f"{m:.1f}" for m in medians], padding=3)
        # The layout makes no room for a title's width, so one that is too long must run left, over the labels.
        axes.set_title(f"{group}: {case['name']} ({case['rows']:,} rows)", fontsize=10, loc="right")
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(
        f"Microseconds a call, median and quartiles; lower is better. {results['machine']['device']}", wrap=True
    )
    figure.savefig(path, dpi=100)


def _color(name: str) -> str:
    return "tab:orange" if name.startswith(OURS) else "tab:blue" if name in LIBRARIES else "0.7"
