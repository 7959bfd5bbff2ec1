"""What one layer's output may be, from the declared arithmetic. docs/model-limits.md gives the reasons."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from conformance.formats import E4M3FN, FLOAT16, float_format
from conformance.models.layerwise.rounding import Side
from conformance.models.noise import Noise
from conformance.references.checkpoint.schemes import Spec

# Standard deviations, for a chance of 2e-9: a large model has some 100,000 blocks of channels.
DEVIATIONS = 6.0
# The partial sums that a kernel with 16-bit intermediates may round, as in the limits of the products themselves.
_PARTIAL_SUMS = 8
_TINY = 1e-36


class Spread(Protocol):
    def __call__(self, weights: Tensor, rows: Tensor, width: int) -> Tensor:
        """For each block of `width` channels, the bound on `sum(weights * error)` over those `rows`."""


def blocks(values: Tensor, width: int) -> Tensor:
    """The sums of `values[..., N]` over blocks of channels."""
    return functional.pad(values, (0, -values.shape[-1] % width)).unflatten(-1, (-1, width)).sum(-1)


@dataclass(frozen=True)
class Legal:
    """The right `value[T,N]` of an output, and the errors that it may have.

    Attributes:
        variance: Of each element, from all sources.
        bias: The error of gain that all elements may share.
        spread: What chance adds to that, where elements share errors; if None, they do not.
    """

    value: Tensor
    variance: Tensor
    bias: float
    spread: Spread | None = None
    weights: Tensor = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", self.value / self.variance.clamp_(min=_TINY))

    def gain(self, got: Tensor, rows: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """For each block of channels, the slope of the error against the value, and its limit."""
        weights, value = self.weights[rows], self.value[rows]
        total = blocks((weights * value).sum(0), width).clamp(min=_TINY)
        chance = DEVIATIONS * total.sqrt() if self.spread is None else self.spread(weights, rows, width)
        return blocks((weights * (got[rows] - value)).sum(0), width) / total, self.bias + chance / total

    def gain_limit(self, rows: Tensor) -> float:
        """Of all channels together."""
        return float(self.gain(self.value, rows, self.value.shape[1])[1])


def _floor(noise: Noise) -> float:
    """The absolute error of a value near zero."""
    return FLOAT16.underflow(flushed=noise.flush_subnormals) if noise.has_float16 else 0.0


def rounded(values: Tensor, doubt: Tensor | None, noise: Noise) -> Tensor:
    """The variance of values whose codes are in `doubt`, after one more rounding."""
    variance = values.square().mul_(noise.rounding**2 / 3).add_(_floor(noise) ** 2 / 3)
    return variance if doubt is None else variance.addcmul_(doubt, doubt)


def _flushed(side: Side, noise: Noise) -> Tensor:
    """The values that may count as zero: subnormal ones, and those with subnormal FP8 codes."""
    least = _floor(noise)
    if side.spec and side.spec.family == "fp8":
        scale = side.scale or float(side.values.abs().max()) / side.spec.element.max
        least = max(least, scale * side.spec.element.min_normal)
    return side.values * (side.values.abs() < least)


def _requantized(x: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
    """The variance of 16-bit activations that a kernel quantizes itself, and those that it may lose altogether."""
    if not noise.activation_block:
        error = x - torch.from_numpy(float_format(str(noise.operands)).round(x.numpy(), saturate=True)).float()
        return error.square(), error
    groups = Spec("int8", "group", min(noise.activation_block, x.shape[1])).groups(x.shape)
    amax = torch.tensor(groups.spread(groups.amax(x.numpy())))
    half = amax / 127 / 2
    if noise.activations_in_fp8:
        half = (x.abs() * noise.activation_unit).maximum(amax / E4M3FN.max * E4M3FN.min_subnormal)
    return half.square() / 3, x * (x.abs() < half)


def product(x: Side, w: Side, noise: Noise) -> Legal:
    """`x @ w.T`."""
    unit, inner, squares = noise.rounding, noise.inner_unit, w.values.square()
    y, energy = x.values @ w.values.T, x.values.square() @ squares.T
    of_x, of_w, of_y = rounded(x.values, x.doubt, noise), rounded(w.values, w.doubt, noise), rounded(y, None, noise)
    of_y += max(noise.split_k, _PARTIAL_SUMS) * inner**2 / 12 * (energy + y.square())
    # Errors that are there in full or not at all, so that they do not average out.
    leans: list[Tensor] = []
    if x.spec is None and (noise.activation_block or noise.operands):
        variance, lost = _requantized(x.values, noise)
        of_x += variance
        leans.append(lost @ w.values.T)
    if w.spec and (w.spec.family in ("int4", "gguf") or not w.spec.symmetric):
        # A kernel may sum an offset apart, which is as large as the greatest weight and shared by a group.
        sums = blocks(x.values, w.spec.group_size or 32).square().sum(1) + x.values.square().sum(1)
        of_y += torch.outer(sums * noise.offset_unit**2 / 3 + (of_x.sum(1) if leans else 0), squares.amax(1))
    if noise.flush_subnormals:
        leans += [_flushed(x, noise) @ w.values.T, x.values @ _flushed(w, noise).T]
    # A scale that all elements share errs alike in all; the others are rounded row by row.
    shared = [side.spec is not None and side.spec.granularity in ("tensor", "block") for side in (x, w)]
    bias = max(unit, w.bias) + sum(shared) * inner
    by_token, by_channel = unit * (x.spec is not None and not shared[0]), unit * (not shared[1])
    if noise.accumulator_bits < 24:
        depth, place = x.values.shape[1], 2.0**-noise.accumulator_bits
        length = min(noise.promote_every or depth, depth)
        of_y += place**2 * length / 3 * (energy + y.square())
        leans.append(place * math.sqrt(length * depth) * energy.sqrt())
        bias += place * length

    def spread(weights: Tensor, rows: Tensor, width: int) -> Tensor:
        variance = (weights.square() * of_y[rows]).sum(0) + (weights.T @ x.values[rows]).square_().mul_(of_w).sum(1)
        through = [a @ b for a, b in zip(weights.split(width, 1), w.values.split(width), strict=True)]
        variance = blocks(variance, width) + (torch.stack(through).square_() * of_x[rows]).sum((1, 2))
        parts = weights * y[rows]
        total = blocks(parts.sum(0), width)
        clusters = blocks(parts, width).square().sum(0), blocks(parts.sum(0).square(), width)
        tokens, channels = (total.minimum(DEVIATIONS * (each / 3).sqrt()) for each in clusters)
        leaning = sum(blocks((weights * lean[rows]).sum(0), width).abs() for lean in leans)
        return DEVIATIONS * variance.sqrt() + (by_token * tokens).hypot(by_channel * channels) + leaning

    variance = of_y + of_x @ squares.T + x.values.square() @ of_w.T + (by_token**2 + by_channel**2) / 3 * y.square()
    return Legal(y, variance + sum(lean.square() for lean in leans), bias, spread)


def expert(x: Side, weights: Sequence[Side], quantize: Callable[[Tensor, float], Side], noise: Noise) -> Legal:
    """`down(silu(gate(x)) * up(x))`. `quantize` is given the inner values and how far off they may be."""
    gate, up = (product(x, w, noise) for w in weights[:2])
    sigmoid = gate.value.sigmoid()
    active, slope = gate.value * sigmoid, sigmoid * (1 + gate.value * (1 - sigmoid))
    inner = active * up.value
    variance = (slope * up.value).square() * gate.variance + active.square() * up.variance + rounded(inner, None, noise)
    reach = 3 * float((variance.sum() / inner.square().sum().clamp(min=_TINY)).sqrt())
    side = quantize(inner, min(reach, 0.5))
    doubt = variance.sqrt() if side.doubt is None else side.doubt.hypot(variance.sqrt())
    down = product(replace(side, doubt=doubt), weights[2], noise)
    # SiLU is at most quadratic, so it at most doubles the gate's error of gain. The unit is counted once.
    passed = 2 * (gate.bias - noise.rounding) + (up.bias - noise.rounding)

    def spread(weights: Tensor, rows: Tensor, width: int) -> Tensor:
        assert down.spread is not None
        before = math.hypot(2 * (gate.gain_limit(rows) - gate.bias), up.gain_limit(rows) - up.bias)
        return down.spread(weights, rows, width).hypot(before * blocks((weights * down.value[rows]).sum(0), width))

    return Legal(down.value, down.variance, down.bias + passed, spread)
