"""What all quantizers share, and the error model of those whose scales are float32."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from typing_extensions import TypeVar

from conformance.api import Numerics
from conformance.bounds import RECIPROCAL_ERROR, Estimate, Expected
from conformance.files.tensors import Stored
from conformance.formats import Array, BlockFormat, IntFormat, Quantized, load, store
from conformance.op import (
    LEAST_EVIDENCE,
    Arguments,
    Comparison,
    Hypothesis,
    Op,
    Outputs,
    Pattern,
    Problem,
    Relation,
    Rng,
    shuffled,
)
from conformance.op.signature import DTYPE, SAMPLE_ELEMENTS, Length, Operand, Signature, Tensor, Tensors, axis
from conformance.ops import data, served
from conformance.ops.quantize.inputs import SAMPLERS, Sampler, Target, fitted_scales
from conformance.ops.quantize.model import SCALES, Quantizer, nonfinite_behaviour
from conformance.ops.quantize.scaling import Scaling
from conformance.references.numpy import blocks, fp8, integer


class QuantizeSignature(Signature):
    """`x[m,k]` into a `block_format`. A `static` quantizer is given its scales and zero points."""

    dtype: str = DTYPE
    m: int = axis(16, least=0)
    k: int = axis(256)

    switches = {"scale": "static", "zero_point": "static"}

    @property
    def block_format(self) -> BlockFormat:
        raise NotImplementedError

    @property
    def rows(self) -> Length:
        return "m"

    @property
    def result(self) -> Operand:
        fmt = self.block_format
        return Operand(fmt, self.rows, "k", "packed" if fmt.packing.word else "q", "scale", "zero_point")

    def inputs(self) -> Tensors:
        return {"x": Tensor(self.dtype, "m", "k")}

    def static_inputs(self, *names: str) -> Tensors:
        return {name: self.result.tensors()[name] if self.is_set("static") else None for name in names}

    def outputs(self) -> Tensors:
        return self.result.tensors()

    def independent(self) -> dict[str, int]:
        return {"m": SAMPLE_ELEMENTS // self.k}

    def peaks(self) -> tuple[float, ...]:
        """The maxima that give a dynamic scale of exactly 1, under each legal convention."""
        return (self.block_format.element.max,)

    def target(self) -> Target:
        fmt = self.block_format
        return Target(fmt.groups((self.m, self.k)), self.dtype, fmt.element, self.peaks(), self.is_set("static"))


Q = TypeVar("Q", bound=QuantizeSignature, default=QuantizeSignature)
Assemble = Callable[[QuantizeSignature, Rng, Array, Array | None], Arguments]


def arguments_for(p: QuantizeSignature, rng: Rng, x: Array, scale: Array | None) -> Arguments:
    """A call on `x`. A static one is under `scale`, or under fitted scales if that is None."""
    stored = store(x, p.dtype, saturate=bool(np.isfinite(x).all()))
    if not p.is_set("static"):
        return {"x": stored}
    scale = fitted_scales(p.target(), rng, load(stored)) if scale is None else scale
    zero_point = rng.integers(-40, 41, scale.shape, np.int32) if p.block_format.zero_point else None
    padding = p.input_tensors["scale"].shape(p.size_of)[0] - len(scale)
    padded = np.pad(scale, ((0, padding), (0, 0)), constant_values=1)
    return {"x": stored, "scale": store(padded, "float32"), "zero_point": zero_point}


def _build(sampler: Sampler, assemble: Assemble, p: QuantizeSignature, rng: Rng) -> list[Arguments]:
    return [assemble(p, rng, *sample) for sample in sampler(p.target(), rng)]


def pattern_of(sampler: Sampler, assemble: Assemble = arguments_for) -> Pattern:
    return Pattern(partial(_build, sampler, assemble))


class Quantize(Op[Q]):
    """The scale is checked on its own, and then the zero point and the codes under the scale that was returned."""

    patterns = {name: pattern_of(sampler) for name, sampler in SAMPLERS.items()}
    shape_patterns = ("outliers",)
    relaxations = {"ties": ("away",), **Op.relaxations}

    def served(self) -> Sequence[Mapping[str, int]]:
        return [{"k": k} for _, k in served.linear_layers()]

    def from_tensor(self, p: Q, rng: Rng, tensor: Stored) -> Arguments:
        return arguments_for(p, rng, data.real_matrix(p, tensor, "m", "k"), None)

    def codes(self, problem: Problem[Q], outputs: Outputs) -> Array:
        return np.asarray(blocks.code_values(problem.params.block_format, outputs[0]), np.float64)

    def compare(self, problem: Problem[Q], outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        quantizer = problem.once(numerics, lambda: _quantizer(problem, numerics))
        codes, scale = self.codes(problem, outputs), load(outputs[1])
        comparisons = quantizer.compare_scale(scale)
        shift: Array | float = 0.0
        if problem.params.block_format.zero_point:
            comparisons.append((_expected_zero_point(problem, quantizer, scale), load(outputs[2])))
            shift = quantizer.groups.spread(load(outputs[2]))
        key = (numerics, *(output.tobytes() for output in outputs[1:]))
        expected = problem.once(key, lambda: quantizer.expected_codes(scale, shift))
        return [*comparisons, (expected, codes), *quantizer.compare_degenerate(codes, scale, shift)]

    def distance(self, problem: Problem[Q], outputs: Outputs, comparisons: Sequence[Comparison]) -> float:
        """Other scales and other codes may stand for much the same values, so only the loss of all of them counts."""
        x, fmt = problem.values("x"), problem.params.block_format
        zero = fmt.groups(x.shape).spread(load(outputs[2])) if fmt.zero_point else 0.0
        return float(np.all(self.codes(problem, outputs) == zero) and x.any())

    def relations(self, problem: Problem[Q], rng: Rng) -> Iterator[Relation]:
        if problem.params.block_format.block[0] == 1:
            yield shuffled(problem, rng, "m", "rows")

    def rare_hypotheses(self, problem: Problem[Q], outputs: Outputs) -> Iterator[Hypothesis]:
        """Codes that were divided by another scale than the one that it returns."""
        fmt, x = problem.params.block_format, problem.values("x")
        if fmt.zero_point or not x.size or len(outputs) < 2:
            return
        groups, codes = fmt.groups(x.shape), self.codes(problem, outputs)
        own = blocks.element_scales(
            fmt, Quantized(outputs[0], outputs[1], global_scale=problem.arguments.get("global_scale"))
        )
        others = (
            {} if fmt.scale == "float32" else {"the unrounded scale": groups.spread(groups.amax(x)) / fmt.element.max}
        )
        for place, (size, part) in enumerate(zip(fmt.block, ("row", "group"), strict=True)):
            if size and size < x.shape[place]:
                others[f"the first {part}'s scale"] = np.broadcast_to(own.take([0], place), x.shape)
                others[f"the scale of the {part} before"] = np.roll(own, size, place)
                others[f"the next {part}'s scale"] = np.roll(own, -size, place)
        right = fmt.element.round(np.nan_to_num(x / own), saturate=True)
        for which, scale in others.items():
            near = [fmt.element.round(np.nan_to_num(x / scale) * (1 + slip), saturate=True) for slip in (-1e-6, 1e-6)]
            is_explained = (codes == near[0]) | (codes == near[1])
            if np.mean(is_explained) > 0.7 and np.count_nonzero(is_explained & (codes != right)) >= 4 * LEAST_EVIDENCE:
                mended = blocks.assemble(fmt, np.where(is_explained, right, np.nan_to_num(codes))).codes
                yield Hypothesis(f"divides by {which}", outputs=(mended, *outputs[1:]))

    def behaviour(self, problem: Problem[Q], outputs: Outputs) -> str:
        return nonfinite_behaviour(problem.values("x"), lambda: self.codes(problem, outputs))


def _quantizer(problem: Problem[Q], numerics: Numerics) -> Quantizer:
    fmt, x = problem.params.block_format, problem.values("x")
    groups, element, static = fmt.groups(x.shape), fmt.element, problem.arguments.get("scale") is not None
    if problem.params.is_set("ue8m0") and not static:
        return Quantizer.of(Estimate(x), Scaling(fmt, ue8m0=True, scale_ub=problem.arguments.get("scale_ub")), numerics)
    greatest = fp8.greatest_code(element, numerics.fp8_max)
    if static:
        scale = problem.values("scale")[: groups.scale_shape[0]]
    elif isinstance(element, IntFormat):
        asymmetric = bool(fmt.zero_point)
        exact = integer.dynamic_scale(x, groups, element, asymmetric=asymmetric, full_range=numerics.full_range)
        scale = np.maximum(exact, numerics.min_scale)
    else:
        scale = fp8.dynamic_scale(groups.amax(x), greatest, problem.arguments.get("scale_ub"), numerics.min_scale)
    return Quantizer(x, groups, element, scale, static, numerics, greatest, bool(fmt.zero_point))


def _expected_zero_point(problem: Problem[Q], quantizer: Quantizer, scale: Array) -> Expected:
    if quantizer.static:
        estimate = Estimate(problem.values("zero_point"))
    else:
        steps = -integer.lowest(quantizer.x, quantizer.groups) / scale
        relative = RECIPROCAL_ERROR + 3 * quantizer.arithmetic.intermediate.unit
        estimate = Estimate(quantizer.element.min + steps, relative * (steps + 1))
        estimate = quantizer.with_rounded_sum(estimate) if quantizer.numerics.zero_point_first else estimate
    free = quantizer.unruled | quantizer.degenerate
    return Expected("zero_point", SCALES, estimate, quantizer.element, saturate=True, free=free)
