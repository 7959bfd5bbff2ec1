"""`mx_dequant` and `nvfp4_dequant`: microscaling blocks to a matrix."""

from collections.abc import Iterator

import numpy as np

from conformance.formats import BLOCK, E4M3FN, NVFP4, Array, pack_bits, store, unpack_bits
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import Tensors, axis
from conformance.ops import data
from conformance.ops.dequantize.family import NORMAL, Dequantize, DequantizeSignature, quantized
from conformance.ops.huge import huge
from conformance.ops.scale_layouts import LaidOut, scale_layout, with_scale_layouts
from conformance.ops.weights import misread
from conformance.ops.weights.formats import Mx


class _BlocksSignature(LaidOut, DequantizeSignature):
    scale_layout: str | None = scale_layout("swizzled", since=2)

    def inputs(self) -> Tensors:
        return self.in_layout(super().inputs(), "scale")


class MxDequantSignature(Mx, _BlocksSignature):
    m: int = axis(8, least=0)


def _every_code(p: MxDequantSignature, rng: Rng) -> list[Arguments]:
    """Every element code under every scale code, NaN and Inf included."""
    bits = p.block_format.element.bits
    codes = rng.permuted(np.tile(np.arange(max(1 << bits, BLOCK)) % (1 << bits), (256, 1)), axis=1).reshape(-1, BLOCK)
    scales = np.repeat(np.arange(256, dtype=np.uint8), len(codes) // 256)
    return [
        {"packed": pack_bits(codes[blocks].reshape(p.m, p.k), bits), "scale": scales[blocks]}
        for blocks in data.tiled(rng.permutation(len(codes)), (p.m, p.k // BLOCK))
    ]


class MxDequant(Dequantize[MxDequantSignature]):
    name = "mx_dequant"
    signature = MxDequantSignature
    patterns = {
        "normal": NORMAL,
        "scaled_groups": Pattern(lambda p, rng: quantized(p, data.scaled_groups(rng, (p.m, p.k), BLOCK))),
        "every_code": Pattern(_every_code),
        "huge": huge(NORMAL, "m"),
    }
    laid_out = ("packed", "scale")
    relaxations = {"e8m0_zero": (True,), **Dequantize.relaxations}

    def features(self, problem: Problem[MxDequantSignature]) -> Iterator[tuple[str, Array]]:
        bits = problem.params.block_format.element.bits
        codes = unpack_bits(problem.arguments["packed"], bits)
        yield "the code", codes
        yield "the code, without its sign,", codes % (1 << bits - 1)
        yield "the scale code", np.repeat(problem.arguments["scale"], BLOCK, axis=1)

    def hypotheses(self, problem: Problem[MxDequantSignature], outputs: Outputs) -> Iterator[Hypothesis]:
        packed, fmt = problem.arguments["packed"], problem.params.block_format
        for cause, changed in misread.packings(packed, fmt.element.bits):
            yield Hypothesis(cause, problem.changed(packed=changed))
        for name in misread.lookalikes(fmt):
            yield Hypothesis(f"decodes as {name}", problem.changed(format=name))
        least = np.repeat(problem.arguments["scale"] == 0, BLOCK * fmt.element.bits // 8, axis=1)
        yield Hypothesis("takes scale code 0 for zero, not 2^-127", problem.changed(packed=packed * ~least))


class Nvfp4DequantSignature(_BlocksSignature):
    block_format = NVFP4


def _every_scale(p: Nvfp4DequantSignature, rng: Rng) -> list[Arguments]:
    """Every element code under every positive scale, with a global scale that is a power of two and one that is not."""
    return [
        {
            "packed": rng.integers(0, 256, (p.m, p.k // 2), np.uint8),
            "scale": store(scale, "e4m3fn"),
            "global_scale": np.full((1, 1), global_scale, np.float32),
        }
        for global_scale in (2.0**-12, rng.uniform(20, 40))
        for scale in data.tiled(rng.permutation(E4M3FN.magnitudes), NVFP4.groups((p.m, p.k)).scale_shape)
    ]


class Nvfp4Dequant(Dequantize):
    name = "nvfp4_dequant"
    signature = Nvfp4DequantSignature
    patterns = {"every_code": Pattern(_every_scale), "normal": NORMAL}
    shape_patterns = ("normal",)
    laid_out = ("packed", "scale")
    variant = ""

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        for cause, changed in misread.packings(problem.arguments["packed"], 4):
            yield Hypothesis(cause, problem.changed(packed=changed))
        yield from misread.global_scale(problem)


OPS = [with_scale_layouts(MxDequant)(), with_scale_layouts(Nvfp4Dequant)()]
