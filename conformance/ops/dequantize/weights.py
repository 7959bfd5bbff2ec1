"""`weight_dequant`: weights in any block format to a matrix."""

from collections.abc import Iterator

from conformance.formats import Array
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import OUT_DTYPE, axis
from conformance.ops.dequantize.family import DecodeSignature, Dequantize, quantized
from conformance.ops.weights import generated, misread
from conformance.ops.weights.formats import AnyWeights
from conformance.references.numpy.blocks import code_values


class WeightDequantSignature(AnyWeights, DecodeSignature):
    """The scales and offsets of integers are of the type `out_dtype`."""

    out_dtype: str = OUT_DTYPE
    n: int = axis(64, least=0)
    k: int = axis(256)


def _every_code(p: WeightDequantSignature, rng: Rng) -> Arguments:
    return p.operand.named(generated.random(p.block_format, rng, (p.k, p.n), 1))


def _every_scale(p: WeightDequantSignature, rng: Rng) -> Arguments:
    """Scales from zero and float16's subnormals to where its results overflow."""
    return p.operand.named(generated.under_any_scales(p.block_format, rng, (p.k, p.n), 14))


class WeightDequant(Dequantize[WeightDequantSignature]):
    name = "weight_dequant"
    since = 2
    signature = WeightDequantSignature
    patterns = {
        "every_code": Pattern(_every_code),
        "every_scale": Pattern(_every_scale),
        "normal": Pattern(lambda p, rng: quantized(p, rng.standard_normal((p.n, p.k)) / 50)),
    }
    runs_layers = False

    def hypotheses(self, problem: Problem[WeightDequantSignature], outputs: Outputs) -> Iterator[Hypothesis]:
        return misread.layers(problem, [problem.params.operand])

    def features(self, problem: Problem[WeightDequantSignature]) -> Iterator[tuple[str, Array]]:
        yield "the code's value", code_values(problem.params.block_format, problem.arguments["weight"])


OPS = [WeightDequant()]
