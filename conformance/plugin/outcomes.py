"""How each status shows in pytest. Only `passed` looks like a pass."""

from collections.abc import Sequence

import pytest

from conformance.files.results import FAILING, SKIPPED, CaseResult, is_required_skip

_LETTERS = {
    "passed": ".", "failed": "F", "crashed": "C", "timeout": "T", "error": "E", "not_run": "N",
    "unexpected_pass": "X", "known_failure": "x", "unsupported": "", "gated": "g", "unavailable": "u",
}  # fmt: skip


def set_outcome(report: pytest.TestReport, result: CaseResult, required: Sequence[str]) -> None:
    """Give the report the outcome that the result calls for."""
    vars(report).update(conformance_status=result.status)
    if result.status in FAILING or is_required_skip(result, required):
        asked = ", and --require asks for it" if result.status in SKIPPED else ""
        repeat = f"\nrepeat with: {result.replay}" if result.replay else ""
        report.outcome, report.longrepr = "failed", f"{result.status}{asked}: {result.message}{repeat}"
        vars(report)["conformance_ambiguous"] = result.ambiguous
        cause = result.cause or result.message
        vars(report)["conformance_cause"] = "\t".join([result.backend, result.method, result.op, result.status, cause])
    elif result.status == "known_failure":
        report.outcome, report.longrepr, report.wasxfail = "skipped", result.message, result.known_reason
    elif result.status != "passed":
        path, line, _ = report.location
        report.outcome, report.longrepr = "skipped", (path, (line or 0) + 1, f"{result.status}: {result.message}")


def progress_words(report: pytest.TestReport) -> tuple[str, str, str] | None:
    """The report's category, its letter in the line of progress, and its word under `-v`."""
    if status := getattr(report, "conformance_status", None):
        return "xfailed" if status == "known_failure" else report.outcome, _LETTERS[status], status.upper()
    return None


def one_for_each_cause(reports: Sequence[pytest.TestReport]) -> list[pytest.TestReport]:
    """Each cause is shown by the first failure that points to it alone, if there is one."""
    groups: dict[object, list[pytest.TestReport]] = {}
    for report in reports:
        groups.setdefault(getattr(report, "conformance_cause", id(report)), []).append(report)
    shown = [
        min(group, key=lambda report: getattr(report, "conformance_ambiguous", False)) for group in groups.values()
    ]
    for report, group in zip(shown, groups.values(), strict=True):
        if len(group) > 1:
            report.longrepr = f"{report.longrepr}\nand {len(group) - 1} more with this cause (-v shows each)"
    return shown
