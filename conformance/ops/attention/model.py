"""The error model of attention, for one tile. docs/verdicts.md has the derivation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.bounds import Arithmetic, Estimate
from conformance.bounds.estimate import is_zero
from conformance.bounds.sums import DEFAULT_PARTS, accumulated, in_blocks
from conformance.formats import FLOAT32, Array, FloatFormat, float_format
from conformance.formats.lazy import lazy
from conformance.references.numpy.attention import Tile

# A fast exponential or logarithm is good to a few float32 units.
FUNCTION_ERROR = 8 * FLOAT32.unit
# Weights that are rounded to 16 bits or fewer may come from a short polynomial; torch's on the CPU is off by 1e-4.
_ROUGH_EXPONENTIAL = 2.0**-12
# The root mean square of 1/m is 0.74 for mantissas m that are spread evenly in the logarithm.
_OVER_A_BINADE = 0.8
# Exponentials flush, clamp or coarsen their least results, so a weight under this may be anything under it.
_NEGLIGIBLE = 2.0**-60
# A kernel that sums its output in 16 bits may keep all weights this much under 1, as ggml's do on a GPU.
_HEADROOM = 8
# Within these, errors are worked out in float32: none overflows, and what underflows is far under the negligible.
_LEAST_LOGITS, _GREATEST_OPERAND, _LEAST_CHANNEL, _GREATEST_ERROR = 1 << 12, 2.0**16, 2.0**-4, 2.0**10


def probability_format(arithmetic: Arithmetic) -> FloatFormat:
    declared = float_format(arithmetic.numerics.probabilities)
    return min(declared, arithmetic.intermediate, key=lambda fmt: fmt.precision)


@dataclass(frozen=True)
class TileModel:
    """Errors are first found for each softmax weight, then carried into the output and the log-sum-exp.

    Attributes:
        kind: The type that the errors of single weights are held in. The right answer is always float64.
    """

    tile: Tile
    arithmetic: Arithmetic
    kind: type[np.floating[Any]] = np.float64

    @classmethod
    def of(cls, tile: Tile, arithmetic: Arithmetic) -> "TileModel":
        """In float32, if the tile is large and that has the range."""
        single = cls(tile, arithmetic, np.float32)
        return single if tile.logits.size >= _LEAST_LOGITS and single._has_range() else cls(tile, arithmetic)

    def _has_range(self) -> bool:
        channels = self._channel_sums
        return bool(
            all(part.max(initial=0) <= _GREATEST_OPERAND for part in self._magnitudes)
            and np.all((channels == 0) | (channels >= _LEAST_CHANNEL))
            and self.logit_error.max() <= _GREATEST_ERROR
        )

    @lazy
    def _magnitudes(self) -> tuple[Array, ...]:
        """Of q, k and v."""
        copies = (part.astype(self.kind, order="C") for part in (self.tile.q, self.tile.k, self.tile.v))
        return tuple(np.abs(copy, out=copy) for copy in copies)

    @lazy
    def _cancelled(self) -> tuple[Array, ...]:
        """Of k and v, if they are decoded in 16 bits: the roundings of an offset, and of the term that it cancels."""
        offsets = self.tile.offsets if self.arithmetic.narrow else ()
        return tuple(2 * self.arithmetic.intermediate.unit * np.abs(each).astype(self.kind) for each in offsets)

    def _through(self, factors: Array, errors: Array) -> tuple[Array | float, Array | float]:
        """The bound and the variance of a product whose second operand has these errors."""
        return (0.0, factors**2 @ errors**2 / 3) if self.arithmetic.dense else (np.abs(factors) @ errors, 0.0)

    @lazy
    def _channel_sums(self) -> Array:
        return np.asarray(np.ones((1, self.tile.v.shape[1])) @ np.abs(self.tile.v))

    @lazy
    def _is_seen(self) -> Array:
        return np.isfinite(self.tile.logits)

    @lazy
    def _total(self) -> Array:
        """Of a query that sees nothing, all weights and errors are zero."""
        return np.where(self.tile.total == 0, 1.0, self.tile.total)

    @lazy
    def weights(self) -> Array:
        return np.asarray(self.tile.p.astype(self.kind) / self._total.astype(self.kind))

    @lazy
    def output(self) -> Array:
        return self.tile.output

    @lazy
    def keys(self) -> Array:
        return self.tile.summed(self._is_seen).astype(np.float64)

    @property
    def reach(self) -> float:
        """The greatest magnitude of a logit that is not masked."""
        products = self.tile.logits if self.tile.products is None else self.tile.products
        return float(np.abs(products).max(initial=0, where=self._is_seen))

    @lazy
    def logit_error(self) -> Array:
        """The most that each weight is off, relatively, before it is rounded."""
        tile, arithmetic = self.tile, self.arithmetic
        logits, peak = np.abs(tile.logits.astype(self.kind)), np.abs(tile.peak).astype(self.kind)
        np.copyto(logits, 0.0, where=~self._is_seen)
        left, right = (np.square(part) if arithmetic.dense else part for part in self._magnitudes[:2])
        size = left @ right.swapaxes(1, 2)
        terms = np.count_nonzero(tile.q, axis=2)[..., None].astype(self.kind)
        products = logits if tile.products is None else np.abs(tile.products.astype(self.kind))
        bound, variance = accumulated(arithmetic, terms, products, size)
        if block := arithmetic.numerics.activation_block:
            q = in_blocks(arithmetic, Estimate(tile.q.reshape(-1, tile.q.shape[2])), block)
            each, k = (
                (np.broadcast_to(part, q.value.shape).reshape(tile.q.shape) for part in q.errors),
                tile.k.swapaxes(1, 2),
            )
            bound, variance = bound + next(each) @ np.abs(k), variance + next(each) @ k**2
        if self._cancelled:
            decoding = self._through(self._magnitudes[0], self._cancelled[0].swapaxes(1, 2))
            bound, variance = bound + decoding[0], variance + decoding[1]
        spread = np.sqrt(size) if arithmetic.dense else size
        # The scales, the operands under them, the logit and its distance from the peak may each be rounded.
        roundings = (2 * arithmetic.intermediate.unit + 2 * FLOAT32.unit) * (spread + 1.5 * logits + peak / 2)
        exponential = FUNCTION_ERROR if probability_format(arithmetic) is FLOAT32 else _ROUGH_EXPONENTIAL
        error = bound + roundings + (exponential if is_zero(variance) else np.sqrt(3 * variance) + exponential)
        if tile.cap:  # tanh flattens the errors before it; it is approximate, and may come from two exponentials
            slope = np.cosh(np.clip((products - error) / tile.cap, 0, 300)) ** -2
            stages = 4 * arithmetic.intermediate.unit + 4 * exponential
            error = slope * error + stages * (logits + peak) + FUNCTION_ERROR * tile.cap + exponential
        return np.asarray(error * np.exp((2 * error).clip(0, 60)))

    @lazy
    def lost(self) -> Array | None:
        """The weights that may underflow to zero, if any that is not zero may."""
        lost = self.weights * (self.weights <= self._least_weight)
        return np.asarray(lost) if lost.max(initial=0) > 0 else None

    @lazy
    def _normalized(self) -> bool:
        """In 16 bits normalizing first costs no range, so it needs no declaration."""
        return self.arithmetic.numerics.normalized_probabilities or probability_format(self.arithmetic).bits > 8

    @lazy
    def _running_underflow(self) -> Array | float:
        """The most that a weight or a running output loses as a 16-bit subnormal, once it is divided by the total."""
        if not self.arithmetic.narrow:
            return 0.0
        # Not even under `flush_subnormals` is it flushed, since that would admit float16 errors of 3e-3 on any data.
        return np.asarray(_HEADROOM * self.arithmetic.intermediate.underflow(flushed=False) / self._total)

    @lazy
    def _least_weight(self) -> Array:
        numerics = self.arithmetic.numerics
        formats = (float_format(numerics.probabilities), self.arithmetic.intermediate)
        least = max(fmt.underflow(flushed=numerics.flush_subnormals) for fmt in formats)
        lost = np.maximum(least if self._normalized else least / self._total, self._running_underflow)
        return np.asarray(lost * 1.001, self.kind)  # a weight on the tie may lie just under it in the kernel

    @lazy
    def rounding_error(self) -> Array:
        """The most that rounding changes each weight. Rows of powers of two stay as they are."""
        weights = self.weights
        error = np.minimum(np.maximum(probability_format(self.arithmetic).unit * weights, self._least_weight), weights)
        if self.arithmetic.dense:
            return np.asarray(error)
        # Its base-2 logarithm is within 1e-6 of a whole number.
        bits = np.asarray(weights if self._normalized else self.tile.p, np.float32).view(np.uint32)
        whole = ((bits + 11) & 0x7FFFFF <= 16) | (weights < 1e-12)
        if not (exact := whole.all(axis=2, keepdims=True)).any():
            return np.asarray(error)
        exact = exact if self.lost is None else exact & (self.lost == 0)
        return np.where(exact, np.minimum(error, self.logit_error * weights), error)

    @lazy
    def _typical_rounding(self) -> Array:
        """On dense data a weight lies anywhere in its binade, and half a step is `unit` only at the bottom."""
        relative = _OVER_A_BINADE * probability_format(self.arithmetic).unit
        return np.minimum(np.maximum(relative * self.weights, self._least_weight), self.weights)

    def estimate(self) -> Estimate:
        """The output, before it is rounded."""
        estimate = self._dense() if self.arithmetic.dense else self._probe()
        if self._cancelled:
            estimate = estimate.widened(*self._through(self.weights, self._cancelled[1]))
        subnormal = FLOAT32.min_normal + self._stage_roundings() * self._running_underflow
        return estimate.widened(_NEGLIGIBLE * self._channel_sums + subnormal).widened(*self._under_scales())

    def _under_scales(self) -> tuple[Array | float, Array | float]:
        """A weight may be multiplied by its value's own scale before it is rounded, and be subnormal only then."""
        tile = self.tile
        if tile.v_scales is None or not self.arithmetic.narrow:
            return 0.0, 0.0
        least = self.arithmetic.intermediate.underflow(flushed=self.arithmetic.numerics.flush_subnormals)
        error = np.minimum(self.weights, least / np.maximum(np.abs(tile.v_scales), FLOAT32.min_normal))
        if not self.arithmetic.dense:
            return tile.summed(error, np.abs(tile.v)), 0.0
        return np.abs((error * (error == self.weights)) @ tile.v), error**2 @ tile.v**2 / 3

    def _dense(self) -> Estimate:
        v, r, weights, arithmetic = np.asarray(self.tile.v, self.kind), self.output, self.weights, self.arithmetic
        squares = v**2
        spread = (self._typical_rounding**2 + (self.logit_error * weights) ** 2) / 3
        spread = spread if self.lost is None else spread + self.lost**2
        # The sum of the weights may be taken before or after they are rounded.
        direct = spread @ squares
        variance = np.maximum(direct, direct - 2 * r * (spread @ v) + r**2 * spread.sum(axis=2, keepdims=True))
        size = weights**2 @ squares
        bound, summing = accumulated(arithmetic, self.keys, np.abs(r), size)
        variance += summing + self._stage_roundings() * arithmetic.intermediate.unit**2 / 3 * (size + r**2)
        if self.lost is not None:
            bound = bound + np.abs(self.lost @ v) + self.lost.sum(axis=2, keepdims=True) * np.abs(r)
        unit = probability_format(arithmetic).unit
        flat = self.tile.total > (1 - 4 * unit) * self.keys  # near-equal weights all round the same way
        return Estimate(r, bound + (flat * unit + FUNCTION_ERROR) * np.abs(r), variance)

    def _probe(self) -> Estimate:
        v, r, weights, arithmetic = self.tile.v, self.output, self.weights, self.arithmetic
        summed, magnitude = self.tile.summed, self._magnitudes[2]
        size = summed(weights, magnitude).astype(np.float64)
        # An error in a logit moves the output toward that key's value: by Cauchy-Schwarz, or term by term.
        slip = self.logit_error * weights
        scatter = np.maximum(summed(self.tile.p, v**2) / self._total - r**2, 0.0)
        moved = np.minimum(
            np.sqrt(summed(slip * self.logit_error) * scatter), summed(slip, magnitude) + summed(slip) * np.abs(r)
        )
        lost = 0.0 if self.lost is None else summed(self.lost)
        kept = np.maximum(1 - lost, weights.max(axis=2, keepdims=True, initial=0))
        rounded = (summed(self.rounding_error, magnitude) + summed(self.rounding_error) * np.abs(r)) / kept
        bound = moved + rounded + accumulated(arithmetic, self.keys, np.abs(r), size)[0] + FUNCTION_ERROR * size
        if arithmetic.narrow:
            # With one or two keys of equal weight and values that the type holds, only the result is rounded.
            exact = (self.keys <= 2) & (self.tile.total == self.keys) & np.all(arithmetic.intermediate.round(v) == v)
            bound += ~exact * self._stage_roundings() * arithmetic.intermediate.unit * size
        return Estimate(r, bound)

    def _stage_roundings(self) -> float:
        """Values under their scale, partial outputs, the weights that merge them, and their running sum."""
        return 3 + max(self.arithmetic.numerics.split_k or 0, DEFAULT_PARTS) / 2

    def lse(self) -> Estimate:
        tile, arithmetic = self.tile, self.arithmetic
        lost = np.minimum(tile.summed(self.rounding_error), 1 - self.weights.max(axis=2, keepdims=True, initial=0) / 2)
        bound = (tile.summed(self.logit_error * self.weights) - np.log1p(-lost)).astype(np.float64)
        bound += 2 * FLOAT32.unit * self.keys + FUNCTION_ERROR
        bound += (2 * arithmetic.intermediate.unit + FUNCTION_ERROR) * (np.abs(tile.lse) + np.abs(tile.peak))
        return Estimate(tile.lse, np.where(tile.total == 0, 0.0, bound))
