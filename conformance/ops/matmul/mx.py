"""`mx_matmul`: a product of two MX matrices, whose formats may differ."""

from collections.abc import Iterator

import numpy as np

from conformance.files.tensors import Stored
from conformance.formats import BLOCK, FORMATS
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import OUT_DTYPE, Operand
from conformance.ops.matmul.scaled import QUANTIZED_RELAXATIONS, ScaledProduct, ScaledSignature, real_operands
from conformance.ops.weights import misread
from conformance.ops.weights.formats import MX_FORMAT
from conformance.references.numpy.blocks import quantize


class MxMatmulSignature(ScaledSignature):
    a_format: str = MX_FORMAT
    b_format: str = MX_FORMAT
    out_dtype: str = OUT_DTYPE

    @property
    def a(self) -> Operand:
        return Operand(FORMATS[self.a_format], "m", "k", "a", "a_scale")

    @property
    def b(self) -> Operand:
        return Operand(FORMATS[self.b_format], "n", "k", "b", "b_scale")


def _far_scales(p: ScaledSignature, rng: Rng) -> Arguments:
    """Scales far outside float16's range on both sides, whose products are ordinary."""
    arguments = dict(ScaledProduct.patterns["normal"].first_call(p, rng))
    shift = rng.integers(-90, 91, p.k // BLOCK)
    for name, sign in (("a_scale", 1), ("b_scale", -1)):
        arguments[name] = (arguments[name] + sign * shift).astype(np.uint8)
    return arguments


class MxMatmul(ScaledProduct):
    name = "mx_matmul"
    signature = MxMatmulSignature
    patterns = {**ScaledProduct.patterns, "far_scales": Pattern(_far_scales, dense=True)}
    laid_out = ("a", "a_scale")
    variant = "b_format"
    relaxations = QUANTIZED_RELAXATIONS

    def from_tensor(self, p: ScaledSignature, rng: Rng, tensor: Stored) -> Arguments:
        operands = real_operands(p, rng, tensor)
        return p.a.named(quantize(p.a.format, operands.a)) | p.b.named(quantize(p.b.format, operands.b))

    def hypotheses(self, problem: Problem[ScaledSignature], outputs: Outputs) -> Iterator[Hypothesis]:
        for operand in (problem.params.a, problem.params.b):
            side, fmt, scale = operand.codes, operand.block_format, problem.arguments[operand.scale]
            for cause, packed in misread.packings(problem.arguments[side], fmt.element.bits):
                yield Hypothesis(f"{cause} in one operand", problem.changed(**{side: packed}))
            for name in misread.lookalikes(fmt):
                yield Hypothesis(f"decodes {side} as {name}", problem.changed(**{f"{side}_format": name}))
            first = {operand.scale: np.broadcast_to(scale[:, :1], scale.shape)}
            yield Hypothesis(f"uses the first block's {operand.scale} throughout", problem.changed(**first))


OPS = [MxMatmul()]
