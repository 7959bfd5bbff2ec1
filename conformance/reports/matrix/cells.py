"""What a cell says of its cases."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from conformance.files.results import BACKEND_FAULTS, SKIPPED, CaseResult
from conformance.reports.markup import counted, one_line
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
_MOST_PARTS, _MOST_VALUES = 4, 4


@dataclass(frozen=True)
class Cell:
    """`note` says which part is missing, what went wrong, or why nothing ran.

    Attributes:
        worst: The greatest error among its passed cases, as a share of the limit.
    """

    state: State
    note: str = ""
    cases: Sequence[CaseResult] = ()
    counts: Counter[str] = field(default_factory=Counter)
    worst: float | None = None
    speeds: Sequence[Speed] = ()

    @property
    def text(self) -> str:
        """Its state, with the number of cases behind a failure."""
        if self.state == "failed":
            return f"{sum(self.counts[status] for status in BACKEND_FAULTS):,} failed"
        if self.state == "known_failure":
            return f"{sum(self.counts[status] for status in _LISTED):,} known"
        return LABELS[self.state]


def make_cell(cases: Sequence[CaseResult], speeds: Sequence[Speed] = (), *, complete: bool = True) -> Cell:
    """`complete` is false if cases may be missing, so that the cell cannot be called passed."""
    worst = max((case.share for case in cases if case.status == "passed" and case.share is not None), default=None)
    return Cell(*_state(cases, complete), cases, Counter(case.status for case in cases), worst, speeds)


def _state(cases: Sequence[CaseResult], complete: bool) -> tuple[State, str]:
    def having(*statuses: str) -> list[CaseResult]:
        return [case for case in cases if case.status in statuses]

    if faults := having(*BACKEND_FAULTS):
        return "failed", _commonest(faults)
    if listed := having(*_LISTED):
        return "known_failure", _commonest(listed)
    if unfinished := having(*_UNFINISHED):
        return "not_run", f"{counted(len(unfinished), 'case')}: {_commonest(unfinished)}"
    if passed := having("passed"):
        parts = list(dict.fromkeys(one_line(each) for case in passed for each in case.conventions))
        parts += list(_missing_parts(passed, having(*SKIPPED))) + ([] if complete else ["the run is incomplete"])
        more = [f"{len(parts) - _MOST_PARTS} more"] if len(parts) > _MOST_PARTS + 1 else parts[_MOST_PARTS:]
        return ("partial", "; ".join(parts[:_MOST_PARTS] + more)) if parts else ("passed", "")
    if gated := having("gated"):
        return "gated", _commonest(gated)
    if unavailable := having("unavailable"):
        return "not_run", _commonest(unavailable)
    return ("unsupported", _commonest(cases)) if cases else ("not_run", "there are no results")


def _commonest(cases: Sequence[CaseResult]) -> str:
    reasons = Counter(
        case.known_reason or next(iter(case.diagnosis), "") or case.cause or case.message for case in cases
    )
    first = one_line(str(reasons.most_common(1)[0][0]).strip().partition("\n")[0])
    return first + (f" (and {counted(len(reasons) - 1, 'other reason')})" if len(reasons) > 1 else "")


def _missing_parts(passed: Sequence[CaseResult], skipped: Sequence[CaseResult]) -> Iterator[str]:
    """What was skipped: as values that no passed case has, or failing that as the reasons given."""
    passed_ids = {case.id for case in passed}
    ran = {case.method for case in passed}
    # A download or a library reference that was missing takes nothing from a method that passed its other cases.
    missing = [
        case
        for case in skipped
        if case.id not in passed_ids and not (case.status == "unavailable" and case.method in ran)
    ]
    if not missing:
        return
    seen = {(name, _plain(value)) for case in passed for name, value in case.params.items()}
    seen_names = {name for name, _ in seen}
    absent: dict[str, dict[str, None]] = defaultdict(dict)
    reasons: Counter[str] = Counter()
    for case in missing:
        named = [(name, value) for name, value in case.params.items() if name in case.message.split()]
        new = [(name, value) for name, value in named if isinstance(value, str) and (name, value) not in seen]
        unset = [name for name, _ in named if name not in seen_names]
        if case.status != "unsupported":
            reasons[f"some cases {case.status}"] += 1
        elif new:
            absent[new[0][0]][new[0][1]] = None
        elif unset:
            reasons[f"no {unset[0]}"] += 1
        else:
            reasons[_shortened(case.message)] += 1
    for name, values in absent.items():
        present = sorted(str(value) for key, value in seen if key == name)
        word, shown = ("only", present) if 0 < len(present) < len(values) else ("no", list(values))
        more = f" and {len(shown) - _MOST_VALUES} more" if len(shown) > _MOST_VALUES else ""
        yield one_line(f"{word} {', '.join(shown[:_MOST_VALUES])}{more}") if present else f"no {name}"
    yield from (one_line(reason) for reason, _ in reasons.most_common())


def _plain(value: Any) -> Any:
    return value if isinstance(value, str | int | float) else None


def _shortened(message: str) -> str:
    if ";" not in message and message.endswith(" is not claimed"):
        return f"no {message.removesuffix(' is not claimed')}"
    if ";" not in message and " takes no argument " in message:
        return f"no {message.rpartition(' ')[2]} argument"
    return message.replace("claimed only where", "only where") or "some cases not claimed"
