"""`nvfp4_quant`: a matrix to blocks under e4m3fn scales, under a global scale that is given."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from conformance.api import Numerics
from conformance.bounds import RECIPROCAL_ERROR, Arithmetic, Estimate, Expected
from conformance.files.tensors import Stored
from conformance.formats import NVFP4, Array, load, store
from conformance.formats.numbers import E2M1, E4M3FN, is_power_of_two
from conformance.op import Arguments, Comparison, Hypothesis, Outputs, Problem, Rng
from conformance.op.signature import Tensor, Tensors
from conformance.ops import data
from conformance.ops.quantize.family import Quantize, QuantizeSignature, pattern_of
from conformance.ops.quantize.inputs import SAMPLERS, Sample, Target
from conformance.ops.quantize.model import Quantizer
from conformance.ops.scale_layouts import LaidOut, scale_layout, with_scale_layouts
from conformance.ops.weights import misread
from conformance.references.numpy.nvfp4 import block_scale, usual_global_scale


class Nvfp4QuantSignature(LaidOut, QuantizeSignature):
    scale_layout: str | None = scale_layout("swizzled", since=2)

    block_format = NVFP4

    def outputs(self) -> Tensors:
        return self.in_layout(super().outputs(), "scale")

    def inputs(self) -> Tensors:
        return {**super().inputs(), "global_scale": Tensor("float32", 1, 1, is_scale=True)}


def _scale_edges(target: Target, rng: Rng) -> list[Sample]:
    """Block scales on and beside every e4m3fn value and tie, down to zero and past the maximum."""
    scales = np.concatenate([np.abs(data.boundaries(E4M3FN, "bfloat16")), [0.0004, 460, 480, 2000]])
    samples, width = list[Sample](), target.groups.columns or 1
    for scale in data.tiled(rng.permutation(np.unique(scales)), target.groups.scale_shape):
        blocks = rng.uniform(-1, 1, (scale.size, width))
        blocks[np.arange(scale.size), np.arange(scale.size) % width] = data.signs(rng, scale.size)
        samples.append(((E2M1.max * blocks * scale.reshape(-1, 1)).reshape(target.shape) / 4, scale))
    return samples


def _arguments(p: QuantizeSignature, rng: Rng, x: Array, scale: Array | None) -> Arguments:
    """Samples that bring scales of their own stand under a global scale that is a power of two."""
    global_scale = max(usual_global_scale(NVFP4, x), 1e-6) if scale is None else 0.25
    return {"x": store(x, p.dtype, saturate=True), "global_scale": np.full((1, 1), global_scale, np.float32)}


def _faint(target: Target, rng: Rng) -> list[Sample]:
    """Blocks of zeros among values as small as real weights, whose global scale has a reciprocal that FP8 lacks."""
    return [(x / 256, scale) for x, scale in SAMPLERS["zeros"](target, rng)]


_SAMPLERS = {name: SAMPLERS[name] for name in ("normal", "outliers", "peaks", "boundaries", "zeros", "one_signed")}


class Nvfp4Quant(Quantize):
    name = "nvfp4_quant"
    signature = Nvfp4QuantSignature
    patterns = {
        name: pattern_of(each, _arguments)
        for name, each in {**_SAMPLERS, "scale_edges": _scale_edges, "faint": _faint}.items()
    }
    variant = ""
    relaxations = {"min_scale": (E4M3FN.min_subnormal, E4M3FN.min_normal), "zero_scale": (), **Quantize.relaxations}

    def from_tensor(self, p: QuantizeSignature, rng: Rng, tensor: Stored) -> Arguments:
        x = data.real_matrix(p, tensor, "m", "k")
        return {"x": store(x, p.dtype), "global_scale": np.full((1, 1), usual_global_scale(NVFP4, x), np.float32)}

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        x, global_scale, scale = problem.values("x"), problem.values("global_scale").item(), load(outputs[1])
        # Both steps have two divisions, and either may be done with a reciprocal.
        exact = np.maximum(block_scale(x, global_scale), numerics.min_scale)
        fmt = Arithmetic(numerics, dense=False).intermediate
        # amax / 6 may be stored before the global scale meets it, and may be subnormal.
        lost = (exact > 0) * fmt.min_subnormal / 2 / global_scale
        bound = (2 * RECIPROCAL_ERROR + 3 * fmt.unit) * exact + np.minimum(lost, exact)
        flushed = numerics.flush_subnormals & (exact < E4M3FN.min_normal)
        expected_scale = Expected(
            "scale", ("row", "block"), Estimate(exact, bound), E4M3FN, saturate=True, zero_allowed=flushed
        )
        if numerics.zero_scale is not None:
            may_vanish = (expected_scale.interval[0] == 0) | flushed
            replaced = (expected_scale.interval[1] == 0) | (may_vanish & np.isin(scale, (0, numerics.zero_scale)))
            estimate = Estimate(np.where(replaced, numerics.zero_scale, exact), ~replaced * bound)
            expected_scale = replace(expected_scale, estimate=estimate, zero_allowed=False)
        groups, whole = NVFP4.groups(x.shape), scale * global_scale
        codes = Quantizer(x, groups, E2M1, whole, True, numerics).expected_codes(whole)
        second = groups.spread(RECIPROCAL_ERROR * ~is_power_of_two(whole)) * np.abs(codes.estimate.value)
        codes = replace(codes, estimate=codes.estimate.widened(second))
        return [(expected_scale, scale), (codes, self.codes(problem, outputs))]

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        for cause, mended in misread.packings(outputs[0], 4):
            yield Hypothesis(cause, outputs=(mended, outputs[1]))
        yield from misread.global_scale(problem)


OPS = [with_scale_layouts(Nvfp4Quant)()]
