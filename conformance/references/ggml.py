"""ggml's own quantizers, which turn real weights into the block types that the `gguf` package cannot write."""

import ctypes

import numpy as np

from conformance.api import Unavailable
from conformance.formats import Array


def quantize(weights: Array, qtype: str) -> Array:
    """`weights[N,K]`, in whole blocks, as uint8 `[N, row bytes]`. Raises `Unavailable` without ggml-python."""
    try:
        import ggml
    except (ImportError, OSError, RuntimeError):
        raise Unavailable(f"quantizing to {qtype} needs ggml; install quant-conformance[ggml]") from None
    kind, (n, k) = getattr(ggml, f"GGML_TYPE_{qtype}"), weights.shape
    floats = ctypes.POINTER(ctypes.c_float)
    source, importance = np.ascontiguousarray(weights, np.float32), np.ones(k, np.float32)
    blocks = np.zeros((n, ggml.ggml_row_size(kind, k)), np.uint8)
    imatrix = importance.ctypes.data_as(floats) if ggml.ggml_quantize_requires_imatrix(kind) else None
    ggml.ggml_quantize_chunk(kind, source.ctypes.data_as(floats), blocks.ctypes.data, 0, n, k, imatrix)
    return blocks
