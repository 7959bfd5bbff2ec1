"""A quantizer whose input is itself computed, and so is known only to within its error.

A value near a boundary may then take either code, and so may a block's scale. docs/verdicts.md has the derivation.
"""

from dataclasses import dataclass, replace

import numpy as np

from conformance.api import Numerics
from conformance.bounds import RECIPROCAL_ERROR, Arithmetic, Estimate
from conformance.formats import E4M3FN, E8M0_BIAS, Array, BlockFormat, FloatFormat, Groups, IntFormat
from conformance.formats.numbers import is_power_of_two
from conformance.references.numpy import fp8, mx

# A power of two is found as the ceiling of a float32 logarithm, which cannot see a smaller excess than this.
_LOGARITHM_ERROR = 2.0**-17


@dataclass(frozen=True)
class Scaling:
    """How each block of `format` gets its scale. A scale here is the whole factor, the global one included.

    Attributes:
        given: A static scale, or the global one.
        rule: That of an MX format.
        ue8m0: A float32 scale is rounded up to a power of two.
    """

    format: BlockFormat
    given: float | None = None
    rule: str | None = None
    ue8m0: bool = False
    scale_ub: float | None = None

    @property
    def is_static(self) -> bool:
        return self.given is not None and not self.format.global_scale

    @property
    def is_discrete(self) -> bool:
        """Whether its scales are rounded to so few bits that they are either right or a step off."""
        return self.ue8m0 or self.format.scale != "float32"

    @property
    def peak(self) -> float:
        """A code that, as a block's maximum, gives the scale 1, and is far from giving another."""
        element = self.format.element
        if not (isinstance(element, FloatFormat) and (self.rule or self.ue8m0)):
            return element.max
        return 2.0**element.max_exponent * {"floor": 1.5, "even": 1.5, "ceil": 0.75}.get(self.rule or "", 1.0)

    def greatest(self, numerics: Numerics) -> float:
        return fp8.greatest_code(self.format.element, numerics.fp8_max)

    def scale(self, amax: Array, numerics: Numerics) -> Array:
        """It never falls as `amax` grows."""
        element = self.format.element
        if self.given is not None and self.format.global_scale:
            block = np.maximum(amax / element.max / self.given, numerics.min_scale)
            return E4M3FN.round(block, saturate=True) * self.given
        if self.given is not None:
            return np.full(amax.shape, self.given)
        if self.rule and isinstance(element, FloatFormat):
            exponent = mx.scale_exponent(amax, element, self.rule, numerics.amax_bits)
            return np.exp2(np.clip(exponent, numerics.e8m0_zero - E8M0_BIAS, E8M0_BIAS))
        steps = self.greatest(numerics) + 0.5 * (numerics.full_range and isinstance(element, IntFormat))
        scale = fp8.dynamic_scale(amax, steps, self.scale_ub, numerics.min_scale)
        return np.exp2(np.ceil(np.log2(scale))) if self.ue8m0 else scale

    def ends(self, x: Array, reach: Array | float, arithmetic: Arithmetic) -> tuple[Array, Array]:
        """The least and the greatest scale of each block, where each element may be off by `reach`."""
        groups, numerics = self.format.groups(x.shape), arithmetic.numerics
        slip = 0.0 if self.rule else 2 * RECIPROCAL_ERROR + 3 * arithmetic.intermediate.unit * arithmetic.narrow

        def end(magnitudes: Array, factor: float) -> Array:
            """The division that follows `scale_ub` slips as much as that of any other maximum."""
            slipped = replace(self, scale_ub=self.scale_ub and self.scale_ub * factor)
            return slipped.scale(groups.reduce(magnitudes) * factor, numerics)

        low = end(np.maximum(np.abs(x) - reach, 0.0), 1 - slip - _LOGARITHM_ERROR * self.ue8m0)
        high = end(np.abs(x) + reach, 1 + slip)
        if self.is_discrete:
            return low, high
        fmt = arithmetic.intermediate
        return np.minimum(low, fmt.round(low, saturate=True)), np.maximum(high, fmt.round(high, saturate=True))

    def quantized(self, x: Array, numerics: Numerics) -> Array:
        """The reference: what `x` stands for once it is quantized."""
        groups = self.format.groups(x.shape)
        scale = groups.spread(self.scale(groups.amax(x), numerics))
        return np.asarray(self.codes(x / np.where(scale > 0, scale, np.inf), numerics) * scale)

    def codes(self, quotient: Array, numerics: Numerics) -> Array:
        element, greatest = self.format.element, self.greatest(numerics)
        codes = element.round(quotient, saturate=True, rounding=Arithmetic(numerics, False).code_rounding)
        return np.clip(codes, -greatest, greatest) if greatest < element.max else codes


