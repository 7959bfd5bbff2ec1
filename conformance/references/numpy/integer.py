"""Integer quantization, symmetric and with zero points."""

import numpy as np

from conformance.formats import Array, Groups, IntFormat
from conformance.formats.numbers import INT4, UINT4

INT4_FORMATS = {fmt.name: fmt for fmt in (INT4, UINT4)}


def lowest(x: Array, groups: Groups) -> Array:
    """The low end of each group's range, which always takes in zero."""
    return np.minimum(groups.reduce(x, np.minimum), 0.0)


def dynamic_scale(
    x: Array, groups: Groups, fmt: IntFormat, *, asymmetric: bool, full_range: bool = False, least_range: float = 0.0
) -> Array:
    if asymmetric:
        span, steps = np.maximum(groups.reduce(x), 0.0) - lowest(x, groups), float(fmt.max - fmt.min)
    else:
        span, steps = groups.amax(x), fmt.max + (0.5 if full_range else 0.0)
    return np.asarray(np.maximum(span, least_range) / steps)


def quantize(
    x: Array, groups: Groups, fmt: IntFormat, *, asymmetric: bool, least_range: float = 0.0
) -> tuple[Array, Array, Array]:
    """The codes, the scales and the zero points. The scales are float32, or left unrounded under a `least_range`."""
    scale = dynamic_scale(x, groups, fmt, asymmetric=asymmetric, least_range=least_range)
    scale = scale if least_range else scale.astype(np.float32)
    divisor = np.where(scale > 0, scale, 1.0)
    zero_point = (fmt.round(fmt.min - lowest(x, groups) / divisor) * asymmetric).astype(x.dtype)
    codes = np.rint(x / groups.spread(divisor)) + groups.spread(zero_point)
    return np.clip(codes, fmt.min, fmt.max, out=codes), scale, zero_point
