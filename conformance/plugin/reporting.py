"""The reporting process: gathers results, keeps the results file, prints the summary and sets the exit status."""

import contextlib
import copy
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from conformance.cases.shipped import SUFFIXES, edition
from conformance.engine.selection import digest
from conformance.errors import InputError
from conformance.executors.discovery import default_backends
from conformance.files.known_failures.files import Entry, read_known_failures
from conformance.files.results import (
    BACKEND_FAULTS,
    FAILING,
    SKIPPED,
    Brief,
    CaseResult,
    Key,
    Results,
    is_required_skip,
    objections,
)
from conformance.files.results.files import check_writable
from conformance.files.results.journal import Journal, read_to_resume, sole_writer
from conformance.plugin.earlier import KNOWN_DIGEST, finished_cases, other_options, other_plan
from conformance.plugin.items import RUN
from conformance.plugin.messages import Briefing, Plan
from conformance.plugin.options import option
from conformance.plugin.outcomes import one_for_each_cause, progress_words, set_outcome
from conformance.reports.coverage import Coverage
from conformance.reports.markup import printable

_MOST_NOTES = 20


class Reporter:
    """Raises `InputError` for what can be refused before anything is collected.

    Attributes:
        mistakes: Bad input, or a results file that cannot be written. They end the run as a usage error.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.option = config, partial(option, config)
        self.mistakes: dict[str, None] = {}
        self._notes: dict[str, None] = {}
        self._objections: list[str] = []
        self._plan: Plan | None = None
        self._head = Results(complete=False, cases=[])
        self._session: pytest.Session | None = None
        self._runs_nothing = any(self.option(name, False) for name in ("collectonly", "setuponly", "setupplan", "help"))
        self._path = Path(self.option("results")).expanduser() if self.option("results") is not None else None
        self._failures: dict[Key, CaseResult] = {}
        self._reports: dict[Key, pytest.TestReport] = {}
        self.briefing = Briefing(default_backends=default_backends(), known_failures=self._known_failures())
        if not self._runs_nothing:
            self._claim_files()
        self._earlier = self._earlier_run()
        finished = finished_cases(self._earlier) if self._earlier and self.option("resume") else []
        self._cases: dict[Key, Brief] = {}
        self._taken_over: list[Brief] = []
        self._coverage, self._is_mixed = Coverage(), False
        self._journal = Journal(self._path, finished) if self._path and not self._runs_nothing else None
        self.briefing.finished = [case.key for case in finished]

    def _claim_files(self) -> None:
        """Refuse now what could not be written at the end."""
        if junit := self.option("xmlpath", None):
            path = Path(os.path.expandvars(junit)).expanduser()
            if not (path.is_char_device() or path.is_fifo()):
                check_writable(path)
        if self._path:
            if self._path.suffix.lower() in (*SUFFIXES, ".py"):
                raise InputError(f"--results writes JSON, and would replace {self._path}; name a .json file")
            check_writable(self._path)
            lock = contextlib.ExitStack()
            lock.enter_context(sole_writer(self._path))
            self.config.add_cleanup(lock.close)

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
        if self._path is None and self.option("resume"):
            raise InputError("--resume needs --results FILE, the file of the run that it is to finish")
        if self._path and self._path.exists() and self.option("resume"):
            earlier = read_to_resume(self._path)
            for difference in other_options(earlier, self._options()):
                raise InputError(f"--resume: {self._path} {difference}")
            return earlier
        with contextlib.suppress(InputError):  # what holds no results is replaced, as in any run
            return read_to_resume(self._path) if self._path and self.option("lf", False) else None
        return None

    def _take_over(self, earlier: Results, plan: Plan) -> None:
        """`--resume` joins only like with like. `--lf` keeps what it does not rerun, and says if that is unlike."""
        head, rerun = self._head, set(plan.keys)
        if self.option("resume"):
            kept = finished_cases(earlier)
            self.refuse(*(f"--resume: {self._path} {each}; leave out --resume" for each in other_plan(earlier, plan)))
            head.environment["date"], head.diagnoses = earlier.environment.get("date"), earlier.diagnoses
        elif kept := [case for case in earlier.cases if case.key not in rerun]:
            unlike = [*other_options(earlier, self._options()), *other_plan(earlier, plan)]
            self._notes |= dict.fromkeys(f"--lf: {self._path} {each}; so it is now incomplete" for each in unlike[:1])
            self._is_mixed = bool(unlike) or not earlier.complete
            self._write(lambda journal: journal.keep(kept))
            head.environment["filters"].pop("lf")
        for name, described in earlier.backends.items() if kept else ():
            head.backends[name] = described | head.backends.get(name, {})
        self._taken_over = list(map(Brief.of, kept))
        self._failures |= {case.key: case for case in kept if case.status in BACKEND_FAULTS}
        for case in kept:
            self._coverage.add(case)

    def _options(self) -> dict[str, Any]:
        """What the results record of the command line."""
        filters = {name: self.option(name, None) for name in ("op", "keyword", "deselect", "lf")}
        options = {name: self.option(name) for name in ("profile", "seed", "require", "known_failures")}
        options["filters"] = {name: value for name, value in filters.items() if value}
        entries = [
            (list(e.cases), e.model_dump(exclude={"place", "cases", "reason"})) for e in self.briefing.known_failures
        ]
        options[KNOWN_DIGEST] = digest([(json.dumps(entries), str(self.option("no_known_failures")), "")])
        if tools := self.option("sanitize"):
            options["sanitize"] = sorted(set(tools))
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
            head.backends = dict(plan.backends)
            head.environment = plan.environment | self._options()
            selection = {"total": plan.total, "digest": plan.digest, "ops": plan.by_op}
            head.environment |= {"edition": edition(), "selection": selection}
            head.environment["asked_backends"] = list(plan.backends) if self.option("backend") else []
            if self._earlier and not self._runs_nothing:
                self._take_over(self._earlier, plan)
            if self.mistakes:
                self._plan = None
                return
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
    def pytest_runtestloop(self) -> bool | None:
        return True if self.mistakes else None

    def _report_again(self, line: str) -> None:
        """A case whose worker has since died is reported a second time, and no longer counted as it was."""
        result = CaseResult.model_validate(json.loads(line))
        first, terminal = self._reports[result.key], self.config.pluginmanager.get_plugin("terminalreporter")
        for reports in getattr(terminal, "stats", {}).values():
            reports[:] = [report for report in reports if report is not first]
        again = copy.copy(first)
        vars(again).pop("wasxfail", None)
        vars(again)["conformance"] = line
        set_outcome(again, result, self.option("require"))
        self.config.hook.pytest_runtest_logreport(report=again)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # pytest keeps every report until the run ends
        for line in vars(report).pop("conformance_late", "").splitlines():
            self._report_again(line)
        for line in vars(report).pop("conformance", "").splitlines():
            result = CaseResult.model_validate(json.loads(line))
            self._write(partial(Journal.add, key=result.key, line=line.encode()))
            self._cases[result.key], self._reports[result.key] = Brief.of(result), report
            self._coverage.add(result)
            if result.status in BACKEND_FAULTS:
                self._failures[result.key] = result.model_copy(update={"error_map": None})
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
            missing = plan.planned - sum(not case.explored for case in self._cases.values())
            self._head.complete = (
                missing <= 0 and not (self.mistakes or self._is_mixed) and exitstatus != pytest.ExitCode.USAGE_ERROR
            )
            if self._failures and not self.mistakes and (self._cases or not self._head.diagnoses):
                calls = exitstatus != pytest.ExitCode.INTERRUPTED and bool(self._cases)
                self._head.diagnoses = self.config.stash[RUN].sum_up(
                    self._all_cases, list(self._failures.values()), calls=calls
                )
            self._write(lambda journal: journal.finish(self._head))
            if self._taken_over and self.option("resume") and all(c.status in SKIPPED for c in self._cases.values()):
                date = self._head.environment["date"]
                self._notes[f"--resume: nothing ran; all these results are from {self._path}, of {date}"] = None
            self._objections = [] if self.mistakes else list(self._judge(plan, missing))
            if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and plan.total and not self.option("lf", False):
                session.exitstatus = pytest.ExitCode.OK  # an empty shard, or nothing was left to resume
            if self._objections and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self.mistakes:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    @property
    def _all_cases(self) -> list[Brief]:
        return [*self._taken_over, *self._cases.values()]

    def _judge(self, plan: Plan, missing: int) -> Iterator[str]:
        """Why the run is not green, beyond the failures that pytest has seen."""
        required, earlier = self.option("require"), self._taken_over
        if failed := [case for case in earlier if case.status in FAILING or is_required_skip(case, required)]:
            first = f"{failed[0].id}[{failed[0].backend}]"
            yield f"{len(failed)} cases had failed before the run was resumed, such as {first}; see {self._path}"
        if missing > 0:
            advice = "; add --resume to finish it" if self._journal else ""
            yield f"the run is incomplete: {missing} of {plan.planned + len(earlier)} cases did not finish{advice}"
        elif not (self.option("shard") or self.option("lf", False)) and (plan.total or self.option("backend")):
            yield from objections(self._all_cases, self._head.environment["asked_backends"], required)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None, None, None]:
        """Open with the diagnoses, have pytest show one failure for each cause, and close with the table."""
        if self._head.diagnoses:
            terminalreporter.section("DIAGNOSIS", red=True, bold=True)
        for diagnosis in self._head.diagnoses:
            terminalreporter.line(printable(str(diagnosis)))
        failed = terminalreporter.stats.get("failed", [])
        if failed and self.config.get_verbosity() < 1:
            terminalreporter.stats["failed"] = one_for_each_cause(failed)
        yield
        if failed:
            terminalreporter.stats["failed"] = failed
        if self._all_cases and self._plan is not None and not self._runs_nothing:
            from conformance.reports.terminal import summary

            terminalreporter.section(f"conformance: profile {self.option('profile')}, seed {self.option('seed')}")
            terminalreporter.write(
                summary(self._all_cases, self._head.backends, self._coverage, colour=terminalreporter.hasmarkup)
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
