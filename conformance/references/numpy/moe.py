"""A mixture of experts, and its router."""

from collections.abc import Callable, Iterator

import numpy as np

from conformance.formats import Array
from conformance.references.numpy.gating import Gating
from conformance.references.numpy.gating import sigmoid as sigmoid


def local_ids(topk_ids: Array, expert_map: Array | None) -> Array:
    """Each choice's place in the weights, or -1."""
    return topk_ids if expert_map is None else np.where(topk_ids >= 0, expert_map[topk_ids], -1)


def routes(ids: Array) -> Iterator[tuple[int, Array, Array]]:
    """Each expert that has tokens, with those tokens and their places among the choices."""
    for expert in np.unique(ids[ids >= 0]):
        tokens, places = np.nonzero(ids == expert)
        yield int(expert), tokens, places


def moe(x: Array, w13: Callable[[int], Array], w2: Callable[[int], Array], topk_weights: Array, ids: Array) -> Array:
    """`w13` and `w2` give an expert's `W[out,in]`, and `ids` are local."""
    result = np.zeros(x.shape)
    for expert, tokens, places in routes(ids):
        np.add.at(
            result, tokens, topk_weights[tokens, places, None] * (Gating()(x[tokens] @ w13(expert).T) @ w2(expert).T)
        )
    return result


def softmax(logits: Array) -> Array:
    p = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(p / p.sum(axis=1, keepdims=True))
