"""Tensors of more than 2^31 elements: one small problem, repeated on the device.

Every tile has the small problem's answer, so that is the only reference needed. The first tile is judged, and some
of those that differ from it. A period that is odd keeps an index that wraps from landing on equal data.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from conformance.api import Numerics
from conformance.bounds.limits import Measure, check_elements
from conformance.formats.dtypes import numpy_dtype
from conformance.op.base import Pattern, Problem, Rng
from conformance.op.calls import Arguments, Call, Caller, Outputs, Refuted, TooLarge
from conformance.op.params import Params
from conformance.op.verdict import Finding, Verdict

_DRIVER = "conformance.executors.drivers:tiled"


@dataclass(frozen=True)
class Tiling:
    """`count` copies of some `arguments` along an `axis`, which with the outputs take up `bytes`."""

    arguments: tuple[str, ...]
    axis: int
    output_axis: int
    count: int
    bytes: int


@dataclass(frozen=True)
class Huge:
    """The `base` pattern with `period` in place of one `dimension`, along which the `arguments` are repeated."""

    base: Pattern
    dimension: str
    arguments: tuple[str, ...]
    period: int = 61
    axis: int = 0
    output_axis: int = 0

    @property
    def pattern(self) -> Pattern:
        return Pattern(self._build, self.base.dense, self._examine)

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        if pattern == "huge" and (not (size := getattr(p, self.dimension)) or size % self.period):
            yield self.dimension, f"the input huge needs {self.dimension} to be a multiple of {self.period}"

    def _small(self, p: Params) -> Params:
        return Params(**vars(p) | {self.dimension: self.period})

    def _build(self, p: Params, rng: Rng) -> Arguments:
        return self.base.first_call(self._small(p), rng)

    def _examine(self, problem: Problem, caller: Caller, numerics: Numerics) -> Verdict:
        small = problem.once("tile", lambda: replace(problem.changed(), params=self._small(problem.params)))
        names = tuple(name for name in self.arguments if small.arguments[name] is not None)
        size = sum(small.arguments[name].nbytes for name in names)
        size += sum(math.prod(output.shape) * numpy_dtype(output.dtype).itemsize for output in small.op.outputs(small))
        count = getattr(problem.params, self.dimension) // self.period
        tiling = Tiling(names, self.axis, self.output_axis, count, count * size)
        report = caller(Call({**small.arguments, "tiling": tiling}, driver=_DRIVER)).report
        if isinstance(report, str):
            raise TooLarge(report)
        worst = Measure("elements", 0.0)
        for index, outputs in report:
            measure = _measure(small, outputs, numerics)
            if not measure.passed:
                start = index * self.period
                findings = [Finding("wrong only far into a huge tensor, as with a 32-bit index")]
                message = f"in the {self.period} from {self.dimension} = {start}: {measure.message}"
                return Verdict(replace(measure, message=message), findings if index else [])
            worst = max(worst, measure, key=lambda measure: measure.share)
        return Verdict(worst)


def _measure(small: Problem, outputs: Outputs, numerics: Numerics) -> Measure:
    """The worst element of one tile, under the reading that suits it best."""
    wanted = [(output.shape, np.dtype(numpy_dtype(output.dtype))) for output in small.op.outputs(small)]
    if [(output.shape, output.dtype) for output in outputs] != wanted:
        raise Refuted("contract", "an output has the wrong shape or dtype")
    readings = (small.op.compare(reading, outputs, numerics) for reading in small.op.readings(small, numerics))
    worst = (max((check_elements(*pair) for pair in pairs), key=lambda measure: measure.share) for pairs in readings)
    return min(worst, key=lambda measure: measure.share)
