"""`mla_cache_quant`: latent vectors and their rotary parts, into their slots of MLA's cache."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Estimate, Expected
from conformance.formats import E4M3FN, FP8_FORMATS, Groups, latent_rows, load, scaled, store
from conformance.formats.latent_rows import DEEPSEEK, LATENT, ROPE, ROW_BYTES, TILE
from conformance.formats.numbers import BFLOAT16
from conformance.op import Arguments, Comparison, Hypothesis, Op, Outputs, Pattern, Problem, Relation, Rng, shuffled
from conformance.op.signature import DTYPE, Signature, Tensor, Tensors, axis, choice, count
from conformance.ops.quantize.inputs import SAMPLERS, Sampler, Target, fitted_scales
from conformance.ops.quantize.model import Quantizer
from conformance.ops.quantize.paged_cache import SLOT_AXES, PagedWrite, misplaced, untouched, written
from conformance.ops.quantize.scaling import Scaling
from conformance.references.numpy import fp8


class LatentCache(Signature):
    """Its rows are FP8 under one `scale`, or are DeepSeek's, which hold their own."""

    format: str = choice(("e4m3fn", "e4m3fnuz", "e5m2", DEEPSEEK), "e4m3fn")

    def cache_inputs(self) -> Tensors:
        if self.format == DEEPSEEK:
            return {"cache": Tensor("uint8", "pages", "page_size", ROW_BYTES), "scale": None}
        cache = Tensor(f"float8_{self.format}", "pages", "page_size", LATENT + ROPE)
        return {"cache": cache, "scale": Tensor("float32", 1, is_scale=True)}


class MlaCacheSignature(LatentCache, PagedWrite):
    dtype: str = DTYPE
    page_size: int = count(64, label="page", claimable=True, argument=False, guessed=False, tries=(16, 1, 48))
    spare: int | None = count(tries=(1,))
    m: int = axis(19, least=0)

    first = ("format",)
    switches = {"scale": "format"}
    in_place = ("cache",)

    @property
    def slots(self) -> int:
        return self.pages * self.page_size

    def inputs(self) -> Tensors:
        tokens = {"latent": Tensor(self.dtype, "m", LATENT), "rope": Tensor(self.dtype, "m", ROPE)}
        return {**tokens, **self.cache_inputs(), "slot_mapping": Tensor("int64", "m", indexes="slots")}

    def read(self, arguments: Arguments) -> Mapping[str, Any]:
        return {**super().read(arguments), **self.read_pages(arguments["cache"])}


def _pattern(sampler: Sampler) -> Pattern:
    def build(p: MlaCacheSignature, rng: Rng) -> list[Arguments]:
        is_static, fmt = p.format != DEEPSEEK, FP8_FORMATS.get(p.format, E4M3FN)
        groups = Groups((p.m, LATENT + ROPE), None, None) if is_static else Groups((p.m, LATENT + ROPE), 1, TILE)
        target, calls = Target(groups, p.dtype, fmt, (fmt.max,), is_static), list[Arguments]()
        for x, scale in sampler(target, rng):
            latent, rope = np.split(store(x, p.dtype, saturate=True), [LATENT], axis=1)
            scale = store(fitted_scales(target, rng, x) if scale is None else scale, "float32").ravel()
            tokens = {"latent": latent.copy(), "rope": rope.copy(), "scale": scale if is_static else None}
            calls.append({**tokens, **p.existing(rng)})
        return calls

    return Pattern(build)


_Problem = Problem[MlaCacheSignature]


class MlaCacheQuant(Op[MlaCacheSignature]):
    name = "mla_cache_quant"
    since = 2
    signature = MlaCacheSignature
    patterns = {
        name: _pattern(SAMPLERS[name]) for name in ("normal", "outliers", "boundaries", "saturating", "zeros", "peaks")
    }
    shape_patterns = ("outliers",)
    laid_out = ("latent", "rope", "cache")
    relaxations = {"min_scale": (1e-12, 1e-10, 1e-4 / 448), "fp8_max": (224,), "ties": ("away",), **Op.relaxations}

    def compare(self, problem: _Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        p, rows = problem.params, written(problem.arguments, outputs[0])
        latent, rope = (problem.values(name)[problem.arguments["slot_mapping"] >= 0] for name in ("latent", "rope"))
        if p.format == DEEPSEEK:
            codes, scales, rotary = map(load, latent_rows.parts(rows))
            quantizer = Quantizer.of(Estimate(latent), Scaling(scaled(E4M3FN, "group", TILE)), numerics)
            kept = problem.arithmetic(numerics).flushed(Estimate(rope), BFLOAT16)
            own = [*quantizer.compare(codes, scales), (Expected("rope", SLOT_AXES, kept, BFLOAT16), rotary)]
        else:
            x, fmt, scale = np.hstack([latent, rope]), FP8_FORMATS[p.format], problem.values("scale")[None]
            limit = fp8.greatest_code(fmt, numerics.fp8_max)
            quantizer = Quantizer(x, Groups(x.shape, None, None), fmt, scale, True, numerics, limit)
            own = [(replace(quantizer.expected_codes(scale), name="cache", axes=SLOT_AXES), load(rows))]
        return [*own, untouched(problem, "cache", outputs[0])]

    def relations(self, problem: _Problem, rng: Rng) -> Iterator[Relation]:
        yield shuffled(problem, rng, "m", "tokens")

    def hypotheses(self, problem: _Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        arguments, p = problem.arguments, problem.params
        if (scale := arguments["scale"]) is not None:
            yield Hypothesis("ignores scale", problem.changed(scale=np.ones_like(scale)))
            yield Hypothesis("multiplies by scale", problem.changed(scale=1 / scale))
            unscaled = store(problem.values("rope") * scale, "float32")
            yield Hypothesis("does not scale the rotary part", problem.changed(rope=unscaled))
        yield from misplaced(problem, p.slots)


OPS = [MlaCacheQuant()]
