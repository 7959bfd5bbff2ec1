"""`int8_quant` and `int4_quant`: symmetric, or with zero points."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from conformance.api import Numerics
from conformance.bounds.estimate import RECIPROCAL_ERROR, Estimate
from conformance.bounds.limits import Expected
from conformance.formats import Array, IntFormat
from conformance.formats.dtypes import load, store
from conformance.formats.groups import Groups
from conformance.formats.numbers import INT8
from conformance.op.base import Comparison, Hypothesis, Op, Output, Pattern, Problem, Rng, Stored
from conformance.op.calls import Arguments, Outputs
from conformance.op.params import DTYPE, Params, choice, count, dimension, flag
from conformance.op.relations import Relation, permuted
from conformance.ops.common import data
from conformance.ops.common.quantizer_inputs import SAMPLERS, Sampler, Target, fitted_scales
from conformance.ops.common.quantizer_model import Quantizer, nonfinite_behaviour
from conformance.references.numpy import integer
from conformance.references.numpy.integer import INT4_FORMATS

INT4_FORMAT = choice("format", INT4_FORMATS, "int4")
GROUP_SIZE = count("group_size", 128, least=2, label="g", claimable=True)
SHAPE = (dimension("m", 16, least=0), dimension("k", 256))


def whole_groups(p: Params) -> Iterator[tuple[str, str]]:
    if p.group_size % 2:
        yield "group_size", f"group_size must be even, as two codes share a byte, not {p.group_size}"
    elif p.k and p.k % p.group_size:
        yield "k", f"k = {p.k} is no multiple of the group size {p.group_size}"


@dataclass(frozen=True)
class _Scheme:
    """What a case of either op asks for."""

    fmt: IntFormat
    groups: Groups
    asymmetric: bool
    static: bool

    @classmethod
    def of(cls, p: Params) -> "_Scheme":
        if hasattr(p, "scheme"):
            return cls(INT8, Groups.of((p.m, p.k), p.granularity), p.scheme == "asymmetric", bool(p.static))
        return cls(INT4_FORMATS[p.format], Groups((p.m, p.k), 1, p.group_size), p.format == "uint4", False)

    def target(self, dtype: str) -> Target:
        signed = INT8 if self.fmt is INT8 else INT4_FORMATS["int4"]
        return Target(self.groups, dtype, signed, (signed.max, signed.max + 0.5), self.static)


def _arguments(p: Params, rng: Rng, x: Array, scale: Array | None) -> Arguments:
    scheme, stored = _Scheme.of(p), store(x, p.dtype, saturate=bool(np.isfinite(x).all()))
    if not scheme.static:
        return {"x": stored}
    scale = fitted_scales(scheme.target(p.dtype), rng, load(stored)) if scale is None else scale
    zero_point = rng.integers(-40, 41, scale.shape, np.int32) if scheme.asymmetric else None
    return {"x": stored, "scale": store(scale, "float32"), "zero_point": zero_point}


def _build(sampler: Sampler, p: Params, rng: Rng) -> list[Arguments]:
    return [_arguments(p, rng, *sample) for sample in sampler(_Scheme.of(p).target(p.dtype), rng)]


def _expected_zero_point(problem: Problem, quantizer: Quantizer, scale: Array) -> Expected:
    assert isinstance(quantizer.element, IntFormat)
    if quantizer.static:
        estimate = Estimate(problem.values("zero_point"))
    else:
        steps = -integer.lowest(quantizer.x, quantizer.groups) / scale
        estimate = Estimate(
            quantizer.element.min + steps, (RECIPROCAL_ERROR + 3 * quantizer.arithmetic.intermediate.unit) * (steps + 1)
        )
    free = quantizer.unruled | quantizer.degenerate
    return Expected("zero_point", ("scale row", "scale column"), estimate, quantizer.element, saturate=True, free=free)


class _IntegerQuant(Op):
    patterns = {name: Pattern(partial(_build, sampler)) for name, sampler in SAMPLERS.items()}
    looser = {"full_range": (True,), "min_scale": (1e-12, 1e-10, 2.0**-23, 1e-5), **Op.looser}

    def codes(self, problem: Problem, q: Array) -> Array:
        return load(q)

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        x = data.as_matrix(tensor, (p.m, p.k), (1, getattr(p, "group_size", 1)))
        p.m, p.k = x.shape
        return _arguments(p, rng, x, None)

    def with_scales(self, problem: Problem, codes: Output) -> tuple[Output, ...]:
        scheme = _Scheme.of(problem.params)
        scale, zero_point = (
            Output("scale", scheme.groups.scale_shape, "float32"),
            Output("zero_point", scheme.groups.scale_shape, "int32"),
        )
        return (codes, scale, zero_point) if scheme.asymmetric else (codes, scale)

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        scheme, x = _Scheme.of(problem.params), problem.values("x")

        def quantizer_of() -> Quantizer:
            if scheme.static:
                return Quantizer(x, scheme.groups, scheme.fmt, problem.values("scale"), True, numerics)
            exact = integer.dynamic_scale(
                x, scheme.groups, scheme.fmt, asymmetric=scheme.asymmetric, full_range=numerics.full_range
            )
            return Quantizer(x, scheme.groups, scheme.fmt, np.maximum(exact, numerics.min_scale), False, numerics)

        quantizer, codes, scale = (
            problem.once(numerics, quantizer_of),
            self.codes(problem, outputs[0]),
            load(outputs[1]),
        )
        comparisons: list[Comparison] = [(quantizer.expected_scale, scale)]
        shift: Array | float = 0.0
        if scheme.asymmetric:
            comparisons.append((_expected_zero_point(problem, quantizer, scale), load(outputs[2])))
            shift = scheme.groups.spread(load(outputs[2]))
        key = (numerics, *(output.tobytes() for output in outputs[1:]))
        expected = problem.once(key, lambda: quantizer.expected_codes(scale, shift))
        return [*comparisons, (expected, codes), *quantizer.compare_degenerate(codes - shift, scale)]

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        if _Scheme.of(problem.params).groups.rows == 1:
            yield permuted("rows", problem.arguments, rng, ["x", "scale", "zero_point"], [0, 0, 0])

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield Hypothesis("returns the reciprocal of the scale", outputs=(outputs[0], 1 / outputs[1], *outputs[2:]))
        if len(outputs) == 3:
            yield Hypothesis("returns the zero point with the wrong sign", outputs=(*outputs[:2], -outputs[2]))

    def behaviour(self, problem: Problem, outputs: Outputs) -> str:
        return nonfinite_behaviour(problem.values("x"), self.codes(problem, outputs[0]))


class Int8Quant(_IntegerQuant):
    name = "int8_quant"
    params = (
        choice("scheme", ("symmetric", "asymmetric"), "symmetric"),
        choice("granularity", ("tensor", "token"), "tensor"),
        flag("static"),
        DTYPE,
        *SHAPE,
    )
    arguments = ("x", "granularity", "scheme")
    optional = {"scale": "static", "zero_point": "static"}
    variant = "scheme"

    def needs(self, p: Params) -> list[str]:
        return [name for name in super().needs(p) if name != "zero_point" or p.scheme == "asymmetric"]

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        return self.with_scales(problem, Output("q", (problem.params.m, problem.params.k), "int8"))


class Int4Quant(_IntegerQuant):
    name = "int4_quant"
    params = (INT4_FORMAT, GROUP_SIZE, DTYPE, *SHAPE)
    arguments = ("x", "format", "group_size")

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        return whole_groups(p)

    def codes(self, problem: Problem, q: Array) -> Array:
        return integer.unpack_int4(q, INT4_FORMATS[problem.params.format])

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        return self.with_scales(problem, Output("packed", (problem.params.m, problem.params.k // 2), "uint8"))

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield from super().hypotheses(problem, outputs)
        packed, *scales = outputs
        yield Hypothesis("nibbles swapped", outputs=((packed << 4) | (packed >> 4), *scales))
        yield Hypothesis("stores codes with an offset of 8", outputs=(packed ^ 0x88, *scales))
