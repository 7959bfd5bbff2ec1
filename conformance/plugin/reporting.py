"""The reporting process: gathers results, keeps the results file, prints the summary and sets the exit status."""

import json
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from conformance.cases.shipped import SUFFIXES, edition
from conformance.errors import InputError
from conformance.executors.discovery import default_backends
from conformance.files.known_failures.files import Entry, read_known_failures
from conformance.files.results import FAILING, Brief, CaseResult, Results, is_required_skip, objections
from conformance.files.results.files import check_writable
from conformance.files.results.journal import Journal, read_to_resume
from conformance.plugin.messages import Briefing, Earlier, Plan
from conformance.plugin.outcomes import one_for_each_cause, progress_words
from conformance.reports.coverage import Coverage

_MOST_NOTES = 20


class Reporter:
    """Raises `InputError` for what can be refused before anything is collected.

    Attributes:
        mistakes: Bad input, or a results file that cannot be written. They end the run as a usage error.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.option = config, config.getoption
        self.mistakes: dict[str, None] = {}
        self._notes: dict[str, None] = {}
        self._objections: list[str] = []
        self._plan: Plan | None = None
        self._head = Results(complete=False, cases=[])
        self._session: pytest.Session | None = None
        self._runs_nothing = any(self.option(name, False) for name in ("collectonly", "setuponly", "setupplan", "help"))
        self._path = Path(self.option("results")).expanduser() if self.option("results") is not None else None
        if self._path and not self._runs_nothing:
            if self._path.suffix.lower() in (*SUFFIXES, ".py"):
                raise InputError(f"--results writes JSON, and would replace {self._path}; name a .json file")
            check_writable(self._path)
        earlier = self._earlier_run() if self.option("resume") else None
        finished = [case for case in earlier.cases if case.status not in ("error", "not_run")] if earlier else []
        self._cases = [Brief.of(case) for case in finished]
        self._resumed = len(finished)
        self._coverage = Coverage(finished)
        self._journal = Journal(self._path, finished) if self._path and not self._runs_nothing else None
        self.briefing = Briefing(default_backends=default_backends(), known_failures=self._known_failures())
        if earlier:
            self._head.backends = earlier.backends
            digest = earlier.environment.get("selection", {}).get("digest")
            keys = [case.key for case in finished]
            self.briefing.earlier = Earlier(finished=keys, digest=digest, backends=earlier.backends)

    def _known_failures(self) -> list[Entry]:
        entries, mistakes = [], []
        for name in self.option("known_failures"):
            try:
                entries += read_known_failures(Path(name).expanduser())
            except InputError as error:
                mistakes.append(str(error))
        if mistakes:
            raise InputError("\n".join(mistakes))
        return entries

    def _earlier_run(self) -> Results | None:
        if self._path is None:
            raise InputError("--resume needs --results FILE, the file of the run that it is to finish")
        if not self._path.exists():
            return None
        earlier, options = read_to_resume(self._path), self._options()
        for name in ("seed", "profile", "shard"):
            then, now = earlier.environment.get(name), options.get(name)
            if then != now:
                raise InputError(f"--resume: {self._path} was run with {_flag(name, then)}, not {_flag(name, now)}")
        return earlier

    def _options(self) -> dict[str, Any]:
        """What the results record of the command line."""
        filters = {name: self.option(name, None) for name in ("op", "keyword", "deselect", "lf")}
        options = {name: self.option(name) for name in ("profile", "seed", "require", "known_failures")}
        options["filters"] = {name: value for name, value in filters.items() if value}
        if shard := self.option("shard"):
            options["shard"] = {"index": shard[0], "count": shard[1]}
        return options

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def accept(self, plan: Plan) -> None:
        """Take in what a process has collected, and put the run on disk as incomplete."""
        self._notes |= dict.fromkeys(plan.notes)
        self.refuse(*plan.mistakes)
        if self.mistakes:
            return
        head = self._head
        if self._plan is None:
            self._plan = plan
            head.backends = {name: head.backends.get(name, {}) | claims for name, claims in plan.backends.items()}
            head.environment = plan.environment | self._options()
            selection = {"total": plan.total, "digest": plan.digest, "ops": plan.by_op}
            head.environment |= {"edition": edition(), "selection": selection}
            head.environment["asked_backends"] = list(plan.backends) if self.option("backend") else []
            self._end_gracefully_on_sigterm()
        if plan.machine:
            head.environment.setdefault("machines", {}).setdefault(plan.machine, plan.environment)
        if not plan.total:
            self._journal = None
        self._write(lambda journal: journal.rewrite(head))

    def refuse(self, *mistakes: str) -> None:
        self.mistakes |= dict.fromkeys(mistakes)

    def _end_gracefully_on_sigterm(self) -> None:
        def interrupt(*_: object) -> None:
            raise KeyboardInterrupt("terminated")

        def restore() -> None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, interrupt)
            self.config.add_cleanup(restore)

    def _write(self, action: Callable[[Journal], None]) -> None:
        try:
            if self._journal is not None:
                action(self._journal)
        except InputError as error:
            self.refuse(str(error))
            self._stop("the results cannot be written")

    def _stop(self, reason: str) -> None:
        for owner in (self._session, self.config.pluginmanager.get_plugin("dsession")):
            if owner is not None:
                owner.shouldstop = reason

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # pytest keeps every report until the run ends
        for line in filter(None, vars(report).pop("conformance", "").split("\n")):
            result = CaseResult.model_validate(json.loads(line))
            self._write(partial(Journal.add, key=result.key, line=line.encode()))
            self._cases.append(Brief.of(result))
            self._coverage.add(result)
            known = self._head.backends.setdefault(result.backend, {})
            if (described := vars(report).pop("conformance_backend", None)) and "description" not in known:
                known.update(described)
                self._write(lambda journal: journal.rewrite(self._head))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return progress_words(report)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._plan is not None and not self._runs_nothing:
            plan = self._plan
            missing = plan.planned - sum(not case.explored for case in self._cases[self._resumed :])
            self._head.complete = missing <= 0 and not self.mistakes and exitstatus != pytest.ExitCode.USAGE_ERROR
            self._write(lambda journal: journal.finish(self._head))
            self._objections = [] if self.mistakes else list(self._judge(plan, missing))
            if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and plan.total and not self.option("lf", False):
                session.exitstatus = pytest.ExitCode.OK  # an empty shard, or nothing was left to resume
            if self._objections and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self.mistakes:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _judge(self, plan: Plan, missing: int) -> Iterator[str]:
        """Why the run is not green, beyond the failures that pytest has seen."""
        required, earlier = self.option("require"), self._cases[: self._resumed]
        if failed := [case for case in earlier if case.status in FAILING or is_required_skip(case, required)]:
            first = f"{failed[0].id}[{failed[0].backend}]"
            yield f"{len(failed)} cases had failed before the run was resumed, such as {first}; see {self._path}"
        if missing > 0:
            advice = "; add --resume to finish it" if self._journal else ""
            yield f"the run is incomplete: {missing} of {plan.planned + self._resumed} cases did not finish{advice}"
        elif not (self.option("shard") or self.option("lf", False)) and (plan.total or self.option("backend")):
            yield from objections(self._cases, self._head.environment["asked_backends"], required)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None, None, None]:
        """Have pytest show one failure for each cause, then close with the table."""
        failed = terminalreporter.stats.get("failed", [])
        if failed and self.config.get_verbosity() < 1:
            terminalreporter.stats["failed"] = one_for_each_cause(failed)
        yield
        if failed:
            terminalreporter.stats["failed"] = failed
        if self._cases and self._plan is not None and not self._runs_nothing:
            from conformance.reports.terminal import summary

            terminalreporter.section(f"conformance: profile {self.option('profile')}, seed {self.option('seed')}")
            terminalreporter.write(
                summary(self._cases, self._head.backends, self._coverage, colour=terminalreporter.hasmarkup)
            )
        notes = list(self._notes)
        if len(notes) > _MOST_NOTES and self.config.get_verbosity() < 1:
            notes[_MOST_NOTES:] = [f"and {len(notes) - _MOST_NOTES} more (-v shows each)"]
        for note in notes:
            terminalreporter.line(f"warning: {note}", yellow=True)
        for objection in self._objections:
            terminalreporter.line(f"FAILED: {objection}", red=True, bold=True)

    def pytest_unconfigure(self) -> None:
        """Mistakes come last and on stderr, as pytest's own usage errors do, even with `--no-summary`."""
        for mistake in self.mistakes:
            print(f"ERROR: {mistake}", file=sys.stderr)


def _flag(name: str, value: Any) -> str:
    if value is None:
        return f"no --{name}"
    return f"--{name} " + ("/".join(map(str, value.values())) if isinstance(value, dict) else str(value))
