"""`gguf_dequant`: blocks to a matrix."""

from collections.abc import Iterator

import numpy as np

from conformance.files.tensors import Stored
from conformance.formats import E4M3FN, FLOAT16, Array, decode_e8m0
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import OUT_DTYPE, Operand, axis
from conformance.ops import data
from conformance.ops.dequantize.family import DecodeSignature, Dequantize
from conformance.ops.huge import huge
from conformance.ops.weights import gguf as blocks
from conformance.ops.weights.formats import Gguf


class GgufDequantSignature(Gguf, DecodeSignature):
    out_dtype: str = OUT_DTYPE
    n: int = axis(64, least=0)
    k: int = axis(1024)

    @property
    def operand(self) -> Operand:
        return Operand(self.block_format, "n", "k", "blocks")


def _every_scale(p: Gguf, rng: Rng) -> Arguments:
    """Scales from zero and the subnormals to the greatest, so that results underflow and overflow."""
    kind = p.block_format
    shape = blocks.scale_shape(kind, p.n, p.k)
    by_type = {"e8m0": decode_e8m0(np.arange(255)), "ue4m3": E4M3FN.magnitudes}
    scales = by_type.get(kind.scale_type, FLOAT16.magnitudes)
    count = int(np.prod(shape))
    ends = np.concatenate([scales[:4], scales[-4:]])
    chosen = np.concatenate([ends, scales[np.linspace(0, len(scales) - 1, max(count - 8, 0)).round().astype(int)]])
    chosen = rng.permutation(chosen[:count]).reshape(shape) * data.signs(rng, shape)
    return {"blocks": blocks.with_scales(kind, blocks.random_blocks(kind, rng, p.n, p.k), chosen)}


def _extreme_codes(p: Gguf, rng: Rng) -> Arguments:
    """Blocks of one repeated byte, which hold the least and the greatest codes and sub-scales together."""
    kind = p.block_format
    shape = blocks.scale_shape(kind, p.n, p.k)
    filler = np.resize(np.array([0x00, 0xFF, 0x80, 0x7F, 0x0F, 0xF0, 0x88, 0x77], np.uint8), (*shape[:2], 1))
    scales = blocks.unit_scale(kind) * rng.uniform(0.4, 1.1, shape)
    return {"blocks": blocks.with_scales(kind, np.repeat(filler, kind.size, axis=2), scales)}


_NORMAL = Pattern(lambda p, rng: {"blocks": blocks.generate(p, rng)})


class GgufDequant(Dequantize[GgufDequantSignature]):
    name = "gguf_dequant"
    signature = GgufDequantSignature
    patterns = {
        "normal": _NORMAL,
        "exact": Pattern(lambda p, rng: {"blocks": blocks.generate(p, rng, exact=True)}),
        "every_scale": Pattern(_every_scale),
        "extreme_codes": Pattern(_extreme_codes),
        "huge": huge(_NORMAL, "n"),
    }
    variant = "qtype"

    def from_tensor(self, p: Gguf, rng: Rng, tensor: Stored) -> Arguments:
        return {"blocks": blocks.from_tensor(p, tensor)}

    def flushed(self, arguments: Arguments) -> Arguments:
        return {**super().flushed(arguments), "blocks": blocks.flushed(arguments)}

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        return blocks.hypotheses(problem)

    def features(self, problem: Problem) -> Iterator[tuple[str, Array]]:
        yield "code × sub-scale", blocks.unscaled(problem)


OPS = [GgufDequant()]
