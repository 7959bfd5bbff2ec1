"""Say what is wrong, by experiments on a failed call: other memory, another layout, known faults."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from conformance.bounds import Expected, error_shares
from conformance.diagnosis import places
from conformance.diagnosis.dependence import dependence
from conformance.diagnosis.factors import constant_factor
from conformance.diagnosis.isolate import wrong_weight
from conformance.diagnosis.operands import common_hypotheses
from conformance.diagnosis.values import describe_values, multiple
from conformance.formats import Array, store
from conformance.judging.repeats import INTERMITTENT, Rerun, explain_difference
from conformance.judging.standard import Judgement, Standard
from conformance.judging.statistics import measured_gain
from conformance.op import LEAST_EVIDENCE, Call, Finding, Hypothesis, Outputs, Problem, Refuted

# Each hypothesis costs a reference, so larger problems get none.
_EXPERIMENT_ELEMENTS = 1 << 21
# Nearer to its limit than this, a failure may go away with any change of the arguments.
_CLEAR_SHARE, _FAR = 8, 0.5
_Hypotheses = Callable[[Problem, Outputs], Iterator[Hypothesis]]


def diagnose(
    judgement: Judgement, standard: Standard, rerun: Rerun | None, call: Call, outputs: Outputs, *, deep: bool = False
) -> list[Finding]:
    """The cause if the evidence shows one, and then the place. Without `rerun`, the outputs are all that there is."""
    problem, op = judgement.problem, judgement.problem.op
    expected, got = next(
        (pair for pair in judgement.comparisons if pair[0].wrong(pair[1]).any()), judgement.comparisons[0]
    )
    wrong = expected.wrong(got)
    values, where, inputs = list(describe_values(expected, got)), list[Finding](), list[Finding]()
    if wrong.any():
        where = [*places.by_part(wrong, op.labels(problem)), *places.by_index(wrong, expected.axes)]
        features = [*op.features(problem), ("the reference's magnitude", np.abs(expected.estimate.value))]
        inputs = list(places.by_feature(wrong, features))
    if not values and (gain := measured_gain(expected, got)):
        values = [multiple(expected.name, gain, "on average ")]
    if not (values and values[0].cause) and (factor := constant_factor(expected, got)):
        kind = multiple(expected.name, 1).kind
        values, where, inputs = ([replace(each, faint=True) for each in part] for part in (values, where, inputs))
        values.insert(0, Finding(kind, factor, keyed=False))
    if rerun is not None and (between := _between_calls(problem, standard, rerun, call, outputs)):
        return between + where * between[0].between_calls
    if op.elements(problem.params.costed()) > _EXPERIMENT_ELEMENTS:
        return values + where + inputs
    experiments = _Experiments(problem, outputs, standard, rerun, _worst_row(expected, got, wrong))
    has_values = any(np.any(got) for _, got in judgement.comparisons)
    if has_values and (cause := experiments.matching_fault(judgement, op.hypotheses)):
        return [cause]
    if np.any(wrong) and not np.isfinite(got[wrong]).any():
        values = experiments.overflow() + values
    if values and values[0].cause:
        return values + where
    weight = wrong_weight(problem, experiments.plain, rerun) if op.is_product and rerun else None
    evidence = [*values, *where, weight] if weight else values + where + inputs
    if deep and has_values and got.size >= LEAST_EVIDENCE and (cause := experiments.in_depth(judgement)):
        return [
            replace(cause, keyed=False),
            *(each if each in where else replace(each, faint=True) for each in evidence),
        ]
    return evidence


def _between_calls(problem: Problem, standard: Standard, rerun: Rerun, call: Call, outputs: Outputs) -> list[Finding]:
    """What shows when the call is made again: on other strides, in other memory, or just as it was."""
    if (
        call.layouts
        and standard.judge(problem, rerun(replace(call, layouts={}))).passed
        and not standard.judge(problem, rerun(call)).passed
    ):
        kind, layout = "wrong only when its input is not contiguous and aligned", next(iter(call.layouts.values()))
        return [Finding(kind, f"wrong only on {layout} input", cause=True)]
    if memory := explain_difference(rerun, call, outputs, standard.numerics.deterministic):
        return memory
    if not standard.numerics.deterministic and standard.judge(problem, rerun(call)).passed:
        return [INTERMITTENT]
    return []


def _worst_row(expected: Expected, got: Array, wrong: Array) -> int | None:
    if not wrong.any():
        return None
    return int(np.unravel_index(np.argmax(np.where(wrong, error_shares(expected, got), -1.0)), wrong.shape)[0])


@dataclass(frozen=True)
class _Experiments:
    """Explanations are tried on the worst `row`, on the whole call, and on a control: random data of that shape."""

    problem: Problem
    outputs: Outputs
    standard: Standard
    rerun: Rerun | None
    row: int | None

    @cached_property
    def plain(self) -> Standard:
        return Standard(self.standard.numerics)

    @cached_property
    def control(self) -> tuple[Problem, Outputs] | None:
        """The same call on the op's first input pattern that goes with these parameters, and its outputs."""
        problem, patterns = self.problem, self.problem.op.patterns
        allowed = (name for name in patterns if not any(problem.op.objections(problem.params, name)))
        if problem.dense or self.rerun is None or (name := next(allowed, None)) is None:
            return None
        pattern = patterns[name]
        built = problem.once(("control", name), lambda: pattern.first_call(problem.params, np.random.default_rng(0)))
        other = replace(problem.changed(**built), dense=pattern.dense)
        try:
            return other, self.rerun(Call(other.arguments))
        except Refuted:
            return None

    def _fits(self, hypothesis: Hypothesis, problem: Problem, outputs: Outputs) -> bool:
        """A fault explains nothing if its limits are so wide, as when all overflows, that they admit any answer."""
        faulty, outputs = hypothesis.problem or problem, hypothesis.outputs or outputs
        can_focus = self.row is not None and faulty.op.can_focus
        if can_focus and not self.plain.judge(replace(faulty.changed(), focus=self.row), outputs).passed:
            return False
        judgement = self.plain.judge(faulty, outputs)
        if hypothesis.problem is None:
            return judgement.passed
        if all(np.all(expected.unbound | (expected.ideal == 0)) for expected, _ in judgement.comparisons):
            return False
        return judgement.passed and faulty.op.distance(faulty, outputs, judgement.comparisons) < _FAR

    def _confirmed(self, causes: list[str], hypotheses: _Hypotheses) -> list[str]:
        if not causes or self.control is None:
            return causes
        on_control = (each for each in hypotheses(*self.control) if each.cause in causes)
        fits = [(hypothesis.cause, self._fits(hypothesis, *self.control)) for hypothesis in on_control]
        return [cause for cause in causes if (cause, True) in fits or (cause, False) not in fits]

    def matching_fault(self, judgement: Judgement, hypotheses: _Hypotheses) -> Finding | None:
        """The known fault under which the outputs pass. If several do, all are named and none is chosen."""
        if judgement.worst.share < 1.5 and self.problem.dense:
            return None  # so near to its limit, any small change might pass
        tried = hypotheses(self.problem, self.outputs)
        fitting = {each.cause: each for each in tried if self._fits(each, self.problem, self.outputs)}
        causes = self._confirmed(list(fitting), hypotheses)
        if len(causes) > 1:
            return Finding(causes[0], "fits each of: " + "; ".join(causes[:3]), ambiguous=True)
        return Finding(causes[0], cause=True, inexcusable=fitting[causes[0]].inexcusable) if causes else None

    def in_depth(self, judgement: Judgement) -> Finding | None:
        """The faults that any op can have; and failing those, what the fault depends on."""

        def rare(problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
            return itertools.chain(problem.op.rare_hypotheses(problem, outputs), common_hypotheses(problem, outputs))

        if (found := self.matching_fault(judgement, rare)) and not found.ambiguous:
            return found
        is_clear = self.rerun is not None and judgement.worst.share > _CLEAR_SHARE
        return dependence(self.problem, self._passes_with) if is_clear else None

    def _passes_with(self, **arguments: Any) -> bool:
        assert self.rerun is not None
        changed = self.problem.changed(**arguments)
        try:
            return self.plain.judge(changed, self.rerun(Call(changed.arguments))).passed
        except Refuted:
            return False

    def overflow(self) -> list[Finding]:
        """NaN or Inf that goes away when the activations are made smaller."""
        name = self.problem.op.linear_in
        if name is None or self.rerun is None or np.abs(self.problem.values(name)).max(initial=0) < 16:
            return []
        smaller = self.problem.changed(
            **{name: store(self.problem.values(name) / 256, self.problem.arguments[name].dtype.name)}
        )
        if not self.plain.judge(smaller, self.rerun(Call(smaller.arguments))).passed:
            return []
        return [
            Finding("an intermediate overflows", f"an intermediate overflows: with {name} / 256 it passes", cause=True)
        ]
