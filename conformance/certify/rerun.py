"""Repeat a sample of a bundle's cases on this machine."""

import itertools
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace

from conformance.cases import Case, Method, Task
from conformance.cases.ids import parse_id
from conformance.certify.assessment import Assessment
from conformance.certify.bundle import Refused
from conformance.certify.issuing import fresh_seed
from conformance.engine import Runner
from conformance.errors import InputError
from conformance.executors.discovery import named_backends
from conformance.executors.pool import Pool
from conformance.files.results import CaseResult


def installed_spec(assessment: Assessment) -> str:
    """The bundle's backend, if it is installed under a name. A bundle never chooses a file or module to import."""
    named, backend = named_backends(), assessment.backend
    for name in (backend.spec, backend.name):
        if name in named:
            return name
    raise InputError(f"no backend named {backend.name!r} is installed; say which to run with --backend")


def rerun(
    assessment: Assessment, cases: Mapping[str, Case], pool: Pool, spec: str, count: int, case_timeout: float
) -> Iterator[CaseResult]:
    """About `count` cases, at least one for each certified method, in turn under seed 0 and a new seed."""
    backend = pool.inspect([spec])[0]
    piles = []
    for record in assessment.certified:
        method = next((own for own in backend.methods if _same(own, record.method)), None)
        if method is None:
            raise Refused(f"{spec} does not declare {record.method.name} ({record.method.op}) as the bundle does")
        entries = [entry for entry in record.passed if not entry.optional] or record.passed
        found = (parse_id(entry.id) if entry.fitted else cases.get(entry.id) for entry in entries)
        tasks = [Task(case, backend, method) for case in found if case]
        if not tasks:
            raise Refused(f"this release has none of the cases of {method.name} ({method.op}) to repeat")
        piles.append(random.sample(tasks, len(tasks)))
    in_turn = (task for tasks in itertools.zip_longest(*piles) for task in tasks if task is not None)
    runners = itertools.cycle([Runner(pool, seed, case_timeout, keep=1) for seed in (fresh_seed(), 0)])
    for task in itertools.islice(in_turn, max(count, len(piles))):
        yield next(runners).run(task)


def _same(local: Method, recorded: Method) -> bool:
    """A later release may narrow more parameters on the backend's behalf than the bundle's did."""
    claims = {name: local.claims.get(name, ()) for name in recorded.claims}
    return replace(local, key=recorded.key, claims=claims) == recorded
