"""The calls that a measurement rests on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from conformance.api import Numerics
from conformance.judging.standard import Judgement, Standard
from conformance.op import Comparison, Op, Outputs, Problem


@dataclass(eq=False)
class Sample:
    """A problem and what the kernel makes of it, to be judged under one arithmetic after another."""

    title: str
    problem: Problem
    call: Callable[[Problem], Outputs]
    pattern: str = ""
    _outputs: dict[bool, Outputs] = field(default_factory=dict)
    _shares: dict[Numerics, float] = field(default_factory=dict)

    def outputs(self, posed: Problem | None = None) -> Outputs:
        posed = posed or self.problem
        if (key := posed is self.problem) not in self._outputs:
            self._outputs[key] = self.call(posed)
        return self._outputs[key]

    def judge(self, numerics: Numerics) -> Judgement:
        posed = self.problem.op.posed(self.problem, numerics)
        return Standard(numerics).judge(posed, self.outputs(posed))

    def share(self, numerics: Numerics) -> float:
        """Its worst error over the limit."""
        if numerics not in self._shares:
            self._shares[numerics] = self.judge(numerics).worst.share
        return self._shares[numerics]

    @property
    def is_ordinary(self) -> bool:
        """Its data have no extremes of range and no rare values."""
        return self.pattern in ("normal", next(iter(self.problem.op.patterns))) and bool(self.outputs()[0].size)

    def passes(self, numerics: Numerics) -> bool:
        return self.share(numerics) <= 1


def failed_outputs(samples: Iterable[Sample], numerics: Numerics) -> Iterator[Comparison]:
    """The first wrong output of each sample that fails."""
    for sample in (sample for sample in samples if not sample.passes(numerics)):
        comparisons = sample.judge(numerics).comparisons
        yield next((pair for pair in comparisons if pair[0].wrong(pair[1]).any()), comparisons[0])


class Bench(Protocol):
    """One method, as a measurement reaches it."""

    @property
    def op(self) -> Op: ...

    def call(self, problem: Problem) -> Outputs:
        """Raises `Refuted` if it gives no outputs."""

    def samples(self) -> Iterator[Sample]:
        """Its cases, those that tell most first."""

    def variants(self, pattern: str, sizes: Mapping[str, Any]) -> Iterator[Problem]:
        """A problem near these sizes for each of its number formats."""
