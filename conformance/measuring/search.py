"""The tightest arithmetic under which every sample passes.

Samples are judged in turn. One that fails joins the counter-examples, and the search moves on to the cheapest
declaration that passes all of those.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.diagnosis.declarations import ROUNDED, is_gross
from conformance.judging.standard import identical
from conformance.measuring import evidence
from conformance.measuring.accumulator import narrow_accumulator
from conformance.measuring.rounding import against_rounding, loses_more
from conformance.measuring.samples import Bench, Sample
from conformance.op import Refuted

_Step = Mapping[str, Any]
# How much each field lets through. A convention, which is checked exactly, costs 1.
_COSTS = {
    "flush_subnormals": 2, "split_k": 2, "normalized_probabilities": 2, "probabilities": 3, "intermediates": 6,
    "operands": 6, "accumulator_bits": 2,
}  # fmt: skip
# Each later value of these admits all that an earlier one does.
_NESTED = ("flush_subnormals", "split_k", "normalized_probabilities", "accumulator_bits", "activation_block")
_HOPPER_BITS = 14
# Activations in 8 bits lose a small term beside a large one too.
_LEAST_BESIDE_INT8 = 10


@dataclass(frozen=True)
class Measured:
    """`numerics` is None if no legal arithmetic explains the kernel.

    Attributes:
        unexplained: Then a sample that none passes, under the arithmetic that explained those before it.
        reason: Or else why its errors are no roundings, though they fit under some limits.
        follows_input: Its intermediates are of its input's type, whichever that is.
        unseen: The fields that it needs, though no call shows them at work. They are never advised.
    """

    numerics: Numerics | None
    samples: int = 0
    unexplained: tuple[Sample, Numerics] | None = None
    reason: str = ""
    has_wrong_constant: bool = False
    follows_input: bool = False
    unseen: Sequence[str] = ()


def measure(bench: Bench, declared: Numerics) -> Measured:
    """`declared` only breaks ties between equally tight arithmetics."""
    with np.errstate(all="ignore"):
        try:
            return _Search(bench, declared).run()
        except Refuted as refuted:
            return Measured(None, reason=f"{refuted.cause}, in a call that it had answered before")


class _Search:
    def __init__(self, bench: Bench, declared: Numerics) -> None:
        self.bench, self.declared = bench, declared
        self.hard: list[Sample] = []
        self.seen: list[Sample] = []

    def run(self) -> Measured:
        numerics, varies = Numerics(), False
        for sample in self.bench.samples():
            self.seen.append(sample)
            for each in (sample, *self._varied(sample)):
                varies |= each is not sample
                if (found := self._admit(each, numerics)) is None:
                    return Measured(None, len(self.seen), (each, numerics))
                numerics = found
        while failed := next((sample for sample in self.seen if not self._passes(sample, numerics)), None):
            if (found := self._admit(failed, numerics)) is None:
                return Measured(None, len(self.seen), (failed, numerics))
            numerics = found
        if not self.seen:
            return Measured(None, reason="it answers no call")
        return self._on_evidence(replace(numerics, deterministic=not varies))

    def _on_evidence(self, numerics: Numerics) -> Measured:
        """Every sample passes under it, which a small fault may do too."""
        samples, count = list(dict.fromkeys([*self.hard, *self.seen])), len(self.seen)
        unseen = list[str]()
        for name in (name for name in ROUNDED if name in numerics.declared()):
            tighter, half = (replace(numerics, **{name: each}) for each in ("float32", "float16"))  # type: ignore[arg-type]
            if factor := evidence.wrong_constant(samples, tighter):
                factor = evidence.wrong_constant(samples, self.declared) or factor
                return Measured(None, count, reason=factor, has_wrong_constant=True)
            if doubt := against_rounding(samples, numerics, [tighter]):
                return Measured(
                    None, count, reason=f"its errors fit under {name}={getattr(numerics, name)!r}, but {doubt}"
                )
            if getattr(numerics, name) == "bfloat16" and against_rounding(samples, numerics, [tighter, half]):
                unseen.append(name)
        flushing = evidence.flushing(samples, numerics) if numerics.flush_subnormals else "seen"
        if flushing == "in part":
            return Measured(None, count, reason="it makes some subnormal results zero, and keeps others")
        unseen += ["flush_subnormals"] * (flushing == "unseen")
        unseen += [name for name in ("split_k", "normalized_probabilities") if getattr(numerics, name)]
        return Measured(numerics, count, follows_input=self._follows_input(numerics), unseen=unseen)

    def _varied(self, sample: Sample) -> list[Sample]:
        """A second call, if it gives other bits. Only sums of many terms can."""
        if not (sample.problem.dense and sample.problem.params.flops()):
            return []
        again = Sample(sample.title, sample.problem, sample.call, sample.pattern)
        if identical(sample.outputs(), again.outputs()):
            return []
        self.seen.append(again)
        return [again]

    def _passes(self, sample: Sample, numerics: Numerics) -> bool:
        passes = sample.passes(numerics) and not loses_more(sample, numerics)
        if passes and sample not in self.hard:
            sample.problem.forget()
        return passes

    def _admit(self, sample: Sample, numerics: Numerics) -> Numerics | None:
        if self._passes(sample, numerics):
            return numerics
        self.hard.insert(0, sample)
        if is_gross(sample.problem, sample.pattern, sample.outputs()):
            return None
        return next(self._explanations(), None)

    def _explains(self, numerics: Numerics) -> bool:
        return all(self._passes(sample, numerics) for sample in self.hard)

    def _explanations(self) -> Iterator[Numerics]:
        options = {name: steps for name in self.bench.op.relaxations if (steps := self._steps(name))}
        loosest = {name: steps[-1] for name, steps in options.items() if name in _NESTED}
        ranked = [
            [(0.0, {}), *((self._cost(name, rank, step), step) for rank, step in enumerate(steps))]
            for name, steps in options.items()
        ]
        if "activation_block" in options:  # its roundings were seen one by one
            ranked[list(options).index("activation_block")].pop(0)
        for choice in sorted(itertools.product(*ranked), key=lambda choice: sum(cost for cost, _ in choice)):
            chosen = dict(zip(options, (step for _, step in choice), strict=True))
            if self._explains(_joined(chosen | loosest)) and self._explains(numerics := _joined(chosen)):
                yield numerics

    def _cost(self, name: str, rank: int, step: _Step) -> float:
        cost = _COSTS.get(name, 1) * (1 + rank / 4)
        if name == "probabilities" and step[name].startswith("e"):
            cost = 9 + 3 * step[name].startswith("e5")
        if name == "accumulator_bits":
            cost += (step["promote_every"] is None) + 20 * (step[name] < _HOPPER_BITS)
        return cost - 0.01 * (getattr(self.declared, name) == step[name])

    def _steps(self, name: str) -> Sequence[_Step]:
        """The values of a field that there is evidence for, tightest first."""
        values = self.bench.op.relaxations[name]
        if name in ("accumulator_bits", "promote_every"):
            return self._accumulators if name == "accumulator_bits" else []
        if name == "activation_block":
            return [{name: block, "activation_format": element} for block, element in self._blocks]
        if name == "offsets":
            values = evidence.offset_types(self.hard, values)
        elif name in ("min_scale", "zero_scale"):
            values = [value for value in evidence.stand_ins(self.hard, values) if value <= 1]
        return [{name: value} for value in values]

    @cached_property
    def _blocks(self) -> list[tuple[int, str]]:
        try:
            return list(filter(None, [evidence.activation_block(self.bench)]))
        except Refuted:
            return []

    @cached_property
    def _accumulators(self) -> list[_Step]:
        """As probed; and never promoted, since a kernel may split the probe's sum and not a larger one."""
        try:
            found = (
                None
                if "activation_block" in self.bench.op.relaxations and self._blocks
                else narrow_accumulator(self.bench)
            )
        except Refuted:
            return []
        if found and found.bits < _LEAST_BESIDE_INT8 and "activation_block" in self.bench.op.relaxations:
            return []
        periods = dict.fromkeys([found.promote_every, None]) if found else ()
        return [{"accumulator_bits": found.bits, "promote_every": period} for period in periods if found]

    def _follows_input(self, numerics: Numerics) -> bool:
        """Whether its narrow type is that of its input, where it claims several."""
        dtypes = {sample: vars(sample.problem.params).get("dtype") for sample in self.seen}
        own = replace(numerics, intermediates="input")
        if numerics.intermediates == "float32" or len(set(dtypes.values())) < 2:
            return False
        return all(self._passes(sample, own.on(str(dtype))) for sample, dtype in dtypes.items())


def _joined(steps: Mapping[str, _Step]) -> Numerics:
    return Numerics(**{name: value for step in steps.values() for name, value in step.items()})
