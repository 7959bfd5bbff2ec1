"""Run all five checks on one problem."""

from dataclasses import dataclass, replace

import numpy as np

from conformance.bounds.limits import Measure
from conformance.diagnosis.causes import INTERMITTENT, diagnose, explain_difference
from conformance.diagnosis.error_map import error_map
from conformance.diagnosis.values import describe_values
from conformance.judging.standard import Judgement, Standard, checked_outputs, identical
from conformance.op.base import Problem
from conformance.op.calls import Call, Caller, Outputs, Refuted
from conformance.op.relations import Relation
from conformance.op.verdict import Finding, Verdict

# Relations and the second poison cost further calls, so they are kept to problems up to this size.
SMALL_ELEMENTS = 1 << 20


def examine(
    problem: Problem, caller: Caller, standard: Standard, *, relations: bool = True, explain: bool = True
) -> Verdict:
    """Judge a backend, reached through `caller`, on one problem. A failure is diagnosed if `explain`."""
    with np.errstate(all="ignore"):
        try:
            if problem.examiner is not None:
                verdict = problem.examiner(problem, caller, standard.numerics)
                described = [finding for pair in verdict.comparisons for finding in describe_values(*pair)]
                return replace(verdict, findings=verdict.findings or described)
            return _Examination(problem, caller, standard, explain).run(relations)
        except Refuted as refuted:
            return Verdict(Measure(refuted.check, np.inf, refuted.detail), [Finding(refuted.cause)])


@dataclass(frozen=True)
class _Examination:
    problem: Problem
    caller: Caller
    standard: Standard
    explain: bool

    def call(self, call: Call) -> Outputs:
        reply = self.caller(call)
        if reply.faults:
            raise Refuted("memory", reply.faults[0], "; ".join(reply.faults[1:]))
        return checked_outputs(self.problem, reply)

    def run(self, relations: bool) -> Verdict:
        problem, op = self.problem, self.problem.op
        layout = getattr(problem.params, "layout", None)
        first = Call(problem.arguments, layouts=dict.fromkeys(op.laid_out, layout) if layout else {})
        outputs = self.call(first)
        judgement = self.standard.judge(problem, outputs)
        if not judgement.passed:
            return self.failure(judgement, first, outputs)
        small = op.elements(problem.params) <= SMALL_ELEMENTS
        failure = self.check_repeats(first, outputs, getattr(problem.params, "repeat", None) or int(small))
        if failure is None and small and relations:
            failure = self.check_relations(first, outputs)
        return failure or Verdict(judgement.worst, details={"behaviour": op.behaviour(problem, outputs)})

    def check_repeats(self, first: Call, outputs: Outputs, count: int) -> Verdict | None:
        """The same call again, with the other poison in the memory around it."""
        for index in range(count):
            call = replace(first, poison="nan" if index % 2 else "huge")
            again = self.call(call)
            if identical(outputs, again):
                continue
            judgement = self.standard.judge(self.problem, again)
            if not judgement.passed:
                return self.failure(judgement, call, again)
            if self.standard.numerics.deterministic:
                findings = explain_difference(self.call, call, again) or [Finding("results differ from call to call")]
                declaration = replace(self.standard.numerics, deterministic=False)
                findings.append(
                    Finding("looser", f"if that is intended, declare numerics={declaration!r}", advice=True)
                )
                return Verdict(Measure("repeat", np.inf, "the same call gave different results"), findings)
        return None

    def check_relations(self, first: Call, outputs: Outputs) -> Verdict | None:
        problem = self.problem
        related = problem.once("relations", lambda: list(problem.op.relations(problem, np.random.default_rng(0))))
        for relation in related:
            restored = self.restored(first, outputs, relation)
            if identical(outputs, restored):
                continue
            judgement = self.standard.judge(problem, restored)
            if not judgement.passed:
                message = f"{relation.description}: {judgement.worst.message}"
                by_chance = self.standard.judge(problem, self.restored(first, outputs, relation)).passed
                finding = INTERMITTENT if by_chance else Finding(f"wrong {relation.description}")
                return Verdict(Measure("relation", judgement.worst.share, message), [finding])
        return None

    def restored(self, first: Call, outputs: Outputs, relation: Relation) -> Outputs:
        """What the related call says that the first one's outputs are."""
        restored = relation.restore(self.call(replace(first, arguments=relation.arguments)))
        if relation.unrelated_rows is not None:
            for output, original in zip(restored, outputs, strict=True):
                output[relation.unrelated_rows] = original[relation.unrelated_rows]
        return restored

    def failure(self, judgement: Judgement, call: Call, outputs: Outputs) -> Verdict:
        findings = diagnose(judgement, self.standard, self.call, call, outputs) if self.explain else []
        details = {"error_map": error_map(judgement.comparisons)}
        return Verdict(judgement.worst, findings, details, call, outputs, judgement.comparisons)