def requantized(arithmetic: Arithmetic, x: Estimate, scaling: Scaling) -> Estimate:
    """What `x` stands for once it is quantized. On dense data it must have no bound, but only a variance.

    Two models hold, and the tighter one is taken: for each element of a probe, and for each block of dense data.
    """
    step = _Step(arithmetic, x, scaling, *scaling.ends(x.value, x.reach, arithmetic))
    flips, noise = step.by_flips(), step.as_noise()
    if arithmetic.dense:
        groups = Groups(x.value.shape, 1, scaling.format.block[1])
        is_tighter = groups.spread(groups.reduce(np.subtract(flips.variance, noise.variance), np.add) < 0)
    else:
        is_tighter = np.less(flips.bound, noise.bound)
    if scaling.is_discrete:
        is_tighter = is_tighter & step.groups.spread(step.low == step.high)
    parts = zip((flips.value, *flips.errors), (noise.value, *noise.errors), strict=True)
    result = Estimate(*(np.where(is_tighter, one, other) for one, other in parts))
    if arithmetic.numerics.flush_subnormals:
        is_tiny = np.abs(result.value) < scaling.format.element.min_normal * step.groups.spread(step.high)
        result = result.widened(np.abs(result.value) * is_tiny)
    return arithmetic.rounded(result) if arithmetic.narrow else result


@dataclass(frozen=True)
class _Step:
    """`low` and `high` are the ends of each block's scale."""

    arithmetic: Arithmetic
    x: Estimate
    scaling: Scaling
    low: Array
    high: Array

    @property
    def groups(self) -> Groups:
        return self.scaling.format.groups(self.x.value.shape)

    def _slip(self, scale: Array) -> Array:
        """The relative error of the quotient itself."""
        narrow = 2 * self.arithmetic.intermediate.unit * self.arithmetic.narrow
        return self.groups.spread(np.where(is_power_of_two(scale), 0.0, 2 * RECIPROCAL_ERROR + narrow))

    def by_flips(self) -> Estimate:
        """Each element has the reference's code, unless its error can carry it over a boundary."""
        x, scaling, numerics, groups = self.x, self.scaling, self.arithmetic.numerics, self.groups
        own = scaling.scale(groups.amax(x.value), numerics)
        safe = np.where(own > 0, own, np.inf)
        drift = groups.spread(np.maximum(self.high - own, own - self.low))
        moved = groups.spread(
            np.maximum(own / np.maximum(self.low, 1e-300) - 1, 1 - own / np.maximum(self.high, 1e-300))
        )
        scale, quotient = groups.spread(own), x.value / groups.spread(safe)
        reach = x.reach / groups.spread(safe)
        reach = reach + (np.abs(quotient) + reach) * (np.clip(moved, 0, 1e30) + self._slip(own))
        least, most = (scaling.codes(quotient + sign * reach, numerics) for sign in (-1, 1))
        greatest = np.where(scale > 0, np.maximum(np.abs(least), np.abs(most)), scaling.greatest(numerics))
        centre, half = (least + most) / 2 * scale, (most - least) / 2 * scale
        if not self.arithmetic.dense:
            return Estimate(centre, half + greatest * drift)
        # Whichever codes it takes, the signs of the weights that they meet are random.
        return Estimate(centre, 0.0, (half + greatest * drift) ** 2)

    def as_noise(self) -> Estimate:
        """Each element keeps its value, but for half a step of the coarsest grid, and for what is clipped."""
        x, element, greatest = self.x, self.scaling.format.element, self.scaling.greatest(self.arithmetic.numerics)
        size, low, high = np.abs(x.value), self.groups.spread(self.low), self.groups.spread(self.high)
        slip = size * self._slip(np.where(self.low == self.high, self.low, 3.0))
        near = size + slip + x.bound + np.sqrt(x.variance)
        steps = (element.ulp(np.minimum(near / np.maximum(end, 1e-300), greatest)) * end for end in (low, high))
        half = np.maximum(*steps) / 2
        if not self.arithmetic.dense and isinstance(element, FloatFormat) and not self.scaling.rule:
            half = np.maximum(half, element.unit * near * (low < high))  # under a scale between the two
        # A scale that follows the maximum clips nothing, and an integer has one more code below zero.
        follows = not (self.scaling.is_discrete or self.scaling.is_static or self.scaling.scale_ub)
        limit = greatest + (x.value < 0) * isinstance(element, IntFormat)
        least, most = (size, size) if follows else (np.minimum(size, limit * end) for end in (low, high))
        vanishes = size + slip + x.reach < element.ulp(0.0) * low / 2
        centre, clipped = np.sign(x.value) * (least + most) / 2, (most - least) / 2
        if self.arithmetic.dense:
            result = Estimate(centre, 0.0, x.variance + (half**2 + slip**2) / 3 + clipped**2)
        else:
            result = Estimate(centre, x.bound + half + slip + clipped)
        return result.through(np.where(vanishes, 0.0, centre), ~vanishes)
