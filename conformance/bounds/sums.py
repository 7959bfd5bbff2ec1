"""The error of sums of products, in any legal order. docs/verdicts.md has the derivations."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from conformance.api import Numerics
from conformance.bounds.estimate import Arithmetic, Error, Estimate
from conformance.formats import Array, Groups, float_format
from conformance.formats.numbers import FLOAT32, INT8, FloatFormat, IntFormat, is_power_of_two

# A kernel with 16-bit intermediates may round this many partial sums without declaring `split_k`.
DEFAULT_PARTS = 8
# Tensor cores truncate in float32 too, but keep guard bits: they lose under this share of a unit per product.
_GUARDED_LOSS = 0.3
# Scales and zero points are shared by runs of at least this many terms, whose errors go together.
_RUN = 32
# Kernels multiply scales in 16 bits for the types with a minimum and no sub-scales, whose codes have up to 5 bits.
_GREATEST_CODE = 31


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
        loss = unit * (2 * unit * total > np.sqrt(size / np.maximum(terms, 1) / _RUN))
    drift = loss * window * (total + np.sqrt(windows * size))
    return drift, (unit**2 * window + FLOAT32.unit**2 * windows) / 3 * (size + total**2)


def quantum(rows: Array) -> Array:
    """For each row, the greatest power of two that divides all its elements; Inf for a row of zeros."""
    size = np.abs(rows)
    bits = size.view(np.int64)
    # Clearing the lowest set bit of a fraction takes that much off; a power of two has no such bit.
    lowest = np.where(bits << 12 == 0, size, size - (bits & (bits - 1)).view(np.float64))
    return np.asarray(np.fmin.reduce(np.where(size == 0, np.inf, lowest), axis=-1, initial=np.inf))


@dataclass(frozen=True)
class Weights:
    """A decoded matrix `[N,K]`.

    Where the format has a zero point, `offset` is its share: a kernel may compute with
    `value + offset` and take the offset away again, after the sum.
    """

    value: Array
    offset: Array | None = None

    @cached_property
    def magnitude(self) -> Array:
        """The greatest number that a kernel may hold on the way to each weight."""
        size = np.abs(self.value)
        if self.offset is None:
            return size
        return np.asarray(np.maximum(np.maximum(size, np.abs(self.offset)), np.abs(self.value + self.offset)))

    @cached_property
    def grain(self) -> Array:
        """For each row, a power of two that divides all its weights and offsets."""
        return quantum(self.value) if self.offset is None else np.minimum(quantum(self.value), quantum(self.offset))

    @cached_property
    def oddly_scaled(self) -> Array:
        """Where the scale may be no power of two. It is one if it makes a power of two of some code in its run."""
        groups = Groups(self.value.shape, 1, _RUN // 2)
        return ~groups.spread(groups.reduce(is_power_of_two(self.value) & (self.value != 0)))

    def decoding_error(self, arithmetic: Arithmetic) -> Array:
        """The most that decoding in 16 bits changes each weight, before the weight's own rounding.

        A scale, its product with the code and the offset are each rounded, unless all are exact.
        """
        fmt = arithmetic.intermediate
        parts = [self.value] if self.offset is None else [self.value + self.offset, self.offset]
        inexact = np.zeros(self.value.shape, bool)
        for part in (*parts, self.value):
            inexact |= fmt.round(part, saturate=True) != part
        error = (
            fmt.unit * (np.maximum(np.abs(parts[0]), np.abs(self.value)) + sum(np.abs(part) for part in parts))
            + fmt.min_subnormal
        )
        return np.where(inexact, error, 0.0)


def dot(arithmetic: Arithmetic, x: Estimate, weights: Weights) -> Estimate:
    """`x @ weights.T`, before the result is rounded."""
    product = _Product(arithmetic, x.value, weights)
    result = Estimate(product.value)
    if block := arithmetic.numerics.activation_block:
        x = in_blocks(arithmetic, x, block)
        result = result.widened(product.tie_bias(block)) if arithmetic.dense else result
    if np.any(x.bound):
        result = result.widened(np.broadcast_to(x.bound, x.value.shape) @ product.reach.T)
    if np.any(x.variance):
        result = replace(result, variance=np.broadcast_to(x.variance, x.value.shape) @ (product.reach**2).T)
    result = product.with_accumulation(result)
    return product.with_narrow_stages(result) if arithmetic.narrow else result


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


@dataclass(frozen=True)
class _Product:
    """The measures of one matrix product that its rounding errors scale with."""

    arithmetic: Arithmetic
    x: Array
    weights: Weights

    @cached_property
    def value(self) -> Array:
        return np.asarray(self.x @ self.weights.value.T)

    @cached_property
    def reach(self) -> Array:
        """What an error in an activation is multiplied by.

        With int8 activations, the offset may meet the block's sum from before quantizing.
        """
        return self.weights.magnitude if self.arithmetic.numerics.activation_block else np.abs(self.weights.value)

    @cached_property
    def terms(self) -> Error:
        """How many products are not zero."""
        if self.arithmetic.dense:
            return np.count_nonzero(self.x, axis=1)[:, None].astype(np.float64)
        return np.asarray((self.x != 0).astype(np.float64) @ (self.weights.magnitude != 0).astype(np.float64).T)

    @cached_property
    def absolute(self) -> Array:
        return np.asarray(np.abs(self.x) @ self.weights.magnitude.T)

    @cached_property
    def total(self) -> Array:
        """The magnitude that a running sum ends at, with the offsets summed apart."""
        offset = self.weights.offset
        return np.asarray(np.abs(self.value) + (0.0 if offset is None else np.abs(self.x @ offset.T)))

    @cached_property
    def size(self) -> Array:
        """On a probe the sum of magnitudes; on dense data the squares of the terms and of their runs."""
        if not self.arithmetic.dense:
            return self.absolute
        energy = self.x**2 @ (self.weights.magnitude**2).T
        matrices = [matrix for matrix in (self.weights.value, self.weights.offset) if matrix is not None]
        for matrix in matrices:
            for start in range(0, self.x.shape[1], _RUN):
                run = self.x[:, start : start + _RUN] @ matrix[:, start : start + _RUN].T
                energy += np.square(run, out=run)
        return np.asarray(energy)

    @cached_property
    def grain(self) -> Array | None:
        """A power of two that divides every product, or None where it is too fine to prove anything."""
        of_x = quantum(self.x)[:, None]
        if self.arithmetic.dense and np.any(np.abs(self.x) > 1024 * of_x):
            return None
        return np.asarray(of_x * self.weights.grain)

    def inexact(self, precision: int) -> Error:
        """1 where some partial sum may need more than `precision` bits, and 0 where none can."""
        return 1.0 if self.grain is None else (self.absolute >= 2.0**precision * self.grain).astype(np.float64)

    def tie_bias(self, block: int) -> Error:
        """Activations that tie between two int8 codes may all go the same way: up, or away from zero.

        Under some maxima half of all 16-bit values tie, so that they are not independent as other roundings are.
        """
        groups = Groups(self.x.shape, 1, block)
        step = groups.spread(groups.amax(self.x) / INT8.max)
        ties = (np.abs(np.abs(self.x) / np.where(step > 0, step, 1.0) % 1 - 0.5) < 1e-4) * step / 2
        if self.arithmetic.numerics.activation_format != "int8" or not ties.any():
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
        if not arithmetic.dense and np.any(accumulator_window(arithmetic.numerics, self.terms) < self.terms):
            bound = np.minimum(bound, self.windowed_loss())
        inexact = self.inexact(min(arithmetic.numerics.accumulator_bits, FLOAT32.precision) - 1)
        result += Estimate(np.zeros(()), inexact * bound, inexact * variance)
        # Decoding a weight, scaling an activation and multiplying the two each round in float32.
        scale = np.sqrt(self.size + self.total**2) if arithmetic.dense else self.size
        return arithmetic.perturbed(result, 6 * FLOAT32.unit * scale).widened(self.terms * FLOAT32.min_subnormal)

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
            result += Estimate(np.zeros(()), 0.0, (fmt.unit**2 * squares + underflow) / 3)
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
