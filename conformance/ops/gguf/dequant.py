"""`gguf_dequant`: blocks to a matrix."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.formats import Array
from conformance.formats.dtypes import load
from conformance.formats.gguf import BLOCK_TYPES
from conformance.formats.mx import decode_e8m0
from conformance.formats.numbers import E4M3FN, FLOAT16
from conformance.op.base import Comparison, Hypothesis, Op, Output, Pattern, Problem, Rng, Stored
from conformance.op.calls import Arguments, Outputs
from conformance.op.params import OUT_DTYPE, Params, dimension
from conformance.op.relations import Relation, permuted
from conformance.ops.common import data
from conformance.ops.common.decoder_model import expected_weights
from conformance.ops.common.huge import Huge
from conformance.ops.gguf import blocks


def _every_scale(p: Params, rng: Rng) -> Arguments:
    """Scales from zero and the subnormals to the greatest, so that results underflow and overflow."""
    kind = BLOCK_TYPES[p.qtype]
    shape = blocks.scale_shape(kind, p.n, p.k)
    by_type = {"e8m0": decode_e8m0(np.arange(255)), "ue4m3": E4M3FN.magnitudes}
    scales = by_type.get(kind.scale_type, FLOAT16.magnitudes)
    count = int(np.prod(shape))
    ends = np.concatenate([scales[:4], scales[-4:]])
    chosen = np.concatenate([ends, scales[np.linspace(0, len(scales) - 1, max(count - 8, 0)).round().astype(int)]])
    chosen = rng.permutation(chosen[:count]).reshape(shape) * data.signs(rng, shape)
    return {"blocks": blocks.with_scales(kind, blocks.random_blocks(kind, rng, p.n, p.k), chosen)}


def _extreme_codes(p: Params, rng: Rng) -> Arguments:
    """Blocks of one repeated byte, which hold the least and the greatest codes and sub-scales together."""
    kind = BLOCK_TYPES[p.qtype]
    shape = blocks.scale_shape(kind, p.n, p.k)
    filler = np.resize(np.array([0x00, 0xFF, 0x80, 0x7F, 0x0F, 0xF0, 0x88, 0x77], np.uint8), (*shape[:2], 1))
    scales = blocks.unit_scale(kind) * rng.uniform(0.4, 1.1, shape)
    return {"blocks": blocks.with_scales(kind, np.repeat(filler, kind.size, axis=2), scales)}


_NORMAL = Pattern(lambda p, rng: {"blocks": blocks.generate(p, rng)})
_HUGE = Huge(_NORMAL, "n", ("blocks",))


class GgufDequant(Op):
    name = "gguf_dequant"
    params = (blocks.QTYPE, OUT_DTYPE, dimension("n", 64, least=0), dimension("k", 1024))
    arguments = ("blocks", "qtype", "out_dtype")
    patterns = {
        "normal": _NORMAL,
        "exact": Pattern(lambda p, rng: {"blocks": blocks.generate(p, rng, exact=True)}),
        "every_scale": Pattern(_every_scale),
        "extreme_codes": Pattern(_extreme_codes),
        "huge": _HUGE.pattern,
    }
    laid_out = ("blocks",)
    variant = "qtype"

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        yield from blocks.objections(p)
        yield from _HUGE.objections(p, pattern)

    def elements(self, p: Params) -> int:
        return int((p.n or 1) * (p.k or 1))

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        return {"blocks": blocks.from_tensor(p, tensor)}

    def read_dimensions(self, arguments: Arguments) -> Mapping[str, Any]:
        return blocks.dimensions_of(arguments["blocks"], arguments["qtype"])

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p = problem.params
        return (Output("output", (p.n, p.k), p.out_dtype),)

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        p = problem.params
        exact = not BLOCK_TYPES[p.qtype].has_minimum
        expected = problem.once(
            numerics, lambda: expected_weights(blocks.weights_of(problem), p.out_dtype, numerics, exact=exact)
        )
        return [(expected, load(outputs[0]))]

    def flushed(self, arguments: Arguments) -> Arguments:
        return {**super().flushed(arguments), "blocks": blocks.flushed(arguments["blocks"], arguments["qtype"])}

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        yield permuted("rows", problem.arguments, rng, ["blocks"], [0])

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        return blocks.hypotheses(problem)

    def features(self, problem: Problem) -> Iterator[tuple[str, Array]]:
        yield "code × sub-scale", blocks.unscaled(problem)
