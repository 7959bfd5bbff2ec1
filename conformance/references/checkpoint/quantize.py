"""Quantize and dequantize again: what a scheme makes of activations, and of 16-bit weights on load."""

import numpy as np

from conformance.formats import E4M3FN, Array, FloatFormat, decode_e8m0
from conformance.references.checkpoint.schemes import Spec
from conformance.references.numpy import mx


def dynamic_scale(x: Array, spec: Spec, global_scale: float = 1.0) -> Array:
    """Each group's scale, from its own values."""
    groups, element = spec.groups(x.shape), spec.element
    if spec.family == "mx":
        assert isinstance(element, FloatFormat)
        return decode_e8m0(mx.scale_codes(mx.scale_exponent(groups.amax(x), element, spec.scale_rule)))
    if spec.family == "nvfp4":
        return E4M3FN.round(groups.amax(x) / element.max / global_scale, saturate=True) * global_scale
    if spec.symmetric:
        return groups.amax(x) / element.max
    return (groups.reduce(np.maximum(x, 0)) + groups.reduce(np.maximum(-x, 0))) / (element.max - element.min)


def round_to(x: Array, spec: Spec, scale: Array | float, zero: Array | float = 0.0) -> Array:
    """The nearest values that the format has under each group's scale and zero point."""
    groups = spec.groups(x.shape)
    steps = groups.spread(np.broadcast_to(np.where(np.asarray(scale) > 0, scale, 1e-300), groups.scale_shape))
    if spec.symmetric:
        return np.asarray(spec.element.round(x / steps, saturate=True) * steps)
    zeros = groups.spread(np.broadcast_to(zero, groups.scale_shape))
    return np.asarray((spec.element.round(np.rint(x / steps) + zeros, saturate=True) - zeros) * steps)


def quantize_dequantize(x: Array, spec: Spec, scale: float | None = None, zero: int = 0, stretch: float = 1.0) -> Array:
    """`x[M,K]` after a round trip, under the static `scale` and `zero` if there are any, times `stretch`."""
    with np.errstate(all="ignore"):
        if scale is not None and spec.family != "nvfp4":
            return round_to(x, spec, scale * stretch, zero)
        scales = dynamic_scale(x, spec, scale or 1.0) * stretch
        if spec.symmetric:
            return round_to(x, spec, scales)
        lowest = spec.groups(x.shape).reduce(np.maximum(-x, 0))
        return round_to(x, spec, scales, spec.element.min + np.rint(lowest / np.where(scales > 0, scales, 1.0)))
