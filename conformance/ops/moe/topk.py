"""`moe_topk`: a router's scores, and each token's best experts."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Estimate, Expected
from conformance.formats import Array, load, store
from conformance.formats.numbers import FLOAT32, INT32, FloatFormat
from conformance.op import Arguments, Comparison, Hypothesis, Op, Outputs, Pattern, Problem, Relation, Rng, shuffled
from conformance.op.signature import (
    DTYPE,
    SAMPLE_ELEMENTS,
    Objections,
    Tensor,
    Tensors,
    axis,
    choice,
    count,
    flag,
    number,
    split,
)
from conformance.ops import served
from conformance.ops.moe.routing import Chosen
from conformance.references.numpy.moe import sigmoid, softmax

_AXES = ("token", "choice")


class TopkSignature(Chosen):
    """With `groups`, only the experts of the best `topk_groups` of them can be chosen."""

    renormalize: bool | None = flag(claimable=True)
    scoring: str | None = choice(("sigmoid",), None, exclusive=True, guessed=False, since=2)
    bias: bool | None = flag(claimable=True, argument=False, exclusive=True, since=2)
    groups: int | None = count(claimable=True, exclusive=True, tries=(8, 3), since=2)
    topk_groups: int | None = count(claimable=True, tries=(4, 1), since=2)
    routed_scale: float | None = number(claimable=True, tries=(2.5,), since=2)
    dtype: str = DTYPE
    m: int = axis(33, least=0)
    topk: int = count(2, label="top", claimable=True, tries=(1, 3, 4, 8, 10))

    def inputs(self) -> Tensors:
        experts = split("experts", self.groups or 1, times=self.groups or 1, unit="groups")
        bias = Tensor("float32", "experts", is_added=True) if self.bias else None
        return {"x": Tensor(self.dtype, "m", experts), "bias": bias}

    def outputs(self) -> Tensors:
        return {"topk_weights": Tensor("float32", "m", "topk"), "topk_ids": Tensor("int32", "m", "topk")}

    def rules(self) -> Objections:
        yield from super().rules()
        if (self.groups is None) != (self.topk_groups is None) or (self.topk_groups or 0) > (self.groups or 0):
            yield "topk_groups", "groups and topk_groups go together, and the second is at most the first"
        elif self.groups and self.topk_groups and self.experts:
            size = self.experts // self.groups
            if self.topk > self.topk_groups * size or size < 1 + bool(self.bias):
                yield "experts", "the chosen groups must hold topk experts, and under a bias each must hold two"

    def independent(self) -> dict[str, int]:
        return {"m": SAMPLE_ELEMENTS // self.experts}


_Problem = Problem[TopkSignature]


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
    if not p.groups:
        x[3::4][rng.permuted(np.broadcast_to(np.arange(p.experts), x[3::4].shape), axis=1) >= p.topk] = -np.inf
    return x


def _pattern(logits: Callable[[TopkSignature, Rng], Array], bias: tuple[float, float]) -> Pattern:
    """A bias has a mean, which may make every score negative or drown it in 16 bits, and a spread."""

    def build(p: TopkSignature, rng: Rng) -> Arguments:
        x, spread = store(logits(p, rng), p.dtype), bias[1] if p.scoring else 4 * bias[1] / p.experts
        return {"x": x, "bias": store(rng.normal(bias[0], spread, p.experts), "float32") if p.bias else None}

    return Pattern(build)


def _scores(problem: _Problem, intermediate: FloatFormat) -> Estimate:
    p, x = problem.params, problem.values("x")
    # The exponent's argument, the exponential, the sum and the quotient are each rounded.
    reach = np.abs(np.where(np.isfinite(x), x, 0.0)).max(axis=1, keepdims=True)
    relative = 2 * intermediate.unit * (4 + reach) + FLOAT32.unit * (16 + p.experts + 2 * reach)
    if not p.scoring:
        scores = softmax(x)
        return Estimate(scores, relative * scores + intermediate.min_normal)
    scores = sigmoid(x)  # one from tanh errs absolutely
    return Estimate(
        scores, 2 * intermediate.unit * (2 + np.abs(x).clip(0, 100) * (1 - scores)) * scores + 4 * FLOAT32.unit
    )


def _allowed(problem: _Problem, keys: Estimate, ids: Array) -> tuple[Array, Array]:
    """The experts that were surely open to the choice, and whether each token's groups can be among its best."""
    p, size = problem.params, problem.params.experts // (problem.params.groups or 1)
    assert p.groups and p.topk_groups
    counted = problem.arguments.get("counted", 2 if p.bias else 1)
    low, high = (
        np.sort((keys.value + sign * keys.bound).reshape(p.m, p.groups, size), axis=2)[..., -counted:].sum(axis=2)
        for sign in (-1, 1)
    )
    used = (ids[:, :, None] // size == np.arange(p.groups)).any(axis=1)
    taken = used | ((high[:, None, :] >= low[:, :, None]).sum(axis=2) <= p.topk_groups)
    possible = (low[:, None, :] > high[:, :, None]).sum(axis=2) < p.topk_groups
    return taken.repeat(size, axis=1), (possible | ~used).all(axis=1) & (taken.sum(axis=1) <= p.topk_groups)


class MoeTopk(Op[TopkSignature]):
    name = "moe_topk"
    signature = TopkSignature
    patterns = {
        "normal": _pattern(lambda p, rng: rng.standard_normal((p.m, p.experts)), (6.0, 0.1)),
        "ties": _pattern(_ties, (0.25, 0.0)),
        "each_expert": _pattern(_each_expert, (-1.5, 0.1)),
        "extreme": _pattern(_extreme, (0.0, 0.3)),
    }
    variant = "dtype"
    shape_patterns = ("each_expert",)

    def served(self) -> Sequence[Mapping[str, int]]:
        return [{"experts": model.experts, "topk": model.topk} for model, _ in served.mixtures()]

    def compare(self, problem: _Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        """Ids are judged by the scores that they pick, which leaves their order and all ties free."""
        p, arithmetic, ids = problem.params, problem.arithmetic(numerics), outputs[1]
        valid = (ids >= 0) & (ids < p.experts) & ((ids[:, :, None] == ids[:, None]).sum(axis=2) == 1)
        distinct = Expected("topk_ids' being distinct experts", _AXES, Estimate(np.ones(ids.shape)), INT32)
        comparisons, ids = [(distinct, valid.astype(np.float64))], np.clip(ids, 0, p.experts - 1)
        keys = scores = _scores(problem, arithmetic.intermediate)
        if problem.arguments.get("bias") is not None:
            bias = problem.values("bias")
            keys = (scores + Estimate(bias)).widened(3 * arithmetic.intermediate.unit * (np.abs(bias) + scores.value))
        is_open: Array | bool = True
        if p.groups:
            is_open, is_legal = _allowed(problem, keys, ids)
            groups = Expected("topk_ids' lying in the best groups", _AXES, Estimate(np.ones((p.m, 1))), INT32)
            comparisons.append((groups, is_legal[:, None].astype(np.float64)))
        best = np.argsort(-np.where(is_open, keys.value, -np.inf), axis=1)[:, : p.topk]
        ranked, picked = (keys[np.arange(p.m)[:, None], each] for each in (best, ids))
        if p.scoring or p.bias:  # of two that change places, each has an error of its own
            ranked = ranked.widened(np.max(picked.bound, axis=1, keepdims=True))
        name = "the chosen experts' scores" if p.scoring or p.bias else "the chosen experts' probabilities"
        comparisons.append(
            (Expected(name, ("token", "rank"), ranked, FLOAT32), FLOAT32.round(-np.sort(-picked.value, axis=1)))
        )
        weights = (keys if problem.arguments.get("biased_weights") else scores)[np.arange(p.m)[:, None], ids]
        weights = _normalized(weights) if problem.arguments["renormalize"] else weights.widened(weights.bound)
        if p.routed_scale:
            weights = arithmetic.rounded(weights * Estimate(np.asarray(p.routed_scale), FLOAT32.unit * p.routed_scale))
        return [*comparisons, (Expected("topk_weights", _AXES, weights, FLOAT32), load(outputs[0]))]

    def relations(self, problem: _Problem, rng: Rng) -> Iterator[Relation]:
        yield shuffled(problem, rng, "m", "tokens")

    def hypotheses(self, problem: _Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        p, asked = problem.params, problem.arguments["renormalize"]
        yield Hypothesis(
            "ignores renormalize" if asked else "always renormalizes", problem.changed(renormalize=not asked)
        )
        for name in (name for name in ("scoring", "routed_scale") if p.is_set(name)):
            yield Hypothesis(f"ignores {name}", problem.changed(**{name: None}))
        if p.routed_scale:
            yield Hypothesis("applies routed_scale twice", problem.changed(routed_scale=p.routed_scale**2))
        if p.bias:
            yield Hypothesis("ignores the bias", problem.changed(bias=None))
            yield Hypothesis("leaves the bias in the weights", problem.changed(biased_weights=True))
        if p.groups:
            yield Hypothesis("ignores the groups", problem.changed(groups=None, topk_groups=None))
            for counted, words in ((1, "its best expert"), (2, "its two best experts"), (p.experts, "all its experts")):
                yield Hypothesis(f"scores a group by {words}", problem.changed(counted=counted))


def _normalized(scores: Estimate) -> Estimate:
    """Scores that may all be zero have no right quotient."""
    total, slip = (np.sum(part, axis=1, keepdims=True) for part in (scores.value, scores.bound))
    weights, is_sure = scores.value / total, total > 2 * slip
    bound = np.where(is_sure, (scores.bound + weights * slip) / (total - slip), np.inf)
    return Estimate(np.nan_to_num(weights), bound)


OPS = [MoeTopk()]
