"""The reporting process: gathers results, prints the summary, writes the file and sets the exit status."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from conformance.errors import InputError
from conformance.plugin.session import Run
from conformance.reports.terminal import render, skip_reasons, summary_table
from conformance.results import CaseResult, Results
from conformance.results.files import write_results
from conformance.results.outcome import objections
from conformance.running.environment import describe_environment

_LETTERS = {
    "passed": ".", "failed": "F", "crashed": "C", "timeout": "T", "error": "E", "not_run": "N",
    "unexpected_pass": "X", "known_failure": "x", "unsupported": "-", "gated": "g", "unavailable": "u",
}  # fmt: skip


class Reporter:
    def __init__(self, run: Run) -> None:
        self.run, self.config = run, run.config
        self.cases: list[CaseResult] = []
        self.backends: dict[str, dict[str, Any]] = {}
        self.objections: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if result := getattr(report, "conformance", None):
            self.cases.append(CaseResult.model_validate(result))
            self.backends.setdefault(result["backend"], {}).update(getattr(report, "conformance_backend", {}))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        if result := getattr(report, "conformance", None):
            status = result["status"]
            return report.outcome, _LETTERS[status], status.upper()
        return None

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not self.cases:
            return
        option = self.config.getoption
        complete = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) and len(
            self.cases
        ) >= self._planned(session)
        if complete:
            self.objections += objections(self.cases, self.backends if option("backend") else (), option("require"))
        if option("results"):
            environment = describe_environment(self.run.pool.machine) | {
                name: option(name) for name in ("profile", "seed")
            }
            results = Results(complete=complete, environment=environment, backends=self.backends, cases=self.cases)
            try:
                write_results(Path(option("results")), results)
            except InputError as error:
                self.objections.append(str(error))
        if self.objections and exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _planned(self, session: pytest.Session) -> int:
        return session.testscollected if session.shouldfail or session.shouldstop else 0

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None, None, None]:
        """Have pytest show one failure for each cause, then close with the table."""
        failed = terminalreporter.stats.get("failed", [])
        if failed and self.config.get_verbosity() < 1:
            terminalreporter.stats["failed"] = _one_for_each_cause(failed)
        yield
        if failed:
            terminalreporter.stats["failed"] = failed
        if self.cases:
            terminalreporter.section("conformance")
            terminalreporter.write(render(summary_table(self.cases), colour=terminalreporter.hasmarkup))
            for line in skip_reasons(self.cases):
                terminalreporter.line(line)
        for objection in self.objections:
            terminalreporter.line(f"FAILED: {objection}", red=True, bold=True)


def _one_for_each_cause(reports: list[pytest.TestReport]) -> list[pytest.TestReport]:
    groups: dict[object, list[pytest.TestReport]] = {}
    for report in reports:
        result = getattr(report, "conformance", None)
        key = (
            [result.get(name) for name in ("backend", "method", "op", "status", "cause")] if result else [report.nodeid]
        )
        groups.setdefault(tuple(key), []).append(report)
    for first, *others in groups.values():
        if others:
            first.longrepr = f"{first.longrepr}\nand {len(others)} more with this cause (-v shows each)"
    return [group[0] for group in groups.values()]
