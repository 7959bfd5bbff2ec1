"""What `act_quant` and `rms_norm_quant` share: a computed matrix goes straight into a quantizer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from typing_extensions import TypeVar

from conformance.api import Numerics
from conformance.bounds import Arithmetic, Estimate
from conformance.formats import FORMATS, SCALE_RULES, Array, BlockFormat, Quantized, load, scaled, store
from conformance.formats.numbers import E4M3FN, E4M3FNUZ, INT8
from conformance.op import Arguments, Comparison, Hypothesis, Op, Outputs, Pattern, Problem, Relation, Rng, shuffled
from conformance.op.signature import Objections, Operand, Tensor, Tensors, choice, count, number
from conformance.ops import served
from conformance.ops.quantize.family import Quantize, QuantizeSignature
from conformance.ops.quantize.model import Quantizer
from conformance.ops.quantize.scaling import Scaling
from conformance.ops.scale_layouts import LaidOut, power_scales, scale_layout
from conformance.references.numpy.blocks import block_scales, code_values
from conformance.references.numpy.nvfp4 import usual_global_scale

BYTE_FORMATS = {fmt.name: fmt for fmt in (E4M3FN, E4M3FNUZ, INT8)}
BLOCK_FORMATS = ("mxfp4", "mxfp8_e4m3", "nvfp4")
SCALE_RULE = choice(SCALE_RULES, None, guessed=False)


class FusedSignature(LaidOut, QuantizeSignature):
    """The result is `[m,k]`. A scale for the whole `tensor` is static."""

    format: str = choice((*BYTE_FORMATS, *BLOCK_FORMATS), "e4m3fn")
    granularity: str = choice(("tensor", "token", "group"), "token")
    group_size: int | None = count(label="g", claimable=True, tries=(128, 64, 48))
    scale_rule: str | None = SCALE_RULE
    ue8m0: bool | None = power_scales()
    scale_layout: str | None = scale_layout("column", "packed", "swizzled")
    scale_ub: float | None = number(claimable=True, tries=(12.3,))

    switches = {"scale": "granularity", "global_scale": "format"}

    @property
    def block_format(self) -> BlockFormat:
        if self.format in BLOCK_FORMATS:
            return FORMATS[self.format]
        return scaled(BYTE_FORMATS[self.format], self.granularity, self.group_size)

    @property
    def result(self) -> Operand:
        return Operand(self.block_format, "m", "k", "q", "scale")

    def given_scales(self) -> Tensors:
        one = Tensor("float32", 1, 1, is_scale=True)
        is_static, is_global = self.granularity == "tensor", self.block_format.global_scale
        return {"scale": one if is_static else None, "global_scale": one if is_global else None}

    def outputs(self) -> Tensors:
        return self.in_layout(self.result.tensors(), "scale")

    def rules(self) -> Objections:
        yield from super().rules()
        is_blocked, in_groups = self.format in BLOCK_FORMATS, self.granularity == "group"
        if is_blocked and not in_groups:
            yield "granularity", f"{self.format} has the granularity group"
        if (in_groups and not is_blocked) != (self.group_size is not None):
            yield "group_size", "group_size goes with FP8 and int8 in groups, and they need it"
        if self.format.startswith("mx") != (self.scale_rule is not None):
            yield "scale_rule", "scale_rule goes with the MX formats, and they need it"
        if self.ue8m0 and not (in_groups and self.format.startswith("e")):
            yield "ue8m0", "ue8m0 goes with FP8 in groups"
        if self.scale_layout and not (in_groups and is_blocked == (self.scale_layout == "swizzled")):
            yield "scale_layout", "swizzled goes with MX and NVFP4, and the other layouts with FP8 and int8 in groups"
        if self.scale_ub and (self.granularity == "tensor" or not self.format.startswith("e")):
            yield "scale_ub", "scale_ub bounds a dynamic FP8 scale"


F = TypeVar("F", bound=FusedSignature, default=FusedSignature)


def with_scales(p: FusedSignature, rng: Rng, arguments: Arguments, result: Array) -> Arguments:
    """With the scale that calibration on the `result` would give. A static one is too small for its very greatest."""
    fmt = p.block_format
    if fmt.global_scale:
        return {**arguments, "global_scale": store([[usual_global_scale(fmt, result)]], "float32")}
    scale = np.abs(result).max(initial=0) / fmt.element.max * rng.uniform(0.4, 0.8) or 0.37
    return {**arguments, "scale": store([[scale]], "float32")} if p.granularity == "tensor" else arguments


def pattern_of(build: Callable[[F, Rng], Arguments], reference: Callable[[F, Arguments], Array]) -> Pattern:
    def whole(p: F, rng: Rng) -> Arguments:
        arguments = build(p, rng)
        is_calibrated = any(p.given_scales().values())
        return with_scales(p, rng, arguments, reference(p, arguments)) if is_calibrated else arguments

    return Pattern(whole)


class FusedQuant(Op[F]):
    """The scale is checked on its own, and then the codes under the scale that was returned."""

    shape_patterns = ("outliers",)
    effort = 4
    relaxations = {"min_scale": (1e-12, 1e-10, 1 / (448 * 512)), "fp8_max": (224,), **Quantize.relaxations}

    def computed(self, problem: Problem[F], arithmetic: Arithmetic) -> Estimate:
        """What is quantized."""
        raise NotImplementedError

    def served(self) -> Sequence[Mapping[str, int]]:
        return [{"k": k} for _, k in served.linear_layers()]

    def _quantizer(self, problem: Problem[F], numerics: Numerics) -> Quantizer:
        p, arithmetic = problem.params, problem.arithmetic(numerics)
        given = (problem.arguments[name] for name in ("scale", "global_scale"))
        scale = next((float(each.item()) for each in given if each is not None), None)
        scaling = Scaling(p.block_format, scale, p.scale_rule, bool(p.ue8m0), p.scale_ub)
        x = self.computed(problem, arithmetic)
        return Quantizer.of(x, scaling, numerics, problem.arguments.get("seen", np.asarray)(x.value))

    def compare(self, problem: Problem[F], outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        fmt, quantizer = problem.params.block_format, problem.once(numerics, lambda: self._quantizer(problem, numerics))
        codes = np.asarray(code_values(fmt, outputs[0]), np.float64)
        scale = block_scales(fmt, Quantized(outputs[0], outputs[1], global_scale=problem.arguments["global_scale"]))
        return quantizer.compare(codes, scale)

    def distance(self, problem: Problem[F], outputs: Outputs, comparisons: Sequence[Comparison]) -> float:
        """Other scales and other codes may stand for much the same values, so only the loss of all of them counts."""
        expected, codes = next(pair for pair in comparisons if pair[0].name == "q")
        return float(not codes.any() and np.any(np.nan_to_num(expected.ideal) * ~expected.unbound))

    def relations(self, problem: Problem[F], rng: Rng) -> Iterator[Relation]:
        yield shuffled(problem, rng, "m", "rows")

    def hypotheses(self, problem: Problem[F], outputs: Outputs) -> Iterator[Hypothesis]:
        p, (q, scale, *rest) = problem.params, outputs
        if scale.dtype == np.float32:
            yield Hypothesis(
                "returns the reciprocal of the scale", outputs=(q, store(1 / load(scale), "float32"), *rest)
            )
        if p.granularity != "tensor":
            yield Hypothesis("takes amax without the absolute value", problem.changed(seen=partial(np.maximum, 0)))
        for width in (width for width in (8, 32, 128, 256, 1024) if p.granularity == "token" and width < p.k):
            ends = {f"takes amax over only the first {width} columns": width}
            ends[f"leaves the last {p.k % width} columns out of amax"] = p.k - p.k % width
            for cause, end in ((cause, end) for cause, end in ends.items() if end < p.k):
                yield Hypothesis(cause, problem.changed(seen=partial(np.multiply, np.arange(p.k) < end)))
        for name in ("scale_ub", "ue8m0"):
            if p.is_set(name):
                yield Hypothesis(f"ignores {name}", problem.changed(**{name: None}))
        for rule in (rule for rule in SCALE_RULES if p.scale_rule not in (None, rule)):
            yield Hypothesis(f"matches scale rule {rule}", problem.changed(scale_rule=rule))
        if p.block_format.element.bits == 4:
            yield Hypothesis("nibbles swapped", outputs=((q << 4) | (q >> 4), scale, *rest))
