"""The error model of a quantizer with floating-point scales: the scale on its own, then the codes under it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance.api import Numerics
from conformance.bounds import MATRIX, RECIPROCAL_ERROR, Arithmetic, Estimate, Expected
from conformance.formats import Array, Groups, NumberFormat
from conformance.formats.numbers import FLOAT32, Rounding, is_power_of_two
from conformance.op import Comparison
from conformance.ops.quantize.scaling import Scaling

SCALES = ("scale row", "scale column")


@dataclass(frozen=True)
class Quantizer:
    """`x ≈ codes * scale` in `groups`, where `scale` is the exact scale that the op defines.

    Attributes:
        static: The scale was given, not computed.
        limit: The greatest magnitude of a code, if that is under the format's.
        asymmetric: The scale comes from the difference of the greatest and the least value.
        error: The most that each element of `x` may be off, if it was computed.
        ends: Then the least and the greatest scale.
        in_powers: Its scales are powers of two, though their type could hold others.
    """

    x: Array
    groups: Groups
    element: NumberFormat
    scale: Array
    static: bool
    numerics: Numerics
    limit: float = np.inf
    asymmetric: bool = False
    error: Array | float = 0.0
    ends: tuple[Array, Array] | None = None
    in_powers: bool = False

    @classmethod
    def of(cls, x: Estimate, scaling: Scaling, numerics: Numerics, seen: Array | None = None) -> "Quantizer":
        """Its scales come from `seen`, if it is so faulty as to see something else than x."""
        seen = x.value if seen is None else seen
        groups, arithmetic = scaling.format.groups(x.value.shape), Arithmetic(numerics, dense=False)
        scale, greatest = scaling.scale(groups.amax(seen), numerics), scaling.greatest(numerics)
        ends = None if scaling.is_static else scaling.ends(seen, x.bound, arithmetic)
        whole = (x.value, groups, scaling.format.element, scale, scaling.is_static, numerics, greatest)
        return cls(*whole, error=x.bound, ends=ends, in_powers=scaling.ue8m0)

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.numerics, dense=False)

    @cached_property
    def amax(self) -> Array:
        return self.groups.reduce(np.abs(self.x) + self.error)

    @cached_property
    def unruled(self) -> Array:
        """Groups whose dynamic scale would come from NaN or Inf, or from a range that float32 cannot hold."""
        too_wide = self.scale * (self.element.max - self.element.min) > FLOAT32.max if self.asymmetric else False
        return np.asarray((~np.isfinite(self.amax) | too_wide) & (not self.static))

    @cached_property
    def degenerate(self) -> Array:
        """Groups that are all zero, or whose dynamic scale underflows float32 or the intermediates' type."""
        if self.static:
            return np.zeros(self.scale.shape, bool)
        fmt, flushes = self.arithmetic.intermediate, self.numerics.flush_subnormals
        least = max(fmt.min_normal if flushes else fmt.min_subnormal, 2 * FLOAT32.min_normal)
        flushed = flushes & (self.amax < FLOAT32.min_normal)
        scale = self.scale if self.ends is None else self.ends[0]
        return np.asarray(~self.unruled & ((self.amax == 0) | flushed | (scale < least)))

    @cached_property
    def expected_scale(self) -> Expected:
        estimate = Estimate(self.scale, 0.0 if self.static else RECIPROCAL_ERROR * self.scale)
        if self.ends is not None:
            estimate = Estimate(np.add(*self.ends) / 2, (self.ends[1] - self.ends[0]) / 2)
        elif self.arithmetic.narrow:
            fmt = self.arithmetic.intermediate
            # A computed scale comes from a rounded maximum or reciprocal. It may round, but never to zero.
            bound = self.arithmetic.rounded(estimate.widened(0.0 if self.static else fmt.unit * self.scale)).bound
            estimate = Estimate(self.scale, np.minimum(bound, 0.999 * self.scale))
        return Expected("scale", SCALES, estimate, FLOAT32, free=self.unruled | self.degenerate)

    def compare(self, codes: Array, scale: Array) -> list[Comparison]:
        """All that a symmetric quantizer returns."""
        return [*self.compare_scale(scale), (self.expected_codes(scale), codes), *self.compare_degenerate(codes, scale)]

    def compare_scale(self, returned: Array) -> list[Comparison]:
        """Its value is taken in float32, in which a block's scale meets the global one."""
        comparisons = [(self.expected_scale, FLOAT32.round(returned))]
        if self.in_powers:
            mantissa = Expected(
                "the scale's mantissa",
                SCALES,
                Estimate(np.ones(returned.shape)),
                FLOAT32,
                free=self.unruled | self.degenerate,
            )
            comparisons.append((mantissa, 2 * np.frexp(returned)[0]))
        return comparisons

    def expected_codes(self, returned: Array, zero_point: Array | float = 0.0) -> Expected:
        """The codes under the scale that the kernel returned, which is checked on its own."""
        groups, fmt = self.groups, self.arithmetic.intermediate
        exact = is_power_of_two(returned) & (returned == self.scale)
        relative = np.where(exact, 0.0, RECIPROCAL_ERROR + (2 * fmt.unit if self.arithmetic.narrow else 0.0))
        quotient = np.clip(self.x / groups.spread(returned), -1e300, 1e300)
        estimate = Estimate(quotient, groups.spread(relative) * np.abs(quotient))
        if self.ends is not None:  # it may divide twice
            estimate = estimate.widened(groups.spread(RECIPROCAL_ERROR * ~exact) * np.abs(quotient))
        if np.any(self.error):
            estimate = estimate.widened(self.error / groups.spread(returned))
        if self.arithmetic.narrow:
            slip = np.abs(fmt.round(self.x, saturate=True) - self.x) / groups.spread(returned)
            slip += np.abs(quotient) * groups.spread(
                np.where(returned < fmt.min_normal, fmt.min_subnormal / returned, 0)
            )
            estimate = Arithmetic(Numerics(), dense=False).rounded(estimate.widened(slip), fmt)
        rounding = self.arithmetic.code_rounding
        if np.any(zero_point):
            estimate, rounding = self._shifted(estimate, zero_point)
        if self.limit < self.element.max:
            beyond = np.abs(quotient) - estimate.bound > self.limit
            estimate = Estimate(np.clip(estimate.value, -self.limit, self.limit), np.where(beyond, 0.0, estimate.bound))
        unscaled = ~(np.isfinite(returned) & (returned > 0))
        unscaled |= self.static & (fmt.round(returned) == 0)  # it was given a scale that its type cannot hold
        free = groups.spread(self.unruled | self.degenerate | unscaled) | ~np.isfinite(self.x)
        flushed = self.numerics.flush_subnormals and (
            (np.abs(quotient) < self.element.min_normal) | (np.abs(self.x) < fmt.min_normal)
        )
        return Expected(
            "q", MATRIX, estimate, self.element, saturate=True, free=free, zero_allowed=flushed, rounding=rounding
        )

    def with_rounded_sum(self, codes: Estimate) -> Estimate:
        """After codes are held in the intermediates' type: as they are, or as signed ones that are shifted later."""
        exactly, middle = Arithmetic(Numerics(), dense=False), (self.element.min + self.element.max + 1) / 2
        sums = (Estimate(codes.value - shift, codes.bound) for shift in (0, middle))
        unsigned, signed = (exactly.rounded(each, self.arithmetic.intermediate).bound for each in sums)
        return Estimate(codes.value, np.maximum(unsigned, signed + (signed > 0) * middle * 2.0**-50))

    def _shifted(self, quotient: Estimate, zero_point: Array | float) -> tuple[Estimate, Rounding]:
        """With the zero point added, and the rounding that then gives the codes."""
        shifted, rounding = Estimate(quotient.value + zero_point, quotient.bound), self.arithmetic.code_rounding
        if self.numerics.zero_point_first:
            return self.with_rounded_sum(shifted), rounding
        if self.numerics.ties != "even":
            return shifted, lambda value: rounding(value - zero_point) + zero_point
        # In float32 it may be added before or after the rounding. If it is even and the sum exact, both give the same.
        value = shifted.value
        agree = (shifted.bound == 0) & (np.mod(zero_point, 2) == 0) & (FLOAT32.round(value) == value)
        return shifted.widened(FLOAT32.unit * np.abs(value) * ~agree), rounding

    def compare_degenerate(self, codes: Array, scale: Array, zero_point: Array | float = 0.0) -> list[Comparison]:
        """Where there is no usable scale, any finite codes will do that dequantize to next to nothing."""
        if not self.degenerate.any():
            return []
        groups = self.groups
        estimate = Estimate(np.zeros(self.x.shape), groups.spread(np.where(self.degenerate, 2 * self.amax, 0.0)))
        expected = Expected(
            "q × scale in a zero or tiny group", MATRIX, estimate, FLOAT32, free=~groups.spread(self.degenerate)
        )
        finite = Expected("scale", SCALES, Estimate(np.zeros(scale.shape), FLOAT32.max), FLOAT32, free=~self.degenerate)
        return [(expected, (codes - zero_point) * groups.spread(scale)), (finite, scale)]


def amax_features(groups: Groups, x: Array) -> Iterator[tuple[str, Array]]:
    """Each group's maximum, for its scale and for its elements."""
    amax = groups.amax(x)
    yield "amax", amax
    yield "amax's mantissa", 2 * np.frexp(amax)[0]
    yield "amax", groups.spread(amax)


def nonfinite_behaviour(x: Array, result: Callable[[], Array]) -> str:
    """What became of NaN and the infinities in `x`."""
    kinds = {"NaN": np.isnan(x), "+Inf": x == np.inf, "-Inf": x == -np.inf}
    return ", ".join(f"{name} gives {result()[mask][0]:g}" for name, mask in kinds.items() if mask.any())
