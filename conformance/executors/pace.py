"""How long a CPU kernel is likely to take on a case, so that real models' shapes run only where they are cheap."""

import statistics
from collections import defaultdict, deque

from conformance.cases import Task

# What a plain CPU kernel gets through in a second. A shorter case than the third says little of its speed.
_FLOPS, _ELEMENTS, _LEAST_TELLING = 1e11, 1e8, 0.01
_TIMEOUT_MARGIN, _LEAST_SECONDS = 150, 2.0


class Pace:
    """An estimate from the work, which is raised for a method whose latest cases took longer than theirs."""

    def __init__(self, case_timeout: float) -> None:
        self._seconds = max(case_timeout / _TIMEOUT_MARGIN, _LEAST_SECONDS)
        self._slowness: defaultdict[object, deque[float]] = defaultdict(lambda: deque([1.0], maxlen=3))

    def note(self, task: Task, seconds: float) -> None:
        """`seconds` are those of one call."""
        if _is_on_cpu(task) and task.case.brief and (plain := _plain_seconds(task)) >= _LEAST_TELLING:
            self._slowness[_method(task)].append(seconds / plain)

    def too_slow(self, task: Task) -> str | None:
        """Why an optional case is left out, if it is."""
        if not (task.case.optional and task.case.params.sampled and _is_on_cpu(task)):
            return None
        if _plain_seconds(task) * max(statistics.median(self._slowness[_method(task)]), 1) <= self._seconds:
            return None
        return f"would take over {self._seconds:g} s on this CPU; a greater --case-timeout admits more"


def _is_on_cpu(task: Task) -> bool:
    """A staged backend is given host tensors too, and the copies are made there."""
    return task.backend.device == "cpu"


def _method(task: Task) -> object:
    return *task.key[1:], task.case.op_name


def _plain_seconds(task: Task) -> float:
    p = task.case.params
    return p.flops() / _FLOPS + sum(tensor.elements(p.size_of) for tensor in p.tensors) / _ELEMENTS
