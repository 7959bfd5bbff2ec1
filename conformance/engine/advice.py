"""A failure suggests a declaration only if the method was measured to have that arithmetic."""

from collections.abc import Callable
from dataclasses import replace

from conformance.api import Numerics
from conformance.cases import Task
from conformance.cases.precision import precision_class
from conformance.diagnosis.declarations import advice, could_be_declared, widened
from conformance.engine.outcome import Outcome
from conformance.judging.repeats import VARYING
from conformance.judging.standard import Standard
from conformance.measuring import Measured


class Adviser:
    """Each method is measured at most once, so all its failures give the same advice."""

    def __init__(self, measure: Callable[[Task], Measured]) -> None:
        self._measure = measure
        self._needed: dict[object, Numerics | None] = {}

    def advised(self, failure: Outcome) -> Outcome:
        task, problem, verdict = failure.task, failure.problem, failure.verdict
        if problem is None or task.method is None or problem.examiner:
            return failure
        declared, key = task.method.numerics, (task.backend.spec, task.method.key)
        varies = verdict.measure.check == "repeat" and VARYING in verdict.findings
        if not (varies or (verdict.call and not any(finding.between_calls for finding in verdict.findings))):
            return failure
        if key not in self._needed:
            if not (varies or could_be_declared(problem, verdict.outputs, declared)):
                return failure
            measured = self._measure(task).numerics
            needed = measured and widened(declared, measured)
            self._needed[key] = (
                needed if needed and needed != declared and precision_class(needed, problem.op.name) else None
            )
        if (needed := self._needed[key]) is None:
            return failure
        is_posed_anew = problem.op.posed(problem, needed) is not problem
        if not (
            not needed.deterministic
            if varies
            else is_posed_anew or Standard(needed).judge(problem, verdict.outputs).passed
        ):
            return failure
        what, how = advice(declared, needed)
        named = [finding for finding in verdict.findings if finding.cause or varies]
        rest = [finding for finding in verdict.findings if finding not in named]
        return replace(failure, verdict=replace(verdict, findings=[*named, what, *rest, how]))
