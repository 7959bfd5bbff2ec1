"""`mx_matmul`: a product of two MX matrices, whose formats may differ."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.bounds.limits import Expected
from conformance.bounds.sums import Weights
from conformance.formats.dtypes import load
from conformance.formats.mx import BLOCK, MX_FORMATS
from conformance.formats.packing import pack_bits
from conformance.op.base import Comparison, Hypothesis, Op, Output, Pattern, Problem, Rng, Stored
from conformance.op.calls import Arguments, Outputs
from conformance.op.params import OUT_DTYPE, Params, choice
from conformance.op.relations import Relation, permuted
from conformance.ops.common import scaled_product
from conformance.ops.common.product_model import LOOSER
from conformance.ops.common.scaled_product import DIMENSIONS, Operands, expected_product, unit
from conformance.ops.mx.dequant import misread_packing
from conformance.ops.mx.inputs import whole_blocks
from conformance.references.numpy import mx


def _encode(p: Params, rng: Rng, operands: Operands) -> Arguments:
    arguments = {}
    for name, values, size in (("a", operands.a, operands.size), ("b", operands.b, 1.0)):
        element = MX_FORMATS[getattr(p, f"{name}_format")]
        scale = operands.factors(rng, (len(values), p.k // BLOCK)) * size / unit(element)
        arguments[name] = pack_bits(element.encode(values * unit(element), saturate=True), element.bits)
        arguments[f"{name}_scale"] = mx.scale_codes(np.rint(np.log2(scale)))
    return arguments


def _far_scales(p: Params, rng: Rng) -> Arguments:
    """Scales far outside float16's range on both sides, whose products are ordinary."""
    arguments = dict(_encode(p, rng, Operands(rng.standard_normal((p.m, p.k)), rng.standard_normal((p.n, p.k)))))
    shift = rng.integers(-90, 91, p.k // BLOCK)
    for name, sign in (("a_scale", 1), ("b_scale", -1)):
        arguments[name] = (arguments[name] + sign * shift).astype(np.uint8)
    return arguments


class MxMatmul(Op):
    name = "mx_matmul"
    params = (choice("a_format", MX_FORMATS, "mxfp4"), choice("b_format", MX_FORMATS, "mxfp4"), OUT_DTYPE, *DIMENSIONS)
    arguments = ("a", "a_scale", "b", "b_scale", "a_format", "b_format", "out_dtype")
    patterns = {
        **scaled_product.patterns(lambda p: MX_FORMATS[p.b_format], _encode),
        "far_scales": Pattern(_far_scales, dense=True),
    }
    laid_out = ("a", "a_scale")
    variant = "b_format"
    looser = {name: values for name, values in LOOSER.items() if name != "activation_block"}
    sharpest = ("exact", "one_hot")

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        return whole_blocks(p)

    def elements(self, p: Params) -> int:
        return scaled_product.elements(p)

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        operands = scaled_product.real_operands(p, rng, tensor, (1, BLOCK))
        a, b = (
            mx.mx_quant(operands.a, MX_FORMATS[p.a_format], "even"),
            mx.mx_quant(operands.b, MX_FORMATS[p.b_format], "even"),
        )
        return dict(zip(self.arguments, (*a, *b), strict=False))

    def read_dimensions(self, arguments: Arguments) -> Mapping[str, Any]:
        m, blocks = arguments["a_scale"].shape
        return {"m": m, "n": len(arguments["b"]), "k": blocks * BLOCK}

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p = problem.params
        return (Output("output", (p.m, p.n), p.out_dtype),)

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        def expect() -> Expected:
            arguments = problem.arguments
            a, b = (
                Weights(
                    mx.mx_dequant(arguments[side], arguments[f"{side}_scale"], MX_FORMATS[arguments[f"{side}_format"]])
                )
                for side in "ab"
            )
            return expected_product(problem, numerics, a, b, arguments["out_dtype"])

        return [(problem.once(numerics, expect), load(outputs[0]))]

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        if problem.dense:
            yield permuted("tokens", problem.arguments, rng, ["a", "a_scale"], [0])

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        for side in "ab":
            element, scale = MX_FORMATS[problem.arguments[f"{side}_format"]], problem.arguments[f"{side}_scale"]
            for cause, packed in misread_packing(problem.arguments[side], element.bits):
                yield Hypothesis(f"{cause} in one operand", problem.changed(**{side: packed}))
            for name, other in MX_FORMATS.items():
                if other is not element and other.bits == element.bits:
                    yield Hypothesis(f"decodes {side} as {name}", problem.changed(**{f"{side}_format": name}))
            first = np.broadcast_to(scale[:, :1], scale.shape)
            yield Hypothesis(
                f"uses the first block's {side}_scale throughout", problem.changed(**{f"{side}_scale": first})
            )
