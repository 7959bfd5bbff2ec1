"""Which process runs which task, and in what order. pytest-xdist and `spread` both follow it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from conformance.cases import Case, Task

_T = TypeVar("_T")

# A batch's inputs and references stay in memory while every backend takes its turn at it.
BATCH_CASES, BATCH_ELEMENTS = 64, 1 << 22


@dataclass
class Scheduler:
    """The jobs of one unit go to one process, which computes their inputs and reference once.

    A backend with `max_workers` goes only to that many processes of each machine: those that were first to get it.

    Attributes:
        units: For each job, a number that it shares with the jobs that use the same inputs.
        limited: For the jobs of backends with `max_workers`, by position, the backend and its limit.
    """

    units: Sequence[int]
    limited: Mapping[int, tuple[str, int]]
    _holders: dict[tuple[str, str], set[Hashable]] = field(default_factory=lambda: defaultdict(set))

    @classmethod
    def of(cls, jobs: Iterable[tuple[Hashable, Task | None]], processes: int) -> "Scheduler":
        """From what each job's inputs are, and its task if it has one."""
        numbers, units, limited = dict[Hashable, int](), [], {}
        for position, (inputs, task) in enumerate(jobs):
            units.append(numbers.setdefault(inputs, len(numbers)))
            if task and task.method and task.backend.max_workers and task.backend.max_workers < processes:
                limited[position] = task.backend.name, task.backend.max_workers
        return cls(units, limited)

    def take(self, pending: list[int], process: Hashable, count: int = 1, machine: str = "") -> list[int]:
        """Take about `count` jobs out of `pending`, in whole units. None are given if none that is left is for it."""
        taken, passed_over = list[int](), list[int]()
        for index in pending:
            if len(taken) >= count and self.units[index] != self.units[taken[-1]]:
                break
            (taken if self._admit(index, process, machine) else passed_over).append(index)
        pending[: len(taken) + len(passed_over)] = passed_over
        return taken

    def has_work(self, pending: Iterable[int], process: Hashable, machine: str = "") -> bool:
        return any(self._admit(index, process, machine) for index in pending)

    def release(self, process: Hashable) -> None:
        """The process is gone, and its backends with it."""
        for holders in self._holders.values():
            holders.discard(process)

    def _admit(self, index: int, process: Hashable, machine: str) -> bool:
        if index not in self.limited:
            return True
        backend, most = self.limited[index]
        holders = self._holders[machine, backend]
        if len(holders) < most:
            holders.add(process)
        return process in holders


def weight(case: Case) -> int:
    """About how many elements a case keeps in memory. Real tensors are taken to be large."""
    return BATCH_ELEMENTS if case.source else case.op.elements(case.judged)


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
