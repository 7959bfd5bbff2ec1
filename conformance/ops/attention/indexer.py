"""`indexer_logits`: the scores by which DeepSeek V3.2 picks each query's keys."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Estimate, Expected, Weights, dot
from conformance.formats import FLOAT32, Array, float_format, store
from conformance.op import Arguments, Hypothesis, Op, Outputs, Pattern, Problem, Relation, Rng, shuffled
from conformance.op.signature import Signature, Tensor, Tensors, axis, choice, flag
from conformance.ops import data
from conformance.ops.huge import huge
from conformance.ops.matmul.model import expected_result

_TILE_PRODUCTS = 1 << 19


class IndexerSignature(Signature):
    """Query i scores the keys from `starts[i]` up to `ends[i]`. Its other outputs are free, or -Inf if `filled`."""

    format: str = choice(("e4m3fn", "e4m3fnuz"), "e4m3fn")
    filled: bool | None = flag(claimable=True, exclusive=True, guessed=False)
    m: int = axis(5, least=0)
    n: int = axis(160)
    heads: int = axis(4, label="h", most=64)
    head_size: int = axis(128, label="d", most=128)

    def inputs(self) -> Tensors:
        bound = Tensor("int32", "m", splits="n")
        return {
            "q": Tensor(f"float8_{self.format}", "m", "heads", "head_size"),
            "k": Tensor(f"float8_{self.format}", "n", "head_size"),
            "k_scale": Tensor("float32", "n", is_scale=True),
            "weights": Tensor("float32", "m", "heads", is_scale=True),
            "starts": bound,
            "ends": bound,
        }

    def outputs(self) -> Tensors:
        return {"output": Tensor("float32", "m", "n")}

    def flops(self) -> int:
        return 2 * self.m * self.n * self.heads * self.head_size

    def independent(self) -> dict[str, int]:
        return {"m": 8}

    @property
    def has_padding(self) -> bool:
        return not self.filled


_Problem = Problem[IndexerSignature]


def _ranges(p: IndexerSignature, rng: Rng) -> dict[str, Array]:
    """Causal ones of two sequences, the second of which ends at the last key; and a few that are empty or anywhere."""
    row, half, middle = np.arange(p.m), p.m // 2, int(rng.integers(p.n // 3, p.n // 2 + 1))
    starts = np.where(row < half, 0, middle)
    ends = np.maximum(np.where(row < half, middle - half, p.n - p.m) + row + 1, starts)
    starts[2::5], ends[2::5] = np.sort(rng.integers(0, p.n + 1, (2, len(row[2::5]))), axis=0)
    ends[3::11] = starts[3::11]
    return {"starts": starts.astype(np.int32), "ends": ends.astype(np.int32)}


def _pattern(operands: Callable[[IndexerSignature, Rng], tuple[Array, Array]], *, dense: bool) -> Pattern:
    def build(p: IndexerSignature, rng: Rng) -> Arguments:
        q, k = (store(each, p.format, saturate=True) for each in operands(p, rng))
        k_scale, weights = rng.uniform(0.5, 2, p.n) / 64, rng.standard_normal((p.m, p.heads)) / 64
        return {
            "q": q,
            "k": k,
            "k_scale": store(k_scale, "float32"),
            "weights": store(weights, "float32"),
            **_ranges(p, rng),
        }

    return Pattern(build, dense)


def _of(values: Callable[[Rng, tuple[int, int]], Array]) -> Callable[[IndexerSignature, Rng], tuple[Array, Array]]:
    def operands(p: IndexerSignature, rng: Rng) -> tuple[Array, Array]:
        return values(rng, (p.m * p.heads, p.head_size)).reshape(p.m, p.heads, p.head_size), values(
            rng, (p.n, p.head_size)
        )

    return operands


def _one_hot(p: IndexerSignature, rng: Rng) -> tuple[Array, Array]:
    """Each head picks one channel, of keys that hold every code."""
    q = data.one_hot((p.m * p.heads, p.head_size), data.signs(rng, p.m * p.heads)).reshape(p.m, p.heads, p.head_size)
    return q, rng.choice(data.values_of(float_format(p.format)), (p.n, p.head_size))


def _outside(arguments: Arguments) -> Array:
    keys = np.arange(len(arguments["k"]))
    return np.asarray((keys < arguments["starts"][:, None]) | (keys >= arguments["ends"][:, None]))


class IndexerLogits(Op[IndexerSignature]):
    name = "indexer_logits"
    since = 2
    signature = IndexerSignature
    patterns = {
        "normal": _pattern(_of(lambda rng, shape: 64 * rng.standard_normal(shape)), dense=True),
        "exact": _pattern(_of(lambda rng, shape: data.small_integers(rng, shape, 4)), dense=False),
        "large": _pattern(_of(lambda rng, shape: rng.uniform(128, 448, shape)), dense=False),
        "one_hot": _pattern(_one_hot, dense=False),
    }
    patterns["huge"] = huge(patterns["exact"], "m")
    effort = 2
    exact_patterns = shape_patterns = ("exact",)
    relaxations = {"intermediates": ("float16", "bfloat16"), "accumulator_bits": (14,), "promote_every": (None,)}

    def served(self) -> Sequence[Mapping[str, int]]:
        return [{"heads": 64, "head_size": 128, "n": keys} for keys in (2048, 4099)]

    def judged(self, problem: _Problem, outputs: Outputs) -> Outputs:
        return outputs if problem.params.filled else (np.where(_outside(problem.arguments), np.float32(0), outputs[0]),)

    def expect(self, problem: _Problem, numerics: Numerics) -> Expected:
        p, arithmetic = problem.params, problem.arithmetic(numerics)
        keys, k_scale, parts = Weights(problem.values("k")), problem.values("k_scale"), np.zeros((3, p.m, p.n))
        step = max(_TILE_PRODUCTS // (p.heads * p.n), 1)
        for rows in (slice(first, first + step) for first in range(0, p.m, step)):
            q, weights = problem.values("q")[rows], problem.values("weights")[rows, :, None]
            scores = arithmetic.rounded(dot(arithmetic, Estimate(q.reshape(-1, p.head_size)), keys))
            rectified = problem.arguments.get("rectifier", _relu)(scores)
            value, bound, variance = (
                np.broadcast_to(part, scores.value.shape).reshape(len(q), p.heads, p.n)
                for part in (rectified.value, *rectified.errors)
            )
            # The weights, the scale, their products and each partial sum over the heads may be rounded.
            terms, unit = np.abs(value * weights), arithmetic.intermediate.unit
            summing = (4 + p.heads) * unit * terms.sum(axis=1)
            parts[0, rows] = (value * weights).sum(axis=1) * k_scale
            parts[1, rows] = ((bound * np.abs(weights)).sum(axis=1) + summing) * np.abs(k_scale)
            parts[2, rows] = (variance * weights**2).sum(axis=1) * k_scale**2
        outside = _outside(problem.arguments)
        parts[:, outside] = np.array([-np.inf if p.filled else 0.0, 0.0, 0.0])[:, None]
        free = outside & (not p.filled)
        return expected_result(arithmetic, Estimate(*parts), "float32", ("query", "key"), 4 * FLOAT32.unit, free)

    def relations(self, problem: _Problem, rng: Rng) -> Iterator[Relation]:
        yield shuffled(problem, rng, "heads", "heads")

    def hypotheses(self, problem: _Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        arguments = problem.arguments
        yield Hypothesis("applies no ReLU", problem.changed(rectifier=lambda scores: scores))
        for name in ("k_scale", "weights"):
            yield Hypothesis(f"ignores {name}", problem.changed(**{name: np.ones_like(arguments[name])}))
        yield Hypothesis("drops the sign of weights", problem.changed(weights=np.abs(arguments["weights"])))
        for name, step in ((name, step) for name in ("starts", "ends") for step in (1, -1) if problem.params.filled):
            cause = f"takes {name} for 1 {'more' if step > 0 else 'less'} than it is"
            yield Hypothesis(cause, problem.changed(**{name: arguments[name] + step}))
        if problem.params.filled:
            yield Hypothesis("ignores starts", problem.changed(starts=0 * arguments["starts"]))


def _relu(scores: Estimate) -> Estimate:
    return scores.through(np.maximum(scores.value, 0), scores.value > -scores.reach)


OPS = [IndexerLogits()]
