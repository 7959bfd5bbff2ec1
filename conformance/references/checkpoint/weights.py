"""A layer's weights in one layout, whichever tool stored them, and what they stand for."""

from dataclasses import dataclass, replace

import numpy as np

from conformance.formats import Array, FloatFormat, load, unpack_bits
from conformance.formats.packing import Packing
from conformance.references import gguf
from conformance.references.checkpoint.schemes import Spec


@dataclass(frozen=True)
class Weights:
    """`W[N,K] = (codes - zero) * scale * global_scale + offset`.

    Attributes:
        data: One row for each output: floats, FP8 or integer codes, packed MX, NVFP4 or NF4 codes, or GGUF blocks.
            Integers have a byte each, and all but those of `int8` are unsigned.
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
    offset: Array | None = None

    def rows(self, start: int, stop: int) -> "Weights":
        """`start` is where a group starts."""
        size = self.spec.groups((1, 1)).rows if self.spec and self.scale is not None else None
        groups = slice(start // size, -(-stop // size)) if size else slice(None)
        scale, zero, offset = (None if each is None else each[groups] for each in (self.scale, self.zero, self.offset))
        return replace(self, data=self.data[start:stop], scale=scale, zero=zero, offset=offset)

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
        if spec.family == "nf4":
            return spec.element.decode(Packing("uint8", order=(1, 0)).unpack(self.data, 4))
        values = load(self.data)
        return values if self.zero is None else values - spec.groups(values.shape).spread(self.zero)

    def dequantized(self) -> Array:
        """`W[N,K]`, as float64."""
        values = self.codes()
        with np.errstate(invalid="ignore"):
            if self.spec is not None and self.scale is not None:
                groups = self.spec.groups(values.shape)
                values *= groups.spread(self.scale * self.global_scale)
                values += 0 if self.offset is None else groups.spread(self.offset)
            elif self.global_scale != 1:
                values *= self.global_scale
        return values if self.order is None else values[:, np.argsort(self.order)]
