"""OCP microscaling."""

import numpy as np

from conformance.formats import Array, FloatFormat
from conformance.formats.mx import BLOCK, E8M0_BIAS, decode_e8m0
from conformance.formats.packing import pack_bits, unpack_bits


def block_amax(x: Array) -> Array:
    return np.abs(x).reshape(len(x), x.shape[1] // BLOCK, BLOCK).max(axis=2)


def scale_exponent(amax: Array, element: FloatFormat, rule: str) -> Array:
    """The exponent before it is clamped, exactly: no logarithm is taken. For an amax of 0 it is far below any."""
    fraction, exponent = np.frexp(np.where(np.isfinite(amax), amax, 1.0))
    mantissa = 2 * fraction
    goes_up = {
        "floor": mantissa >= 2,
        "even": mantissa >= 2 - element.unit,
        "ceil": mantissa > 1,
        "rceil": mantissa > element.max / 2.0**element.max_exponent,
    }[rule]
    return np.where(amax == 0, -1000, exponent - 1 + goes_up - element.max_exponent)


def scale_codes(exponent: Array) -> Array:
    return (np.clip(exponent, -E8M0_BIAS, E8M0_BIAS) + E8M0_BIAS).astype(np.uint8)


def element_scales(codes: Array) -> Array:
    """Each element's scale."""
    return np.repeat(decode_e8m0(codes), BLOCK, axis=1)


def mx_quant(x: Array, element: FloatFormat, rule: str) -> tuple[Array, Array]:
    """The packed codes and the E8M0 scales of finite `x`."""
    scale = scale_codes(scale_exponent(block_amax(x), element, rule))
    return pack_bits(element.encode(x / element_scales(scale), saturate=True), element.bits), scale


def mx_dequant(packed: Array, scale: Array, element: FloatFormat) -> Array:
    return element.decode(unpack_bits(packed, element.bits)) * element_scales(scale)
