"""How figures, ratios and verdicts are written in a table."""

from collections.abc import Iterable, Sequence

from bench.results import Figures, Result, Run

VERDICT = {True: "met", False: "**missed**", None: "not measured"}


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Leaves out the columns that are empty."""
    body = list(rows)
    lines = [columns, ["---"] * len(columns), *body]
    kept = [index for index in range(len(columns)) if any(row[index] for row in body)]
    return "\n".join(f"| {' | '.join(line[index] for index in kept)} |" for line in lines) if body else ""


def cores(run: Run) -> str:
    if not run.settings.get("pinned"):
        return f"cores: {run.machine['cores']}"
    return f"cores for each contender: {min(run.settings['threads'], run.machine['cores'])}"


def us(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def spread(timing: Figures) -> str:
    return f"±{(timing['q3_us'] - timing['q1_us']) / 2 / timing['median_us']:.0%}"


def time(timing: Figures | None) -> str:
    return "" if timing is None else f"{us(timing['median_us'])} {spread(timing)}"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x" if ratio < 10 else f"{ratio:,.1f}x"


def targets(result: Result) -> str:
    return "; ".join(f"{target}: {VERDICT[met]}" for target, met in result.targets.items())
