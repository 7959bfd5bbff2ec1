"""Two levels of scales, as in NVFP4: a narrow one for each block, under one in float32."""

import numpy as np

from conformance.formats import NVFP4, Array, BlockFormat, float_format


def usual_global_scale(fmt: BlockFormat, x: Array) -> float:
    """The one under which the greatest block scale is its type's maximum."""
    return float(np.float32(np.abs(x).max(initial=0) / (fmt.element.max * float_format(fmt.scale).max))) or 1.0


def block_scale(x: Array, global_scale: float, fmt: BlockFormat = NVFP4) -> Array:
    """Before it is rounded."""
    return fmt.groups(x.shape).amax(x) / fmt.element.max / global_scale
