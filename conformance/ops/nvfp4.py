"""`nvfp4_quant` and `nvfp4_dequant`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.bounds.estimate import RECIPROCAL_ERROR, Arithmetic, Estimate
from conformance.bounds.limits import Expected
from conformance.bounds.sums import Weights
from conformance.formats import Array
from conformance.formats.dtypes import load, store
from conformance.formats.groups import Groups
from conformance.formats.numbers import E2M1, E4M3FN, is_power_of_two
from conformance.formats.packing import unpack_bits
from conformance.op.base import Comparison, Hypothesis, Op, Output, Pattern, Problem, Rng, Stored
from conformance.op.calls import Arguments, Outputs
from conformance.op.params import DTYPE, OUT_DTYPE, Params, dimension
from conformance.op.relations import Relation, permuted
from conformance.ops.common import data
from conformance.ops.common.decoder import Decoder
from conformance.ops.common.quantizer_inputs import SAMPLERS, Sample, Sampler, Target
from conformance.ops.common.quantizer_model import Quantizer
from conformance.ops.mx.inputs import whole_blocks
from conformance.references.numpy import nvfp4
from conformance.references.numpy.nvfp4 import BLOCK

_SHAPE = (dimension("m", 16, least=0), dimension("k", 256))


def _global_scale(x: Array) -> float:
    """The usual choice, under which the greatest block scale is 448."""
    return float(np.float32(np.abs(x).max(initial=0) / (E2M1.max * E4M3FN.max))) or 1.0


def _as_argument(global_scale: float) -> Array:
    return np.full((1, 1), global_scale, np.float32)


def _scale_edges(target: Target, rng: Rng) -> list[Sample]:
    """Block scales on and beside every e4m3fn value and tie, down to zero and past the maximum."""
    scales = np.concatenate([np.abs(data.boundaries(E4M3FN, "bfloat16")), [0.0004, 460, 480, 2000]])
    samples: list[Sample] = []
    for scale in data.tiled(rng.permutation(np.unique(scales)), target.groups.scale_shape):
        blocks = rng.uniform(-1, 1, (scale.size, BLOCK))
        blocks[np.arange(scale.size), np.arange(scale.size) % BLOCK] = data.signs(rng, scale.size)
        samples.append(((E2M1.max * blocks * scale.reshape(-1, 1)).reshape(target.shape) / 4, scale))
    return samples


def _build(sampler: Sampler, p: Params, rng: Rng) -> list[Arguments]:
    """Samples that bring scales of their own stand under a global scale that is a power of two."""
    samples = sampler(Target(Groups((p.m, p.k), 1, BLOCK), p.dtype, E2M1, (E2M1.max,)), rng)
    return [
        {
            "x": store(x, p.dtype, saturate=True),
            "global_scale": _as_argument(max(_global_scale(x), 1e-6) if scale is None else 0.25),
        }
        for x, scale in samples
    ]


def _swapped(packed: Array) -> Array:
    return (packed << 4) | (packed >> 4)


class Nvfp4Quant(Op):
    name = "nvfp4_quant"
    params = (DTYPE, *_SHAPE)
    arguments = ("x", "global_scale")
    patterns = {
        **{
            name: Pattern(partial(_build, SAMPLERS[name]))
            for name in ("normal", "outliers", "peaks", "boundaries", "zeros", "one_signed")
        },
        "scale_edges": Pattern(partial(_build, _scale_edges)),
    }
    variant = ""
    looser = {"min_scale": (E4M3FN.min_subnormal, E4M3FN.min_normal), **Op.looser}

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        return whole_blocks(p, BLOCK)

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        x = data.as_matrix(tensor, (p.m, p.k), (1, BLOCK))
        p.m, p.k = x.shape
        return {"x": store(x, p.dtype), "global_scale": _as_argument(_global_scale(x))}

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p = problem.params
        return Output("packed", (p.m, p.k // 2), "uint8"), Output("scale", (p.m, p.k // BLOCK), "float8_e4m3fn")

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        x, global_scale, scale = problem.values("x"), problem.values("global_scale").item(), load(outputs[1])
        # Both steps have two divisions, and either may be done with a reciprocal.
        exact = np.maximum(nvfp4.block_scale(x, global_scale), numerics.min_scale)
        relative = 2 * RECIPROCAL_ERROR + 3 * Arithmetic(numerics, dense=False).intermediate.unit
        flushed = numerics.flush_subnormals & (exact < E4M3FN.min_normal)
        expected_scale = Expected(
            "scale", ("row", "block"), Estimate(exact, relative * exact), E4M3FN, saturate=True, zero_allowed=flushed
        )
        groups, whole = Groups(x.shape, 1, BLOCK), scale * global_scale
        codes = Quantizer(x, groups, E2M1, whole, True, numerics).expected_codes(whole)
        second = groups.spread(RECIPROCAL_ERROR * ~is_power_of_two(whole)) * np.abs(codes.estimate.value)
        codes = replace(codes, estimate=codes.estimate.widened(second))
        return [(expected_scale, scale), (codes, E2M1.decode(unpack_bits(outputs[0], 4)))]

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        yield permuted("rows", problem.arguments, rng, ["x"], [0, 0])

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield Hypothesis("nibbles swapped", outputs=(_swapped(outputs[0]), outputs[1]))
        yield from _misused_global_scale(problem)


def _misused_global_scale(problem: Problem) -> Iterator[Hypothesis]:
    global_scale = problem.arguments["global_scale"]
    yield Hypothesis("ignores global_scale", problem.changed(global_scale=np.ones_like(global_scale)))
    yield Hypothesis("takes global_scale for its reciprocal", problem.changed(global_scale=1 / global_scale))


def _every_code(p: Params, rng: Rng) -> list[Arguments]:
    """Every element code under every positive scale, with a global scale that is a power of two and one that is not."""
    return [
        {
            "packed": rng.integers(0, 256, (p.m, p.k // 2), np.uint8),
            "scale": store(scale, "e4m3fn"),
            "global_scale": _as_argument(global_scale),
        }
        for global_scale in (2.0**-12, rng.uniform(20, 40))
        for scale in data.tiled(rng.permutation(E4M3FN.magnitudes), (p.m, p.k // BLOCK))
    ]


class Nvfp4Dequant(Decoder):
    name = "nvfp4_dequant"
    params = (OUT_DTYPE, *_SHAPE)
    arguments = ("packed", "scale", "global_scale", "out_dtype")
    patterns = {"every_code": Pattern(_every_code)}
    laid_out = by_row = ("packed", "scale")
    variant = ""

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        return whole_blocks(p, BLOCK)

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        x = data.as_matrix(tensor, (p.m, p.k), (1, BLOCK))
        p.m, p.k = x.shape
        packed, scale = nvfp4.nvfp4_quant(x, _global_scale(x))
        return {"packed": packed, "scale": store(scale, "e4m3fn"), "global_scale": _as_argument(_global_scale(x))}

    def read_dimensions(self, arguments: Arguments) -> Mapping[str, Any]:
        m, size = arguments["packed"].shape
        return {"m": m, "k": 2 * size}

    def weights(self, problem: Problem) -> Weights:
        scales = problem.values("scale"), problem.values("global_scale").item()
        return Weights(nvfp4.nvfp4_dequant(problem.arguments["packed"], *scales))

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield Hypothesis("nibbles swapped", problem.changed(packed=_swapped(problem.arguments["packed"])))
        yield from _misused_global_scale(problem)


OPS = [Nvfp4Quant(), Nvfp4Dequant()]
