"""OCP microscaling."""

import numpy as np

from conformance.formats import BLOCK, E8M0_BIAS, Array, FloatFormat, decode_e8m0


def block_amax(x: Array) -> Array:
    return np.abs(x).reshape(len(x), x.shape[1] // BLOCK, BLOCK).max(axis=2)


def scale_exponent(amax: Array, element: FloatFormat, rule: str, amax_bits: int | None = None) -> Array:
    """The exponent before it is clamped, exactly: no logarithm is taken. For an amax of 0 it is far below any."""
    fraction, exponent = np.frexp(np.where(np.isfinite(amax), amax, 1.0))
    mantissa = 2 * fraction
    goes_up = {
        "floor": mantissa >= 2,
        "even": mantissa >= 2 - (element.unit if amax_bits is None else 2.0 ** -(amax_bits + 1)),
        "ceil": mantissa > 1,
        "rceil": mantissa > element.max / 2.0**element.max_exponent,
    }[rule]
    return np.where(amax == 0, -1000, exponent - 1 + goes_up - element.max_exponent)


def scale_codes(exponent: Array) -> Array:
    return (np.clip(exponent, -E8M0_BIAS, E8M0_BIAS) + E8M0_BIAS).astype(np.uint8)


def element_scales(codes: Array) -> Array:
    """Each element's scale."""
    return np.repeat(decode_e8m0(codes), BLOCK, axis=1)
