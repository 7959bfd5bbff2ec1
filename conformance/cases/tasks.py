"""Which methods run which cases."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from conformance.cases.case import Case
from conformance.cases.claims import BackendInfo, Method
from conformance.files.results import Key


@dataclass(frozen=True)
class Task:
    """One case on one method; or on none, with the reason that it is `unsupported`."""

    case: Case
    backend: BackendInfo
    method: Method | None
    unsupported: str = ""

    @property
    def key(self) -> Key:
        """The key of its result."""
        return self.case.id, self.backend.name, self.method.name if self.method else ""


def tasks_of(case: Case, backends: Iterable[BackendInfo]) -> Iterator[Task]:
    params = case.params
    for backend in backends:
        methods, reason = backend.claiming(case.op_name, params)
        yield from (Task(case, backend, method) for method in methods)
        if not methods:
            yield Task(case, backend, None, reason)
