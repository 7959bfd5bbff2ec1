"""`mx_quant` and `mx_qdq`: a matrix to MX blocks, and on back to a matrix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from conformance.api import Numerics
from conformance.bounds.estimate import Arithmetic, Estimate
from conformance.bounds.limits import Expected
from conformance.formats import Array, FloatFormat
from conformance.formats.dtypes import float_format, load, store
from conformance.formats.groups import Groups
from conformance.formats.mx import BLOCK, E8M0_BIAS, E8M0_NAN, MX_FORMATS, SCALE_RULES
from conformance.formats.numbers import FLOAT32, UINT8
from conformance.formats.packing import unpack_bits
from conformance.op.base import Comparison, Hypothesis, Op, Output, Pattern, Problem, Rng, Stored
from conformance.op.calls import Arguments, Outputs
from conformance.op.params import DTYPE, Params, choice, dimension
from conformance.op.relations import Relation, permuted
from conformance.ops.common import data
from conformance.ops.common.huge import Huge
from conformance.ops.common.quantizer_inputs import SAMPLERS, Sampler, Target
from conformance.ops.common.quantizer_model import MATRIX, amax_features, nonfinite_behaviour
from conformance.ops.mx import inputs
from conformance.ops.mx.dequant import misread_packing
from conformance.references.numpy import mx


def _pattern(sampler: Sampler) -> Pattern:
    def build(p: Params, rng: Rng) -> list[Arguments]:
        element = MX_FORMATS[p.format]
        peak = 2.0**element.max_exponent if p.scale_rule == "ceil" else element.max
        target = Target(Groups((p.m, p.k), 1, BLOCK), p.dtype, element, (peak,))
        return [{"x": store(x, p.dtype, saturate=bool(np.isfinite(x).all()))} for x, _ in sampler(target, rng)]

    return Pattern(build)


_HUGE = Huge(_pattern(SAMPLERS["outliers"]), "m", ("x",))


@dataclass(frozen=True)
class _Blocks:
    """What the scale rule makes of `x`. The exponent has one right answer, whatever the numerics."""

    x: Array
    element: FloatFormat
    rule: str
    numerics: Numerics
    # Under a hypothesis: which elements go into amax, and which blocks' exponents are 1 more.
    counted: Array | bool = True
    raised: Array | bool = False

    @cached_property
    def amax(self) -> Array:
        return mx.block_amax(np.where(self.counted, self.x, 0.0))

    @cached_property
    def exponent(self) -> Array:
        return mx.scale_exponent(self.amax, self.element, self.rule) + self.raised

    @cached_property
    def scale(self) -> Array:
        return mx.scale_codes(self.exponent)

    @cached_property
    def may_vanish(self) -> Array:
        """Blocks that may dequantize to zero: their scale underflows, or is flushed."""
        flushed = (self.amax < FLOAT32.min_normal) | (self.exponent == -E8M0_BIAS)
        return np.asarray((self.exponent < -E8M0_BIAS) | (self.numerics.flush_subnormals & flushed))

    @cached_property
    def expected_codes(self) -> Expected:
        arithmetic, scales = Arithmetic(self.numerics, dense=False), mx.element_scales(self.scale)
        estimate = Estimate(self.x / scales)
        if arithmetic.narrow:
            slip = np.abs(arithmetic.intermediate.round(self.x, saturate=True) - self.x) / scales
            estimate = Arithmetic(Numerics(), dense=False).rounded(estimate.widened(slip), arithmetic.intermediate)
        zero_allowed = np.repeat(self.may_vanish, BLOCK, axis=1)
        if self.numerics.flush_subnormals:
            zero_allowed |= np.abs(estimate.value) < self.element.min_normal
            zero_allowed |= np.abs(self.x) < arithmetic.intermediate.min_normal
        free = np.repeat(~np.isfinite(self.amax), BLOCK, axis=1)
        return Expected("q", MATRIX, estimate, self.element, saturate=True, free=free, zero_allowed=zero_allowed)


def _blocks(problem: Problem, numerics: Numerics) -> _Blocks:
    arguments = problem.arguments
    element, rule = MX_FORMATS[arguments["format"]], arguments["scale_rule"]
    return problem.once(
        numerics,
        lambda: _Blocks(
            problem.values("x"), element, rule, numerics, arguments.get("counted", True), arguments.get("raised", False)
        ),
    )


class MxQuant(Op):
    name = "mx_quant"
    params = (
        inputs.FORMAT,
        choice("scale_rule", SCALE_RULES, "floor"),
        DTYPE,
        dimension("m", 8, least=0),
        dimension("k", 256),
    )
    arguments = ("x", "format", "scale_rule")
    patterns = {
        **{name: _pattern(sampler) for name, sampler in SAMPLERS.items() if name != "saturating"},
        "scale_edges": _pattern(inputs.scale_edges),
        "scaled_groups": _pattern(inputs.scaled_groups),
        "huge": _HUGE.pattern,
    }

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        yield from inputs.whole_blocks(p)
        yield from _HUGE.objections(p, pattern)

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        x = data.as_matrix(tensor, (p.m, p.k), (1, BLOCK))
        p.m, p.k = x.shape
        return {"x": store(x, p.dtype)}

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p = problem.params
        packed = Output("packed", (p.m, p.k * MX_FORMATS[p.format].bits // 8), "uint8")
        return packed, Output("scale", (p.m, p.k // BLOCK), "uint8")

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        blocks, (packed, scale) = _blocks(problem, numerics), outputs
        codes = blocks.element.decode(unpack_bits(packed, blocks.element.bits))
        vanished = blocks.may_vanish & (scale != E8M0_NAN) & (mx.block_amax(codes) == 0)
        free = vanished | ~np.isfinite(blocks.amax)
        expected_scale = Expected(
            "the scale's exponent", ("row", "block"), Estimate(load(blocks.scale)), UINT8, free=free
        )
        return [(expected_scale, load(scale)), (blocks.expected_codes, codes)]

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        yield permuted("rows", problem.arguments, rng, ["x"], [0, 0])

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield from _other_rules(problem)
        packed, scale = outputs
        for cause, mended in misread_packing(packed, MX_FORMATS[problem.params.format].bits):
            yield Hypothesis(cause, outputs=(mended, scale))
        for shift in (1, -1):
            cause = f"the scale's bias is off by {shift:+d}"
            yield Hypothesis(cause, outputs=(packed, (scale.astype(int) - shift).clip(0, 254).astype(np.uint8)))

    def features(self, problem: Problem) -> Iterator[tuple[str, Array]]:
        x = problem.values("x")
        return amax_features(Groups(x.shape, 1, BLOCK), x)

    def behaviour(self, problem: Problem, outputs: Outputs) -> str:
        x = problem.values("x")
        if np.isfinite(x).all():
            return ""
        return nonfinite_behaviour(x, mx.mx_dequant(outputs[0], outputs[1], MX_FORMATS[problem.params.format]))


def _other_rules(problem: Problem) -> Iterator[Hypothesis]:
    x = problem.values("x")
    yield Hypothesis("takes amax without the absolute value", problem.changed(counted=x > 0))
    for lanes in (16, BLOCK - 1):
        cause = f"takes amax over only the first {lanes} of a block"
        yield Hypothesis(cause, problem.changed(counted=np.arange(x.shape[1]) % BLOCK < lanes))
    for rule in SCALE_RULES:
        if rule != problem.arguments["scale_rule"]:
            yield Hypothesis(f"matches scale rule {rule}", problem.changed(scale_rule=rule))


class MxQdq(MxQuant):
    name = "mx_qdq"

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p = problem.params
        return (Output("output", (p.m, p.k), p.dtype),)

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        """The output is judged as codes. The input's type holds each code's value, unless it overflows."""
        blocks, got = _blocks(problem, numerics), load(outputs[0])
        expected = problem.once((numerics, "qdq"), lambda: replace(blocks.expected_codes, name="output ÷ block scale"))
        scales = mx.element_scales(blocks.scale)
        overflows = np.abs(expected.ideal * scales) > float_format(problem.params.dtype).max
        overflows &= np.isinf(got) & (np.signbit(got) == np.signbit(expected.ideal))
        return [(expected, np.where(overflows, expected.ideal, got / scales))]

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        rules, blocks = list(_other_rules(problem)), _blocks(problem, Numerics())
        yield from rules
        over = mx.block_amax(load(outputs[0]) / mx.element_scales(blocks.scale)) > blocks.element.max
        if over.any() and not any(
            np.array_equal(_blocks(rule.problem or problem, Numerics()).scale, blocks.scale + over) for rule in rules
        ):
            yield Hypothesis("does not saturate, or takes an exponent that is 1 too high", problem.changed(raised=over))
        for name in MX_FORMATS:
            if name != problem.arguments["format"]:
                yield Hypothesis(f"quantizes to {name}", problem.changed(format=name))

    def behaviour(self, problem: Problem, outputs: Outputs) -> str:
        return nonfinite_behaviour(problem.values("x"), load(outputs[0]))
