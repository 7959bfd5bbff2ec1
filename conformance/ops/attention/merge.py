"""`attention_merge`: two partial attention results into one, by their log-sum-exps."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.bounds.estimate import Estimate
from conformance.bounds.limits import Expected
from conformance.formats import Array
from conformance.formats.dtypes import load, store
from conformance.formats.numbers import FLOAT32
from conformance.op.base import Comparison, Hypothesis, Op, Output, Pattern, Problem, Rng
from conformance.op.calls import Arguments, Outputs
from conformance.op.params import DTYPE, Params, count, dimension, flag
from conformance.op.relations import Relation, permuted
from conformance.ops.attention.model import FUNCTION_ERROR
from conformance.ops.attention.prefill import AXES
from conformance.ops.common import data
from conformance.ops.common.product_model import expected_result
from conformance.references.numpy.attention import merge_weights

_PARTS = ("out_a", "lse_a", "out_b", "lse_b")


def _extreme(shape: tuple[int, ...], rng: Rng) -> Array:
    """Far from zero, far apart or equal, so that the exponential overflows unless the peak is taken off."""
    lse = 200 * data.signs(rng, shape[1:]) + rng.standard_normal(shape) * rng.choice([0, 1, 60], shape[1:])
    return np.asarray(lse)


def _empty(shape: tuple[int, ...], rng: Rng) -> Array:
    return np.where(rng.random(shape) < 0.4, -np.inf, 3 * rng.standard_normal(shape))


def _pattern(log_sums: Callable[[tuple[int, ...], Rng], Array]) -> Pattern:
    def build(p: Params, rng: Rng) -> Arguments:
        lse = log_sums((2, p.s, p.heads), rng)
        out = data.heavy_tailed(rng, (2, p.s, p.heads, p.head_size))
        out[np.isinf(lse)] = np.nan  # what a part without keys leaves behind
        parts = (store(out[0], p.dtype), store(lse[0], "float32"), store(out[1], p.dtype), store(lse[1], "float32"))
        return dict(zip(_PARTS, parts, strict=True))

    return Pattern(build)


def _expect(problem: Problem, numerics: Numerics) -> list[Expected]:
    arithmetic = problem.arithmetic(numerics)
    out_a, lse_a, out_b, lse_b = map(problem.values, _PARTS)
    *weights, lse = merge_weights(lse_a, lse_b)
    terms = [
        np.where(w[..., None] > 0, w[..., None] * out, 0.0) for w, out in zip(weights, (out_a, out_b), strict=True)
    ]
    reach = np.add(*(np.abs(np.where(np.isfinite(part), part, 0.0)) for part in (lse_a, lse_b)))
    # The exponent's argument is rounded in float32; the weights, the products and their sum as declared.
    slip = 2 * FLOAT32.unit * reach + 2 * FUNCTION_ERROR
    fmt = arithmetic.intermediate
    underflow = fmt.min_subnormal * (1 + np.nan_to_num(np.abs(out_a)) + np.nan_to_num(np.abs(out_b)))
    bound = (slip[..., None] + 3 * fmt.unit) * (np.abs(terms[0]) + np.abs(terms[1])) + underflow
    output = expected_result(arithmetic, Estimate(terms[0] + terms[1], bound), problem.params.dtype, AXES)
    return [output, Expected("lse", AXES[:2], Estimate(lse, slip), FLOAT32)]


class AttentionMerge(Op):
    name = "attention_merge"
    params = (
        DTYPE,
        dimension("s", 33, least=0),
        count("heads", 3, label="h", from_source=True),
        count("head_size", 128, label="d", from_source=True),
        flag("return_lse", claimable=True),
    )
    arguments = _PARTS
    optional = {"return_lse": "return_lse"}
    patterns = {
        "normal": _pattern(lambda shape, rng: 3 * rng.standard_normal(shape)),
        "extreme": _pattern(_extreme),
        "empty": _pattern(_empty),
    }
    laid_out = _PARTS
    variant = "dtype"

    def elements(self, p: Params) -> int:
        return int((p.s or 1) * (p.heads or 1) * (p.head_size or 1))

    def read_dimensions(self, arguments: Arguments) -> Mapping[str, Any]:
        return dict(zip(("s", "heads", "head_size"), arguments["out_a"].shape, strict=True))

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p = problem.params
        output = Output("output", (p.s, p.heads, p.head_size), p.dtype)
        return (output, Output("lse", (p.s, p.heads), "float32")) if p.return_lse else (output,)

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        return list(zip(problem.once(numerics, lambda: _expect(problem, numerics)), map(load, outputs), strict=False))

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        arguments = problem.arguments
        yield permuted("tokens", arguments, rng, _PARTS, [0, 0])
        swapped = dict(zip(_PARTS, (arguments[name] for name in _PARTS[2:] + _PARTS[:2]), strict=True))
        yield Relation("with the two parts swapped", {**arguments, **swapped})

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        lse_a, lse_b = problem.arguments["lse_a"], problem.arguments["lse_b"]
        natural = np.float32(math.log(2))
        in_base_2 = problem.changed(lse_a=lse_a * natural, lse_b=lse_b * natural)
        yield Hypothesis(
            "takes the log-sum-exps to be in base 2", in_base_2, (outputs[0], *(lse * natural for lse in outputs[1:]))
        )
        yield Hypothesis("weighs each part by the other's log-sum-exp", problem.changed(lse_a=lse_b, lse_b=lse_a))
