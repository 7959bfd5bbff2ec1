"""`int8_quant` and `int4_quant`: symmetric, or with zero points."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from conformance.formats import BlockFormat, scaled
from conformance.formats.numbers import INT4, INT8
from conformance.op import Arguments, Hypothesis, Op, Outputs, Pattern, Problem, Rng
from conformance.op.signature import Tensors, choice, flag
from conformance.ops import data
from conformance.ops.quantize.family import Quantize, QuantizeSignature, arguments_for
from conformance.ops.quantize.inputs import Target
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
    static: bool | None = flag()

    @property
    def block_format(self) -> BlockFormat:
        return scaled(INT8, self.granularity, asymmetric=self.scheme == "asymmetric")

    def inputs(self) -> Tensors:
        return {**super().inputs(), **self.static_inputs("scale", "zero_point")}


class Int4QuantSignature(Int4, _IntegerSignature):
    pass


class _IntegerQuant(Quantize):
    relaxations = {"full_range": (True,), "min_scale": (1e-12, 1e-10, 2.0**-23, 1e-5), **Op.relaxations}

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield Hypothesis("returns the reciprocal of the scale", outputs=(outputs[0], 1 / outputs[1], *outputs[2:]))
        if len(outputs) == 3:
            yield Hypothesis("returns the zero point with the wrong sign", outputs=(*outputs[:2], -outputs[2]))


def _joint_extremes(p: Int8QuantSignature, rng: Rng) -> list[Arguments]:
    """Zero points at both ends of their range, so that quotients of up to 255 give codes that do not saturate."""
    calls: list[Arguments] = []
    for ends in ([-128, 127], [127, -128]):
        scale = data.powers_of_two(rng, p.target().groups.scale_shape, -6, 0)
        arguments = arguments_for(p, rng, rng.uniform(-300, 300, (p.m, p.k)) * scale, scale)
        calls.append({**arguments, "zero_point": np.resize(np.array(ends, np.int32), scale.shape)})
    return calls


class Int8Quant(_IntegerQuant):
    name = "int8_quant"
    signature = Int8QuantSignature
    patterns = {
        **Quantize.patterns,
        "joint_extremes": Pattern(_joint_extremes).needing(
            "static",
            lambda p: p.static and p.scheme == "asymmetric",
            "the input joint_extremes needs static zero points",
        ),
    }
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
