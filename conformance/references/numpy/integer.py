"""Integer quantization, symmetric and with zero points."""

import numpy as np

from conformance.formats import Array, Groups, IntFormat
from conformance.formats.numbers import INT4, UINT4, clamp

INT4_FORMATS = {fmt.name: fmt for fmt in (INT4, UINT4)}


def lowest(x: Array, groups: Groups) -> Array:
    """The low end of each group's range, which always takes in zero."""
    return np.minimum(groups.reduce(x, np.minimum), 0.0)


def dynamic_scale(
    x: Array,
    groups: Groups,
    fmt: IntFormat,
    *,
    asymmetric: bool,
    full_range: bool = False,
    least_range: float = 0.0,
    low: Array | None = None,
) -> Array:
    if asymmetric:
        low = lowest(x, groups) if low is None else low
        span, steps = np.maximum(groups.reduce(x), 0.0) - low, float(fmt.max - fmt.min)
    else:
        span, steps = groups.amax(x), fmt.max + (0.5 if full_range else 0.0)
    return np.asarray(np.maximum(span, least_range) / steps)


def quantize(
    x: Array, groups: Groups, fmt: IntFormat, *, asymmetric: bool, least_range: float = 0.0
) -> tuple[Array, Array, Array]:
    """The codes, the scales and the zero points. The scales are float32, or left unrounded under a `least_range`."""
    low = lowest(x, groups)
    scale = dynamic_scale(x, groups, fmt, asymmetric=asymmetric, least_range=least_range, low=low)
    scale = scale if least_range else scale.astype(np.float32)
    divisor = np.where(scale > 0, scale, 1.0)
    zero_point = (fmt.round(fmt.min - low / divisor) * asymmetric).astype(x.dtype)
    codes = groups.apply(np.divide, x, divisor)
    codes = groups.apply(np.add, np.rint(codes, out=codes), zero_point, codes)
    return clamp(codes, fmt.min, fmt.max), scale, zero_point
