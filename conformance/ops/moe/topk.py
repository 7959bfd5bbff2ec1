"""`moe_topk`: a router's softmax, and each token's best experts."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Estimate, Expected
from conformance.formats import Array, load, store
from conformance.formats.numbers import FLOAT32, INT32
from conformance.op import Comparison, Hypothesis, Op, Outputs, Pattern, Problem, Relation, Rng, shuffled
from conformance.op.signature import DTYPE, SAMPLE_ELEMENTS, Tensor, Tensors, axis, count, flag
from conformance.ops import served
from conformance.ops.moe.routing import Chosen
from conformance.references.numpy.moe import softmax

_AXES = ("token", "choice")


class TopkSignature(Chosen):
    renormalize: bool | None = flag(claimable=True)
    dtype: str = DTYPE
    m: int = axis(33, least=0)
    topk: int = count(2, label="top", claimable=True, tries=(1, 3, 4, 8, 10))

    def inputs(self) -> Tensors:
        return {"x": Tensor(self.dtype, "m", "experts")}

    def outputs(self) -> Tensors:
        return {"topk_weights": Tensor("float32", "m", "topk"), "topk_ids": Tensor("int32", "m", "topk")}

    def independent(self) -> dict[str, int]:
        return {"m": SAMPLE_ELEMENTS // self.experts}


def _ties(p: TopkSignature, rng: Rng) -> Array:
    """Few distinct logits, and rows of equal ones."""
    return rng.integers(-1, 2, (p.m, p.experts)) * (np.arange(p.m)[:, None] % 3 > 0)


def _each_expert(p: TopkSignature, rng: Rng) -> Array:
    """Every expert is some token's best, from the last one down."""
    best = np.arange(p.experts) == (-1 - np.arange(p.m)[:, None]) % p.experts
    return rng.standard_normal((p.m, p.experts)) + 8 * best


def _extreme(p: TopkSignature, rng: Rng) -> Array:
    """Rows far above and below zero, rows whose weights underflow but for one, and rows with masked experts."""
    x = 2 * rng.standard_normal((p.m, p.experts))
    x[0::4] += 150
    x[1::4] -= 150
    x[2::4, -1] += 200
    x[3::4][rng.permuted(np.broadcast_to(np.arange(p.experts), x[3::4].shape), axis=1) >= p.topk] = -np.inf
    return x


def _pattern(logits: Callable[[TopkSignature, Rng], Array]) -> Pattern:
    return Pattern(lambda p, rng: {"x": store(logits(p, rng), p.dtype)})


class MoeTopk(Op[TopkSignature]):
    name = "moe_topk"
    signature = TopkSignature
    patterns = {
        "normal": _pattern(lambda p, rng: rng.standard_normal((p.m, p.experts))),
        "ties": _pattern(_ties),
        "each_expert": _pattern(_each_expert),
        "extreme": _pattern(_extreme),
    }
    variant = "dtype"
    shape_patterns = ("each_expert",)

    def served(self) -> Sequence[Mapping[str, int]]:
        return [{"experts": model.experts, "topk": model.topk} for model, _ in served.mixtures()]

    def compare(self, problem: Problem[TopkSignature], outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        """Ids are judged by the probabilities that they pick, which leaves their order and all ties free."""
        p, x, ids = problem.params, problem.values("x"), outputs[1]
        valid = (ids >= 0) & (ids < p.experts) & ((ids[:, :, None] == ids[:, None]).sum(axis=2) == 1)
        distinct = Expected("topk_ids' being distinct experts", _AXES, Estimate(np.ones(ids.shape)), INT32)
        intermediate, probabilities = problem.arithmetic(numerics).intermediate, softmax(x)
        # The exponent's argument, the exponential, the sum and the quotient are each rounded.
        reach = np.abs(np.where(np.isfinite(x), x, 0.0)).max(axis=1, keepdims=True)
        relative = 2 * intermediate.unit * (4 + reach) + FLOAT32.unit * (16 + p.experts + 2 * reach)
        best = -np.sort(-probabilities, axis=1)[:, : p.topk]
        picked = np.take_along_axis(probabilities, np.clip(ids, 0, p.experts - 1), axis=1)
        choice = Estimate(best, relative * best + intermediate.min_normal)
        weights = picked / picked.sum(axis=1, keepdims=True) if problem.arguments["renormalize"] else picked
        weighting = Estimate(weights, 2 * relative * weights + intermediate.min_normal)
        return [
            (distinct, valid.astype(np.float64)),
            (
                Expected("the chosen experts' probabilities", ("token", "rank"), choice, FLOAT32),
                FLOAT32.round(-np.sort(-picked, axis=1)),
            ),
            (Expected("topk_weights", _AXES, weighting, FLOAT32), load(outputs[0])),
        ]

    def relations(self, problem: Problem[TopkSignature], rng: Rng) -> Iterator[Relation]:
        yield shuffled(problem, rng, "m", "tokens")

    def hypotheses(self, problem: Problem[TopkSignature], outputs: Outputs) -> Iterator[Hypothesis]:
        asked = problem.arguments["renormalize"]
        yield Hypothesis(
            "ignores renormalize" if asked else "always renormalizes", problem.changed(renormalize=not asked)
        )


OPS = [MoeTopk()]
