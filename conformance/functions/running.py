"""The shipped suites without pytest, and results that show themselves in a notebook."""

import html
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from conformance.api import Backend
from conformance.cases import PROFILES, BackendInfo, Task, each_once, fitted_tasks, tasks_of
from conformance.cases.shipped import built_in_entries, edition
from conformance.engine import Runner, describe_backend, describe_environment, late_results
from conformance.engine.summing_up import sum_up
from conformance.engine.workbench import shipped_suites
from conformance.errors import InputError, suggest
from conformance.executors.executor import Executor
from conformance.executors.in_process import InProcess
from conformance.executors.pool import Pool, Unsendable
from conformance.files.known_failures.matching import KnownFailures
from conformance.files.results import FAILING, Results, objections
from conformance.ops import get_op
from conformance.reports.coverage import Coverage
from conformance.reports.terminal import summary, summary_table


class RunResults(Results):
    """A results file's content: `cases`, and `diagnoses` for the methods that fail."""

    @property
    def objections(self) -> list[str]:
        """Why it is not green, beyond the cases that fail."""
        return list(objections(self.cases, self.backends, ()))

    @property
    def ok(self) -> bool:
        return not (self.objections or any(case.status in FAILING for case in self.cases))

    def _lines(self) -> list[str]:
        return [*map(str, self.diagnoses), *(f"FAILED: {objection}" for objection in self.objections)]

    def __repr__(self) -> str:
        return "\n".join([*self._lines(), summary(self.cases, self.backends, Coverage(self.cases))])

    __str__ = __repr__

    def _repr_html_(self) -> str:
        columns = summary_table(self.cases, self.backends, Coverage(self.cases)).columns
        head = "".join(f"<th>{html.escape(str(column.header))}</th>" for column in columns)
        rows = zip(*(column.cells for column in columns), strict=True)
        body = "".join(f"<tr>{''.join(f'<td>{html.escape(str(cell))}</td>' for cell in row)}</tr>" for row in rows)
        lines = "".join(f"<pre>{html.escape(line)}</pre>" for line in self._lines())
        return f"{lines}<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def run_suites(backends: Sequence[Any], ops: Sequence[str], profile: str, seed: int) -> RunResults:
    """In workers; or in this process, for a class that holds something which cannot be sent to one."""
    for backend in backends:
        if not (isinstance(backend, str) or (isinstance(backend, type) and issubclass(backend, Backend))):
            raise InputError(f"a backend is a subclass of Backend or a name, not {backend!r:.80}")
    if profile not in PROFILES:
        raise InputError(f"there is no profile {profile!r}; {suggest(profile, PROFILES)}")
    run = partial(_run, backends=backends, ops={get_op(name).name for name in ops}, profile=profile, seed=seed)
    try:
        with Pool() as pool:
            return run(pool)
    except Unsendable:
        with InProcess() as here:
            return run(here)


def _tasks(backends: Sequence[BackendInfo], ops: set[str], profile: str) -> Iterator[Task]:
    suite = shipped_suites()
    for case in suite.cases:
        if case.in_profile(profile) and case.op_name in (ops or [case.op_name]):
            yield from tasks_of(case, backends)
    for fit in suite.fits:
        if fit.like.op_name in (ops or [fit.like.op_name]):
            yield from fitted_tasks(fit, backends, profile)


def _run(executor: Executor, backends: Sequence[Any], ops: set[str], profile: str, seed: int) -> RunResults:
    infos = executor.inspect([each if isinstance(each, str) else executor.adopt(each) for each in backends])
    runner, known, cases = Runner(executor, seed, keep=1), KnownFailures(built_in_entries(infos)), {}
    for task in each_once(_tasks(infos, ops, profile), set()):
        cases[task.key] = runner.run_as_listed(task, known)
    executor.stop_all()
    cases |= {result.key: result for result in late_results(executor)}
    results, runner.advises = list(cases.values()), False
    return RunResults(
        complete=True,
        environment=describe_environment(executor.machine) | {"profile": profile, "seed": seed, "edition": edition()},
        backends={info.name: describe_backend(info) | runner.descriptions.get(info.name, {}) for info in infos},
        diagnoses=list(sum_up(results, results, infos, runner)),
        cases=results,
    )
