"""`fp8_dequant` and `fp8_to_fnuz`: the ops that take FP8 codes and their scales."""

from collections.abc import Iterator, Sequence

import numpy as np

from conformance.api import Numerics
from conformance.bounds.estimate import Estimate
from conformance.bounds.limits import Expected
from conformance.bounds.sums import Weights
from conformance.formats import Array, FloatFormat
from conformance.formats.dtypes import load, numpy_dtype, store
from conformance.formats.groups import Groups
from conformance.formats.numbers import E4M3FN, E4M3FNUZ, FLOAT32, FP8_FORMATS
from conformance.op.base import Comparison, Hypothesis, Op, Output, Pattern, Problem, Rng, Stored
from conformance.op.calls import Arguments, Outputs
from conformance.op.params import OUT_DTYPE, Params, choice, count, dimension
from conformance.ops.common import data
from conformance.ops.common.decoder import Decoder
from conformance.ops.common.quantizer_model import MATRIX, nonfinite_behaviour
from conformance.ops.fp8.quant import GRANULARITIES
from conformance.references.numpy import fp8

_SHAPE = (dimension("m", 16, least=0), dimension("k", 256))


def _format(p: Params) -> FloatFormat:
    return FP8_FORMATS[getattr(p, "format", E4M3FN.name)]


def _groups(p: Params) -> Groups:
    return Groups.of((p.m, p.k), p.granularity, getattr(p, "group_size", None))


def _quantized(p: Params, x: Array) -> Arguments:
    q, scale = fp8.fp8_quant(x, _format(p), _groups(p))
    return {"q": store(q, _format(p).name), "scale": store(scale, "float32")}


def _every_code(p: Params, rng: Rng) -> list[Arguments]:
    """All 256 codes, under scales that are powers of two, then under any, down to subnormal results."""
    shape, dtype = _groups(p).scale_shape, numpy_dtype(_format(p).name)
    scales = (data.powers_of_two(rng, shape, -20, 2), np.exp2(rng.uniform(-10, 8, shape)))
    chunks = data.tiled(rng.permutation(256).astype(np.uint8), (p.m, p.k))
    return [{"q": chunk.view(dtype), "scale": store(scale, "float32")} for scale in scales for chunk in chunks]


def _from_tensor(p: Params, rng: Rng, tensor: Stored) -> Arguments:
    x = data.as_matrix(tensor, (p.m, p.k))
    p.m, p.k = x.shape
    return _quantized(p, x)


_PATTERNS = {
    "normal": Pattern(lambda p, rng: _quantized(p, data.heavy_tailed(rng, (p.m, p.k)))),
    "every_code": Pattern(_every_code),
}


class Fp8Dequant(Decoder):
    name = "fp8_dequant"
    params = (
        choice("format", FP8_FORMATS, "e4m3fn"),
        choice("granularity", GRANULARITIES, "tensor"),
        count("group_size", label="g", claimable=True),
        OUT_DTYPE,
        *_SHAPE,
    )
    arguments = ("q", "scale", "format", "granularity", "out_dtype")
    optional = {"group_size": "group_size"}
    patterns = _PATTERNS
    laid_out = ("q",)

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        if (p.granularity in ("group", "block")) != (p.group_size is not None):
            yield "granularity", "group_size goes with the granularities group and block, and they need it"

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        return _from_tensor(p, rng, tensor)

    def weights(self, problem: Problem) -> Weights:
        p = problem.params
        return Weights(fp8.dequantize(problem.values("q"), problem.values("scale"), p.granularity, p.group_size))

    def float32_scales(self, problem: Problem) -> Array:
        return _groups(problem.params).spread(problem.values("scale"))

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        q, scale = problem.arguments["q"], problem.arguments["scale"]
        for name in FP8_FORMATS:
            if name != problem.params.format:
                yield Hypothesis(f"decodes as {name}", problem.changed(q=q.view(numpy_dtype(name))))
        yield Hypothesis("divides by the scale", problem.changed(scale=1 / scale))
        if scale.size > 1:
            yield Hypothesis("uses the first scale throughout", problem.changed(scale=np.full_like(scale, scale[0, 0])))


class Fp8ToFnuz(Op):
    name = "fp8_to_fnuz"
    params = (choice("granularity", GRANULARITIES[:2], "tensor"), *_SHAPE)
    arguments = ("q", "scale")
    patterns = _PATTERNS
    laid_out = ("q",)
    variant = "granularity"
    looser = {}

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        return _from_tensor(p, rng, tensor)

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        q, scale = problem.arguments["q"], problem.arguments["scale"]
        return Output("q", q.shape, "float8_e4m3fnuz"), Output("scale", scale.shape, "float32")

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
        return nonfinite_behaviour(problem.values("q"), load(outputs[0]))
