"""Tensors of more than 2^31 elements: one small problem, repeated on the device.

Every tile has the small problem's answer, so that is the only reference needed. The first tile is judged, and some
of those that differ from it. A period that is odd keeps an index that wraps from landing on equal data.
"""

import math
from dataclasses import replace
from functools import partial

from conformance.api import Numerics
from conformance.bounds import Measure, check_elements
from conformance.formats import numpy_dtype
from conformance.op import Call, Caller, Finding, Outputs, Pattern, Problem, Refuted, Tiling, Verdict


def huge(base: Pattern, axis: str, period: int = 61) -> Pattern:
    """The `base` pattern with `period` entries along an axis, along which it is then repeated."""
    pattern = Pattern(
        lambda p, rng: base.first_call(p.changed(**{axis: period}), rng), base.dense, partial(_examine, axis, period)
    )
    needed = f"the input huge needs {axis} to be a multiple of {period}"
    return pattern.needing(axis, lambda p: p.size_of(axis) and p.size_of(axis) % period == 0, needed)


def _tiling(small: Problem, axis: str, count: int) -> Tiling:
    p = small.params
    inputs = {name: place for name, tensor in p.input_tensors.items() if (place := tensor.place_of(axis)) is not None}
    size = sum(small.arguments[name].nbytes for name in inputs)
    size += sum(math.prod(output.shape) * numpy_dtype(output.dtype).itemsize for output in small.op.outputs(small))
    return Tiling(
        inputs, tuple(tensor.place_of(axis) or 0 for tensor in p.output_tensors.values()), count, count * size
    )


def _examine(axis: str, period: int, problem: Problem, caller: Caller, numerics: Numerics) -> Verdict:
    small = problem.once("tile", lambda: replace(problem.changed(), params=problem.params.changed(**{axis: period})))
    tiling = _tiling(small, axis, getattr(problem.params, axis) // period)
    worst = Measure("elements", 0.0)
    for index, outputs in caller(Call(small.arguments, driver=tiling)).report:
        measure = _measure(small, outputs, numerics)
        if not measure.passed:
            findings = [Finding("wrong only far into a huge tensor, as with a 32-bit index")]
            message = f"in the {period} from {axis} = {index * period}: {measure.message}"
            return Verdict(replace(measure, message=message), findings if index else [])
        worst = max(worst, measure, key=lambda measure: measure.share)
    return Verdict(worst)


def _measure(small: Problem, outputs: Outputs, numerics: Numerics) -> Measure:
    """The worst element of one tile, under the reading that suits it best."""
    wanted = [(output.shape, numpy_dtype(output.dtype)) for output in small.op.outputs(small)]
    if [(output.shape, output.dtype) for output in outputs] != wanted:
        raise Refuted("contract", "an output has the wrong shape or dtype")
    readings = (small.op.compare(reading, outputs, numerics) for reading in small.op.readings(small, numerics))
    worst = (max((check_elements(*pair) for pair in pairs), key=lambda measure: measure.share) for pairs in readings)
    return min(worst, key=lambda measure: measure.share)
