"""`nvfp4_matmul`: a product of two NVFP4 matrices, each under its global scale."""

from collections.abc import Iterator

import numpy as np

from conformance.formats import E4M3FN, NVFP4, store
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import OUT_DTYPE, Operand, Tensors, flag
from conformance.ops.matmul.scaled import QUANTIZED_RELAXATIONS, ScaledProduct, ScaledSignature
from conformance.ops.scale_layouts import LaidOut, scale_layout, with_scale_layouts
from conformance.ops.weights import misread


class Nvfp4MatmulSignature(LaidOut, ScaledSignature):
    scale_layout: str | None = scale_layout("swizzled")
    bias: bool | None = flag()
    out_dtype: str = OUT_DTYPE

    @property
    def a(self) -> Operand:
        return Operand.of(NVFP4, "m", "k", "a", "a_")

    @property
    def b(self) -> Operand:
        return Operand.of(NVFP4, "n", "k", "b", "b_")

    def inputs(self) -> Tensors:
        return self.in_layout(super().inputs(), "a_scale", "b_scale")


def _every_scale(p: Nvfp4MatmulSignature, rng: Rng) -> Arguments:
    """Single products under any block scales, zero and the subnormal ones included."""
    arguments = dict(ScaledProduct.patterns["one_hot"].first_call(p, rng))
    for side in "ab":
        arguments[f"{side}_scale"] = store(rng.choice(E4M3FN.magnitudes, arguments[f"{side}_scale"].shape), "e4m3fn")
        arguments[f"{side}_global_scale"] = store(rng.uniform(0.02, 0.04, (1, 1)), "float32")
    return arguments


class Nvfp4Matmul(ScaledProduct):
    name = "nvfp4_matmul"
    since = 2
    signature = Nvfp4MatmulSignature
    patterns = {**ScaledProduct.patterns, "every_scale": Pattern(_every_scale)}
    relaxations = QUANTIZED_RELAXATIONS
    laid_out = ("a", "a_scale")
    variant = ""
    runs_layers = False

    def hypotheses(self, problem: Problem[ScaledSignature], outputs: Outputs) -> Iterator[Hypothesis]:
        arguments, names = problem.arguments, ("a_global_scale", "b_global_scale")
        for cause, change in (("ignores", np.ones_like), ("divides by", np.reciprocal)):
            both = {name: change(arguments[name]) for name in names}
            yield Hypothesis(f"{cause} the global scales", problem.changed(**both))
            yield from (Hypothesis(f"{cause} {name}", problem.changed(**{name: both[name]})) for name in names)
        for cause, packed in misread.packings(arguments["a"], 4):
            yield Hypothesis(f"{cause} in one operand", problem.changed(a=packed))
        if arguments["bias"] is not None:
            yield Hypothesis("ignores the bias", problem.changed(bias=None))


OPS = [with_scale_layouts(Nvfp4Matmul)()]
