"""AWQ weights, and the mixture of experts over them."""

from collections.abc import Iterator

import numpy as np

from conformance.formats import Array
from conformance.formats.packing import pack_int32, unpack_int32


def dequantize(weight: Array, scales: Array, zeros: Array) -> Array:
    """`W[in,out]` from one layer's packed weights and zeros, and its scales as float64."""
    codes = unpack_int32(weight).view(np.int8).reshape(len(scales), -1, scales.shape[1])
    steps = codes - unpack_int32(zeros).view(np.int8)[:, None]
    return np.asarray(steps * scales[:, None]).reshape(len(weight), scales.shape[1])


def quantize(w: Array, group_size: int) -> tuple[Array, Array, Array]:
    """Packed weights, unrounded scales and packed zeros for `W[in,out]`, by each group's range."""
    groups = w.reshape(-1, len(w) if group_size == -1 else group_size, w.shape[1])
    low, high = np.minimum(groups.min(axis=1), 0), np.maximum(groups.max(axis=1), 0)
    scales = np.maximum(high - low, 1e-5) / 15
    zeros = np.rint(-low / scales)
    codes = np.clip(np.rint(groups / scales[:, None]) + zeros[:, None], 0, 15).astype(np.uint8)
    return pack_int32(codes.reshape(w.shape)), scales, pack_int32(zeros.astype(np.uint8))


def local_ids(topk_ids: Array, expert_map: Array | None) -> Array:
    """Each choice's place in the weights, or -1."""
    return topk_ids if expert_map is None else np.where(topk_ids >= 0, expert_map[topk_ids], -1)


def routes(ids: Array) -> Iterator[tuple[int, Array, Array]]:
    """Each expert that has tokens, with those tokens and their places among the choices."""
    for expert in np.unique(ids[ids >= 0]):
        tokens, places = np.nonzero(ids == expert)
        yield int(expert), tokens, places


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0.0, -x)))


def awq_moe(x: Array, w13: tuple[Array, ...], w2: tuple[Array, ...], topk_weights: Array, ids: Array) -> Array:
    """`w13` and `w2` are each (weights, scales, zeros), and `ids` are local."""
    result = np.zeros(x.shape)
    for expert, tokens, places in routes(ids):
        gate, up = np.split(x[tokens] @ dequantize(*(part[expert] for part in w13)), 2, axis=1)
        y = (gate * sigmoid(gate) * up) @ dequantize(*(part[expert] for part in w2))
        np.add.at(result, tokens, topk_weights[tokens, places, None] * y)
    return result


def softmax(logits: Array) -> Array:
    p = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(p / p.sum(axis=1, keepdims=True))
