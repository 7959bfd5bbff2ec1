"""A failure suggests a declaration only if the method was measured to have that arithmetic."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from conformance.api import Numerics
from conformance.cases import Task
from conformance.cases.precision import precision_class
from conformance.diagnosis.declarations import advice, could_be_declared, is_gross, looser_fields, widened
from conformance.engine.outcome import Outcome
from conformance.judging.repeats import VARYING
from conformance.judging.standard import Standard
from conformance.measuring import Measured
from conformance.op import Finding

# After so many failures that no arithmetic admits, a method has a fault, and measuring it would give nothing.
_MOST_HOPELESS = 3


class Adviser:
    """Each method is measured at most once, so all its failures give the same advice."""

    def __init__(self, measure: Callable[[Task], Measured]) -> None:
        self._measure = measure
        self._measured: dict[object, Measured] = {}
        self._hopeless = Counter[object]()

    @np.errstate(all="ignore")
    def advised(self, failure: Outcome) -> Outcome:
        task, problem, verdict = failure.task, failure.problem, failure.verdict
        if problem is None or task.method is None or problem.examiner:
            return failure
        declared, key = task.method.numerics, (task.backend.spec, task.method.key)
        varies = verdict.measure.check == "repeat" and VARYING in verdict.findings
        if not (varies or (verdict.call and not any(finding.between_calls for finding in verdict.findings))):
            return failure
        if any(finding.inexcusable for finding in verdict.findings):
            self._hopeless[key] = _MOST_HOPELESS
            self._measured.pop(key, None)
        if key not in self._measured:
            if not varies and is_gross(problem, task.case.pattern, verdict.outputs):
                self._hopeless[key] = _MOST_HOPELESS
            if self._hopeless[key] >= _MOST_HOPELESS:
                return failure
            if not (varies or could_be_declared(problem, verdict.outputs, declared)):
                self._hopeless[key] += 1
                return failure
            self._measured[key] = replace(self._measure(task), unexplained=None)
        measured, findings = self._measured[key], verdict.findings
        if measured.has_wrong_constant:
            stated = [replace(each, faint=True) if each.text.endswith("the reference") else each for each in findings]
            findings = [Finding(measured.reason, cause=True, keyed=False), *stated]
        elif (needed := _needed(declared, measured)) and _would_pass(failure, needed, varies):
            what, how = advice(declared, needed)
            # A sum's losses can look like another rounding of its result.
            is_summed = not {"activation_block", "accumulator_bits"}.isdisjoint(looser_fields(needed, declared))
            named = [each for each in findings if (each.cause and not is_summed) or varies]
            findings = [*named, what, *(replace(each, faint=True) for each in findings if each not in named), how]
        return replace(failure, verdict=replace(verdict, findings=findings))


def _needed(declared: Numerics, measured: Measured) -> Numerics | None:
    if measured.numerics and set(looser_fields(measured.numerics, declared)).isdisjoint(measured.unseen):
        return widened(declared, measured.numerics)
    return None


def _would_pass(failure: Outcome, needed: Numerics, varies: bool) -> bool:
    problem = failure.problem
    if problem is None or failure.task.method is None or precision_class(needed, problem.op.name) is None:
        return False
    if varies:
        return not needed.deterministic
    return (
        problem.op.posed(problem, needed) is not problem.op.posed(problem, failure.task.method.numerics)
        or Standard(needed).judge(problem, failure.verdict.outputs).passed
    )
