"""What a cell says of its cases."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from conformance.files.results import BACKEND_FAULTS, CaseResult
from conformance.reports.markup import counted, one_line
from conformance.reports.matrix.arithmetic import Arithmetic
from conformance.reports.matrix.declarations import Declared, declared_for
from conformance.reports.matrix.errors import Errors, errors_by_type
from conformance.reports.matrix.notes import lacking
from conformance.reports.matrix.refusals import reason
from conformance.reports.matrix.speeds import Speed

State: TypeAlias = Literal["passed", "partial", "failed", "known_failure", "gated", "not_run", "unsupported"]
LABELS: dict[State, str] = {
    "passed": "passed",
    "partial": "partly supported",
    "failed": "failed",
    "known_failure": "known failure",
    "gated": "gated",
    "not_run": "not run",
    "unsupported": "not claimed",
}
_LISTED = ("known_failure", "unexpected_pass")
_UNFINISHED = ("error", "not_run")
EXECUTED = ("passed", *BACKEND_FAULTS, *_LISTED)
_MOST_PARTS = 4


@dataclass(frozen=True)
class Cell:
    """`note` says which part is missing, what went wrong, or why nothing ran.

    Attributes:
        worst: The greatest error among its passed cases, as a share of that case's own limit.
        arithmetic: The cases that ran, by their method and what it declares for them.
    """

    state: State
    note: str = ""
    cases: Sequence[CaseResult] = ()
    counts: Counter[str] = field(default_factory=Counter)
    worst: float | None = None
    speeds: Sequence[Speed] = ()
    arithmetic: Mapping[tuple[Arithmetic, str], Sequence[CaseResult]] = field(default_factory=dict)

    @property
    def classes(self) -> list[str]:
        """The precision classes that its cases were judged in."""
        return sorted({arithmetic.precision for arithmetic, _ in self.arithmetic})

    @property
    def errors(self) -> dict[str, Errors]:
        return errors_by_type(self.cases)

    @property
    def failed(self) -> int:
        return sum(self.counts[status] for status in BACKEND_FAULTS)

    @property
    def text(self) -> str:
        """Its state, with the number of cases behind a failure."""
        if self.state == "failed":
            return f"{self.failed:,} failed"
        if self.state == "known_failure":
            return f"{sum(self.counts[status] for status in _LISTED):,} known"
        return LABELS[self.state]


def make_cell(
    cases: Sequence[CaseResult],
    speeds: Sequence[Speed] = (),
    *,
    complete: bool = True,
    declared: Declared | None = None,
) -> Cell:
    """`complete` is false if cases may be missing, so that the cell cannot be called passed."""
    declared = declared or {}
    counts: Counter[str] = Counter(case.status for case in cases)
    state, note = _state(cases, complete, declared)
    return Cell(state, note, cases, counts, worst_share(cases), speeds, _by_arithmetic(cases, declared))


def worst_share(cases: Sequence[CaseResult]) -> float | None:
    """Among those that passed."""
    return max((case.share for case in cases if case.status == "passed" and case.share is not None), default=None)


def _by_arithmetic(cases: Sequence[CaseResult], declared: Declared) -> dict[tuple[Arithmetic, str], list[CaseResult]]:
    groups = defaultdict(list)
    for case in cases:
        if case.status in EXECUTED and case.method:
            for arithmetic in {each.arithmetic for each in declared_for(case, declared) if each.arithmetic}:
                groups[arithmetic, case.method].append(case)
    return {key: groups[key] for key in sorted(groups)}


def _state(cases: Sequence[CaseResult], complete: bool, declared: Declared) -> tuple[State, str]:
    def having(*statuses: str) -> list[CaseResult]:
        return [case for case in cases if case.status in statuses]

    if faults := having(*BACKEND_FAULTS):
        return "failed", _commonest(faults, declared)
    if listed := having(*_LISTED):
        return "known_failure", _commonest(listed, declared)
    if unfinished := having(*_UNFINISHED):
        return "not_run", f"{counted(len(unfinished), 'case')}: {_commonest(unfinished, declared)}"
    if having("passed"):
        parts = lacking(cases, declared) + ([] if complete else ["the run is incomplete"])
        more = [f"{len(parts) - _MOST_PARTS} more"] if len(parts) > _MOST_PARTS + 1 else parts[_MOST_PARTS:]
        return ("partial", "; ".join(parts[:_MOST_PARTS] + more)) if parts else ("passed", "")
    if gated := having("gated"):
        return "gated", _commonest(gated, declared)
    if unavailable := having("unavailable"):
        return "not_run", _commonest(unavailable, declared)
    return ("unsupported", _commonest(cases, declared)) if cases else ("not_run", "there are no results")


def _commonest(cases: Sequence[CaseResult], declared: Declared) -> str:
    reasons = Counter(
        case.known_reason or next(iter(case.diagnosis), "") or case.cause or reason(case, declared_for(case, declared))
        for case in cases
    )
    first = one_line(str(reasons.most_common(1)[0][0]).strip().partition("\n")[0])
    return first + (f" (and {counted(len(reasons) - 1, 'other reason')})" if len(reasons) > 1 else "")
