"""`attention_merge`: two partial attention results into one, by their log-sum-exps."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Estimate, Expected
from conformance.formats import FLOAT32, Array, store
from conformance.op import Arguments, Hypothesis, Op, Outputs, Pattern, Problem, Relation, Rng, shuffled
from conformance.op.signature import DTYPE, Signature, Tensor, Tensors, axis, flag
from conformance.ops import data, served
from conformance.ops.attention.model import FUNCTION_ERROR
from conformance.ops.attention.signature import AXES, SAMPLE_HEADS
from conformance.ops.matmul.family import SAMPLE_TOKENS
from conformance.ops.matmul.model import expected_result
from conformance.references.numpy.attention import merge_weights

_PARTS = ("out_a", "lse_a", "out_b", "lse_b")
_FAR_FROM_ZERO = 60


class MergeSignature(Signature):
    dtype: str = DTYPE
    s: int = axis(33, least=0)
    heads: int = axis(3, label="h", most=131)
    head_size: int = axis(128, label="d", most=576)
    return_lse: bool | None = flag(claimable=True)

    def inputs(self) -> Tensors:
        out, lse = Tensor(self.dtype, "s", "heads", "head_size"), Tensor("float32", "s", "heads")
        return dict(zip(_PARTS, (out, lse, out, lse), strict=True))

    def outputs(self) -> Tensors:
        part = self.inputs()
        return {"output": part["out_a"], "lse": part["lse_a"] if self.return_lse else None}

    def independent(self) -> dict[str, int]:
        return {"s": SAMPLE_TOKENS, "heads": SAMPLE_HEADS}


def _extreme(shape: tuple[int, ...], rng: Rng) -> Array:
    """Far from zero, far apart or equal, so that the exponential overflows unless the peak is taken off."""
    lse = 200 * data.signs(rng, shape[1:]) + rng.standard_normal(shape) * rng.choice([0, 1, 60], shape[1:])
    return np.asarray(lse)


def _empty(shape: tuple[int, ...], rng: Rng) -> Array:
    return np.where(rng.random(shape) < 0.4, -np.inf, 3 * rng.standard_normal(shape))


def _pattern(log_sums: Callable[[tuple[int, ...], Rng], Array]) -> Pattern:
    def build(p: MergeSignature, rng: Rng) -> Arguments:
        lse = log_sums((2, p.s, p.heads), rng)
        out = data.heavy_tailed(rng, (2, p.s, p.heads, p.head_size))
        out[np.isinf(lse)] = np.nan  # what a part without keys leaves behind
        parts = (store(out[0], p.dtype), store(lse[0], "float32"), store(out[1], p.dtype), store(lse[1], "float32"))
        return dict(zip(_PARTS, parts, strict=True))

    return Pattern(build)


class AttentionMerge(Op[MergeSignature]):
    name = "attention_merge"
    signature = MergeSignature
    patterns = {
        "normal": _pattern(lambda shape, rng: 3 * rng.standard_normal(shape)),
        "extreme": _pattern(_extreme),
        "empty": _pattern(_empty),
    }
    laid_out = _PARTS
    variant = "dtype"
    tokens = "s"
    relaxations = {"finite_empty_parts": (True,), **Op.relaxations}

    def served(self) -> Sequence[Mapping[str, int]]:
        return [{"heads": model.heads // count, "head_size": model.head_size} for model, count in served.shards()]

    def posed(self, problem: Problem[MergeSignature], numerics: Numerics) -> Problem[MergeSignature]:
        """Large numbers stand in for the NaN, so that the least weight on an empty part still shows."""
        if not numerics.finite_empty_parts:
            return problem
        parts = {
            name: store(np.nan_to_num(problem.values(name), nan=6e4), problem.params.dtype) for name in _PARTS[::2]
        }
        return problem.once("finite", lambda: problem.changed(**parts))

    def expect(self, problem: Problem[MergeSignature], numerics: Numerics) -> list[Expected]:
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
        whole = Expected("lse", AXES[:2], Estimate(lse, slip), FLOAT32)
        return [output, whole] if problem.params.return_lse else [output]

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        arguments = problem.arguments
        yield shuffled(problem, rng, "s", "tokens")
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

    def rare_hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        """The narrowest kind of row that holds all gross errors, put right."""
        lse = np.stack([problem.values(name) for name in _PARTS[1::2]])
        peak, comparisons = lse.max(0), self.compare(problem, outputs, Numerics(intermediates="bfloat16"))
        wrong = np.any([each.wrong(got).reshape(*peak.shape, -1).any(2) for each, got in comparisons], 0)
        is_far = np.isfinite(peak) & (np.abs(peak) > _FAR_FROM_ZERO)
        kinds = {
            "is wrong only where both parts are empty": np.isinf(peak),
            "is wrong only where a part is empty, as when its NaN is multiplied by zero": np.isinf(lse.min(0)),
            "starts its maximum at a finite value, under which all weights underflow": is_far & (peak < 0),
            "subtracts no maximum, or not the greater one, before the exponential": is_far,
        }
        for cause, rows in kinds.items():
            if wrong.any() and not (wrong & ~rows).any():
                mended = (np.where(rows.T, each.ideal.T, got.T).T for each, got in comparisons)
                yield Hypothesis(cause, outputs=tuple(map(store, mended, (out.dtype.name for out in outputs))))
                return


OPS = [AttentionMerge()]
