"""`fp8_dequant` and `fp8_to_fnuz`: the ops that take FP8 codes and their scales."""

from collections.abc import Iterator, Sequence

import numpy as np

from conformance.api import Numerics
from conformance.bounds import MATRIX, Estimate, Expected
from conformance.formats import E4M3FN, E4M3FNUZ, FLOAT32, FP8_FORMATS, load, numpy_dtype, scaled, store
from conformance.op import Arguments, Comparison, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import Operand, Tensors, axis, choice
from conformance.ops import data
from conformance.ops.dequantize.family import NORMAL, DecodeSignature, Dequantize, DequantizeSignature
from conformance.ops.quantize.model import nonfinite_behaviour
from conformance.ops.weights import misread
from conformance.ops.weights.formats import Fp8


class Fp8DequantSignature(Fp8, DequantizeSignature):
    pass


class Fp8ToFnuzSignature(DecodeSignature):
    granularity: str = choice(("tensor", "token"), "tensor", argument=False)
    m: int = axis(16, least=0)
    k: int = axis(256)

    @property
    def operand(self) -> Operand:
        return Operand.of(scaled(E4M3FN, self.granularity), "m", "k", "q")

    def outputs(self) -> Tensors:
        return Operand.of(scaled(E4M3FNUZ, self.granularity), "m", "k", "q").tensors()


def _every_code(p: Fp8DequantSignature | Fp8ToFnuzSignature, rng: Rng) -> list[Arguments]:
    """All 256 codes, under scales that are powers of two, then under any, down to subnormal results."""
    shape, dtype = p.input_tensors["scale"].shape(p.size_of), numpy_dtype(p.input_tensors["q"].dtype)
    scales = (data.powers_of_two(rng, shape, -20, 2), np.exp2(rng.uniform(-10, 8, shape)))
    chunks = data.tiled(rng.permutation(256).astype(np.uint8), (p.m, p.k))
    return [{"q": chunk.view(dtype), "scale": store(scale, "float32")} for scale in scales for chunk in chunks]


class Fp8Dequant(Dequantize):
    name = "fp8_dequant"
    signature = Fp8DequantSignature
    patterns = {
        "normal": NORMAL,
        "every_code": Pattern(_every_code),
        "negative_scales": NORMAL.altered("scale", data.negated),
    }
    shuffles_rows = False

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        q, scale = problem.arguments["q"], problem.arguments["scale"]
        for name in FP8_FORMATS:
            if name != problem.params.format:
                yield Hypothesis(f"decodes as {name}", problem.changed(q=q.view(numpy_dtype(name))))
        yield Hypothesis("divides by the scale", problem.changed(scale=1 / scale))
        yield from misread.unsigned(problem, "scale")
        if scale.size > 1:
            yield Hypothesis("uses the first scale throughout", problem.changed(scale=np.full_like(scale, scale[0, 0])))


class Fp8ToFnuz(Dequantize):
    name = "fp8_to_fnuz"
    signature = Fp8ToFnuzSignature
    patterns = Fp8Dequant.patterns
    runs_layers = shuffles_rows = False
    variant = "granularity"
    relaxations = {}

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        q = problem.values("q")
        return [
            (Expected("scale", MATRIX, Estimate(2 * problem.values("scale")), FLOAT32), load(outputs[1])),
            (Expected("q", MATRIX, Estimate(q / 2), E4M3FNUZ, free=np.isnan(q)), load(outputs[0])),
        ]

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        q, scale = outputs
        mended = np.where(q.view(np.uint8) == 0x80, np.uint8(0), q.view(np.uint8)).view(q.dtype)
        yield Hypothesis("keeps negative zero as 0x80, which is NaN in e4m3fnuz", outputs=(mended, scale))
        yield Hypothesis("does not double the scale", outputs=(q, 2 * scale))

    def behaviour(self, problem: Problem, outputs: Outputs) -> str:
        return nonfinite_behaviour(problem.values("q"), lambda: load(outputs[0]))


OPS = [Fp8Dequant(), Fp8ToFnuz()]
