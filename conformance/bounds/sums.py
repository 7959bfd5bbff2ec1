"""The error of sums of products, in any legal order. docs/verdicts.md has the derivations."""

import numpy as np

from conformance.api import Numerics
from conformance.bounds.estimate import Arithmetic, Error, Estimate, is_zero
from conformance.bounds.spread import DenseTokens, Spread
from conformance.bounds.threads import in_threads
from conformance.bounds.weights import RUN, Weights, quantum
from conformance.formats import Array, Groups, float_format
from conformance.formats.lazy import lazy
from conformance.formats.numbers import FLOAT32, INT8, FloatFormat, IntFormat, is_power_of_two

# A kernel with 16-bit intermediates may round this many partial sums without declaring `split_k`.
DEFAULT_PARTS = 8
# Tensor cores truncate in float32 too, but keep guard bits: they lose under this share of a unit per product.
_GUARDED_LOSS = 0.3
# Kernels multiply scales in 16 bits for the types with a minimum and no sub-scales, whose codes have up to 5 bits.
_GREATEST_CODE = 31
# The weights are taken a slab at a time, which stays in the cache; for many tokens, one that keeps BLAS busy.
_SLAB, _MOST_SLAB_ROWS = 1 << 18, 256
# In products of two numbers.
_LEAST_LARGE, _LEAST_FOR_THREADS = 1 << 21, 1 << 32


def accumulator_window(numerics: Numerics, terms: Error) -> Error:
    """How many of `terms` products pass through the accumulator before it is emptied."""
    if numerics.accumulator_bits >= FLOAT32.precision or numerics.promote_every is None:
        return terms
    return np.minimum(terms, numerics.promote_every)


def accumulator_unit(numerics: Numerics) -> float:
    """Half the greatest relative loss of one addition."""
    return 2.0 ** -min(numerics.accumulator_bits, FLOAT32.precision)


def accumulated(arithmetic: Arithmetic, terms: Error, total: Array, size: Array) -> tuple[Error, Error]:
    """The (bound, variance) of adding `terms` products, whose sum has the magnitude `total`.

    `size` is the sum of their squares on dense data, and of their magnitudes on a probe.
    """
    numerics = arithmetic.numerics
    unit, window = accumulator_unit(numerics), accumulator_window(numerics, terms)
    windows = np.ceil(terms / np.maximum(window, 1))
    rounds = numerics.accumulator_rounds and unit > FLOAT32.unit
    if not arithmetic.dense:
        return ((1 if rounds else 2) * unit * window + FLOAT32.unit * windows) * size, 0.0
    loss: Error = unit * (_GUARDED_LOSS if unit == FLOAT32.unit else 1.0)
    if rounds:  # it has no bias until its step is as large as a term, which a sum of one sign then loses
        loss = unit * (2 * unit * total > np.sqrt(size / np.maximum(terms, 1) / RUN))
    drift = loss * window * (total + np.sqrt(windows * size))
    return drift, (unit**2 * window + FLOAT32.unit**2 * windows) / 3 * (size + total**2)


