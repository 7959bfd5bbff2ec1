"""The error model of attention, for one tile. docs/verdicts.md has the derivation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance.bounds import Arithmetic, Estimate
from conformance.bounds.sums import DEFAULT_PARTS, accumulated, in_blocks
from conformance.formats import FLOAT32, Array, FloatFormat, float_format
from conformance.references.numpy.attention import Tile

# A fast exponential or logarithm is good to a few float32 units.
FUNCTION_ERROR = 8 * FLOAT32.unit
# Weights that are rounded to 16 bits or fewer may come from a short polynomial; torch's on the CPU is off by 1e-4.
_ROUGH_EXPONENTIAL = 2.0**-12
# The root mean square of 1/m is 0.74 for mantissas m that are spread evenly in the logarithm.
_OVER_A_BINADE = 0.8
# Exponentials flush, clamp or coarsen their least results, so a weight under this may be anything under it.
_NEGLIGIBLE = 2.0**-60


def probability_format(arithmetic: Arithmetic) -> FloatFormat:
    declared = float_format(arithmetic.numerics.probabilities)
    return min(declared, arithmetic.intermediate, key=lambda fmt: fmt.precision)


@dataclass(frozen=True)
class TileModel:
    """Errors are first found for each softmax weight, then carried into the output and the log-sum-exp."""

    tile: Tile
    arithmetic: Arithmetic

    @cached_property
    def _total(self) -> Array:
        """Of a query that sees nothing, all weights and errors are zero."""
        return np.where(self.tile.total == 0, 1.0, self.tile.total)

    @cached_property
    def weights(self) -> Array:
        return np.asarray(self.tile.p / self._total)

    @cached_property
    def output(self) -> Array:
        return self.tile.output

    @cached_property
    def keys(self) -> Array:
        return self.tile.summed(np.isfinite(self.tile.logits)).astype(np.float64)

    @property
    def reach(self) -> float:
        """The greatest magnitude of a logit that is not masked."""
        products = self.tile.logits if self.tile.products is None else self.tile.products
        return float(np.abs(products).max(initial=0, where=np.isfinite(self.tile.logits)))

    @cached_property
    def logit_error(self) -> Array:
        """The most that each weight is off, relatively, before it is rounded."""
        tile, arithmetic = self.tile, self.arithmetic
        logits = np.abs(np.where(np.isfinite(tile.logits), tile.logits, 0.0))
        power = np.square if arithmetic.dense else np.abs
        size = power(tile.q) @ power(tile.k).swapaxes(1, 2)
        terms = np.count_nonzero(tile.q, axis=2)[..., None].astype(np.float64)
        products = logits if tile.products is None else np.abs(tile.products)
        bound, variance = accumulated(arithmetic, terms, products, size)
        if block := arithmetic.numerics.activation_block:
            q = in_blocks(arithmetic, Estimate(tile.q.reshape(-1, tile.q.shape[2])), block)
            each, k = (
                (np.broadcast_to(part, q.value.shape).reshape(tile.q.shape) for part in q.errors),
                tile.k.swapaxes(1, 2),
            )
            bound, variance = bound + next(each) @ np.abs(k), variance + next(each) @ k**2
        spread = np.sqrt(size) if arithmetic.dense else size
        # The scales, the operands under them, the logit and its distance from the peak may each be rounded.
        roundings = (2 * arithmetic.intermediate.unit + 2 * FLOAT32.unit) * (
            spread + 1.5 * logits + np.abs(tile.peak) / 2
        )
        exponential = FUNCTION_ERROR if probability_format(arithmetic) is FLOAT32 else _ROUGH_EXPONENTIAL
        error = bound + np.sqrt(3 * variance) + roundings + exponential
        if tile.cap:  # tanh flattens the errors before it; it is approximate, and may come from two exponentials
            slope = np.cosh(np.clip((products - error) / tile.cap, 0, 300)) ** -2
            stages = 4 * arithmetic.intermediate.unit + 4 * exponential
            error = slope * error + stages * (logits + np.abs(tile.peak)) + FUNCTION_ERROR * tile.cap + exponential
        return np.asarray(error * np.exp(np.minimum(2 * error, 60)))

    @cached_property
    def lost(self) -> Array:
        """The weights that may underflow to zero."""
        return np.where(self.weights <= self._least_weight, self.weights, 0.0)

    @cached_property
    def _normalized(self) -> bool:
        """In 16 bits normalizing first costs no range, so it needs no declaration."""
        return self.arithmetic.numerics.normalized_probabilities or probability_format(self.arithmetic).bits > 8

    @cached_property
    def _least_weight(self) -> Array | float:
        numerics = self.arithmetic.numerics
        formats = (float_format(numerics.probabilities), self.arithmetic.intermediate)
        least = max(fmt.min_normal if numerics.flush_subnormals else fmt.min_subnormal / 2 for fmt in formats)
        least *= 1.001  # a weight on the tie may lie just under it in the kernel
        return least if self._normalized else least / self._total

    @cached_property
    def rounding_error(self) -> Array:
        """The most that rounding changes each weight. Rows of powers of two stay as they are."""
        weights = self.weights
        error = np.minimum(np.maximum(probability_format(self.arithmetic).unit * weights, self._least_weight), weights)
        if self.arithmetic.dense:
            return np.asarray(error)
        exponents = np.log2(weights if self._normalized else self.tile.p)
        whole = (np.abs(exponents - np.rint(exponents)) < 1e-6) | (weights < 1e-12)
        exact = whole.all(axis=2, keepdims=True) & (self.lost == 0)
        return np.where(exact, np.minimum(error, self.logit_error * weights), error)

    @cached_property
    def _typical_rounding(self) -> Array:
        """On dense data a weight lies anywhere in its binade, and half a step is `unit` only at the bottom."""
        relative = _OVER_A_BINADE * probability_format(self.arithmetic).unit
        return np.minimum(np.maximum(relative * self.weights, self._least_weight), self.weights)

    def estimate(self) -> Estimate:
        """The output, before it is rounded."""
        estimate = self._dense() if self.arithmetic.dense else self._probe()
        return estimate.widened(_NEGLIGIBLE * np.abs(self.tile.v).sum(axis=1, keepdims=True) + FLOAT32.min_normal)

    def _dense(self) -> Estimate:
        v, r, weights, arithmetic = self.tile.v, self.output, self.weights, self.arithmetic
        squares = v**2
        spread = (self._typical_rounding**2 + (self.logit_error * weights) ** 2) / 3 + self.lost**2
        # The sum of the weights may be taken before or after they are rounded.
        direct = spread @ squares
        variance = np.maximum(direct, direct - 2 * r * (spread @ v) + r**2 * spread.sum(axis=2, keepdims=True))
        size = weights**2 @ squares
        bound, summing = accumulated(arithmetic, self.keys, np.abs(r), size)
        variance += summing + self._stage_roundings() * arithmetic.intermediate.unit**2 / 3 * (size + r**2)
        if self.lost.any():
            bound = bound + np.abs(self.lost @ v) + self.lost.sum(axis=2, keepdims=True) * np.abs(r)
        unit = probability_format(arithmetic).unit
        flat = self.tile.total > (1 - 4 * unit) * self.keys  # near-equal weights all round the same way
        return Estimate(r, bound + (flat * unit + FUNCTION_ERROR) * np.abs(r), variance)

    def _probe(self) -> Estimate:
        v, r, weights, arithmetic = self.tile.v, self.output, self.weights, self.arithmetic
        summed = self.tile.summed
        size = summed(weights, np.abs(v))
        # An error in a logit moves the output toward that key's value: by Cauchy-Schwarz, or term by term.
        slip = self.logit_error * weights
        scatter = np.maximum(summed(weights, v**2) - r**2, 0.0)
        moved = np.minimum(
            np.sqrt(summed(slip * self.logit_error) * scatter), summed(slip, np.abs(v)) + summed(slip) * np.abs(r)
        )
        kept = np.maximum(1 - summed(self.lost), weights.max(axis=2, keepdims=True, initial=0))
        rounded = (summed(self.rounding_error, np.abs(v)) + summed(self.rounding_error) * np.abs(r)) / kept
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
        bound = tile.summed(self.logit_error * self.weights) - np.log1p(-lost)
        bound += 2 * FLOAT32.unit * self.keys + FUNCTION_ERROR
        bound += (2 * arithmetic.intermediate.unit + FUNCTION_ERROR) * (np.abs(tile.lse) + np.abs(tile.peak))
        return Estimate(tile.lse, np.where(tile.total == 0, 0.0, bound))
