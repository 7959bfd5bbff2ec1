"""`fp8_quant`: a matrix to FP8 codes and float32 scales."""

from collections.abc import Iterator, Sequence

import numpy as np

from conformance.api import Numerics
from conformance.formats import Array
from conformance.formats.dtypes import load, store
from conformance.formats.groups import Groups
from conformance.formats.numbers import E4M3FN, E4M3FNUZ, FLOAT32, FP8_FORMATS
from conformance.op.base import Comparison, Hypothesis, Op, Output, Pattern, Problem, Rng, Stored
from conformance.op.calls import Arguments, Outputs
from conformance.op.params import DTYPE, Params, choice, count, dimension, flag, number
from conformance.op.relations import Relation, permuted, scaled_exactly
from conformance.op.verdict import LEAST_EVIDENCE
from conformance.ops.common import data
from conformance.ops.common.huge import Huge
from conformance.ops.common.quantizer_inputs import SAMPLERS, Sampler, Target, fitted_scales
from conformance.ops.common.quantizer_model import Quantizer, amax_features, nonfinite_behaviour
from conformance.ops.fp8.sweep import EVERY_FLOAT32
from conformance.references.numpy.fp8 import dynamic_scale, greatest_code

GRANULARITIES = ("tensor", "token", "group", "block")
_PER_ROW = ("token", "group")


def _target(p: Params) -> Target:
    fmt = FP8_FORMATS[p.format]
    peaks = (fmt.max, 224.0) if fmt is E4M3FNUZ else (fmt.max,)
    return Target(Groups.of((p.m, p.k), p.granularity, p.group_size), p.dtype, fmt, peaks, bool(p.static))


def _arguments(p: Params, rng: Rng, x: Array, scale: Array | None) -> Arguments:
    stored = store(x, p.dtype, saturate=bool(np.isfinite(x).all()))
    if not p.static:
        return {"x": stored}
    scale = fitted_scales(_target(p), rng, load(stored)) if scale is None else scale
    padding = max((p.pad_rows_to or 0) - p.m, 0) if p.granularity in _PER_ROW else 0
    return {"x": stored, "scale": store(np.pad(scale, ((0, padding), (0, 0)), constant_values=1), "float32")}


def _pattern(sampler: Sampler) -> Pattern:
    return Pattern(lambda p, rng: [_arguments(p, rng, *sample) for sample in sampler(_target(p), rng)])


_HUGE = Huge(_pattern(SAMPLERS["outliers"]), "m", ("x", "scale"))


def _groups(problem: Problem) -> Groups:
    arguments = problem.arguments
    return Groups.of(arguments["x"].shape, arguments["granularity"], arguments["group_size"])


def _close(got: Array, value: Array) -> Array:
    return np.isclose(got, value, rtol=1e-6, atol=0)


def _excess(right: Array, scale: Array) -> float:
    """What the least scale is too great by, or 0 unless enough different scales are too great to show a constant."""
    above = (scale > right) & ~_close(scale, right) & (right > 0)
    if np.unique(right[above]).size < LEAST_EVIDENCE:
        return 0.0
    return float((scale - right)[above][np.argmin(right[above])])


