"""A row of MLA's cache: a latent vector, which is also the value, and the key's rotary part."""

import numpy as np

from conformance.formats.dtypes import numpy_dtype
from conformance.formats.numbers import Array

LATENT, ROPE = 512, 64
# DeepSeek's rows: the latent in e4m3fn, a float32 scale for each tile of it, and the rotary part in bfloat16.
DEEPSEEK, TILE, ROW_BYTES = "deepseek", 128, 656
_ENDS = (LATENT, LATENT + 4 * (LATENT // TILE))
_DTYPES = ("e4m3fn", "float32", "bfloat16")


def joined(codes: Array, scales: Array, rope: Array) -> Array:
    return np.concatenate([np.ascontiguousarray(part).view(np.uint8) for part in (codes, scales, rope)], axis=-1)


def parts(rows: Array) -> list[Array]:
    """The inverse of `joined`."""
    pieces = zip(np.split(rows, _ENDS, axis=-1), _DTYPES, strict=True)
    return [np.ascontiguousarray(piece).view(numpy_dtype(dtype)) for piece, dtype in pieces]
