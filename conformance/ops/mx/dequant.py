"""`mx_dequant`: MX blocks to a matrix."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.bounds.limits import Expected
from conformance.bounds.sums import Weights
from conformance.formats import Array
from conformance.formats.dtypes import load
from conformance.formats.mx import BLOCK, MX_FORMATS
from conformance.formats.packing import pack_bits, unpack_bits
from conformance.op.base import Comparison, Hypothesis, Op, Output, Pattern, Problem, Rng, Stored
from conformance.op.calls import Arguments, Outputs
from conformance.op.params import OUT_DTYPE, Params, dimension
from conformance.op.relations import Relation, permuted
from conformance.ops.common import data
from conformance.ops.common.decoder_model import expected_weights
from conformance.ops.common.huge import Huge
from conformance.ops.mx import inputs
from conformance.references.numpy import mx


def misread_packing(packed: Array, bits: int) -> Iterator[tuple[str, Array]]:
    """Wrong orders of the codes in a row. Each undoes itself."""
    if bits == 4:
        yield "nibbles swapped", (packed << 4) | (packed >> 4)
    if bits == 6:
        codes = unpack_bits(packed, bits).reshape(len(packed), -1, 4)
        yield "each four codes are in reverse order", pack_bits(codes[..., ::-1].reshape(len(packed), -1), bits)


def _quantized(p: Params, x: Array) -> Arguments:
    return dict(zip(("packed", "scale"), mx.mx_quant(x, MX_FORMATS[p.format], "even"), strict=True))


def _every_code(p: Params, rng: Rng) -> list[Arguments]:
    """Every element code under every scale code, NaN and Inf included."""
    bits = MX_FORMATS[p.format].bits
    codes = rng.permuted(np.tile(np.arange(max(1 << bits, BLOCK)) % (1 << bits), (256, 1)), axis=1).reshape(-1, BLOCK)
    scales = np.repeat(np.arange(256, dtype=np.uint8), len(codes) // 256)
    return [
        {"packed": pack_bits(codes[blocks].reshape(p.m, p.k), bits), "scale": scales[blocks]}
        for blocks in data.tiled(rng.permutation(len(codes)), (p.m, p.k // BLOCK))
    ]


_NORMAL = Pattern(lambda p, rng: _quantized(p, data.heavy_tailed(rng, (p.m, p.k))))
_HUGE = Huge(_NORMAL, "m", ("packed", "scale"))


class MxDequant(Op):
    name = "mx_dequant"
    params = (inputs.FORMAT, OUT_DTYPE, dimension("m", 8, least=0), dimension("k", 256))
    arguments = ("packed", "scale", "format", "out_dtype")
    patterns = {
        "normal": _NORMAL,
        "scaled_groups": Pattern(lambda p, rng: _quantized(p, inputs.scaled_groups_values((p.m, p.k), rng))),
        "every_code": Pattern(_every_code),
        "huge": _HUGE.pattern,
    }
    laid_out = ("packed", "scale")

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        yield from inputs.whole_blocks(p)
        yield from _HUGE.objections(p, pattern)

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        x = data.as_matrix(tensor, (p.m, p.k), (1, BLOCK))
        p.m, p.k = x.shape
        return _quantized(p, x)

    def read_dimensions(self, arguments: Arguments) -> Mapping[str, Any]:
        m, blocks = arguments["scale"].shape
        return {"m": m, "k": blocks * BLOCK}

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p = problem.params
        return (Output("output", (p.m, p.k), p.out_dtype),)

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        def expect() -> Expected:
            arguments = problem.arguments
            values = mx.mx_dequant(arguments["packed"], arguments["scale"], MX_FORMATS[arguments["format"]])
            return expected_weights(Weights(values), arguments["out_dtype"], numerics, scale_rounds=False)

        return [(problem.once(numerics, expect), load(outputs[0]))]

    def features(self, problem: Problem) -> Iterator[tuple[str, Array]]:
        bits = MX_FORMATS[problem.arguments["format"]].bits
        codes = unpack_bits(problem.arguments["packed"], bits)
        yield "the code", codes
        yield "the code, without its sign,", codes % (1 << bits - 1)
        yield "the scale code", np.repeat(problem.arguments["scale"], BLOCK, axis=1)

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        yield permuted("rows", problem.arguments, rng, ["packed", "scale"], [0])

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        arguments, element = problem.arguments, MX_FORMATS[problem.arguments["format"]]
        for cause, packed in misread_packing(arguments["packed"], element.bits):
            yield Hypothesis(cause, problem.changed(packed=packed))
        for name, other in MX_FORMATS.items():
            if other is not element and other.bits == element.bits:
                yield Hypothesis(f"decodes as {name}", problem.changed(format=name))
        least = np.repeat(arguments["scale"] == 0, BLOCK * element.bits // 8, axis=1)
        yield Hypothesis(
            "takes scale code 0 for zero, not 2^-127", problem.changed(packed=arguments["packed"] * ~least)
        )
