"""Which experts the tokens of a test go to."""

from collections.abc import Iterator

import numpy as np

from conformance.formats import Array
from conformance.op.base import Rng
from conformance.op.params import Params, choice, count

EXPERTS = count("experts", 8, label="e", from_source=True)
TOPK = count("topk", 2, label="top", from_source=True)
# `skewed`: the same few experts get all tokens. `dropped`: some ids are -1, and all of some tokens'.
ROUTING = choice("routing", ("skewed", "dropped"), None, claimable=False)


def objections(p: Params) -> Iterator[tuple[str, str]]:
    if p.topk and p.experts and p.topk > p.experts:
        yield "topk", f"topk = {p.topk} is more than the {p.experts} experts"


def route(p: Params, rng: Rng, experts: int, period: int | None = None) -> tuple[Array, Array]:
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
