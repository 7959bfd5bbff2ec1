"""`int4_dequant` and `awq_dequant`: groups of 4-bit integers to a matrix."""

from collections.abc import Iterator

import numpy as np

from conformance.formats import store
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import Operand, axis
from conformance.ops import data
from conformance.ops.dequantize.family import DecodeSignature, Dequantize, DequantizeSignature
from conformance.ops.weights import generated, misread
from conformance.ops.weights.formats import Awq, Int4


class Int4DequantSignature(Int4, DequantizeSignature):
    switches = {"zero_point": "format"}

    @property
    def operand(self) -> Operand:
        return Operand(self.block_format, "m", "k", "packed", "scale", "zero_point")


def _every_code(p: Int4DequantSignature, rng: Rng) -> Arguments:
    """Any codes and zero points, under scales from float16's subnormals to its overflow. Half of them are short."""
    shape = p.block_format.groups((p.m, p.k)).scale_shape
    mantissas = np.where(rng.random(shape) < 0.5, rng.uniform(1, 2, shape), 1 + rng.integers(0, 1024, shape) / 1024)
    return {
        "packed": rng.integers(0, 256, (p.m, p.k // 2), np.uint8),
        "scale": store(mantissas * data.powers_of_two(rng, shape, -22, 13), "float32"),
        "zero_point": rng.integers(0, 16, shape, np.int32) if p.block_format.zero_point else None,
    }


class Int4Dequant(Dequantize[Int4DequantSignature]):
    name = "int4_dequant"
    signature = Int4DequantSignature
    patterns = {
        "every_code": Pattern(_every_code),
        "negative_scales": Pattern(_every_code).altered("scale", data.negated),
    }

    def hypotheses(self, problem: Problem[Int4DequantSignature], outputs: Outputs) -> Iterator[Hypothesis]:
        packed = problem.arguments["packed"]
        for cause, changed in misread.packings(packed, 4):
            yield Hypothesis(cause, problem.changed(packed=changed))
        yield from misread.unsigned(problem, "scale")
        if problem.params.block_format.zero_point:
            yield Hypothesis("ignores the zero points", problem.changed(zero_point=None))
        else:
            yield Hypothesis("does not extend the sign", problem.changed(format="uint4"))
            yield Hypothesis("reads codes with an offset of 8", problem.changed(packed=packed ^ 0x88))


class AwqDequantSignature(Awq, DecodeSignature):
    n: int = axis(128)
    k: int = axis(256)

    @property
    def operand(self) -> Operand:
        return Operand(self.block_format, "n", "k", "weight", "scales", "zeros")


def _random(p: AwqDequantSignature, rng: Rng) -> Arguments:
    return p.operand.named(generated.random(p.block_format, rng, (p.k, p.n), 1))


def _every_scale(p: AwqDequantSignature, rng: Rng) -> Arguments:
    """Any codes and zero points, under scales from float16's subnormals to its overflow."""
    layer = _random(p, rng)
    shape = layer["scales"].shape
    return {**layer, "scales": store(rng.uniform(1, 2, shape) * data.powers_of_two(rng, shape, -22, 11), p.dtype)}


class AwqDequant(Dequantize[AwqDequantSignature]):
    name = "awq_dequant"
    signature = AwqDequantSignature
    patterns = {"normal": Pattern(_random), "every_scale": Pattern(_every_scale)}
    laid_out = ("scales", "weight", "zeros")
    variant = "group_size"

    def hypotheses(self, problem: Problem[AwqDequantSignature], outputs: Outputs) -> Iterator[Hypothesis]:
        return misread.layers(problem, [problem.params.operand])


OPS = [Int4Dequant(), AwqDequant()]
