"""What a legal backend may make of a layer's operands: the scales that it may choose, and the codes in doubt."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from conformance.formats import FloatFormat, decode_e8m0, float_format
from conformance.models.noise import Noise
from conformance.models.plan import Plan
from conformance.models.reference import quantized
from conformance.references.checkpoint.layers import Layer
from conformance.references.checkpoint.quantize import round_to
from conformance.references.checkpoint.schemes import Spec
from conformance.references.numpy import mx

# A quantizer may have rounded its input, its scale and their quotient.
_ROUNDINGS = 3
_EXPERT = re.compile(r"(.+\.(?:experts|switch_mlp))\.\d+\.(\w+)")


@dataclass(frozen=True)
class Side:
    """An operand's values.

    Attributes:
        doubt: How far each lies from either of two legal codes; None if there is only one.
        bias: The relative error that they share if all ties go one way.
        scale: The static scale that they were quantized under.
    """

    values: Tensor
    spec: Spec | None = None
    doubt: Tensor | None = None
    bias: float = 0.0
    scale: float | None = None


def between(function: Callable[[float], Tensor], reach: float) -> tuple[Tensor, Tensor]:
    """The middle of what a rounding gives for values that are `reach` too small and too large, and half the gap."""
    low, high = function(1 - reach), function(1 + reach)
    return (low + high) / 2, (high - low).abs() / 2


def quotient_error(noise: Noise, spec: Spec | None = None) -> float:
    """The relative error of a value over its scale. In float32, or under a power of two, only ties are in doubt."""
    return max(0 if spec and spec.family == "mx" else _ROUNDINGS * noise.inner_unit, 2.0**-20)


@dataclass(frozen=True)
class Quantizer:
    """One legal way to quantize; the fields are those of `quantized`."""

    spec: Spec
    scale: float | None = None
    zero: int = 0
    stretch: float = 1.0
    floor: float = 0.0
    amax_bits: int | None = None

    def __call__(self, x: Tensor, factor: float = 1.0) -> Tensor:
        """The values of the codes that `x * factor` has under the scales of `x`. An MX scale follows the product."""
        spec, values = self.spec, x.numpy()
        if spec.family == "mx":
            values = values if factor == 1 else values.astype(np.float64) * factor
            if self.amax_bits is None:
                return quantized(values, spec)
            assert isinstance(spec.element, FloatFormat)
            exponent = mx.scale_exponent(mx.block_amax(values), spec.element, spec.scale_rule, self.amax_bits)
            return torch.from_numpy(round_to(values, spec, decode_e8m0(mx.scale_codes(exponent)))).float()
        if spec.family == "nvfp4":
            return quantized(values, spec, (self.scale or 1) / factor) * factor
        return quantized(values, spec, self.scale, self.zero, self.stretch / factor, self.floor / factor) * factor

    def side(self, x: Tensor, reach: float) -> Side:
        if not reach:
            return Side(self(x), self.spec, scale=self.scale)
        middle, doubt = between(lambda factor: self(x, factor), reach)
        if not self.spec.symmetric:  # the sum with the zero point is rounded too
            doubt = doubt.hypot(reach * middle.abs().amax(1, keepdim=True))
        return Side(middle, self.spec, doubt, scale=self.scale)

    def choices(self, noise: Noise) -> Iterator["Quantizer"]:
        """This one, and those that the declared arithmetic allows in its place."""
        spec, ways = self.spec, [self]
        if spec.format == "e4m3fn" and (noise.fnuz or noise.engine):
            ways.append(replace(self, spec=replace(spec, format="e4m3fnuz"), scale=self.scale and 2 * self.scale))
        dynamic = self.scale is None and spec.symmetric and spec.family in ("fp8", "int8")
        if dynamic and spec.family == "int8" and (noise.full_range or noise.engine):
            ways.append(replace(self, stretch=127 / 127.5))
        if spec.family == "mx" and noise.amax_bits is not None:
            ways.append(replace(self, amax_bits=noise.amax_bits))
        yield from ways
        if dynamic and noise.min_scale:
            yield from (replace(way, floor=noise.min_scale) for way in ways)


def activation_quantizers(plan: Plan, layer: Layer, noise: Noise) -> list[Quantizer | None]:
    """The reference's comes first. None leaves the activations as they are."""
    scheme = plan.scheme(layer)
    if (spec := scheme.activation) is None:
        return [None]
    stored = layer.read() if spec.static else None
    ways = [Quantizer(spec, stored.input_scale, stored.input_zero) if stored else Quantizer(spec)]
    if stored and spec.family != "nvfp4" and noise.engine:
        scales = [plan.greatest_fused(each, "input_scale") for each in (layer, *expert_peers(plan, layer))]
        ways += [replace(ways[0], scale=scale) for scale in (scales[0], max(scales))]
    found: list[Quantizer | None] = [choice for way in dict.fromkeys(ways) for choice in way.choices(noise)]
    falls_back = noise.engine and plan.route is None and scheme.weight and scheme.weight.family == "fp8"
    return [*found, None] if falls_back else found


def expert_peers(plan: Plan, layer: Layer) -> list[Layer]:
    """The layer in its place in each expert of its stack."""
    match = _EXPERT.fullmatch(layer.name)
    names = [f"{match[1]}.{index}.{match[2]}" for index in range(plan.experts)] if match else []
    return [plan.checkpoint.layers[name] for name in names if name in plan.checkpoint.layers]


def legal_weights(plan: Plan, layer: Layer, noise: Noise) -> Iterator[Side]:
    """The reference's come first, and the others are worked out only when they are asked for."""
    spec, source = plan.scheme(layer).weight, torch.from_numpy(layer.read().dequantized()).float()
    ways: Sequence[Quantizer] = []
    if spec and plan.on_load(layer):
        ways = list(Quantizer(spec).choices(noise))
        if noise.engine and spec.granularity == "tensor":
            amax = max(float(np.abs(other.read().dequantized()).max()) for other in plan.fused_with(layer))
            ways += [replace(way, scale=amax / way.spec.element.max) for way in ways]
    else:
        yield Side(source, spec)
        if spec and noise.engine and plan.may_requantize(layer):
            ways = [Quantizer(spec, plan.greatest_fused(layer, "scale"))]
    # Kernels that do not claim the stored dtype get the weights in another.
    others = [dtype for dtype in noise.dtypes if dtype not in (layer.dtype, "float32") and plan.on_load(layer)]
    for dtype in ["float32", *others] if ways else ():
        given = source.to(getattr(torch, dtype)).float()
        yield from (way.side(given, 0) for way in ways)
        if spec and (spec.family != "mx" or noise.ties_away):
            # All ties may go one way. Values as coarse as bfloat16's have the most, and then move by its unit.
            reach = quotient_error(noise, spec)
            yield from (replace(way.side(given, reach), bias=float_format("bfloat16").unit) for way in ways)
