"""Integer quantization, symmetric and with zero points."""

import numpy as np

from conformance.formats import Array, IntFormat
from conformance.formats.groups import Groups
from conformance.formats.packing import pack_bits, unpack_bits

INT4_FORMATS = {"int4": IntFormat("int4", -8, 7), "uint4": IntFormat("uint4", 0, 15)}


def lowest(x: Array, groups: Groups) -> Array:
    """The low end of each group's range, which always takes in zero."""
    return np.minimum(groups.reduce(x, np.minimum), 0.0)


def dynamic_scale(x: Array, groups: Groups, fmt: IntFormat, *, asymmetric: bool, full_range: bool = False) -> Array:
    if asymmetric:
        return np.asarray((np.maximum(groups.reduce(x), 0.0) - lowest(x, groups)) / (fmt.max - fmt.min))
    return groups.amax(x) / (fmt.max + (0.5 if full_range else 0.0))


def quantize(x: Array, groups: Groups, fmt: IntFormat, *, asymmetric: bool) -> tuple[Array, Array, Array]:
    """The codes, the float32 scales and the zero points."""
    scale = dynamic_scale(x, groups, fmt, asymmetric=asymmetric).astype(np.float32)
    divisor = np.where(scale > 0, scale, 1.0)
    zero_point = fmt.round(fmt.min - lowest(x, groups) / divisor) * asymmetric
    return fmt.round(np.rint(x / groups.spread(divisor)) + groups.spread(zero_point)), scale, zero_point


def pack_int4(codes: Array) -> Array:
    return pack_bits(codes.astype(np.int8).view(np.uint8) & 15, 4)


def unpack_int4(packed: Array, fmt: IntFormat) -> Array:
    nibbles = unpack_bits(packed, 4).astype(np.float64)
    return np.where(nibbles > fmt.max, nibbles - 16, nibbles)
