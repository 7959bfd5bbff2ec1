"""GGUF blocks, decoded by the `gguf` package, which matches ggml bit for bit."""

import gguf
import numpy as np

from conformance.formats import Array
from conformance.references.ggml import quantize


def decode(blocks: Array, qtype: str) -> Array:
    """The weights in uint8 `blocks[..., row bytes]`: float32 values, as float64."""
    kind = gguf.GGMLQuantizationType[qtype]
    if blocks.size == 0:
        return np.zeros(gguf.quant_shape_from_byte_shape(blocks.shape, kind))
    with np.errstate(all="ignore"):
        return np.asarray(gguf.dequantize(np.ascontiguousarray(blocks), kind), np.float64)


def encode(weights: Array, qtype: str) -> Array:
    """Real weights as blocks. The K and IQ types need ggml, and raise `Unavailable` without it."""
    try:
        return np.asarray(gguf.quantize(weights.astype(np.float32), gguf.GGMLQuantizationType[qtype]))
    except NotImplementedError:
        return quantize(weights, qtype)
