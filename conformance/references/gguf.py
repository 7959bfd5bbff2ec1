"""GGUF blocks, decoded by the `gguf` package, which matches ggml bit for bit."""

import gguf
import numpy as np

from conformance.formats import Array, BlockType
from conformance.references.ggml import quantize

_PIECE = 1 << 17


def decode(blocks: Array, qtype: str) -> Array:
    """The weights in uint8 `blocks[..., row bytes]`: float32 values, as float64."""
    kind = gguf.GGMLQuantizationType[qtype]
    weights = np.empty(gguf.quant_shape_from_byte_shape(blocks.shape, kind))
    (count, size), stream, flat = gguf.GGML_QUANT_SIZES[kind], np.ravel(blocks), weights.reshape(-1)
    step = _PIECE // count
    with np.errstate(all="ignore"):
        for first in range(0, stream.size // size, step):  # the package takes 16 rows at a time, however short
            piece = stream[None, first * size : (first + step) * size]
            flat[first * count : (first + step) * count] = gguf.dequantize(piece, kind)[0]
    return weights


def zero_point_share(blocks: Array, kind: BlockType) -> Array | None:
    """What the zero point or the minimum takes off each weight. It is all that is left when the codes are zero."""
    if not kind.codes:
        return None
    cleared = kind.split(blocks)
    for start, stop in kind.codes:
        cleared[..., start:stop] = 0
    if kind.code_mask:
        start, stop, bits = kind.code_mask
        cleared[..., start:stop:2] &= ~bits & 0xFF
        cleared[..., start + 1 : stop : 2] &= ~bits >> 8 & 0xFF
    return -decode(cleared.reshape(blocks.shape), kind.name)


def encode(weights: Array, qtype: str) -> Array:
    """Real weights as blocks. The K and IQ types need ggml, and raise `Unavailable` without it."""
    try:
        return np.asarray(gguf.quantize(weights.astype(np.float32), gguf.GGMLQuantizationType[qtype]))
    except NotImplementedError:
        return quantize(weights, qtype)
