"""`mx_quant` and `mx_qdq`: a matrix to MX blocks, and on back to a matrix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from conformance.api import Numerics
from conformance.bounds import MATRIX, Arithmetic, Estimate, Expected
from conformance.formats import Array, FloatFormat, Groups, Quantized, float_format, load
from conformance.formats.mx import BLOCK, E8M0_BIAS, E8M0_NAN, MX_FORMATS, SCALE_RULES
from conformance.formats.numbers import FLOAT32, UINT8
from conformance.op import Comparison, Hypothesis, Outputs, Problem, Rng
from conformance.op.signature import Tensor, Tensors, axis, choice, split
from conformance.ops import data
from conformance.ops.huge import huge
from conformance.ops.quantize.family import Quantize, QuantizeSignature, pattern_of
from conformance.ops.quantize.inputs import Sample, Target
from conformance.ops.quantize.model import amax_features, nonfinite_behaviour
from conformance.ops.scale_layouts import LaidOut, scale_layout, with_scale_layouts
from conformance.ops.weights import misread
from conformance.ops.weights.formats import Mx
from conformance.references.numpy import mx
from conformance.references.numpy.blocks import decode


class MxQuantSignature(Mx, QuantizeSignature):
    scale_rule: str = choice(SCALE_RULES, "floor")
    m: int = axis(8, least=0)

    @property
    def element(self) -> FloatFormat:
        element = self.block_format.element
        assert isinstance(element, FloatFormat)
        return element

    def peaks(self) -> tuple[float, ...]:
        return (2.0**self.element.max_exponent,) if self.scale_rule == "ceil" else super().peaks()


class LaidOutMxQuantSignature(LaidOut, MxQuantSignature):
    scale_layout: str | None = scale_layout("swizzled", since=2)

    def outputs(self) -> Tensors:
        return self.in_layout(super().outputs(), "scale")


class MxQdqSignature(MxQuantSignature):
    def outputs(self) -> Tensors:
        whole_blocks = split("k", BLOCK, times=BLOCK, unit=f"{self.format}'s block of {BLOCK}")
        return {"output": Tensor(self.dtype, "m", whole_blocks)}


_Problem = Problem[MxQuantSignature]


def _scale_edges(target: Target, rng: Rng) -> list[Sample]:
    """Maxima on, under and over each point where some rule changes the exponent, across the input's whole range."""
    element, fmt = target.element, float_format(target.dtype)
    assert isinstance(element, FloatFormat)
    least, most = 1 - fmt.bias, fmt.max_exponent
    exponents = np.unique([least, least + 3, *range(least + 8, most, 1 + (most - least) // 16), 0, 2, most - 1, most])
    # Where the scale itself is near the end of E8M0's range, or is subnormal in float32.
    exponents = np.union1d(exponents, np.clip(element.max_exponent + np.arange(-129, -124), least, most))
    edges = np.outer(np.exp2(exponents), [1, 2 - element.unit, element.max / 2.0**element.max_exponent]).ravel()
    clear = edges[edges > 2.0**-100]  # nearer to underflow, float32 cannot divide a neighbour exactly enough
    maxima = np.concatenate([edges, clear + fmt.ulp(clear), clear - fmt.ulp(clear * (1 - fmt.unit)), [fmt.max]])
    samples: list[Sample] = []
    for amax in data.tiled(rng.permutation(maxima), target.groups.scale_shape):
        # In half of the blocks the maximum stands a binade or more over the rest, so that no lane can be left out.
        blocks = rng.uniform(-1, 1, (amax.size, BLOCK)) * rng.choice([1, 0.25], (amax.size, 1))
        blocks[np.arange(amax.size), -np.arange(amax.size) % BLOCK] = data.signs(rng, amax.size)
        samples.append(((blocks * amax.reshape(-1, 1)).reshape(target.shape), None))
    return samples


@dataclass(frozen=True)
class _Blocks:
    """What the scale rule makes of `x`. The exponent has one right answer, whatever the numerics."""

    x: Array
    element: FloatFormat
    rule: str
    numerics: Numerics
    # Under a hypothesis: what amax is taken of, and which blocks' exponents are 1 more.
    seen: Array | None = None
    raised: Array | bool = False

    @cached_property
    def amax(self) -> Array:
        return mx.block_amax(self.x if self.seen is None else self.seen)

    @cached_property
    def exponent(self) -> Array:
        return mx.scale_exponent(self.amax, self.element, self.rule, self.numerics.amax_bits) + self.raised

    @cached_property
    def scale(self) -> Array:
        return np.maximum(mx.scale_codes(self.exponent), np.uint8(self.numerics.e8m0_zero))

    @cached_property
    def may_vanish(self) -> Array:
        """Blocks that may dequantize to zero: their scale underflows, or is flushed."""
        flushed = (self.amax < FLOAT32.min_normal) | (self.exponent == -E8M0_BIAS)
        least = self.numerics.e8m0_zero - E8M0_BIAS
        return np.asarray((self.exponent < least) | (self.numerics.flush_subnormals & flushed))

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
        return Expected(
            "q",
            MATRIX,
            estimate,
            self.element,
            saturate=True,
            free=free,
            zero_allowed=zero_allowed,
            rounding=arithmetic.code_rounding,
        )


def _blocks(problem: _Problem, numerics: Numerics) -> _Blocks:
    p, faults = problem.params, (problem.arguments.get("seen"), problem.arguments.get("raised", False))
    return problem.once(numerics, lambda: _Blocks(problem.values("x"), p.element, p.scale_rule, numerics, *faults))


class MxQuant(Quantize[MxQuantSignature]):
    name = "mx_quant"
    signature: type[MxQuantSignature] = LaidOutMxQuantSignature
    patterns = {
        **{name: pattern for name, pattern in Quantize.patterns.items() if name != "saturating"},
        "scale_edges": pattern_of(_scale_edges),
        "scaled_groups": pattern_of(lambda target, rng: [(data.scaled_groups(rng, target.shape, BLOCK), None)]),
        "huge": huge(Quantize.patterns["outliers"], "m"),
    }
    relaxations = {"amax_bits": (1,), "e8m0_zero": (True,), **Quantize.relaxations}

    def compare(self, problem: _Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        blocks, codes, scale = _blocks(problem, numerics), self.codes(problem, outputs), outputs[1]
        vanished = blocks.may_vanish & (scale != E8M0_NAN) & (mx.block_amax(codes) == 0)
        free = vanished | ~np.isfinite(blocks.amax)
        expected_scale = Expected(
            "the scale's exponent", ("row", "block"), Estimate(load(blocks.scale)), UINT8, free=free
        )
        return [(expected_scale, load(scale)), (blocks.expected_codes, codes)]

    def hypotheses(self, problem: _Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield from _other_rules(problem)
        packed, scale = outputs
        for cause, mended in misread.packings(packed, problem.params.element.bits):
            yield Hypothesis(cause, outputs=(mended, scale))
        for shift in (1, -1):
            cause = f"the scale's bias is off by {shift:+d}"
            yield Hypothesis(cause, outputs=(packed, (scale.astype(int) - shift).clip(0, 254).astype(np.uint8)))

    def rare_hypotheses(self, problem: _Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield from super().rare_hypotheses(problem, outputs)
        x = problem.values("x")
        for rows, columns, part in (
            (1, 2 * BLOCK, "two blocks"),
            (1, 4 * BLOCK, "four blocks"),
            (2, BLOCK, "two rows"),
        ):
            groups = Groups(x.shape, rows, columns)
            yield Hypothesis(f"takes amax over {part} at once", problem.changed(seen=groups.spread(groups.amax(x))))

    def features(self, problem: _Problem) -> Iterator[tuple[str, Array]]:
        x = problem.values("x")
        return amax_features(problem.params.block_format.groups(x.shape), x)

    def behaviour(self, problem: _Problem, outputs: Outputs) -> str:
        fmt = problem.params.block_format
        return nonfinite_behaviour(problem.values("x"), lambda: decode(fmt, Quantized(*outputs))[0])


def _other_rules(problem: _Problem) -> Iterator[Hypothesis]:
    x = problem.values("x")
    yield Hypothesis("takes amax without the absolute value", problem.changed(seen=np.where(x > 0, x, 0.0)))
    for lanes in (16, BLOCK - 1):
        cause = f"takes amax over only the first {lanes} of a block"
        yield Hypothesis(cause, problem.changed(seen=np.where(np.arange(x.shape[1]) % BLOCK < lanes, x, 0.0)))
    for rule in SCALE_RULES:
        if rule != problem.arguments["scale_rule"]:
            yield Hypothesis(f"matches scale rule {rule}", problem.changed(scale_rule=rule))


class MxQdq(MxQuant):
    name = "mx_qdq"
    signature = MxQdqSignature

    def codes(self, problem: _Problem, outputs: Outputs) -> Array:
        return load(outputs[0]) / mx.element_scales(_blocks(problem, Numerics()).scale)

    def compare(self, problem: _Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        """The output is judged as codes. The input's type holds each code's value, unless it overflows."""
        blocks, got = _blocks(problem, numerics), load(outputs[0])
        expected = problem.once((numerics, "qdq"), lambda: replace(blocks.expected_codes, name="output ÷ block scale"))
        scales = mx.element_scales(blocks.scale)
        overflows = np.abs(expected.ideal * scales) > float_format(problem.params.dtype).max
        overflows &= np.isinf(got) & (np.signbit(got) == np.signbit(expected.ideal))
        return [(expected, np.where(overflows, expected.ideal, got / scales))]

    def hypotheses(self, problem: _Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        rules, blocks = list(_other_rules(problem)), _blocks(problem, Numerics())
        yield from rules
        over = mx.block_amax(self.codes(problem, outputs)) > blocks.element.max
        if over.any() and not any(
            np.array_equal(_blocks(rule.problem or problem, Numerics()).scale, blocks.scale + over) for rule in rules
        ):
            yield Hypothesis("does not saturate, or takes an exponent that is 1 too high", problem.changed(raised=over))
        for name in MX_FORMATS:
            if name != problem.arguments["format"]:
                yield Hypothesis(f"quantizes to {name}", problem.changed(format=name))

    def behaviour(self, problem: _Problem, outputs: Outputs) -> str:
        return nonfinite_behaviour(problem.values("x"), lambda: load(outputs[0]))


OPS = [with_scale_layouts(MxQuant)(), MxQdq()]
