"""A layer's weights in one layout, whichever tool stored them, and what they stand for."""

from dataclasses import dataclass

import numpy as np

from conformance.formats import Array, FloatFormat, load, unpack_bits
from conformance.references import gguf
from conformance.references.checkpoint.schemes import Spec


@dataclass(frozen=True)
class Weights:
    """`W[N,K] = (codes - zero) * scale * global_scale`.

    Attributes:
        data: One row for each output: floats, FP8 or integer codes, packed MX or NVFP4 codes, or GGUF blocks.
            4-bit integers are unsigned, a byte each.
        scale: The scales' values, one for each of the spec's groups.
        order: Column i of `data` belongs to input `order[i]`.
        input_scale: The activations' static scale; for NVFP4, their global scale.
    """

    spec: Spec | None
    data: Array
    scale: Array | None = None
    zero: Array | None = None
    global_scale: float = 1.0
    order: Array | None = None
    input_scale: float | None = None
    input_zero: int = 0

    def codes(self) -> Array:
        """`codes - zero`, as float64. A GGUF block has its scales in it."""
        spec = self.spec
        if spec is None:
            return load(self.data)
        if spec.family == "gguf":
            return gguf.decode(self.data, spec.format)
        if spec.family in ("mx", "nvfp4"):
            assert isinstance(spec.element, FloatFormat)
            return spec.element.decode(unpack_bits(self.data, spec.element.bits))
        values = load(self.data)
        return values if self.zero is None else values - spec.groups(values.shape).spread(self.zero)

    def dequantized(self) -> Array:
        """`W[N,K]`, as float64."""
        values = self.codes()
        if self.spec is not None and self.scale is not None:
            with np.errstate(invalid="ignore"):
                values *= self.spec.groups(values.shape).spread(self.scale * self.global_scale)
        return values if self.order is None else values[:, np.argsort(self.order)]
