"""`mx_matmul`: a product of two MX matrices, whose formats may differ."""

from collections.abc import Iterator

import numpy as np

from conformance.files.tensors import Stored
from conformance.formats import BLOCK, FORMATS, Array
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import OUT_DTYPE, Operand, Tensors
from conformance.ops import data
from conformance.ops.matmul.scaled import QUANTIZED_RELAXATIONS, ScaledProduct, ScaledSignature, real_operands, unit
from conformance.ops.scale_layouts import LaidOut, scale_layout, with_scale_layouts
from conformance.ops.weights import misread
from conformance.ops.weights.formats import MX_FORMAT
from conformance.references.numpy.blocks import assemble, quantize


class MxMatmulSignature(LaidOut, ScaledSignature):
    a_format: str = MX_FORMAT
    b_format: str = MX_FORMAT
    scale_layout: str | None = scale_layout("swizzled", since=2)
    out_dtype: str = OUT_DTYPE

    def inputs(self) -> Tensors:
        return self.in_layout(super().inputs(), "a_scale", "b_scale")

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


def _least_scales(p: ScaledSignature, rng: Rng) -> Arguments:
    """The scale 2^-127 on each side in turn, against 2^118. Its codes are at least 2, so no value is subnormal."""
    arguments = dict[str, Array]()
    for turn, (operand, rows) in enumerate(((p.a, p.m), (p.b, p.n))):
        fmt, shape = operand.block_format, (rows, p.k)
        codes = unit(fmt.element) * data.powers_of_two(rng, shape, 1, 2) * data.signs(rng, shape)
        scale = np.exp2(np.where(np.arange(p.k // BLOCK) % 2 == turn, -127.0, 118.0))
        arguments |= operand.named(assemble(fmt, codes, np.broadcast_to(scale, (rows, len(scale)))))
    return arguments


class MxMatmul(ScaledProduct):
    name = "mx_matmul"
    signature = MxMatmulSignature
    patterns = {
        **ScaledProduct.patterns,
        "far_scales": Pattern(_far_scales, dense=True),
        "least_scales": Pattern(_least_scales),
    }
    laid_out = ("a", "a_scale")
    variant = "b_format"
    relaxations = {**QUANTIZED_RELAXATIONS, "e8m0_zero": (True,)}

    def from_tensor(self, p: ScaledSignature, rng: Rng, tensor: Stored) -> Arguments:
        operands = real_operands(p, rng, tensor)
        return p.a.named(quantize(p.a.format, operands.a)) | p.b.named(quantize(p.b.format, operands.b))

    def flushed(self, arguments: Arguments) -> Arguments:
        """The least scale is subnormal in float32."""
        kept = {side: arguments[f"{side}_scale"] != 0 for side in "ab"}
        return {
            side: arguments[side] * np.repeat(each, arguments[side].shape[1] // each.shape[1], 1)
            for side, each in kept.items()
        }

    def hypotheses(self, problem: Problem[ScaledSignature], outputs: Outputs) -> Iterator[Hypothesis]:
        for operand in (problem.params.a, problem.params.b):
            side, fmt, scale = operand.codes, operand.block_format, problem.arguments[operand.scale]
            for cause, packed in misread.packings(problem.arguments[side], fmt.element.bits):
                yield Hypothesis(f"{cause} in one operand", problem.changed(**{side: packed}))
            for name in misread.lookalikes(fmt):
                yield Hypothesis(f"decodes {side} as {name}", problem.changed(**{f"{side}_format": name}))
            first = {operand.scale: np.broadcast_to(scale[:, :1], scale.shape)}
            yield Hypothesis(f"uses the first block's {operand.scale} throughout", problem.changed(**first))


OPS = [with_scale_layouts(MxMatmul)()]
