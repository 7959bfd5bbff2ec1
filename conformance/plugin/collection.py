"""Suite files as pytest collectors, and tasks as pytest items."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from conformance.errors import InputError
from conformance.plugin.session import RUN, TASK
from conformance.results import CaseResult
from conformance.results.model import FAILING, SKIPPED
from conformance.results.outcome import is_required_skip
from conformance.running.environment import describe_backend
from conformance.running.plan import Task, tasks_of
from conformance.suite.loader import load_suite
from conformance.suite.shipped import SUFFIXES

_SUITE_KEY = re.compile(rb"""^\W*(suite|cases)["']?\s*:""", re.MULTILINE)


def is_suite_file(path: Path, *, named: bool) -> bool:
    """A YAML file that was named, lies in a folder `suites`, or reads like a suite. Others are left alone."""
    if path.suffix.lower() not in SUFFIXES:
        return False
    if named or path.parent.name == "suites":
        return True
    with path.open("rb") as file:
        return bool(_SUITE_KEY.search(file.read(1 << 16).replace(b"\0", b"")))


class SuiteFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        run = self.config.stash[RUN]
        run.pool  # noqa: B018 - torch is imported in the background while the file is read
        try:
            cases = load_suite(self.path)
        except InputError as error:
            raise self.CollectError(str(error)) from None
        backends, profile = run.backends, self.config.getoption("profile")
        if run.mistakes:
            raise self.CollectError(run.mistakes.pop())
        for case in cases:
            if case.in_profile(profile) and (not run.ops or case.op_name in run.ops) and case.id not in run.seen:
                run.seen.add(case.id)
                for task in tasks_of(case, backends):
                    method = f".{task.method.name}" if task.method else ""
                    yield CaseItem.from_parent(self, name=f"{case.id}[{task.backend.name}{method}]", task=task)


class CaseItem(pytest.Item):
    """Its result travels on its report, as `report.conformance`, across `-n` and `--forked`."""

    def __init__(self, *, task: Task, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stash[TASK] = task
        self.result: CaseResult | None = None

    def runtest(self) -> None:
        self.result = self.config.stash[RUN].runner.run(self.stash[TASK])

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, max(self.stash[TASK].case.line - 1, 0), self.name

    def complete(self, report: pytest.TestReport) -> None:
        """Give the report the outcome that the result calls for. Only `passed` looks like a pass."""
        result, self.result = self.result, None
        if result is None:
            return
        run, backend = self.config.stash[RUN], self.stash[TASK].backend
        vars(report)["conformance"] = result.to_json()
        described = run.runner.descriptions.get(backend.name, {})
        if run.reported.get(backend.name) != described:
            run.reported[backend.name] = described
            vars(report)["conformance_backend"] = describe_backend(backend) | described
        if result.status in FAILING or is_required_skip(result, self.config.getoption("require")):
            required = ", and --require asks for it" if result.status in SKIPPED else ""
            repeat = f"\nrepeat with: {result.replay}" if result.replay else ""
            report.outcome, report.longrepr = "failed", f"{result.status}{required}: {result.message}{repeat}"
        elif result.status != "passed":
            report.outcome = "skipped"
            report.longrepr = (str(self.path), self.reportinfo()[1] + 1, f"{result.status}: {result.message}")
