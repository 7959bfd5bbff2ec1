"""`fp8_quant`: a matrix to FP8 codes and float32 scales."""

from collections.abc import Iterator

import numpy as np

from conformance.formats import E4M3FN, E4M3FNUZ, FP8_FORMATS, Array, Groups, store
from conformance.op import Hypothesis, Outputs, Problem, Relation, Rng, scaled_exactly, shuffled
from conformance.op.signature import STATIC, Extent, Objections, Tensors, count, number
from conformance.ops.huge import huge
from conformance.ops.quantize.family import Quantize, QuantizeSignature
from conformance.ops.quantize.model import amax_features
from conformance.ops.quantize.sweep import EVERY_FLOAT32
from conformance.ops.quantize.wrong_scales import wrong_scales
from conformance.ops.scale_layouts import LaidOut, power_scales, scale_layout, with_scale_layouts
from conformance.ops.weights.formats import Fp8

_PER_ROW = ("token", "group")


class Fp8QuantSignature(LaidOut, Fp8, QuantizeSignature):
    static: bool | None = STATIC
    scale_ub: float | None = number(claimable=True, tries=(12.3,))
    pad_rows_to: int | None = count(label="pad", claimable=True, tries=(17,))
    ue8m0: bool | None = power_scales(since=2)
    scale_layout: str | None = scale_layout("column", "packed", since=2)

    @property
    def rows(self) -> Extent:
        return Extent("m", padded_to=self.pad_rows_to or 0)

    def inputs(self) -> Tensors:
        return {**super().inputs(), "scale": self.outputs()["scale"] if self.static else None}

    def outputs(self) -> Tensors:
        """The scales of blocks are never padded."""
        unpadded = self.changed(pad_rows_to=None) if self.granularity == "block" else self
        return self.in_layout({**super().outputs(), "scale": unpadded.result.tensors()["scale"]}, "scale")

    def rules(self) -> Objections:
        yield from super().rules()
        if self.static and self.scale_ub:
            yield "scale_ub", "scale_ub bounds a dynamic scale, so it cannot go with static"
        if self.ue8m0 and self.static:
            yield "ue8m0", "ue8m0 rounds a dynamic scale, so it cannot go with static"
        if self.scale_layout and (self.static or self.pad_rows_to or self.granularity != "group"):
            yield "scale_layout", "scale_layout goes with dynamic scales in groups, and with no pad_rows_to"

    def independent(self) -> dict[str, int]:
        return {} if self.pad_rows_to else super().independent()

    def peaks(self) -> tuple[float, ...]:
        return (E4M3FNUZ.max, 224.0) if self.block_format.element is E4M3FNUZ else super().peaks()


_Problem = Problem[Fp8QuantSignature]


def _groups(problem: _Problem) -> Groups:
    return problem.params.block_format.groups(problem.arguments["x"].shape)


class Fp8Quant(Quantize[Fp8QuantSignature]):
    name = "fp8_quant"
    signature = Fp8QuantSignature
    patterns = {
        **Quantize.patterns,
        "every_float32": EVERY_FLOAT32,
        "huge": huge(Quantize.patterns["outliers"], "m").needing(
            "granularity", lambda p: p.granularity in _PER_ROW, "the input huge needs the granularity token or group"
        ),
    }
    relaxations = {"min_scale": (1e-12, 1e-10, 1 / (448 * 512)), "fp8_max": (224,), **Quantize.relaxations}

    def relations(self, problem: _Problem, rng: Rng) -> Iterator[Relation]:
        p, arguments = problem.params, problem.arguments
        if p.granularity == "tensor" or (p.granularity in _PER_ROW and not p.pad_rows_to):
            yield shuffled(problem, rng, "m", "rows")
        if p.static and (doubled := scaled_exactly(arguments["x"], 2)) is not None:
            moved = {**arguments, "x": doubled, "scale": 2 * arguments["scale"]}
            yield Relation("with x and the scale both doubled", moved, lambda outputs: (outputs[0], outputs[1] / 2))

    def hypotheses(self, problem: _Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        arguments, (q, scale) = problem.arguments, outputs
        fmt, groups, x = FP8_FORMATS[arguments["format"]], _groups(problem), problem.values("x")
        for name, other in FP8_FORMATS.items():
            if other is not fmt:
                relabelled = q.view(store(0.0, name).dtype)
                yield Hypothesis(f"encodes as {name}", problem.changed(format=name), (relabelled, scale))
        codes, unscaled = q.view(np.uint8), groups.spread(scale == 0)
        if unscaled.any():
            yield Hypothesis("divides by a scale of zero", outputs=((codes * ~unscaled).view(q.dtype), scale))
        if fmt.specials == "fnuz":
            mended = (codes * ((codes != 0x80) | unscaled | ~np.signbit(x))).view(q.dtype)
            yield Hypothesis("writes negative zero as 0x80, which is NaN in this format", outputs=(mended, scale))
        given = arguments["scale"]
        inverted = given is not None and np.allclose(scale * given[: len(scale)], 1)
        yield Hypothesis(
            "returns the reciprocal of the scale", outputs=(q, given[: len(scale)] if inverted else 1 / scale)
        )
        if arguments["scale_ub"]:
            yield Hypothesis("ignores scale_ub", problem.changed(scale_ub=None))
            yield Hypothesis(
                "bounds the scale by scale_ub, not amax", problem.changed(scale_ub=arguments["scale_ub"] * fmt.max)
            )
        if problem.params.ue8m0:
            yield Hypothesis("ignores ue8m0", problem.changed(ue8m0=None))
            for how, rounding in (("down", np.floor), ("to the nearest", np.rint)):
                rounded = store(np.exp2(rounding(np.log2(groups.amax(x) / fmt.max))), "float32")
                yield Hypothesis(f"rounds the scale's exponent {how}", problem.changed(scale=rounded))
        if given is not None:
            yield Hypothesis("ignores the static scale", problem.changed(scale=None))
            return
        yield from wrong_scales(problem, scale, (E4M3FN.max, E4M3FNUZ.max, 256.0))

    def features(self, problem: _Problem) -> Iterator[tuple[str, Array]]:
        return amax_features(_groups(problem), problem.values("x"))


OPS = [with_scale_layouts(Fp8Quant)()]
