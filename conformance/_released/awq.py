"""The AWQ reference, on `W[in,out]`."""

import numpy as np

from conformance.formats import Array, Quantized, awq
from conformance.references.numpy import blocks
from conformance.references.numpy.moe import moe


def dequantize(weight: Array, scales: Array, zeros: Array) -> Array:
    return blocks.decode(awq(len(weight) // len(scales), "float32"), Quantized(weight, scales, zeros))[0].T


def quantize(w: Array, group_size: int) -> tuple[Array, Array, Array | None]:
    parts = blocks.quantize(awq(group_size, "float32"), w.T)
    return parts.codes, np.asarray(parts.scale, w.dtype), parts.zero_point


def awq_moe(x: Array, w13: tuple[Array, ...], w2: tuple[Array, ...], topk_weights: Array, ids: Array) -> Array:
    def matrix(layers: tuple[Array, ...], expert: int) -> Array:
        return dequantize(*(part[expert] for part in layers)).T

    return moe(x, lambda expert: matrix(w13, expert), lambda expert: matrix(w2, expert), topk_weights, ids)
