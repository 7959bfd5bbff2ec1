"""NVFP4: blocks of 16 E2M1 elements under an e4m3fn scale, under one float32 scale."""

import numpy as np

from conformance.formats import Array
from conformance.formats.groups import Groups
from conformance.formats.numbers import E2M1, E4M3FN
from conformance.formats.packing import pack_bits, unpack_bits

BLOCK = 16


def block_scale(x: Array, global_scale: float) -> Array:
    """Before it is rounded."""
    return Groups(x.shape, 1, BLOCK).amax(x) / E2M1.max / global_scale


def nvfp4_quant(x: Array, global_scale: float) -> tuple[Array, Array]:
    """The packed codes, and the block scales' values."""
    scale = E4M3FN.round(block_scale(x, global_scale), saturate=True)
    divisor = np.repeat(np.where(scale > 0, scale * global_scale, np.inf), BLOCK, axis=1)
    return pack_bits(E2M1.encode(x / divisor), 4), scale


def nvfp4_dequant(packed: Array, scale: Array, global_scale: float) -> Array:
    return E2M1.decode(unpack_bits(packed, 4)) * np.repeat(scale, BLOCK, axis=1) * global_scale
