"""Which methods run which cases, and in what order."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from conformance.cases.case import Case
from conformance.cases.claims import BackendInfo, Method
from conformance.files.results.model import Key
from conformance.gating.hardware import gpu_driver

_T = TypeVar("_T")

# A batch's inputs and references stay in memory while every backend takes its turn at it.
BATCH_CASES, BATCH_ELEMENTS = 64, 1 << 22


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


def default_backends() -> list[str]:
    gpu = {"nvidia": ["native-cuda", "torch-cuda"], "amd": ["torch-cuda"]}.get(gpu_driver() or "", [])
    return ["native", "torch", *gpu]


def tasks_of(case: Case, backends: Iterable[BackendInfo]) -> Iterator[Task]:
    params = case.params
    for backend in backends:
        methods, reason = backend.claiming(case.op_name, params)
        yield from (Task(case, backend, method) for method in methods)
        if not methods:
            yield Task(case, backend, None, reason)


def weight(case: Case) -> int:
    """About how many elements a case keeps in memory. Real tensors are taken to be large."""
    return BATCH_ELEMENTS if case.source else case.op.elements(case.params)


def in_batches(items: Sequence[_T], task: Callable[[_T], Task], max_alive: int) -> Iterator[list[_T]]:
    """Batch tasks that come case by case, ordered so that at most `max_alive` backends are in use at a time."""
    turns: dict[str, int] = {}
    for item in items:
        if task(item).method is not None:
            turns.setdefault(task(item).backend.name, len(turns) // max_alive)
    batch = list[_T]()
    cases = elements = 0
    for _, group in itertools.groupby(items, lambda item: task(item).case.id):
        of_case = list(group)
        size = weight(task(of_case[0]).case)
        if batch and (cases == BATCH_CASES or elements + size > BATCH_ELEMENTS):
            yield sorted(batch, key=lambda item: turns.get(task(item).backend.name, 0))
            batch, cases, elements = [], 0, 0
        batch, cases, elements = batch + of_case, cases + 1, elements + size
    yield sorted(batch, key=lambda item: turns.get(task(item).backend.name, 0))
