"""A run as Markdown."""

from bench.report import groups, others
from bench.report.cells import cores
from bench.results import FAILED, SKIPPED, STAGE, Run
from bench.workloads import GROUPS


def markdown(run: Run) -> str:
    workloads = dict.fromkeys(result.workload for result in run.results if result.workload != STAGE and result.case)
    parts = [_stage(run), _header(run) if workloads else ""]
    sections = groups.sections(run) if workloads.keys() & GROUPS else {}
    for workload, (title, table) in others.TABLES.items():
        if workload in workloads:
            sections[title] = table(run.comparisons(workload))
    sections |= groups.remarks(run)
    parts += [f"### {title}\n\n{text}" for title, text in sections.items() if text]
    return "\n\n".join(filter(None, parts))


def _header(run: Run) -> str:
    machine, settings = run.machine, run.settings
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items() if version)
    lines = ["**Tiny scale: these figures only show that the suite runs.**\n"] if settings["tiny"] else []
    lines += [f"{machine['device']}; {cores(run)}; torch threads: {settings['threads']}; {machine['date']}."]
    lines += [f"{versions}."]
    if "against" in settings:
        lines += [f"The other checkout is {settings['against']}."]
    if rounds := settings["rounds"]:
        lines += [
            f"Times are medians over {rounds} rounds, ± half the interquartile range, and by default in µs a call."
        ]
    return "\n".join(lines)


def _stage(run: Run) -> str:
    """Returns how a stage of the GPU check went, with the end of its output if it went wrong."""
    results = [result for result in run.results if result.workload == STAGE]
    if not results:
        return ""
    outcome, statuses = results[0], [test.status for test in results[1:]]
    if not outcome.figures:
        return f"{run.name}: {outcome.status} ({outcome.notes[0]})"
    detail = f"{outcome.figures['seconds']} s"
    if (passed := outcome.figures.get("passed_tests")) is not None:
        detail += f"; {passed} passed, {statuses.count(FAILED)} failed, {statuses.count(SKIPPED)} skipped"
    return "\n".join([f"{run.name}: {outcome.status} ({detail})", *(f"    {line}" for line in outcome.notes[-25:])])
