"""An edition's fitted cases, which hang on the claims and so stand in the bundle and not in the edition.

A verifier whose own edition is the bundle's fits them again. A later one, which may fit otherwise, holds the bundle to
its own list of them.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from conformance.api import Numerics
from conformance.cases import LAYOUTS, PROFILES, BackendInfo, Method, Task, each_once, fitted_tasks
from conformance.cases.fitting import Fit, axes_of, fitted
from conformance.cases.ids import parse_id
from conformance.certify.edition import Edition, Entry
from conformance.certify.plan import Duty

KEY = "fitted"


def tasks_for(edition: Edition, fits: Iterable[Fit], backend: BackendInfo) -> list[Task]:
    """Those that the edition's own cases do not already hold."""
    ops, ids = {entry.op for entry in edition.cases}, {entry.id for entry in edition.cases}
    own = (fit for fit in fits if edition.fitting and fit.like.op_name in ops)
    tasks = (task for fit in own for task in fitted_tasks(fit, [backend], edition.rules.profile))
    return [task for task in each_once(tasks, set()) if task.case.id not in ids]


def record_of(tasks: Iterable[Task]) -> list[list[Any]]:
    """For each, the method's place, the id, and whether the case is in quick and is optional."""
    return [
        [task.method.key, task.case.id, task.case.profile == PROFILES[0], task.case.optional]
        for task in tasks
        if task.method and not task.unreachable
    ]


def recorded_duties(record: Iterable[Sequence[Any]], backend: BackendInfo) -> Iterator[Duty]:
    """Raises `ValueError` for a case that its method does not claim."""
    for key, case_id, quick, optional in record:
        case, method = parse_id(case_id), backend.methods[key]
        if case.op_name != method.op or method.refusal(case.params):
            raise ValueError(f"{method.name} does not claim the fitted case {case_id}")
        values = {name: value for name, value in case.values.items() if value is not None}
        yield Duty(Entry(id=case_id, op=method.op, values=values, quick=quick, optional=optional, fitted=True), method)


def fingerprint(fits: Iterable[Fit], profile: str) -> str:
    """Of what is fitted to a method that claims all, and to a narrow one on a GPU. It changes when fitting does."""
    digest = hashlib.sha256()
    for fit in fits:
        op = fit.like.op
        wide = Method(0, "", op.name, {}, frozenset(op.optional), Numerics())
        last = [name for name in axes_of(op) if name in op.dimensions(op.bind())][-1]
        usual = {name: (param.default,) for name, param in op.parameters.items() if param.claimable}
        narrow = replace(wide, claims=usual, accepts=frozenset(), where=f"{last} % 2 == 0", layouts=LAYOUTS[:1])
        for found in (fitted(fit, wide, False, PROFILES[0]), fitted(fit, narrow, True, profile)):
            for case in found.cases:
                digest.update(f"{case.id} {case.profile} {case.optional}\n".encode())
    return digest.hexdigest()
