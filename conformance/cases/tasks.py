"""Which methods run which cases."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from conformance.cases.case import Case
from conformance.cases.claims import BackendInfo, Method
from conformance.cases.fitting import Fit, fitted
from conformance.files.results import Key

UNREACHABLE = "unreachable"


@dataclass(frozen=True)
class Task:
    """One case on one method; or on none, with the reason that it is `unsupported`.

    Attributes:
        unreachable: Why the method can have no case at all. `case` then only names the op.
        is_least: It is the method's least case, so that if it does not fit into memory, none does.
    """

    case: Case
    backend: BackendInfo
    method: Method | None
    unsupported: str = ""
    unreachable: str = ""
    is_least: bool = False

    @property
    def key(self) -> Key:
        """The key of its result."""
        return self.case.id, self.backend.name, self.method.name if self.method else ""

    @property
    def is_after_its_api(self) -> bool:
        """Whether it is unclaimed, and the backend was written before there were such cases."""
        op, api = self.case.op, self.backend.api
        is_new_op = op.since > api and all(method.op != op.name for method in self.backend.methods)
        return self.method is None and (is_new_op or not op.is_known_to(api, self.case.params))


def tasks_of(case: Case, backends: Iterable[BackendInfo]) -> Iterator[Task]:
    params = case.params
    for backend in backends:
        methods, reason = backend.claiming(case.op_name, params)
        yield from (Task(case, backend, method) for method in methods)
        if not methods:
            yield Task(case, backend, None, reason)


def fitted_tasks(fit: Fit, backends: Iterable[BackendInfo], profile: str) -> list[Task]:
    """Each method has its own cases, whatever else runs. Tasks that share a case stand together."""
    by_case: dict[str, list[Task]] = {}
    for backend in backends if fit.like.in_profile(profile) else ():
        for method in (method for method in backend.methods if method.op == fit.like.op_name):
            found = fitted(fit, method, backend.is_given_cuda, profile)
            tasks = [Task(case, backend, method, is_least=not place) for place, case in enumerate(found.cases)]
            if found.unreachable:
                tasks = [Task(replace(fit.like, pattern=UNREACHABLE), backend, method, unreachable=found.unreachable)]
            for task in tasks:
                by_case.setdefault(task.case.id, []).append(task)
    return [task for tasks in by_case.values() for task in tasks]


def each_once(tasks: Iterable[Task], taken: set[Key]) -> Iterator[Task]:
    """Those whose keys are not yet `taken`, which they then are."""
    for task in tasks:
        if task.key not in taken:
            taken.add(task.key)
            yield task
