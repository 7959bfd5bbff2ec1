"""What one pytest process holds while it collects and runs cases."""

import contextlib
import gc
import os
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pytest
from threadpoolctl import threadpool_limits

from conformance import __version__
from conformance.cases import PROFILES, BackendInfo, Case, Task, each_once, fitted_tasks, tasks_of
from conformance.cases.fitting import Fit
from conformance.cases.shipped import built_in_entries, is_shipped, read_shipped, read_suites, shipped_files
from conformance.cases.suites import add_case, read_suite
from conformance.engine import Runner, describe_backend, describe_environment, late_results
from conformance.engine.sanitizing import check_sanitizable, sanitizers
from conformance.engine.scheduler import BATCH_CASES, Scheduler, in_batches
from conformance.engine.selection import digest, shard_of
from conformance.engine.summing_up import sum_up
from conformance.errors import InputError
from conformance.executors.libc import keep_freed_memory
from conformance.executors.pool import Pool
from conformance.files.known_failures.matching import KnownFailures
from conformance.files.results import Brief, CaseResult, Diagnosis, Key
from conformance.files.results.files import dump_case
from conformance.gating.hardware import usable_cores
from conformance.ops import get_op, registry
from conformance.plugin.items import ExploreItem, TaskItem, explore_items
from conformance.plugin.messages import Briefing, Plan
from conformance.plugin.options import option
from conformance.plugin.outcomes import set_outcome
from conformance.plugin.protocol import phases_are_idle, run_plainly

_LEAST_START_SECONDS = 120.0


def _job(item: pytest.Item) -> tuple[Hashable, Task | None]:
    """What its inputs are, and its task."""
    if not isinstance(item, TaskItem):
        return item, None
    if isinstance(item, ExploreItem):
        return item, item.task
    return item.task.case.id if item.batch is None else item.batch, item.task


