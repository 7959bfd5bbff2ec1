"""`scaled_mm` and `fp8_weight_matmul`: products with 8-bit weights under float32 scales."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from conformance.api import Numerics
from conformance.bounds import RECIPROCAL_ERROR, Estimate, Expected
from conformance.formats import FP8_FORMATS, BlockFormat, NumberFormat, float_format, scaled
from conformance.formats.numbers import INT8
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import DTYPE, OUT_DTYPE, Objections, Operand, Tensor, Tensors, choice, flag
from conformance.ops import data
from conformance.ops.matmul.model import dropped_terms
from conformance.ops.matmul.scaled import QUANTIZED_RELAXATIONS, ScaledProduct, ScaledSignature
from conformance.ops.scale_layouts import LaidOut, power_scales, scale_layout, with_scale_layouts
from conformance.ops.weights import misread
from conformance.ops.weights.formats import FP8_FORMAT

BLOCK = 128
_FORMATS: Mapping[str, NumberFormat] = {**FP8_FORMATS, "int8": INT8}


class ByteOperands(ScaledSignature):
    format: str = choice(_FORMATS, "e4m3fn")
    granularity: str = choice(("tensor", "token", "block"), "tensor")
    out_dtype: str = OUT_DTYPE

    @property
    def a(self) -> Operand:
        granularity = "group" if self.granularity == "block" else self.granularity
        fmt = scaled(_FORMATS[self.format], granularity, BLOCK, asymmetric=self.is_set("a_zero"))
        return Operand(fmt, "m", "k", "a", "a_scale", "a_zero")

    @property
    def b(self) -> Operand:
        return Operand(scaled(_FORMATS[self.format], self.granularity, BLOCK), "n", "k", "b", "b_scale")


class ScaledMmSignature(LaidOut, ByteOperands):
    """With an `out_format`, the result is quantized under `out_scale`, and `out_dtype` is the bias's alone."""

    bias: bool | None = flag()
    a_zero: bool | None = flag()
    ue8m0: bool | None = power_scales(since=2)
    scale_layout: str | None = scale_layout("column", "packed", since=2)
    out_format: str | None = choice(FP8_FORMATS, None, label="as_", exclusive=True, since=2)

    switches = {"out_scale": "out_format"}
    first = ("format", "granularity")

    def inputs(self) -> Tensors:
        out_scale = Tensor("float32", 1, 1, is_scale=True) if self.out_format else None
        return self.in_layout({**super().inputs(), "out_scale": out_scale}, "a_scale")

    def outputs(self) -> Tensors:
        return {"output": Tensor(f"float8_{self.out_format}", "m", "n")} if self.out_format else super().outputs()

    def rules(self) -> Objections:
        yield from super().rules()
        for name in filter(self.is_set, ("ue8m0", "scale_layout")):
            if self.granularity != "block":
                yield name, f"{name} goes with the granularity block"
        if self.out_format and (self.format == "int8" or self.granularity == "block"):
            yield "out_format", "out_format goes with FP8, at the granularities tensor and token"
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
    if (out_scale := arguments.get("out_scale")) is not None:
        yield Hypothesis("ignores out_scale", problem.changed(out_scale=np.ones_like(out_scale)))
        yield Hypothesis("multiplies by out_scale", problem.changed(out_scale=1 / out_scale))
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
        "negative_scales": ScaledProduct.patterns["exact"]
        .altered("b_scale", data.negated)
        .needing("ue8m0", lambda p: not p.is_set("ue8m0"), "ue8m0 scales have no sign"),
        "joint_extremes": Pattern(_joint_extremes).needing(
            "format", lambda p: p.format == "int8", "the input joint_extremes needs int8"
        ),
    }
    relaxations = QUANTIZED_RELAXATIONS

    def expect(self, problem: Problem[ScaledSignature], numerics: Numerics) -> Expected:
        if problem.arguments.get("out_scale") is None:
            return super().expect(problem, numerics)
        arithmetic, fmt = problem.arithmetic(numerics), FP8_FORMATS[problem.arguments["out_format"]]
        wide = super().expect(problem.changed(out_dtype="float32"), replace(numerics, bias_after_rounding=False))
        factor = 1 / problem.values("out_scale")
        quotient = wide.estimate * Estimate(factor, (RECIPROCAL_ERROR + arithmetic.intermediate.unit) * factor)
        estimate, rounding = arithmetic.flushed(arithmetic.rounded(quotient), fmt), arithmetic.code_rounding
        return replace(wide, estimate=estimate, format=fmt, saturate=True, statistical=False, rounding=rounding)


OPS = [with_scale_layouts(ScaledMm)(), Fp8WeightMatmul()]
