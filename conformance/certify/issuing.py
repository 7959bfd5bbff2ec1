"""Run an edition's plan on a backend, and put the bundle together."""

import json
import secrets
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import BrokenExecutor
from contextlib import closing
from functools import cache, partial
from typing import Any, TypeAlias

from conformance.cases import BackendInfo, Case, Task
from conformance.cases.fitting import Fit
from conformance.certify.assessment import Assessment
from conformance.certify.bundle import CERTIFICATE, EDITION, run_file
from conformance.certify.certificate import write_certificate
from conformance.certify.edition import Edition
from conformance.certify.fitted import KEY, record_of, recorded_duties, tasks_for
from conformance.certify.plan import Duty, fresh_plan, main_plan
from conformance.engine import Runner, Scheduler, describe_backend, describe_environment, late_results, spread
from conformance.executors.executor import Executor
from conformance.files.results import CaseResult, Key, Results, dump_results

# A result, with what the backend says of itself once it has been started.
Outcome: TypeAlias = tuple[CaseResult, dict[str, Any]]
# Passes the outcomes on as they come; it is told how many of them are claimed.
Progress = Callable[[Iterable[Outcome], int], Iterable[Outcome]]


def fresh_seed() -> int:
    """One that no backend can have been tuned to."""
    return 1 + secrets.randbelow(2**31 - 1)


def _prepare(case_timeout: float, executor: Executor) -> Callable[[tuple[Task | None, int]], list[Outcome]]:
    runners = cache(lambda seed: Runner(executor, seed, case_timeout, keep=1))

    def run_one(task: Task, runner: Runner) -> Outcome:
        result, name = runner.run(task), task.backend.name
        if name not in runner.descriptions:
            return result, {}
        facts = json.loads(json.dumps(runner.backend_facts[name], default=str))
        return result, runner.descriptions[name] | {"facts": facts}

    def run(job: tuple[Task | None, int]) -> list[Outcome]:
        """Without a task, the backend is torn down."""
        task, seed = job
        own = [run_one(task, runners(seed))] if task else []
        if task is None:
            executor.stop_all()
        return [*own, *((late, {}) for late in late_results(executor))]

    return run


def run_edition(
    edition: Edition,
    cases: Mapping[str, Case],
    pool: Executor,
    backend: BackendInfo,
    case_timeout: float,
    processes: int = 1,
    progress: Progress = lambda outcomes, _: outcomes,
    fits: Iterable[Fit] = (),
) -> list[Results]:
    """The run under seed 0, and then those under fresh seeds. Ctrl-C gives what has finished, as incomplete."""
    fitted = {task.key: task for task in tasks_for(edition, fits, backend)}
    record = record_of(fitted.values())
    duties = [*main_plan(edition, backend), *recorded_duties(record, backend)]
    plans = {0: duties}
    while len(plans) <= edition.rules.fresh_seeds:
        plans[fresh_seed()] = fresh_plan(edition, duties)
    environment = describe_environment(pool.machine) | {"profile": edition.rules.profile}
    described = describe_backend(backend)
    finished: dict[int, dict[Key, CaseResult]] = {seed: {} for seed in plans}

    def task_of(duty: Duty) -> Task:
        if duty.entry.fitted:
            return fitted[duty.entry.id, backend.name, duty.key[1]]
        return Task(cases[duty.entry.id], backend, duty.method, duty.unsupported)

    jobs = [(task_of(duty), seed) for seed, plan in plans.items() for duty in sorted(plan, key=lambda duty: duty.key)]
    scheduler = Scheduler.of((((task.case.id, seed), task) for task, seed in jobs), processes)
    try:
        with closing(spread(partial(_prepare, case_timeout), jobs, scheduler, pool, processes, last=(None, 0))) as done:
            outcomes = (outcome for _, each in done for outcome in each)
            for result, said in progress(outcomes, sum(bool(task.method) for task, _ in jobs)):
                finished[result.seed][result.key] = result
                described |= said
    except (KeyboardInterrupt, BrokenExecutor):
        pool.stop(backend.spec, gently=False)
    return [
        Results(
            complete=len(results) == len(plans[seed]),
            environment=environment | {"seed": seed} | ({KEY: record} if edition.fitting and not seed else {}),
            backends={backend.name: described},
            cases=sorted(results.values(), key=lambda result: result.key),
        )
        for seed, results in finished.items()
    ]


def bundle_files(assessment: Assessment) -> dict[str, bytes]:
    edition = assessment.edition
    runs = {run_file(index): dump_results(run) for index, run in enumerate(assessment.runs)}
    return {CERTIFICATE: write_certificate(assessment, edition.digest).encode(), EDITION: edition.dump(), **runs}
