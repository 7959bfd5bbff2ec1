"""`int8_quant` and `int4_quant`: symmetric, or with zero points."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from conformance.formats import BlockFormat, scaled
from conformance.formats.numbers import INT4, INT8
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import STATIC, Tensors, choice
from conformance.ops import data
from conformance.ops.quantize.family import Quantize, QuantizeSignature, arguments_for
from conformance.ops.quantize.inputs import Target
from conformance.ops.quantize.wrong_scales import wrong_scales
from conformance.ops.weights import misread
from conformance.ops.weights.formats import Int4


class _IntegerSignature(QuantizeSignature):
    def target(self) -> Target:
        """Its data are those of the signed format."""
        signed = INT8 if self.block_format.element is INT8 else INT4
        return replace(super().target(), element=signed, peaks=(signed.max, signed.max + 0.5))


class Int8QuantSignature(_IntegerSignature):
    scheme: str = choice(("symmetric", "asymmetric"), "symmetric")
    granularity: str = choice(("tensor", "token"), "tensor")
    static: bool | None = STATIC

    @property
    def block_format(self) -> BlockFormat:
        return scaled(INT8, self.granularity, asymmetric=self.scheme == "asymmetric")

    def inputs(self) -> Tensors:
        return {**super().inputs(), **self.static_inputs("scale", "zero_point")}


class Int4QuantSignature(Int4, _IntegerSignature):
    pass


def _joint_extremes(p: QuantizeSignature, rng: Rng) -> list[Arguments]:
    """Zero points at both ends of their range and between, under values that reach every code. Half are ties."""
    element, groups, calls = p.block_format.element, p.target().groups, list[Arguments]()
    levels, inner = int(element.max - element.min), int(element.min + (element.max + 1 - element.min) // 4)
    for turn in range(3):
        zero_point = np.resize(np.roll([element.min, inner, element.max], -turn), groups.scale_shape)
        scale, codes = data.powers_of_two(rng, groups.scale_shape, -6, 0), rng.integers(0, 2 * levels, (p.m, p.k)) / 2
        codes[:, :: groups.columns or p.k], codes[:, 1 :: groups.columns or p.k] = 0, levels
        x = (codes + element.min - groups.spread(zero_point)) * groups.spread(scale)
        given = {"zero_point": zero_point.astype(np.int32)} if p.is_set("static") else {}
        calls.append({**arguments_for(p, rng, x, scale), **given})
    return calls


class _IntegerQuant(Quantize):
    patterns = {
        **Quantize.patterns,
        "joint_extremes": Pattern(_joint_extremes).needing(
            "dtype", lambda p: p.block_format.zero_point, "the input joint_extremes needs zero points"
        ),
    }
    relaxations = {
        "full_range": (True,),
        "min_scale": (1e-12, 1e-10, 2.0**-23, 1e-5),
        "zero_point_first": (True,),
        **Quantize.relaxations,
    }

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield Hypothesis("returns the reciprocal of the scale", outputs=(outputs[0], 1 / outputs[1], *outputs[2:]))
        if len(outputs) == 3:
            yield Hypothesis("returns the zero point with the wrong sign", outputs=(*outputs[:2], -outputs[2]))

    def rare_hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield from super().rare_hypotheses(problem, outputs)
        if len(outputs) == 2 and problem.arguments.get("scale") is None:
            most = problem.params.block_format.element.max
            yield from wrong_scales(problem, outputs[1], (most + 1, most - 1))


class Int8Quant(_IntegerQuant):
    name = "int8_quant"
    signature = Int8QuantSignature
    variant = "scheme"


class Int4Quant(_IntegerQuant):
    name = "int4_quant"
    signature = Int4QuantSignature

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield from super().hypotheses(problem, outputs)
        packed, *scales = outputs
        for cause, mended in misread.packings(packed, 4):
            yield Hypothesis(cause, outputs=(mended, *scales))
        yield Hypothesis("stores codes with an offset of 8", outputs=(packed ^ 0x88, *scales))


OPS = [Int8Quant(), Int4Quant()]
