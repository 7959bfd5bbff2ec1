"""Run all five checks on one problem."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Measure
from conformance.files.results import DECLARATION_CHECK
from conformance.judging.repeats import INTERMITTENT, VARYING, explain_difference, other_poison
from conformance.judging.standard import Judgement, Standard, checked_outputs, identical
from conformance.judging.vacuity import check_vacuity
from conformance.op import Burst, Call, Caller, Finding, Outputs, Problem, Refuted, Relation, Reply, Verdict

# Relations and the second poison cost further calls, so they are kept to problems up to this size.
SMALL_ELEMENTS = 1 << 20
_BURST = 16


def run_checks(problem: Problem, caller: Caller, standard: Standard, *, relations: bool = True) -> Verdict:
    """Raises `Refuted` for a fault that needs no limit to show it."""
    return _Examination(problem, caller, standard).run(relations)


def planned_calls(problem: Problem, *, relations: bool) -> tuple[list[Call], bool]:
    """What `run_checks` calls if all goes well, and whether that is all: of many repeats, none is listed."""
    first, count = problem.call, _repeat_count(problem)
    if count > _BURST:
        return [first], False
    related = _relations(problem) if relations and _is_small(problem) else []
    repeats = (_repeat(first, index) for index in range(count))
    return [first, *repeats, *(replace(first, arguments=relation.arguments) for relation in related)], True


def _is_small(problem: Problem) -> bool:
    return problem.once("small", lambda: problem.op.elements(problem.params) <= SMALL_ELEMENTS) and not (
        problem.driver or problem.brief
    )


def _repeat_count(problem: Problem) -> int:
    return problem.params.repeat or int(_is_small(problem))


def _repeat(first: Call, index: int) -> Call:
    return replace(first, poison=first.poison if index % 2 else other_poison(first), contended=index % 4 < 2)


def _relations(problem: Problem) -> list[Relation]:
    return problem.once("relations", lambda: list(problem.op.relations(problem, np.random.default_rng(0))))


def outputs_of(problem: Problem, caller: Caller, call: Call) -> Outputs:
    """Once the memory around them, and their shapes and dtypes, are found right."""
    return _sound_outputs(problem, caller(call))


def _sound_outputs(problem: Problem, reply: Reply) -> Outputs:
    if reply.faults:
        raise Refuted("memory", reply.faults[0], "; ".join(reply.faults[1:]))
    return checked_outputs(problem, reply)


@dataclass(frozen=True)
class _Examination:
    problem: Problem
    caller: Caller
    standard: Standard

    def call(self, call: Call) -> Outputs:
        return outputs_of(self.problem, self.caller, call)

    def run(self, relations: bool) -> Verdict:
        reply = self.caller(self.problem.call)
        outputs = _sound_outputs(self.problem, reply)
        judgement = self.standard.judge(self.problem, outputs)
        error = judgement.relative_error if self.standard.library is None else None
        return replace(self.conclude(reply, outputs, judgement, relations), relative_error=error)

    def conclude(self, reply: Reply, outputs: Outputs, judgement: Judgement, relations: bool) -> Verdict:
        """From the first call on."""
        problem, op, first = self.problem, self.problem.op, self.problem.call
        if not judgement.passed:
            return self.declared_departure(outputs) or _outside_limits(judgement, first, outputs)
        if failure := self.check_copies(first, reply):
            return failure
        failure = self.check_repeats(first, outputs, _repeat_count(problem))
        if failure is None and relations and _is_small(problem):
            failure = self.check_relations(first, outputs)
        failure = failure or check_vacuity(judgement, outputs, self.standard)
        return failure or Verdict(judgement.worst, details={"behaviour": op.behaviour(problem, outputs)})

    def declared_departure(self, outputs: Outputs) -> Verdict | None:
        """A method that is right under its declaration cannot agree with a library whose answer that rules out."""
        library, numerics, own = self.standard.library, self.standard.numerics, replace(self.standard, library=None)
        if library is None or not own.judge(self.problem, outputs).passed or own.judge(self.problem, library).passed:
            return None
        if not Standard(Numerics()).judge(self.problem, library).passed:
            return None
        finding = Finding(f"no verdict: under {numerics!r}, the right answer is not the library's", cause=True)
        return Verdict(Measure(DECLARATION_CHECK, np.inf, ""), [finding], inconclusive=True)

    def check_copies(self, call: Call, reply: Reply) -> Verdict | None:
        """Those of a sample. They gather the greatest errors, so they are no fair sample themselves."""
        for copy in reply.copies:
            if not (judgement := replace(self.standard, statistical=False).judge(self.problem, copy)).passed:
                return _outside_limits(judgement, call, copy)
        return None

    def check_repeats(self, first: Call, outputs: Outputs, count: int) -> Verdict | None:
        """The same call again, with the other poison in the memory around it, and on a busy device."""
        for call, reply in self.repeats(first, count):
            again = _sound_outputs(self.problem, reply)
            if failure := self.check_copies(call, reply):
                return failure
            if identical(outputs, again):
                continue
            judgement = self.standard.judge(self.problem, again)
            if not judgement.passed:
                return _outside_limits(judgement, call, again)
            if self.standard.numerics.deterministic:
                findings = explain_difference(self.call, call, again) or [VARYING]
                return Verdict(Measure("repeat", np.inf, "the same call gave different results"), findings)
        return None

    def repeats(self, first: Call, count: int) -> Iterator[tuple[Call, Reply]]:
        """Many are made in bursts, which cost a device far fewer round trips."""
        can_burst = first.driver is None and not (first.layouts or self.problem.params.in_place)
        can_burst = can_burst and count > _BURST and self.problem.op.elements(self.problem.params) <= SMALL_ELEMENTS
        single = _BURST if can_burst else count
        for index in range(single):
            call = _repeat(first, index)
            yield call, self.caller(call)
        for done in range(single, count, _BURST):
            reply = self.caller(replace(first, driver=Burst(min(count - done, _BURST))))
            for outputs in (reply.outputs, *reply.copies):
                yield first, replace(reply, outputs=outputs, copies=())

    def check_relations(self, first: Call, outputs: Outputs) -> Verdict | None:
        problem = self.problem
        for relation in _relations(problem):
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


def _outside_limits(judgement: Judgement, call: Call, outputs: Outputs) -> Verdict:
    return Verdict(judgement.worst, call=call, outputs=outputs, comparisons=judgement.comparisons)