def _wrong_scales(problem: Problem, scale: Array) -> Iterator[Hypothesis]:
    """Ways to get a dynamic scale wrong, each as the static problem that the kernel then solves."""
    groups, x, most = _groups(problem), problem.values("x"), FP8_FORMATS[problem.arguments["format"]].max
    amax = groups.amax(x)
    ideal = amax / most
    candidates = {
        "takes amax without the absolute value": groups.reduce(np.maximum(x, 0)) / most,
        "rounds the scale up to a power of two": np.exp2(np.ceil(np.log2(ideal))),
        **{f"scales amax to {top:g}": amax / top for top in (E4M3FN.max, E4M3FNUZ.max, 256.0)},
    }
    for width in (width for width in (4, 8, 16, 32, 64, 128, 256) if width < x.shape[1]):
        body = np.where(np.arange(x.shape[1]) < x.shape[1] // width * width, x, 0.0)
        candidates[f"leaves the last {x.shape[1] % width} columns out of amax"] = groups.amax(body) / most
    candidates["adds an epsilon to amax or to the scale"] = ideal + _excess(ideal, scale)
    explained, right = False, _close(scale, ideal)
    for cause, wrong in candidates.items():
        if np.array_equal(wrong, ideal):
            continue
        guarded = wrong < 2 * FLOAT32.min_normal  # a kernel puts something else in place of such a scale
        each = np.where(guarded, ~right | (wrong == ideal), _close(scale, wrong))
        fits = bool(each.all() and not guarded.all() and not right.all())
        explained |= fits
        # One that does not fit is given too, so that a control can refute what fitted by chance elsewhere.
        yield Hypothesis(cause, problem.changed(scale=scale if fits else store(wrong, "float32")))
    of_an_element = groups.reduce(_close(np.abs(x), groups.spread(scale) * most)).all()
    by_chance = problem.arguments["scale_ub"] or np.any(np.frexp(scale)[0] <= 0.5)  # a round number may equal one
    if of_an_element and not (explained or by_chance or right.all()):
        yield Hypothesis("leaves some elements out of amax", problem.changed(scale=scale))


class Fp8Quant(Op):
    name = "fp8_quant"
    params = (
        choice("format", FP8_FORMATS, "e4m3fn"),
        choice("granularity", GRANULARITIES, "tensor"),
        count("group_size", label="g", claimable=True),
        flag("static"),
        number("scale_ub", claimable=True),
        count("pad_rows_to", label="pad", claimable=True),
        DTYPE,
        dimension("m", 16, least=0),
        dimension("k", 256),
    )
    arguments = ("x", "format", "granularity")
    optional = {"scale": "static", "group_size": "group_size", "scale_ub": "scale_ub", "pad_rows_to": "pad_rows_to"}
    patterns = {
        **{name: _pattern(sampler) for name, sampler in SAMPLERS.items()},
        "every_float32": EVERY_FLOAT32,
        "huge": _HUGE.pattern,
    }
    looser = {"min_scale": (1e-12, 1e-10, 1 / (448 * 512)), "fp8_max": (224,), **Op.looser}

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        if (p.granularity in ("group", "block")) != (p.group_size is not None):
            yield "granularity", "group_size goes with the granularities group and block, and they need it"
        if p.static and p.scale_ub:
            yield "scale_ub", "scale_ub bounds a dynamic scale, so it cannot go with static"
        if pattern == "every_float32" and not (
            p.static and p.dtype == "float32" and p.granularity in ("tensor", "token") and p.m and not p.pad_rows_to
        ):
            yield (
                "static",
                "the input every_float32 needs rows of float32, a static scale by tensor or token, and no padding",
            )
        if pattern == "huge" and p.granularity not in _PER_ROW:
            yield "granularity", "the input huge needs the granularity token or group"
        yield from _HUGE.objections(p, pattern)

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        x = data.as_matrix(tensor, (p.m, p.k))
        p.m, p.k = x.shape
        return _arguments(p, rng, x, None)

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p, (m, k) = problem.params, problem.arguments["x"].shape
        rows = max(m, p.pad_rows_to or 0)
        scale_rows, scale_columns = _groups(problem).scale_shape
        return (
            Output("q", (rows, k), f"float8_{p.format}", m),
            Output("scale", (rows if p.granularity in _PER_ROW else scale_rows, scale_columns), "float32", scale_rows),
        )

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        quantizer = problem.once(numerics, lambda: self._quantizer(problem, numerics))
        codes, scale = (load(output) for output in outputs)
        expected_codes = problem.once((numerics, scale.tobytes()), lambda: quantizer.expected_codes(scale))
        return [(quantizer.expected_scale, scale), (expected_codes, codes), *quantizer.compare_degenerate(codes, scale)]

    def _quantizer(self, problem: Problem, numerics: Numerics) -> Quantizer:
        arguments, groups, x = problem.arguments, _groups(problem), problem.values("x")
        fmt = FP8_FORMATS[arguments["format"]]
        greatest, static = greatest_code(fmt, numerics.fp8_max), arguments["scale"] is not None
        if static:
            scale = problem.values("scale")[: groups.scale_shape[0]]
        else:
            scale = dynamic_scale(groups.amax(x), greatest, arguments["scale_ub"], numerics.min_scale)
        return Quantizer(x, groups, fmt, scale, static, numerics, greatest)

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        p, arguments = problem.params, problem.arguments
        if p.granularity == "tensor":
            yield permuted("rows", arguments, rng, ["x"], [0, None])
        elif p.granularity in _PER_ROW and not p.pad_rows_to:
            yield permuted("rows", arguments, rng, ["x", "scale"], [0, 0])
        if p.static and (doubled := scaled_exactly(arguments["x"], 2)) is not None:
            moved = {**arguments, "x": doubled, "scale": 2 * arguments["scale"]}
            yield Relation("with x and the scale both doubled", moved, lambda outputs: (outputs[0], outputs[1] / 2))

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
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
        if given is not None:
            yield Hypothesis("ignores the static scale", problem.changed(scale=None))
            return
        yield from _wrong_scales(problem, scale)

    def features(self, problem: Problem) -> Iterator[tuple[str, Array]]:
        return amax_features(_groups(problem), problem.values("x"))

    def behaviour(self, problem: Problem, outputs: Outputs) -> str:
        return nonfinite_behaviour(problem.values("x"), load(outputs[0]))
