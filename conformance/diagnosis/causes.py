"""Say what is wrong, by experiments on a failed call: other memory, another layout, known faults, looser numerics."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Expected, error_shares
from conformance.diagnosis import places
from conformance.diagnosis.declarations import looser_declaration
from conformance.diagnosis.isolate import wrong_weight
from conformance.diagnosis.values import describe_values, falls_short, is_gross, multiple
from conformance.formats import Array, store
from conformance.judging.repeats import INTERMITTENT, Rerun, explain_difference
from conformance.judging.standard import Judgement, Standard
from conformance.judging.statistics import measured_gain
from conformance.op import Call, Finding, Hypothesis, Outputs, Problem, Refuted

# Each hypothesis and each looser declaration costs a reference, so larger problems get none.
_EXPERIMENT_ELEMENTS = 1 << 21


def diagnose(judgement: Judgement, standard: Standard, rerun: Rerun, call: Call, outputs: Outputs) -> list[Finding]:
    """The cause if the evidence shows one, then the place, then a declaration that would pass."""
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
    if (
        call.layouts
        and standard.judge(problem, rerun(replace(call, layouts={}))).passed
        and not standard.judge(problem, rerun(call)).passed
    ):
        kind, layout = "wrong only when its input is not contiguous and aligned", next(iter(call.layouts.values()))
        return [Finding(kind, f"wrong only on {layout} input", cause=True)]
    if memory := explain_difference(rerun, call, outputs, standard.numerics.deterministic):
        return memory + where
    if not standard.numerics.deterministic and standard.judge(problem, rerun(call)).passed:
        return [INTERMITTENT, *where]
    if op.elements(problem.params) > _EXPERIMENT_ELEMENTS:
        return values + where + inputs
    experiments = _Experiments(problem, outputs, standard, rerun, _worst_row(expected, got, wrong))
    if any(np.any(got) for _, got in judgement.comparisons) and (cause := experiments.matching_fault(judgement)):
        return [cause]
    if np.any(wrong) and not np.isfinite(got[wrong]).any():
        values = experiments.overflow() + values
    looser = looser_declaration(
        op, standard.numerics, experiments.share, one_sided=falls_short(expected, got), gross=is_gross(expected, got)
    )
    if values and values[0].cause:
        return values + where + looser[1:]
    if op.is_product and (weight := wrong_weight(problem, experiments.plain, rerun)):
        return [*values, *where, weight, *looser[1:]]
    if looser and where and np.mean(wrong) < 0.05 and judgement.worst.share > 2:
        return values + where + inputs  # a fault in one place, which wider limits would only hide
    return looser[:1] + values + where + inputs + looser[1:]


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
    rerun: Rerun
    row: int | None

    @cached_property
    def plain(self) -> Standard:
        return Standard(self.standard.numerics)

    @cached_property
    def control(self) -> tuple[Problem, Outputs] | None:
        return None if self.problem.dense else self._call_on(next(iter(self.problem.op.patterns)))

    @cached_property
    def witnesses(self) -> list[tuple[Problem, Outputs]]:
        """The calls that a looser declaration must also explain. Wide limits hide a fault on all but the probes."""
        return [call for call in (self.control, *map(self._call_on, self.problem.op.exact_patterns)) if call]

    def _call_on(self, name: str) -> tuple[Problem, Outputs] | None:
        """The same call on the input pattern `name`, and its outputs."""
        problem, pattern = self.problem, self.problem.op.patterns[name]
        if any(problem.op.objections(problem.params, name)):
            return None
        built = problem.once(("control", name), lambda: pattern.first_call(problem.params, np.random.default_rng(0)))
        other = replace(problem.changed(**built), dense=pattern.dense)
        try:
            return other, self.rerun(Call(other.arguments))
        except Refuted:
            return None

    def _fits(self, hypothesis: Hypothesis, problem: Problem, outputs: Outputs) -> bool:
        return self._share(self.plain, hypothesis.problem or problem, hypothesis.outputs or outputs) <= 1

    def _share(self, standard: Standard, problem: Problem, outputs: Outputs) -> float:
        if self.row is not None and problem.op.can_focus:
            on_row = standard.judge(replace(problem.changed(), focus=self.row), outputs).worst
            if not on_row.passed:
                return on_row.share
        return standard.judge(problem, outputs).worst.share

    def _confirmed(self, causes: list[str]) -> list[str]:
        if not causes or self.control is None:
            return causes
        on_control = (each for each in self.problem.op.hypotheses(*self.control) if each.cause in causes)
        refuted = {hypothesis.cause for hypothesis in on_control if not self._fits(hypothesis, *self.control)}
        return [cause for cause in causes if cause not in refuted]

    def matching_fault(self, judgement: Judgement) -> Finding | None:
        """The known fault under which the outputs pass. If several do, all are named and none is chosen."""
        if judgement.worst.share < 1.5 and self.problem.dense:
            return None  # so near to its limit, any small change might pass
        hypotheses = self.problem.op.hypotheses(self.problem, self.outputs)
        fitting = dict.fromkeys(each.cause for each in hypotheses if self._fits(each, self.problem, self.outputs))
        causes = self._confirmed(list(fitting))
        if len(causes) > 1:
            return Finding(causes[0], "fits each of: " + "; ".join(causes[:3]), ambiguous=True)
        return Finding(causes[0], cause=True) if causes else None

    def share(self, numerics: Numerics) -> float:
        """The worst share of a limit under another declaration, which the witnesses must pass too."""
        share = self._share(replace(self.standard, numerics=numerics), self.problem, self.outputs)
        if share <= 1 and not all(Standard(numerics).judge(*call).passed for call in self.witnesses):
            return np.inf
        return share

    def overflow(self) -> list[Finding]:
        """NaN or Inf that goes away when the activations are made smaller."""
        name = self.problem.op.linear_in
        if name is None or np.abs(self.problem.values(name)).max(initial=0) < 16:
            return []
        smaller = self.problem.changed(
            **{name: store(self.problem.values(name) / 256, self.problem.arguments[name].dtype.name)}
        )
        if not self.plain.judge(smaller, self.rerun(Call(smaller.arguments))).passed:
            return []
        return [
            Finding("an intermediate overflows", f"an intermediate overflows: with {name} / 256 it passes", cause=True)
        ]