def dot(arithmetic: Arithmetic, x: Estimate, weights: Weights) -> Estimate:
    """`x @ weights.T`, before the result is rounded."""
    (m, k), n = x.value.shape, weights.shape[0]
    tokens = _Tokens(arithmetic, x, is_large=m > 0 and (m + 8) * n * k >= _LEAST_LARGE)
    step = max(_SLAB // max(k, 1), min(m, _MOST_SLAB_ROWS), 1)
    # Which limit a probe's promoted accumulator gets hangs on all outputs.
    if n <= step or (arithmetic.numerics.promote_every and not arithmetic.dense):
        return _Product(arithmetic, tokens, weights).estimate()
    value, bound = np.empty((m, n)), np.empty((m, n))
    variance = np.empty((m, n)) if arithmetic.dense or not is_zero(x.variance) else 0.0

    def fill(start: int) -> None:
        slab = slice(start, start + step)
        part = _Product(arithmetic, tokens, weights.rows(slab)).estimate()
        value[:, slab], bound[:, slab] = part.value, part.bound
        if isinstance(variance, np.ndarray):
            variance[:, slab] = part.variance

    if m * n * k >= _LEAST_FOR_THREADS:
        tokens.prepare()
        in_threads(fill, range(0, n, step))
    else:
        for start in range(0, n, step):
            fill(start)
    return Estimate(value, bound, variance)


def activation_format(name: str) -> FloatFormat | IntFormat:
    return INT8 if name == "int8" else float_format(name)


def in_blocks(arithmetic: Arithmetic, x: Estimate, block: int) -> Estimate:
    """`x` after it was quantized in blocks, each under a scale of amax over the greatest code."""
    groups, element = Groups(x.value.shape, 1, block), activation_format(arithmetic.numerics.activation_format)
    scale = groups.amax(x.value) / element.max
    scale_error = Arithmetic(arithmetic.numerics, dense=False).rounded(Estimate(scale)).bound
    step = groups.spread(np.where(scale > 0, scale, 1.0))
    slip = groups.spread(np.asarray(scale_error))
    codes = x.value / step
    uncertain = x.bound + np.sqrt(x.variance) > 16 * FLOAT32.unit * np.abs(x.value)
    distance, gap = np.abs(codes - element.round(codes, saturate=True)), element.ulp(codes)
    error = ((distance > 1e-9) | uncertain) * gap * (step + slip) / 2
    if not arithmetic.dense:  # away from a tie the code is certain
        certain = ~uncertain & (distance + np.abs(codes) * (slip / step + 4 * arithmetic.intermediate.unit) < gap / 2)
        error = np.where(certain, distance * step, error)
    # On dense data a normal scale's rounding is counted with the other roundings that a run shares.
    uncounted = (step < arithmetic.intermediate.min_normal) | (not arithmetic.dense)
    return arithmetic.perturbed(x, error).widened((np.abs(codes) + gap / 2 * (distance > 0)) * slip * uncounted)


class _Tokens:
    """What a product's errors need to know of the activations. `x` has the errors of their quantization too."""

    def __init__(self, arithmetic: Arithmetic, x: Estimate, *, is_large: bool) -> None:
        self.arithmetic, self.value, self._is_large = arithmetic, x.value, is_large
        block = arithmetic.numerics.activation_block
        self.x = in_blocks(arithmetic, x, block) if block else x

    def prepare(self) -> None:
        """Work out now what each of several threads would."""
        _ = self.grain, (self.dense, self.counts) if self.arithmetic.dense else (self.magnitude, self.used)

    @lazy
    def dense(self) -> DenseTokens:
        return DenseTokens(self.x, single=self._is_large)

    @lazy
    def magnitude(self) -> Array:
        return np.abs(self.value)

    @lazy
    def used(self) -> Array:
        """1 where it is not zero. float32 counts exactly up to 2^24."""
        return (self.value != 0).astype(np.float32 if self.value.shape[1] <= 1 << 24 else np.float64)

    @lazy
    def counts(self) -> Array:
        used = self.value != 0
        return np.full((len(used), 1), float(used.shape[1])) if used.all() else used.sum(1, np.int64)[:, None] + 0.0

    @lazy
    def grain(self) -> Array | None:
        """For each row, a power of two that divides it; None where that is too fine to prove anything."""
        if not self.arithmetic.dense:
            return quantum(self.value)[:, None]
        for rows in (self.value[:1], self.value)[len(self.value) < 2 :]:  # the first row mostly settles it
            grain = quantum(rows)[:, None]
            if np.any(np.abs(rows) > 1024 * grain):
                return None
        return grain

    @lazy
    def ties(self) -> Array | None:
        """Half a step, where an activation ties between two int8 codes."""
        numerics = self.arithmetic.numerics
        groups = Groups(self.value.shape, 1, numerics.activation_block)
        step = groups.spread(groups.amax(self.value) / INT8.max)
        codes = self.magnitude / np.where(step > 0, step, 1.0)
        ties = (np.abs(codes - np.floor(codes) - 0.5) < 1e-4) * step / 2
        return np.asarray(ties) if numerics.activation_format == "int8" and ties.any() else None


class _Product:
    """The measures of one matrix product that its rounding errors scale with."""

    def __init__(self, arithmetic: Arithmetic, tokens: _Tokens, weights: Weights) -> None:
        self.arithmetic, self.tokens, self.x, self.weights = arithmetic, tokens, tokens.value, weights
        self.value: Array = self.x @ weights.value.T

    def estimate(self) -> Estimate:
        result = self.with_accumulation(self.with_activation_errors())
        return self.with_narrow_stages(result) if self.arithmetic.narrow else result

    def with_activation_errors(self) -> Estimate:
        """With int8 activations, the offset may meet the block's sum from before quantizing."""
        result, x, block = Estimate(self.value), self.tokens.x, self.arithmetic.numerics.activation_block
        if self.arithmetic.dense:
            return result.widened(self.tie_bias() if block else 0.0).widened(self.spread.bound, self.spread.variance)
        for power, error in enumerate(x.errors, 1):
            if not is_zero(error):
                reach = self.weights.magnitude if block else np.abs(self.weights.value)
                summed = np.broadcast_to(error, self.x.shape) @ (reach if power == 1 else reach**2).T
                result = result.widened(summed) if power == 1 else result.widened(0.0, summed)
        return result

    @lazy
    def spread(self) -> Spread:
        is_quantized = bool(self.arithmetic.numerics.activation_block)
        return self.tokens.dense.spread(self.weights, errors_meet_offsets=is_quantized)

    @lazy
    def terms(self) -> Error:
        """How many products are not zero."""
        if self.arithmetic.dense:
            return self.tokens.counts
        used = self.tokens.used
        return np.asarray(used @ (self.weights.magnitude != 0).astype(used.dtype).T, np.float64)

    @lazy
    def absolute(self) -> Array:
        return np.asarray(self.tokens.magnitude @ self.weights.magnitude.T)

    @lazy
    def total(self) -> Array:
        """On dense data, the magnitude that a running sum ends at, with the offsets summed apart."""
        size = np.abs(self.value)
        return size + self.spread.offsets if self.arithmetic.dense and self.weights.has_offset else size

    @property
    def size(self) -> Array:
        """On a probe the sum of magnitudes; on dense data the squares of the terms and of their runs."""
        return self.spread.squares if self.arithmetic.dense else self.absolute

    def inexact(self, precision: int) -> Error:
        """1 where some partial sum may need more than `precision` bits, and 0 where none can."""
        if self.tokens.grain is None:
            return 1.0
        return (self.absolute >= 2.0**precision * (self.tokens.grain * self.weights.grain)).astype(np.float64)

    def tie_bias(self) -> Error:
        """Activations that tie between two int8 codes may all go the same way: up, or away from zero.

        Under some maxima half of all 16-bit values tie, so that they are not independent as other roundings are.
        """
        if (ties := self.tokens.ties) is None:
            return 0.0
        value, offset = self.weights.value, self.weights.offset
        matrices = [value] if offset is None else [value, value + offset]
        return np.asarray(
            np.max([np.abs(way @ w.T) for way in (ties, ties * np.sign(self.x)) for w in matrices], axis=0)
        )

    def windowed_loss(self) -> Array:
        """A promoted accumulator's worst case, where a product shares its window only with those near to it in K."""
        numerics = self.arithmetic.numerics
        window = numerics.promote_every or self.x.shape[1]
        groups = Groups(self.x.shape, 1, window)
        counts = np.pad(groups.reduce((self.x != 0).astype(np.float64), np.add), ((0, 0), (1, 1)))
        near = np.minimum(counts[:, :-2] + counts[:, 1:-1] + counts[:, 2:], window)
        loss = 2 * accumulator_unit(numerics) * groups.spread(near) + FLOAT32.unit * counts.shape[1]
        return np.asarray((np.abs(self.x) * loss) @ self.weights.magnitude.T)

    def with_accumulation(self, result: Estimate) -> Estimate:
        arithmetic = self.arithmetic
        bound, variance = accumulated(arithmetic, self.terms, self.total, self.size)
        is_windowed = not arithmetic.dense and arithmetic.numerics.promote_every
        if is_windowed and np.any(accumulator_window(arithmetic.numerics, self.terms) < self.terms):
            bound = np.minimum(bound, self.windowed_loss())
        if self.tokens.grain is not None:
            inexact = self.inexact(min(arithmetic.numerics.accumulator_bits, FLOAT32.precision) - 1)
            bound, variance = inexact * bound, inexact * variance if arithmetic.dense else 0.0
        result = result.widened(bound, variance)
        # Decoding a weight, scaling an activation and multiplying the two each round in float32.
        if arithmetic.dense:
            result = result.widened(0.0, (6 * FLOAT32.unit) ** 2 / 3 * (self.size + self.total**2))
        else:
            result = result.widened(6 * FLOAT32.unit * self.size)
        return result.widened(self.terms * FLOAT32.min_subnormal)

    def with_scale_products(self, result: Estimate, block: int) -> Estimate:
        """The product of a block's two scales may be rounded to 16 bits before it meets the integer sum."""
        fmt, weights, groups = self.arithmetic.intermediate, self.weights, Groups(self.x.shape, 1, block)
        scale = groups.amax(self.x) / activation_format(self.arithmetic.numerics.activation_format).max
        if not self.arithmetic.dense:  # on dense data this is among the roundings that a run shares
            inexact = groups.spread(~is_power_of_two(scale))
            result = result.widened(fmt.unit * (np.abs(self.x) * inexact) @ weights.magnitude.T)
        if weights.offset is None:
            return result
        # Where that product is subnormal, its error is absolute, and the whole integer sum multiplies it.
        codes = groups.reduce(np.abs(self.x), np.add) / np.where(scale > 0, scale, 1.0)
        each = fmt.min_subnormal / 2 * _GREATEST_CODE * codes
        total = np.linalg.norm(each, 2 if self.arithmetic.dense else 1, axis=1, keepdims=True)
        return self.arithmetic.perturbed(result, total)

    def with_narrow_stages(self, result: Estimate) -> Estimate:
        """Weights, products, runs and partial sums may each be rounded to 16 bits."""
        arithmetic, fmt, weights = self.arithmetic, self.arithmetic.intermediate, self.weights
        parts = max(arithmetic.numerics.split_k or 0, DEFAULT_PARTS)
        if arithmetic.dense:
            squares = 2 * self.size + parts / 4 * (self.size + self.value**2)
            underflow = (fmt.min_subnormal / 2) ** 2 * (2 * (self.x**2).sum(axis=1, keepdims=True) + self.terms + parts)
            result = result.widened(0.0, (fmt.unit**2 * squares + underflow) / 3)
        else:
            decoded = arithmetic.rounded(Estimate(weights.value, weights.decoding_error(arithmetic)))
            result = result.widened(np.abs(self.x) @ np.asarray(decoded.bound).T)
            roundings = np.where(self.terms > 1, np.minimum(self.terms - 1, parts + 2), 0)
            step = fmt.unit * self.absolute * self.inexact(fmt.precision) + fmt.min_subnormal
            result = result.widened(roundings * step)
            # A sum may be rounded before its scale meets it. Under a power of two that is its only rounding.
            unscaled = (np.abs(self.x) * ~is_power_of_two(self.x)) @ (np.abs(weights.value) * weights.oddly_scaled).T
            result = result.widened(fmt.unit * unscaled * (self.terms == 1))
            if weights.offset is not None:  # the product of an offset and a block's sum
                x, offset = (np.abs(part) * ~is_power_of_two(part) for part in (self.x, weights.offset))
                result = result.widened(fmt.unit * x @ offset.T)
        if block := arithmetic.numerics.activation_block:
            result = self.with_scale_products(result, block)
        if arithmetic.numerics.flush_subnormals:
            lost = arithmetic.flushed(Estimate(weights.value), fmt).bound
            result = result.widened(np.abs(self.x) @ np.asarray(lost).T)
        if (arithmetic.numerics.split_k or 1) > 1:  # a part that the declared type cannot hold has no right answer
            partial = np.abs(self.x) @ np.abs(weights.value).T
            result = result.widened(np.where(partial > fmt.max, np.inf, 0.0))
        return result
