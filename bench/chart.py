"""One chart of a run: a panel a case, a bar a contender."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from bench.contenders import LIBRARIES
from bench.report.cells import us
from bench.results import Run
from bench.workloads import GROUPS, OURS

COLUMNS = 3


def draw(run: Run, path: Path) -> None:
    compared = [name for name, group in GROUPS.items() if not group.growth and name != "batches"]
    panels = run.comparisons(*compared) or run.comparisons(*GROUPS)
    columns = 2 if len(panels) in (1, 2, 4) else COLUMNS
    rows = math.ceil(len(panels) / columns)
    most_bars = max(len(case.results) for case in panels)
    height = max(2.4, 0.6 + 0.2 * most_bars)
    figure = Figure(figsize=(4.8 * columns, height * rows + 0.5), layout="constrained")
    for index, case in enumerate(panels, 1):
        names, timings = list(case.results), case.timings.values()
        medians = [t["median_us"] for t in timings]
        spread = [[t["median_us"] - t["q1_us"] for t in timings], [t["q3_us"] - t["median_us"] for t in timings]]
        axes = figure.add_subplot(rows, columns, index)
        bars = axes.barh(names, medians, xerr=spread, color=[_color(name) for name in names], ecolor="0.3")
        axes.bar_label(bars, [us(median) for median in medians], padding=3)
        # The layout makes no room for a title's width, so one that is too long must run left, over the labels.
        axes.set_title(f"{case.workload}: {case.case} ({case.rows:,} rows)", fontsize=10, loc="right")
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Microseconds a call, median and quartiles; lower is better. {run.machine['device']}", wrap=True)
    figure.savefig(path, dpi=100)


def _color(name: str) -> str:
    return "tab:orange" if name.startswith(OURS) else "tab:blue" if name in LIBRARIES else "0.7"
