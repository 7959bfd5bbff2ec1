"""A worker makes a problem's calls in one go, while the harness works out the reference."""

from collections.abc import Callable

import numpy as np

from conformance.cases import Task
from conformance.engine.outcome import Outcome
from conformance.engine.session import Session
from conformance.files.results import BACKEND_FAULTS
from conformance.judging.checks import planned_calls
from conformance.judging.standard import Standard
from conformance.op import Call, Problem


class Ahead:
    """The calls, and their order, are those that the checks would make one by one.

    After a failure the rest are wasted, and may disturb its diagnosis. So a method that has ever failed gets only
    the first call ahead, and so does one that has not yet passed.
    """

    def __init__(self) -> None:
        self._is_trusted: dict[object, bool] = {}

    def note(self, outcome: Outcome) -> None:
        if outcome.status in BACKEND_FAULTS:
            self._is_trusted[outcome.task.key[1:]] = False
        elif outcome.passed:
            self._is_trusted.setdefault(outcome.task.key[1:], True)

    def start(
        self,
        task: Task,
        problem: Problem,
        session: Session,
        standard: Standard,
        relations: bool,
        then: Callable[[], list[Call]],
    ) -> None:
        """`then` gives the calls that follow the five checks."""
        if problem.examiner or problem.driver or task.backend.device != "cpu" or not session.can_call_ahead:
            return
        with np.errstate(all="ignore"):
            calls = [problem.call]
            if self._is_trusted.get(task.key[1:]):
                calls, is_all = planned_calls(problem, relations=relations)
                calls += then() if is_all and not standard.numerics.batch_invariant else []
            session.call_ahead(calls)
            standard.anticipate(problem)
