"""FP8 quantization."""

import numpy as np

from conformance.formats import E4M3FNUZ, FLOAT32, Array, Groups, NumberFormat


def greatest_code(fmt: NumberFormat, fp8_max: float | None = None) -> float:
    """The magnitude that quantizing saturates at. `fp8_max` lowers e4m3fnuz's alone."""
    return fp8_max if fp8_max and fmt is E4M3FNUZ else fmt.max


def dynamic_scale(amax: Array, greatest: float, scale_ub: float | None = None, min_scale: float = 0.0) -> Array:
    return np.asarray(np.maximum(np.minimum(amax, scale_ub or np.inf) / greatest, min_scale))


def fp8_quant(
    x: Array, fmt: NumberFormat, groups: Groups, scale: Array | None = None, scale_ub: float | None = None
) -> tuple[Array, Array]:
    """The codes' values and the float32 scales."""
    if scale is None:
        scale = FLOAT32.round(dynamic_scale(groups.amax(x), fmt.max, scale_ub))
    return fmt.round(x / groups.spread(np.where(scale > 0, scale, 1.0)), saturate=True), scale


def scatter(x: Array, slot_mapping: Array, slots: int) -> Array:
    """The rows of `x` at their slots in a cache of zeros; a slot of -1 is skipped."""
    cache, kept = np.zeros((slots, *x.shape[1:])), slot_mapping >= 0
    cache[slot_mapping[kept]] = x[kept]
    return cache
