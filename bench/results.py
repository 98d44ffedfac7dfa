"""The one record that every command writes. A results file is a JSON list of runs, each with a flat list of results."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bench import ROOT

PASSED, FAILED, ABSENT = "passed", "failed", "absent"
SKIPPED, TIMED_OUT, NOT_RUN = "skipped", "timed out", "not run"
STAGE = "stage"  # This is the workload of the results that say how a stage of the GPU check went.

Figures = dict[str, float]


@dataclass
class Result:
    """What one contender did in one case of a workload. Without a case, it is about the contender's buffer.

    Attributes:
        rows: The size of the case, where it has one.
        figures: Numbers whose names end in their unit, such as `median_us`.
        targets: Whether each target was met, or None where one of its sides is missing.
        notes: The reason for a status, or else where the contender does less or differently.
    """

    workload: str
    case: str
    contender: str
    figures: Figures = field(default_factory=dict)
    rows: int | None = None
    targets: dict[str, bool | None] = field(default_factory=dict)
    status: str = PASSED
    notes: list[str] = field(default_factory=list)


class Comparison(NamedTuple):
    """The results of one case, by contender."""

    workload: str
    case: str
    rows: int | None
    results: dict[str, Result]

    @property
    def timings(self) -> dict[str, Figures]:
        return {name: result.figures for name, result in self.results.items()}


@dataclass
class Run:
    """The results of one command, or of one stage of the GPU check."""

    name: str
    machine: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)

    def comparisons(self, *workloads: str) -> list[Comparison]:
        """Groups results by case. Tiny cases can share a name, so a contender's second result starts a new one."""
        found: list[Comparison] = []
        for result in self.results:
            if result.case and result.workload in workloads:
                key = result.workload, result.case, result.rows
                if not found or found[-1][:3] != key or result.contender in found[-1].results:
                    found.append(Comparison(*key, {}))
                found[-1].results[result.contender] = result
        return found


def default_path(prefix: str, machine: dict[str, Any]) -> Path:
    name = re.sub(r"[^a-z0-9]+", "-", machine["device"].lower()).strip("-")
    return ROOT / "bench" / "results" / f"{prefix}-{name}.json"


def write(path: Path, runs: list[Run]) -> None:
    """Replaces the file whole, so that a run that is cut short leaves a readable one. Empty fields are left out."""
    records = [asdict(run, dict_factory=_without_empty_fields) for run in runs]
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(records, indent=1) + "\n")
    partial.replace(path)


def _without_empty_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if value not in (None, {}, [])}


def read(path: Path) -> list[Run]:
    """Raises ValueError if the file holds something else."""
    try:
        records = json.loads(path.read_text())
        return [Run(**run | {"results": [Result(**result) for result in run.get("results", [])]}) for run in records]
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a list of benchmark runs") from error
