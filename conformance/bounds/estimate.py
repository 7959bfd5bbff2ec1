"""A float64 value with the error that legal arithmetic may have put into it so far."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.formats import FLOAT32, Array, FloatFormat, float_format
from conformance.formats.lazy import lazy
from conformance.formats.numbers import Rounding, ties_away

Error = Array | float

# Three float32 roundings: enough for a division done as a product with a reciprocal.
RECIPROCAL_ERROR = 3 * FLOAT32.unit
# No independent error is taken to go beyond this many of its greatest deviations.
_DEVIATIONS = 6


def is_zero(error: Error) -> bool:
    return not (error.any() if isinstance(error, np.ndarray) else error)


def _is_absent(error: Error) -> bool:
    return not (isinstance(error, np.ndarray) or error)


def _plus(one: Error, other: Error) -> Error:
    return other if _is_absent(one) else one if _is_absent(other) else one + other


@dataclass(frozen=True)
class Estimate:
    """The exact `value`, a worst-case `bound` on systematic error, and the `variance` of the rest."""

    value: Array
    bound: Error = 0.0
    variance: Error = 0.0

    def __getitem__(self, index: Any) -> Estimate:
        bound, variance = (part[index] if isinstance(part, np.ndarray) else part for part in self.errors)
        return Estimate(self.value[index], bound, variance)

    def __add__(self, other: Estimate) -> Estimate:
        return Estimate(self.value + other.value, _plus(self.bound, other.bound), _plus(self.variance, other.variance))

    def __mul__(self, other: Estimate) -> Estimate:
        bound = _plus(np.abs(other.value), other.bound) * self.bound
        variance = _plus(other.value**2, other.variance) * self.variance
        if not _is_absent(other.bound):
            bound = bound + np.abs(self.value) * other.bound
        if not _is_absent(other.variance):
            variance = variance + self.value**2 * other.variance
        shape = np.broadcast(self.value, other.value).shape
        bound, variance = (
            part if np.shape(part) == shape else np.broadcast_to(part, shape) for part in (bound, variance)
        )
        return Estimate(self.value * other.value, bound, variance)

    @property
    def errors(self) -> tuple[Error, Error]:
        return self.bound, self.variance

    @property
    def reach(self) -> Error:
        """The most that it may be off."""
        return self.bound + _DEVIATIONS * np.sqrt(self.variance)

    def widened(self, bound: Error, variance: Error = 0.0) -> Estimate:
        """With a further systematic error of at most `bound`, and an independent one of that `variance`."""
        return Estimate(self.value, _plus(self.bound, bound), _plus(self.variance, variance))

    def through(self, value: Array, slope: Array) -> Estimate:
        """After a function that gives `value`, and whose derivative nearby is at most `slope`."""
        return Estimate(value, np.abs(slope) * self.bound, slope**2 * self.variance)


@dataclass(frozen=True)
class Arithmetic:
    """What each step of a kernel may add to an estimate, under its declared `numerics`.

    On `dense` data roundings are independent and their variances add. On a probe they may all go
    the same way, so their bounds add. An op's error model is its computation, written in these steps.
    """

    numerics: Numerics
    dense: bool

    @lazy
    def intermediate(self) -> FloatFormat:
        return float_format(self.numerics.intermediates)

    @lazy
    def narrow(self) -> bool:
        """Whether intermediates are narrower than float32."""
        return self.intermediate is not FLOAT32

    @property
    def code_rounding(self) -> Rounding:
        """How a quantizer rounds to its codes."""
        return ties_away if self.numerics.ties == "away" else np.rint

    def perturbed(self, estimate: Estimate, most: Error) -> Estimate:
        """With one more rounding error, of at most `most`."""
        if self.dense:
            return estimate.widened(0.0, most**2 / 3)
        return estimate.widened(most)

    def rounded(self, estimate: Estimate, fmt: FloatFormat | None = None) -> Estimate:
        """After a rounding to `fmt` (the intermediates' if left out) that the kernel may also skip.

        A value that the format holds stays exact. Overflow is not excused.
        """
        fmt = fmt or self.intermediate
        value = estimate.value
        if self.dense and not is_zero(estimate.variance):
            result = self.perturbed(estimate, fmt.ulp(np.abs(value) + np.sqrt(estimate.variance)) / 2)
        elif self.dense:
            step = fmt.ulp(value)
            steps = value / step
            result = self.perturbed(estimate, (steps != np.rint(steps)) * step / 2)
        else:
            bound = estimate.bound
            for end in (value,) if _is_absent(bound) else (value - bound, value + bound):
                step = fmt.ulp(end)
                bound = np.fmax(bound, np.abs(np.rint(end / step) * step - value))
            result = Estimate(value, bound, estimate.variance)
        return self.flushed(result, fmt)

    def flushed(self, estimate: Estimate, fmt: FloatFormat) -> Estimate:
        """After a value that is subnormal in `fmt` may have become zero, if the kernel declares so."""
        if not self.numerics.flush_subnormals:
            return estimate
        size = np.abs(estimate.value)
        return estimate.widened(np.where(size < fmt.min_normal, size, 0.0))

    def overflows(self, *stages: Array) -> Array:
        """For each row, whether a stage that the op defines is too large for the intermediates' type."""
        return np.any(
            [np.abs(stage).max(axis=1, keepdims=True, initial=0) > self.intermediate.max for stage in stages], axis=0
        )

    def last_stage(self, estimate: Estimate, output: FloatFormat) -> Estimate:
        """Just before the output's own rounding. Rounding twice to one type changes nothing."""
        return estimate if self.intermediate is output else self.rounded(estimate)
