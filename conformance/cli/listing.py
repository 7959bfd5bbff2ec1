"""The tables of `conformance list`."""

from collections import Counter
from collections.abc import Collection, Sequence

from rich.text import Text

from conformance.cases import PROFILES, BackendInfo, Case, Task
from conformance.cases.fitting import Fit
from conformance.executors.gate import Gate
from conformance.reports.terminal import plain_table, render


def suite_counts(cases: Sequence[Case], fits: Sequence[Fit]) -> str:
    table = plain_table("suite", "op", *PROFILES)
    counts = Counter((c.suite, c.op_name, name) for c in cases for name in PROFILES if c.in_profile(name))
    for suite, name in dict.fromkeys((case.suite, case.op_name) for case in (*cases, *(fit.like for fit in fits))):
        table.add_row(Text(suite), name, *(str(counts[suite, name, each]) for each in PROFILES))
    fitted = "\nFurther cases are fitted to each method's claims; --backend counts those too." if fits else ""
    return render(table).rstrip() + fitted


def claimed_counts(tasks: Sequence[Task], backends: Sequence[BackendInfo], gate: Gate, ops: Collection[str]) -> str:
    """Each method's cases, and why any would not run. A method without cases has a row too."""
    rows = Counter((task.backend.name, task.case.op_name, task.key[2], *_state(task, gate)) for task in tasks)
    served = {row[:3] for row in rows}
    for backend in backends:
        for method in backend.methods:
            if (row := (backend.name, method.op, method.name)) not in served and method.op in (ops or [method.op]):
                rows[*row, "left out", "these suites have no case for it in this profile"] = 0
    table = plain_table("backend", "op", "method", "status", "cases", "reason")
    for column in table.columns:
        column.overflow = "fold"
    for (*names, reason), count in sorted(rows.items()):
        table.add_row(*map(Text, names), "0" if names[-1] == "unreachable" else str(count), Text(reason))
    return render(table).rstrip()


def _state(task: Task, gate: Gate) -> tuple[str, str]:
    if task.method is None:
        return "unsupported", task.unsupported
    if reason := gate.unreachable(task):
        return "unreachable", reason
    unmet = gate.before_start(task)
    return (unmet.status, unmet.reason) if unmet else ("claimed", "")
