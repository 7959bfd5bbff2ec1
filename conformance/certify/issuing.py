"""Run an edition's plan on a backend, and put the bundle together."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import BrokenExecutor
from contextlib import closing

from conformance.cases.case import Case
from conformance.cases.claims import BackendInfo
from conformance.certify.assessment import Assessment
from conformance.certify.bundle import CERTIFICATE, EDITION, run_file
from conformance.certify.certificate import write_certificate
from conformance.certify.edition import Edition
from conformance.certify.executing import Outcome, execute
from conformance.certify.plan import fresh_plan, main_plan
from conformance.engine.environment import describe_backend, describe_environment
from conformance.engine.plan import Task
from conformance.executors.pool import Pool
from conformance.files.results import CaseResult, Results
from conformance.files.results.files import dump_results

# Passes the outcomes on as they come; it is told how many of them are claimed.
Progress = Callable[[Iterable[Outcome], int], Iterable[Outcome]]


def fresh_seed() -> int:
    """One that no backend can have been tuned to."""
    return 1 + secrets.randbelow(2**31 - 1)


def run_edition(
    edition: Edition,
    cases: Mapping[str, Case],
    pool: Pool,
    backend: BackendInfo,
    case_timeout: float,
    processes: int = 1,
    progress: Progress = lambda outcomes, _: outcomes,
) -> list[Results]:
    """The run under seed 0, and then those under fresh seeds. Ctrl-C gives what has finished, as incomplete."""
    duties = main_plan(edition, backend)
    plans = {0: duties}
    while len(plans) <= edition.rules.fresh_seeds:
        plans[fresh_seed()] = fresh_plan(edition, duties)
    environment = describe_environment(pool.machine) | {"profile": edition.rules.profile}
    described = describe_backend(backend)
    finished: dict[int, list[CaseResult]] = {seed: [] for seed in plans}
    jobs = [
        (Task(cases[duty.entry.id], backend, duty.method, duty.unsupported), seed)
        for seed, plan in plans.items()
        for duty in plan
    ]
    try:
        with closing(execute(jobs, pool, case_timeout, min(processes, backend.max_workers or processes))) as outcomes:
            for result, said in progress(outcomes, sum(task.method is not None for task, _ in jobs)):
                finished[result.seed].append(result)
                described |= said
    except (KeyboardInterrupt, BrokenExecutor):
        pool.stop(backend.spec, gently=False)
    return [
        Results(
            complete=len(results) == len(plans[seed]),
            environment=environment | {"seed": seed},
            backends={backend.name: described},
            cases=results,
        )
        for seed, results in finished.items()
    ]


def bundle_files(assessment: Assessment) -> dict[str, bytes]:
    edition = assessment.edition
    runs = {run_file(index): dump_results(run) for index, run in enumerate(assessment.runs)}
    return {CERTIFICATE: write_certificate(assessment, edition.digest).encode(), EDITION: edition.dump(), **runs}
