"""One chart of a run's headline calls: a panel a call, a bar a contender."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.contenders import LIBRARIES
from bench.report.cells import cores, us
from bench.results import Comparison, Run
from bench.workloads import DATASET, GRID, GROUPS, OURS, RING

COLUMNS = 3
HEADLINES = {  # Each is a case of a workload, by its position.
    ("control", 0): "Add one NumPy row",
    ("control", 1): "Sample 256 rows",
    ("parallel", 1): "Sample 8,192 rows",
    ("prioritized", 0): "Sample 256 by priority, update",
    ("sequences", 0): "Sample 64 windows of 64",
    ("hindsight", 0): "Sample 256 in hindsight",
    ("atari", 1): "Sample 256 Atari stacks",
    ("pixels", 0): "Sample 256 shifted images (DrQ)",
    ("chunks", 0): "Sample 256 action chunks",
}
SHOWN = (OURS, *LIBRARIES, RING, GRID, DATASET)


def draw(run: Run, path: Path) -> None:
    """A run without any headline call gets a panel for each of its cases."""
    panels = [
        (title, case) for (name, at), title in HEADLINES.items() for case in run.comparisons(name)[at : at + 1]
    ] or [(f"{case.workload}: {case.case}", case) for case in run.comparisons(*GROUPS)]
    rows = math.ceil(len(panels) / COLUMNS)
    figure = Figure(figsize=(3 * COLUMNS, 1.75 * rows + 0.5), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.1)
    for index, (title, case) in enumerate(panels, 1):
        _panel(figure.add_subplot(rows, COLUMNS, index), title, case)
    figure.suptitle(f"Microseconds a call; shorter is faster. {run.machine['device']}, {cores(run)}", fontsize=11)
    figure.savefig(path, dpi=150)


def _panel(axes: Axes, title: str, case: Comparison) -> None:
    medians = {name: timing["median_us"] for name, timing in case.timings.items() if name in SHOWN}
    names = sorted(medians, key=medians.__getitem__)
    bars = axes.barh(names, [medians[name] for name in names], 0.72, color=[_color(name) for name in names])
    axes.bar_label(bars, [us(medians[name]) for name in names], padding=3)
    axes.set_title(title, fontsize=10, fontweight="bold", loc="left", x=-0.36)  # It starts over the names.
    axes.set_ylim(len(LIBRARIES) + 1.5, -0.5)  # Bars are then as thick in every panel.
    axes.margins(x=0.3)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _color(name: str) -> str:
    return "tab:orange" if name == OURS else "tab:blue" if name in LIBRARIES else "0.7"
