"""When to give up on a backend that does nothing but crash or hang."""

from collections import Counter

from conformance.cases import Task
from conformance.files.results import Status

# A hang costs far more time than a crash, so it counts for more.
_STRIKES = {"crashed": 1, "timeout": 4}
_METHOD_LIMIT, _BACKEND_LIMIT, _STREAK_LIMIT = 10, 20, 200


class Patience:
    """A method that has never answered is given up on, but for one case of each format.

    If no method of the backend has answered, each further method gets one case. A backend that has answered is given
    up on only after a long streak, as when its device is gone.
    """

    def __init__(self) -> None:
        self._strikes: Counter[tuple[str, ...]] = Counter()
        self._losses: Counter[tuple[str, ...]] = Counter()
        self._answered: set[tuple[str, ...]] = set()

    def exhausted(self, task: Task) -> str | None:
        """Why the task is not to be run, if so."""
        backend, method, variant = _scopes(task)
        limit = _STREAK_LIMIT if backend in self._answered else _BACKEND_LIMIT
        if self._strikes[backend] >= limit and self._losses[method]:
            return f"gave up on {task.backend.name}: it crashed or hung on {self._losses[backend]} cases in a row"
        if method not in self._answered and self._strikes[method] >= _METHOD_LIMIT and self._losses[variant]:
            return f"gave up on {task.backend.name}.{method[1]}: it crashed or hung on every case that it was given"
        return None

    def note(self, task: Task, status: Status) -> None:
        for scope in _scopes(task):
            if status in _STRIKES:
                self._strikes[scope] += _STRIKES[status]
                self._losses[scope] += 1
            elif status in ("passed", "failed"):
                self._answered.add(scope)
                del self._strikes[scope], self._losses[scope]


def _scopes(task: Task) -> tuple[tuple[str, ...], ...]:
    names = (*task.key[1:], task.case.op_name, str(task.case.values.get(task.case.op.variant)))
    return names[:1], names[:3], names