class Run:
    """Nothing is started until a suite file is met, so the plugin costs other tests nothing."""

    def __init__(self, config: pytest.Config, briefing: Briefing, announce: Callable[[Plan], None]) -> None:
        self.config, self.briefing, self._announce = config, briefing, announce
        self.option = partial(option, config)
        self._plan = Plan(machine=briefing.machine)
        self._files: dict[Path, list[Task]] = {}
        self._cases: dict[str, Case] = {}
        self._fits: list[Fit] = []
        self.taken: set[Key] = set()
        self._described: set[str] = set()
        self._runs_plainly = self._stops_workers = False
        registry.load(*map(self._from_users_folder, self.option("extend")))
        try:
            self._ops = {get_op(name.lower()).name for name in self.option("op")}
        except InputError as error:
            raise InputError(f"--op: {error}") from None
        if briefing.version != __version__:
            self._plan.mistakes.append(
                f"{briefing.machine} has quant-conformance {__version__}, not {briefing.version}"
            )

    @cached_property
    def pool(self) -> Pool:
        threads = None if "OMP_NUM_THREADS" in os.environ else max(usable_cores() // self.briefing.neighbours, 1)
        threadpool_limits(threads and max(threads // 2, 1))  # the references are worked out while the kernels run
        keep_freed_memory()
        start_seconds = max(2 * self.option("case_timeout"), _LEAST_START_SECONDS)
        pool = Pool(threads, rank=self.briefing.rank, start_seconds=start_seconds)
        pool.keeps_freed_memory = True
        self.config.add_cleanup(pool.close)
        return pool

    @cached_property
    def backends(self) -> list[BackendInfo]:
        specs = self.option("backend") or self.briefing.default_backends
        try:
            backends = self.pool.inspect(map(self._from_users_folder, specs))
            if self.option("sanitize"):
                check_sanitizable(backends)
            return backends
        except InputError as error:
            self._plan.mistakes.append(str(error))
            return []

    def _from_users_folder(self, spec: str) -> str:
        """A remote worker stands in another folder, so a Python file is also looked for in the user's."""
        file = spec.partition(".py")[0] + ".py"
        elsewhere = not os.path.exists(file) and os.path.exists(os.path.join(self.briefing.folder, file))
        return os.path.join(self.briefing.folder, spec) if ".py" in spec and elsewhere else spec

    @cached_property
    def known_failures(self) -> KnownFailures:
        entries = list(self.briefing.known_failures)
        try:
            entries += [] if self.option("no_known_failures") else built_in_entries(self.backends)
        except InputError as error:
            self._plan.mistakes.append(str(error))
        return KnownFailures(entries)

    @property
    def _is_crowded(self) -> bool:
        """Whether the backends, and a library reference beside them, do not fit the pool."""
        return len(self.backends) >= self.pool.max_alive

    @cached_property
    def runner(self) -> Runner:
        seconds, held = self.option("case_timeout"), contextlib.ExitStack()
        self.config.add_cleanup(held.close)
        runner = Runner(self.pool, self.option("seed"), seconds, BATCH_CASES if self._is_crowded else 1)
        runner.sanitizers = held.enter_context(sanitizers(self.option("sanitize"), self.pool, seconds))
        return runner

    def tasks(self, path: Path) -> list[Task]:
        """A suite file's tasks. A case that two files declare runs once. Mistakes are kept for the plan."""
        if path not in self._files:
            self.pool  # noqa: B018 - torch is imported in the background while the file is read
            self._files[path] = []
            gc.disable()
            try:
                self._files[path] = list(each_once(self._chosen(path), self.taken))
            except InputError as error:
                self._plan.mistakes.append(str(error))
        return self._files[path]

    def _chosen(self, path: Path) -> Iterator[Task]:
        profile, folder = self.option("profile"), self.config.invocation_params.dir
        path = path.relative_to(folder) if path.is_relative_to(folder) else path
        suite = read_shipped(path, self._ops) if self._ops and is_shipped(path) else read_suite(path)
        self._fits += suite.fits
        for case in suite.cases:
            add_case(self._cases, case)
            if case.in_profile(profile) and case.op_name in (self._ops or [case.op_name]):
                yield from tasks_of(case, self.backends)
        for fit in suite.fits:
            if fit.like.op_name in (self._ops or [fit.like.op_name]):
                yield from fitted_tasks(fit, self.backends, profile)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, Any, Any]:
        """Items live as long as the run, so the garbage collector need not walk them, now or later."""
        try:
            return (yield)
        finally:
            if self._files:
                gc.freeze()
                gc.enable()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if not self._files:
            return
        ours = [item for item in items if isinstance(item, TaskItem)]
        plan, shard = self._plan, self.option("shard")
        plan.backends = {backend.name: describe_backend(backend) for backend in self.backends}
        plan.total, plan.digest = len(ours), digest(item.task.key for item in ours)
        plan.by_op = dict(Counter(item.task.case.op_name for item in ours))
        plan.notes = self._known_failure_notes()
        if not (ours or plan.mistakes):
            plan.notes.append("--profile, --op and -k leave none of the suites' cases")
        if plan.mistakes:
            items.clear()
            return
        finished = set(self.briefing.finished)
        self.taken |= finished
        if seconds := self.option("explore"):
            ours += explore_items(ours, seconds, self.briefing.neighbours * (shard[1] if shard else 1))
        kept, dropped = list[TaskItem](), list[TaskItem]()
        for item in ours:
            elsewhere = shard and shard_of(item.task.case.id, shard[1]) != shard[0]
            (dropped if elsewhere or item.task.key in finished else kept).append(item)
        if dropped:
            self.config.hook.pytest_deselected(items=dropped)
        if self._is_crowded:
            batches = list(in_batches(kept, lambda item: item.task, self.pool.max_alive - 1))
            for number, batch in enumerate(batches):
                for item in batch:
                    item.batch = number
            kept = [item for batch in batches for item in batch]
        items[:] = [*(item for item in items if not isinstance(item, TaskItem)), *kept]

    def _known_failure_notes(self) -> list[str]:
        """A user's pattern is held against all profiles of the collected and shipped suites, whatever the filters."""
        known = KnownFailures(self.briefing.known_failures)
        ids, fits = {*self._cases, *(key[0] for key in self.taken)}, list(self._fits)
        if self._plan.mistakes or self.briefing.rank:
            return []
        if known.unmatched(ids):
            read = {path.resolve() for path in self._files if is_shipped(path) and not self._ops}
            if others := [file for file in shipped_files() if file not in read]:
                with contextlib.suppress(InputError):
                    suite = read_suites(others)
                    ids, fits = ids | {case.id for case in suite.cases}, fits + suite.fits
        if known.unmatched(ids):
            ids |= {task.case.id for fit in fits for task in fitted_tasks(fit, self.backends, PROFILES[-1])}
        methods = {backend.name: [method.name for method in backend.methods] for backend in self.backends}
        return list(known.notes(ids, methods))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not self._files:
            return
        plan, jobs = self._plan, [_job(item) for item in session.items]
        scheduler = Scheduler.of(jobs, self.briefing.neighbours)
        plan.units, plan.limited = list(scheduler.units), dict(scheduler.limited)
        ours = [item for item in session.items if isinstance(item, TaskItem)]
        plan.planned = sum(not isinstance(item, ExploreItem) for item in ours)
        plan.keys = [item.task.key for item in ours] if self.option("lf", False) else []
        if not (plan.mistakes or self.option("collectonly")):
            plan.environment = describe_environment(self.pool.machine)
        self._announce(plan)
        is_marked = any(next(item.iter_markers(), None) for item in session.items)
        self._runs_plainly = len(ours) == len(session.items) and not is_marked and phases_are_idle(self.config)

    def run(self, task: Task) -> CaseResult:
        return self._stamped(self.runner.run_as_listed(task, self.known_failures))

    def sum_up(self, results: Sequence[Brief], failures: Sequence[CaseResult], *, calls: bool) -> list[Diagnosis]:
        """In the reporting process. What other machines have found is not tried again here."""
        if not calls or any(failure.machine for failure in failures):
            return list(sum_up(results, failures, (), None))
        self.runner.advises, self.runner.sanitizers = False, ()
        return list(sum_up(results, failures, self.backends, self.runner))

    def _stamped(self, result: CaseResult) -> CaseResult:
        result.machine = self.briefing.machine
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        """`--forked` gives each case a fresh worker. This process runs no backend, so it is not forked itself."""
        if not isinstance(item, TaskItem):
            return None
        self._stops_workers = self.option("forked", False) or not isinstance(nextitem, TaskItem)
        if self._runs_plainly:
            run_plainly(item, lambda report: self._complete(item, report))
        else:
            self.config.pluginmanager.get_plugin("runner").pytest_runtest_protocol(item, nextitem)  # type: ignore[union-attr]
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, TaskItem):
            self._complete(item, report)
        return report

    def _complete(self, item: TaskItem, report: pytest.TestReport) -> None:
        if report.when != "call":
            return
        results, item.results = {result.key: result for result in item.results}, ()
        has_failed, backend = any(result.status == "failed" for result in results.values()), item.task.backend.name
        printed = self.pool.output(item.task.backend.spec) if has_failed else ""
        if self._stops_workers:
            self.pool.stop_all()
        late = {
            each.key: self._stamped(self.runner.as_listed(each, self.known_failures))
            for each in late_results(self.pool)
        }
        results |= {key: late.pop(key) for key in results.keys() & late.keys()}
        for name, each in (("conformance", results), ("conformance_late", late)):
            if each:
                vars(report)[name] = "\n".join(dump_case(result).decode() for result in each.values())
        for result in list(results.values())[-1:]:
            set_outcome(report, result, self.option("require"))
            if printed:
                report.sections.append(("Captured stdout and stderr of the backend", printed))
            if backend not in self._described and backend in self.runner.descriptions:
                self._described.add(backend)
                vars(report)["conformance_backend"] = self.runner.descriptions[backend]
