"""OCP microscaling formats: blocks of 32 elements under one E8M0 power of two."""

import numpy as np

from conformance.formats.numbers import E2M1, E2M3, E3M2, E4M3FN, E5M2, Array

BLOCK = 32
E8M0_BIAS = 127
E8M0_NAN = 255

MX_FORMATS = {"mxfp4": E2M1, "mxfp6_e2m3": E2M3, "mxfp6_e3m2": E3M2, "mxfp8_e4m3": E4M3FN, "mxfp8_e5m2": E5M2}
SCALE_RULES = ("floor", "even", "ceil", "rceil")


def decode_e8m0(codes: Array) -> Array:
    """The power of two that each scale code stands for, or NaN."""
    return np.where(codes == E8M0_NAN, np.nan, np.ldexp(1.0, codes.astype(np.int64) - E8M0_BIAS))
