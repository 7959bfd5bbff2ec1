"""Which experts the tokens of a test go to."""

import numpy as np

from conformance.formats import Array
from conformance.op import Rng
from conformance.op.signature import Objections, Signature, axis, choice

SAMPLE_EXPERTS = 2


class Chosen(Signature):
    """Each of `m` tokens chooses `topk` of the `experts`."""

    m: int
    experts: int = axis(8, label="e", most=515)
    topk: int = axis(2, label="top", most=10)

    def rules(self) -> Objections:
        yield from super().rules()
        if self.topk and self.experts and self.topk > self.experts:
            yield "topk", f"topk = {self.topk} is more than the {self.experts} experts"


class Routed(Chosen, append=True):
    """`skewed`: the same few experts get all tokens. `dropped`: some ids are -1, and all of some tokens'."""

    routing: str | None = choice(("skewed", "dropped"), None, claimable=False)

    aliases = {"e": "experts", "t": "topk"}


def route(p: Routed, rng: Rng, experts: int, period: int | None = None) -> tuple[Array, Array]:
    """Softmax weights, not renormalized, and ids.

    With a `period`, each run of that many tokens goes to the next experts, from the last one down.
    """
    logits = rng.standard_normal((p.m, experts))
    if p.routing == "skewed":
        logits[:, [experts - 1, *rng.choice(experts - 1, p.topk - 1, replace=False)]] += 6
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    ids = np.argsort(-logits, axis=1)[:, : p.topk]
    weights = np.take_along_axis(probabilities, ids, axis=1)
    if period:
        ids = (experts - 1 - np.arange(p.m)[:, None] // period * p.topk - np.arange(p.topk)) % experts
        ids, weights = rng.permuted(ids, axis=1), rng.uniform(0.25, 1, ids.shape)
    if p.routing == "dropped":
        ids[rng.random(ids.shape) < 0.3] = -1
        ids[1::5] = -1
    return weights.astype(np.float32), ids.astype(np.int32)


def reach(ids: Array, experts: int) -> Array:
    """`[expert, token]`: whether the token goes to the expert."""
    return np.asarray((ids == np.arange(experts)[:, None, None]).any(axis=2))
