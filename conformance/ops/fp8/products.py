"""`scaled_mm` and `fp8_weight_matmul`: products with 8-bit weights under float32 scales."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.bounds.limits import Expected
from conformance.bounds.sums import Weights
from conformance.formats import Array, NumberFormat
from conformance.formats.dtypes import load, store
from conformance.formats.groups import Groups
from conformance.formats.numbers import FP8_FORMATS, INT8
from conformance.op.base import Comparison, Hypothesis, Op, Output, Problem, Rng, Stored
from conformance.op.calls import Arguments, Outputs
from conformance.op.params import DTYPE, OUT_DTYPE, Params, choice, flag
from conformance.op.relations import Relation, permuted
from conformance.ops.common import scaled_product
from conformance.ops.common.product_model import LOOSER, dropped_terms
from conformance.ops.common.scaled_product import DIMENSIONS, Operands, dropped_factors, expected_product, unit

BLOCK = 128
_FORMATS: Mapping[str, NumberFormat] = {**FP8_FORMATS, "int8": INT8}


def _a_groups(p: Params) -> Groups:
    return Groups.of((p.m, p.k), "group" if p.granularity == "block" else p.granularity, BLOCK)


def _b_groups(p: Params) -> Groups:
    return Groups.of((p.n, p.k), p.granularity, BLOCK)


def _encoded(
    p: Params, rng: Rng, operands: Operands, values: Array, groups: Groups, size: float
) -> tuple[Array, Array]:
    fmt = _FORMATS[p.format]
    codes = fmt.round(values * unit(fmt), saturate=True)
    scale = store(operands.factors(rng, groups.scale_shape) * size / unit(fmt), "float32")
    return codes.astype(np.int8) if fmt is INT8 else store(codes, p.format), scale


def _bias(p: Params, rng: Rng, dtype: str) -> Arguments:
    return {"bias": store(4 * rng.standard_normal(p.n), dtype) if p.bias else None}


def _both_quantized(p: Params, rng: Rng, operands: Operands) -> Arguments:
    a, a_scale = _encoded(p, rng, operands, operands.a, _a_groups(p), operands.size)
    b, b_scale = _encoded(p, rng, operands, operands.b, _b_groups(p), 1.0)
    a_zero = None
    if p.a_zero:
        a_zero = rng.integers(-60, 61, a_scale.shape, np.int32)
        a = INT8.round(a + a_zero).astype(np.int8)
    return {"a": a, "b": b, "a_scale": a_scale, "b_scale": b_scale, "a_zero": a_zero, **_bias(p, rng, p.out_dtype)}


def _weight_quantized(p: Params, rng: Rng, operands: Operands) -> Arguments:
    weight, scale = _encoded(p, rng, operands, operands.b, _b_groups(p), 1.0)
    return {"x": store(operands.a * operands.size, p.dtype), "weight": weight, "scale": scale, **_bias(p, rng, p.dtype)}


class ScaledMm(Op):
    name = "scaled_mm"
    params = (
        choice("format", _FORMATS, "e4m3fn"),
        choice("granularity", ("tensor", "token", "block"), "tensor"),
        flag("bias"),
        flag("a_zero"),
        OUT_DTYPE,
        *DIMENSIONS,
    )
    arguments = ("a", "b", "a_scale", "b_scale", "format", "granularity", "out_dtype")
    optional = {"bias": "bias", "a_zero": "a_zero"}
    patterns = scaled_product.patterns(lambda p: _FORMATS[p.format], _both_quantized)
    laid_out = ("a",)
    looser = {name: values for name, values in LOOSER.items() if name != "activation_block"}
    sharpest = ("exact", "one_hot")

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        if p.a_zero and (p.format != "int8" or p.granularity == "block"):
            yield "a_zero", "a_zero goes with int8, at the granularities tensor and token"

    def elements(self, p: Params) -> int:
        return scaled_product.elements(p)

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        return _both_quantized(p, rng, scaled_product.real_operands(p, rng, tensor))

    def read_dimensions(self, arguments: Arguments) -> Mapping[str, Any]:
        return {**super().read_dimensions(arguments), "n": len(arguments["b"])}

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p = problem.params
        return (Output("output", (p.m, p.n), p.out_dtype),)

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        def expect() -> Expected:
            p, zero = problem.params, problem.arguments["a_zero"]
            a_scale = _a_groups(p).spread(problem.values("a_scale"))
            a = Weights(problem.values("a") * a_scale)
            if zero is not None:
                a = Weights(a.value - zero * a_scale, zero * a_scale)
            b = Weights(problem.values("b") * _b_groups(p).spread(problem.values("b_scale")))
            return expected_product(problem, numerics, a, b, p.out_dtype)

        return [(problem.once(numerics, expect), load(outputs[0]))]

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        arguments = problem.arguments
        if problem.dense:
            by_token = ["a"] if problem.params.granularity == "tensor" else ["a", "a_scale", "a_zero"]
            yield permuted("tokens", arguments, rng, by_token, [0])

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield from dropped_factors(problem, ("a_scale", "b_scale"))
        if (zero := problem.arguments["a_zero"]) is not None:
            yield Hypothesis("ignores a_zero", problem.changed(a_zero=None))
            yield Hypothesis("adds a_zero instead of subtracting it", problem.changed(a_zero=-zero))
        if problem.params.format != "int8":
            yield from dropped_terms(problem, "a")


class Fp8WeightMatmul(Op):
    name = "fp8_weight_matmul"
    params = (
        choice("format", FP8_FORMATS, "e4m3fn"),
        choice("granularity", ("tensor", "channel", "block"), "tensor"),
        flag("bias"),
        DTYPE,
        *DIMENSIONS,
    )
    arguments = ("x", "weight", "scale", "format", "granularity")
    optional = {"bias": "bias"}
    patterns = scaled_product.patterns(lambda p: _FORMATS[p.format], _weight_quantized)
    looser = LOOSER
    sharpest = ("exact", "one_hot")

    def elements(self, p: Params) -> int:
        return scaled_product.elements(p)

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        return _weight_quantized(p, rng, scaled_product.real_operands(p, rng, tensor))

    def read_dimensions(self, arguments: Arguments) -> Mapping[str, Any]:
        return {**super().read_dimensions(arguments), "n": len(arguments["weight"])}

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p = problem.params
        return (Output("output", (p.m, p.n), p.dtype),)

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        def expect() -> Expected:
            weight = Weights(problem.values("weight") * _b_groups(problem.params).spread(problem.values("scale")))
            return expected_product(problem, numerics, Weights(problem.values("x")), weight, problem.params.dtype)

        return [(problem.once(numerics, expect), load(outputs[0]))]

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        if problem.dense:
            yield permuted("tokens", problem.arguments, rng, ["x"], [0])

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield from dropped_factors(problem, ("scale",))
        yield from dropped_terms(problem)
