"""Checks 1 and 2: each element lies between the roundings of its least and greatest legal value."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance.bounds.estimate import Estimate
from conformance.formats import Array, NumberFormat
from conformance.formats.numbers import Rounding

# The chance that one statistical test refuses a legal kernel. A run makes about 10^4 of them.
ALPHA = 1e-9
MATRIX = ("row", "column")


@dataclass(frozen=True)
class Expected:
    """What one output may hold.

    Attributes:
        name: The output's name in messages.
        axes: What an index along each axis is called: "row", "head", "column".
        estimate: The reference and its legal error, before the output's own rounding.
        format: What the output is rounded to, to nearest.
        saturate: Overflow gives the maximum, as in a quantizer, and not Inf.
        free: Elements that no rule binds.
        zero_allowed: Elements that may also be zero.
        may_overflow: Elements that may also be Inf or NaN, since a stage does not fit the declared type.
        statistical: Errors are independent, so check 3 applies.
        bias: The legal error of gain, from roundings that many elements share.
        independent_rows: No rounding is shared between rows.
        rounding: To the nearest integer; it decides the ties.
    """

    name: str
    axes: tuple[str, ...]
    estimate: Estimate
    format: NumberFormat
    saturate: bool = False
    free: Array | bool = False
    zero_allowed: Array | bool = False
    may_overflow: Array | bool = False
    statistical: bool = False
    bias: float = 0.0
    independent_rows: bool = False
    rounding: Rounding = np.rint

    @cached_property
    def slack(self) -> Array:
        """The most that an element may be off before the output is rounded."""
        estimate = self.estimate
        deviations = math.sqrt(2 * math.log(2 * max(estimate.value.size, 1) / ALPHA))
        slack = np.nan_to_num(estimate.bound + deviations * np.sqrt(estimate.variance), nan=0.0, posinf=np.inf)
        return np.broadcast_to(slack, estimate.value.shape)

    @cached_property
    def deviation(self) -> Array:
        """The standard deviation of each element's legal error, the output's rounding included."""
        estimate = self.estimate
        half_step = self.format.ulp(np.abs(estimate.value) + np.sqrt(estimate.variance)) / 2
        return np.sqrt(estimate.variance + np.maximum(half_step**2 / 3, (self.ideal - estimate.value) ** 2))

    @cached_property
    def ideal(self) -> Array:
        """The reference, correctly rounded."""
        return self._rounded(self.estimate.value)

    @cached_property
    def interval(self) -> tuple[Array, Array]:
        """The least and the greatest value that each element may have."""
        value = self.estimate.value
        if not self.slack.any():
            return self.ideal, self.ideal
        slack = np.where(np.isfinite(value), self.slack, 0.0)
        return self._rounded(value - slack), self._rounded(value + slack)

    def _rounded(self, value: Array) -> Array:
        return self.format.round(value, saturate=self.saturate, rounding=self.rounding)

    @cached_property
    def unbound(self) -> Array:
        """Elements that may hold anything."""
        return np.asarray(self.free | (np.isinf(self.slack) & np.isfinite(self.estimate.value)))

    def wrong(self, got: Array) -> Array:
        """Which elements of `got` no legal kernel gives. The sign of zero is free."""
        low, high = self.interval
        wrong = ~((got >= low) & (got <= high))
        if wrong.any():
            wrong &= ~(self.unbound | (np.isnan(got) & np.isnan(low)) | (self.zero_allowed & (got == 0)))
            wrong &= ~(self.may_overflow & ~np.isfinite(got))
        return np.asarray(wrong)

    def distance(self, got: Array) -> float:
        """The norm of the error over that of the reference, where that is finite; 0 if it is all zeros."""
        finite = np.isfinite(self.ideal)
        right, error = self.ideal[finite], (got - self.ideal)[finite]
        size = float(np.vdot(right, right))
        return math.sqrt(np.nan_to_num(np.vdot(error, error), nan=np.inf) / size) if size else 0.0

    def relative_error(self, got: Array) -> float | None:
        """The same against the unrounded reference, over elements that a rule binds; None if that is no number."""
        bound = np.isfinite(self.ideal) & ~self.unbound
        right, got = (self.estimate.value, got) if bound.all() else (self.estimate.value[bound], got[bound])
        error, size = got - right, float(np.vdot(right, right))
        ratio = math.sqrt(np.vdot(error, error) / size) if size else math.nan
        return ratio if math.isfinite(ratio) else None


@dataclass(frozen=True)
class Measure:
    """The outcome of one check: the error as a `share` of its limit and, above 1, what was seen."""

    check: str
    share: float
    message: str = ""

    @property
    def passed(self) -> bool:
        return self.share <= 1


def check_elements(expected: Expected, got: Array) -> Measure:
    """Hold every element to its interval."""
    wrong = expected.wrong(got)
    if not wrong.any():
        return Measure("elements", _slack_used(expected, got))
    shares = np.where(wrong, error_shares(expected, got), -1.0)
    worst = np.unravel_index(np.argmax(shares), shares.shape)
    low, high = (end[worst] for end in expected.interval)
    place = ", ".join(f"{axis} {index}" for axis, index in zip(expected.axes, worst, strict=True))
    allowed = f", allowed {low:.9g} to {high:.9g}" if low < high else ""
    exact = expected.estimate.value[worst]
    unrounded = f" ({exact:.9g} before rounding)" if np.isfinite(exact) and exact != expected.ideal[worst] else ""
    return Measure(
        "elements",
        max(float(shares[worst]), 1.01),
        f"{np.count_nonzero(wrong)} of {wrong.size} elements of {expected.name} are wrong; the worst, at {place}: "
        f"got {got[worst]:.9g}, expected {expected.ideal[worst]:.9g}{unrounded}{allowed}",
    )


def error_shares(expected: Expected, got: Array) -> Array:
    """Each element's error over its limit, the output's rounding included; Inf where it is not a number."""
    value = expected.estimate.value
    if expected.saturate:
        value = np.clip(value, expected.format.min, expected.format.max)
    shares = np.abs(got - value) / (expected.slack + expected.format.ulp(value) / 2)
    return np.where(got == expected.ideal, 0.0, np.nan_to_num(shares, nan=np.inf, posinf=np.inf))


def _slack_used(expected: Expected, got: Array) -> float:
    """The least share of the slack that explains `got`: 0 if it is the correctly rounded reference."""
    off = (got != expected.ideal) & ~(expected.unbound | (expected.zero_allowed & (got == 0)))
    if not off.any():
        return 0.0
    value = expected.estimate.value[off]
    beyond_rounding = np.abs(got[off] - value) - expected.format.ulp(got[off]) / 2
    used = beyond_rounding / expected.slack[off]
    return float(np.clip(used[np.isfinite(used)].max(initial=0.0), 0.0, 1.0))
