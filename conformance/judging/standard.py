"""Hold one call's outputs to an op's error model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Measure, check_elements
from conformance.formats import dtype_name, load
from conformance.judging.agreement import centred_on, check_tolerances
from conformance.judging.statistics import check_statistics
from conformance.op import Comparison, Outputs, Problem, Refuted, Reply


@dataclass(frozen=True)
class Judgement:
    """The measures of one call, and the comparisons that they came from."""

    problem: Problem
    comparisons: Sequence[Comparison]
    measures: Sequence[Measure]

    @property
    def worst(self) -> Measure:
        """The first measure that failed, since later ones may follow from it; or else the nearest to its limit."""
        failed = [measure for measure in self.measures if not measure.passed]
        return failed[0] if failed else max(self.measures, key=lambda measure: measure.share)

    @property
    def passed(self) -> bool:
        return self.worst.passed

    @property
    def relative_error(self) -> float | None:
        """That of the worst output. It says nothing of a probe, nor of codes, which have no one right answer."""
        problem = self.problem
        if not (problem.dense and problem.op.has_fixed_limits and problem.focus is None):
            return None
        errors = (expected.relative_error(got) for expected, got in self.comparisons if not expected.saturate)
        return max((error for error in errors if error is not None), default=None)


@dataclass(frozen=True)
class Standard:
    """What outputs are held to.

    Attributes:
        tolerances: A suite's own `atol`, `rtol` or `nmse`, on top of the derived limits.
        library: The outputs of the library that the case names as its reference.
        statistical: Errors are also judged together, and not only one by one.
        has_class: Some precision class admits the numerics.
    """

    numerics: Numerics
    tolerances: Mapping[str, float] = field(default_factory=dict)
    library: Outputs | None = None
    statistical: bool = True
    has_class: bool = True

    def judge(self, problem: Problem, outputs: Outputs) -> Judgement:
        """The first reading of the problem that passes, or else the first."""
        failed = []
        for numerics in self._arithmetics(problem):
            for reading in problem.op.readings(problem, numerics):
                judgement = self._judge(reading, outputs, numerics)
                if judgement.passed:
                    return judgement
                failed.append(judgement)
        return failed[0]

    def anticipate(self, problem: Problem) -> None:
        """Work out what `judge` will need first, as far as it does not hang on the outputs."""
        if problem.op.has_fixed_limits:
            problem.op.anticipate(problem.op.readings(problem, self.numerics)[0], self.numerics)

    def _arithmetics(self, problem: Problem) -> Iterator[Numerics]:
        """bfloat16 is the narrowest type of a kernel that computes in its data's type, but float16 has less range."""
        yield self.numerics
        dtype = getattr(problem.params, "dtype", None) or getattr(problem.params, "out_dtype", None)
        fields = [name for name in ("intermediates", "probabilities") if getattr(self.numerics, name) == "bfloat16"]
        if fields and dtype == "float16":
            changes: dict[str, Any] = dict.fromkeys(fields, "float16")
            yield replace(self.numerics, **changes)

    def _judge(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Judgement:
        comparisons = problem.op.compare(problem, outputs, numerics)
        if self.library is not None:
            theirs = problem.op.compare(problem, self.library, Numerics())
            pairs = zip(comparisons, theirs, strict=False)
            comparisons = [(centred_on(expected, *library), got) for (expected, got), library in pairs]
        measures = []
        for expected, got in comparisons:
            measures.append(check_elements(expected, got))
            if measures[-1].passed and self.statistical and problem.focus is None:
                measures += check_statistics(expected, got)
            measures += check_tolerances(expected, got, self.tolerances)
        return Judgement(problem, comparisons, measures)


def checked_outputs(problem: Problem, reply: Reply) -> Outputs:
    """A reply's outputs without their padding, once their number, shapes and dtypes are right."""
    wanted = problem.op.outputs(problem)
    if len(reply.outputs) != len(wanted):
        names = ", ".join(output.name for output in wanted)
        raise Refuted("contract", "returns the wrong number of tensors", f"got {len(reply.outputs)}, expected {names}")
    for output, got in zip(wanted, reply.outputs, strict=True):
        if dtype_name(got.dtype) != output.dtype:
            raise Refuted("contract", f"{output.name} has the wrong dtype", f"got {got.dtype}, expected {output.dtype}")
        if got.shape != output.shape:
            detail = f"got {list(got.shape)}, expected {list(output.shape)}"
            raise Refuted("contract", f"{output.name} has the wrong shape", detail)
    return problem.op.judged(problem, tuple(got[: each.rows] for each, got in zip(wanted, reply.outputs, strict=True)))


def identical(first: Outputs, second: Outputs) -> bool:
    """Whether two calls gave the same values. NaN's payload and the sign of zero do not count."""
    return all(
        one.tobytes() == other.tobytes() or np.array_equal(load(one), load(other), equal_nan=True)
        for one, other in zip(first, second, strict=True)
    )
