"""`scaled_mm` and `fp8_weight_matmul`: products with 8-bit weights under float32 scales."""

from collections.abc import Iterator, Mapping

import numpy as np

from conformance.formats import FP8_FORMATS, BlockFormat, NumberFormat, float_format, scaled
from conformance.formats.numbers import INT8
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import DTYPE, OUT_DTYPE, Objections, Operand, choice, flag
from conformance.ops import data
from conformance.ops.matmul.model import dropped_terms
from conformance.ops.matmul.scaled import QUANTIZED_RELAXATIONS, ScaledProduct, ScaledSignature
from conformance.ops.weights import misread
from conformance.ops.weights.formats import FP8_FORMAT

BLOCK = 128
_FORMATS: Mapping[str, NumberFormat] = {**FP8_FORMATS, "int8": INT8}


class ScaledMmSignature(ScaledSignature):
    format: str = choice(_FORMATS, "e4m3fn")
    granularity: str = choice(("tensor", "token", "block"), "tensor")
    bias: bool | None = flag()
    a_zero: bool | None = flag()
    out_dtype: str = OUT_DTYPE

    @property
    def a(self) -> Operand:
        granularity = "group" if self.granularity == "block" else self.granularity
        fmt = scaled(_FORMATS[self.format], granularity, BLOCK, asymmetric=bool(self.a_zero))
        return Operand(fmt, "m", "k", "a", "a_scale", "a_zero")

    @property
    def b(self) -> Operand:
        return Operand(scaled(_FORMATS[self.format], self.granularity, BLOCK), "n", "k", "b", "b_scale")

    def rules(self) -> Objections:
        if self.a_zero and (self.format != "int8" or self.granularity == "block"):
            yield "a_zero", "a_zero goes with int8, at the granularities tensor and token"


class Fp8WeightMatmulSignature(ScaledSignature):
    format: str = FP8_FORMAT
    granularity: str = choice(("tensor", "channel", "block"), "tensor")
    bias: bool | None = flag()
    dtype: str = DTYPE

    @property
    def a(self) -> Operand:
        return Operand(BlockFormat(self.dtype, float_format(self.dtype), scale=None), "m", "k", "x")

    @property
    def b(self) -> Operand:
        return Operand(scaled(FP8_FORMATS[self.format], self.granularity, BLOCK), "n", "k", "weight", "scale")


def _dropped_factors(problem: Problem[ScaledSignature]) -> Iterator[Hypothesis]:
    """Ways to misuse float32 scales, a bias and zero points."""
    arguments, p = problem.arguments, problem.params
    for name in filter(None, (p.a.scale, p.b.scale)):
        scale = arguments[name]
        yield Hypothesis(f"ignores {name}", problem.changed(**{name: np.ones_like(scale)}))
        yield from misread.unsigned(problem, name)
        for axis, along in enumerate(("row", "block along K")):
            if scale.shape[axis] > 1:
                first = np.broadcast_to(scale.take([0], axis), scale.shape)
                yield Hypothesis(f"uses {name} of the first {along} throughout", problem.changed(**{name: first}))
    if arguments["bias"] is not None:
        yield Hypothesis("ignores the bias", problem.changed(bias=None))
    if (zero := arguments.get("a_zero")) is not None:
        yield Hypothesis("ignores a_zero", problem.changed(a_zero=None))
        yield Hypothesis("adds a_zero instead of subtracting it", problem.changed(a_zero=-zero))
        wrapped = (arguments["a"] - zero).astype(np.int8)
        yield Hypothesis("takes a - a_zero in int8, where it wraps", problem.changed(a=wrapped, a_zero=None))


def _joint_extremes(p: ScaledSignature, rng: Rng) -> list[Arguments]:
    """Codes at both ends of their range, against zero points at both ends: the greatest differences that there are."""
    calls: list[Arguments] = []
    for ends in ([-128, 127], [127, -128]):
        arguments = dict(ScaledProduct.patterns["exact"].first_call(p, rng))
        for name in ("a", "b"):
            arguments[name] = rng.choice(np.array(ends, np.int8), arguments[name].shape)
        if p.is_set("a_zero"):
            arguments["a_zero"] = np.resize(np.array(ends, np.int32), arguments["a_zero"].shape)
        calls.append(arguments)
    return calls


class Fp8WeightMatmul(ScaledProduct):
    name = "fp8_weight_matmul"
    signature: type[ScaledSignature] = Fp8WeightMatmulSignature
    patterns = {
        **ScaledProduct.patterns,
        "negative_scales": ScaledProduct.patterns["exact"].altered("scale", data.negated),
    }

    def hypotheses(self, problem: Problem[ScaledSignature], outputs: Outputs) -> Iterator[Hypothesis]:
        yield from _dropped_factors(problem)
        if problem.params.a.block_format.element is not INT8:
            yield from dropped_terms(problem, problem.params.a.codes)


class ScaledMm(Fp8WeightMatmul):
    name = "scaled_mm"
    signature = ScaledMmSignature
    patterns = {
        **ScaledProduct.patterns,
        "negative_scales": ScaledProduct.patterns["exact"].altered("b_scale", data.negated),
        "joint_extremes": Pattern(_joint_extremes).needing(
            "format", lambda p: p.format == "int8", "the input joint_extremes needs int8"
        ),
    }
    relaxations = QUANTIZED_RELAXATIONS


OPS = [ScaledMm(), Fp8WeightMatmul()]
