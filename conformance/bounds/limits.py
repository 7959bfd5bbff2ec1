"""Checks 1 and 2: each element lies between the roundings of its least and greatest legal value."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformance.bounds.estimate import Estimate, is_zero
from conformance.formats import Array, NumberFormat
from conformance.formats.lazy import lazy
from conformance.formats.numbers import PIECE, Rounding, is_elementwise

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
        part_of: For a part of an output, the size of the whole, which the limits hang on.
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
    part_of: int = 0

    def at(self, index: Any) -> Expected:
        """Some of its elements, under the same limits. Its rounding must be elementwise."""
        value = self.estimate.value

        def part(each: Any) -> Any:
            if not isinstance(each, np.ndarray):
                return each
            return (each if each.shape == value.shape else np.broadcast_to(each, value.shape))[index]

        masks = {name: part(getattr(self, name)) for name in ("free", "zero_allowed", "may_overflow")}
        estimate = Estimate(value[index], *map(part, self.estimate.errors))
        return replace(self, estimate=estimate, part_of=self.part_of or value.size, **masks)

    def bands(self, got: Array) -> list[tuple[Expected, Array]]:
        """Of whole rows, each small enough to be judged in the cache."""
        if got.size <= 2 * PIECE or got.ndim < 2 or not self.can_split(got):
            return [(self, got)]
        return [(band, got[rows]) for rows, band in self._bands]

    def can_split(self, got: Array) -> bool:
        return got.ndim > 0 and got.shape == self.estimate.value.shape and is_elementwise(self.rounding)

    @lazy
    def _bands(self) -> list[tuple[slice, Expected]]:
        value = self.estimate.value
        step = max(PIECE // value[0].size, 1)
        return [(rows, self.at(rows)) for rows in (slice(start, start + step) for start in range(0, len(value), step))]

    @lazy
    def slack(self) -> Array:
        """The most that an element may be off before the output is rounded."""
        estimate = self.estimate
        deviations = math.sqrt(2 * math.log(2 * max(self.part_of or estimate.value.size, 1) / ALPHA))
        slack = np.asarray(np.fmax(estimate.bound + deviations * np.sqrt(estimate.variance), 0.0))
        return slack if slack.shape == estimate.value.shape else np.broadcast_to(slack, estimate.value.shape)

    @lazy
    def deviation(self) -> Array:
        """The standard deviation of each element's legal error, the output's rounding included."""
        estimate = self.estimate
        step = self.format.ulp(np.abs(estimate.value) + np.sqrt(estimate.variance))
        return np.sqrt(estimate.variance + np.maximum(step**2 * (1 / 12), (self.ideal - estimate.value) ** 2))

    @lazy
    def ideal(self) -> Array:
        """The reference, correctly rounded."""
        return self._rounded(self.estimate.value)

    @lazy
    def interval(self) -> tuple[Array, Array]:
        """The least and the greatest value that each element may have."""
        value = self.estimate.value
        if all(map(is_zero, self.estimate.errors)):
            return self.ideal, self.ideal
        slack = self.slack if (finite := np.isfinite(value)).all() else np.where(finite, self.slack, 0.0)
        return self._rounded(value - slack), self._rounded(value + slack)

    def _rounded(self, value: Array) -> Array:
        return self.format.round(value, saturate=self.saturate, rounding=self.rounding)

    @lazy
    def unbound(self) -> Array:
        """Elements that may hold anything."""
        if all(np.asarray(error).max(initial=0) < np.inf for error in self.estimate.errors):
            return np.asarray(self.free | np.zeros(self.estimate.value.shape, bool))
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
        errors = size = 0.0
        for band, part in self.bands(got):
            right, bound = band.estimate.value, np.isfinite(band.ideal) & ~band.unbound
            right, error = (right, part - right) if bound.all() else (right[bound], part[bound] - right[bound])
            errors, size = errors + float(np.vdot(error, error)), size + float(np.vdot(right, right))
        ratio = math.sqrt(errors / size) if size else math.nan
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
    used = 0.0
    for band, part in _off_the_ideal(expected, got):
        if band.wrong(part).any():
            return _wrong_elements(expected, got)
        used = max(used, _slack_used(band, part))
    return Measure("elements", used)


def _off_the_ideal(expected: Expected, got: Array) -> Iterator[tuple[Expected, Array]]:
    """Parts that hold every element which is not the correctly rounded reference. That always lies in the interval."""
    for band, part in expected.bands(got):
        off = part != band.ideal
        if not (count := np.count_nonzero(off)):
            continue
        if 4 * count < off.size and band.can_split(part):
            places = np.unravel_index(np.flatnonzero(off), off.shape)
            yield band.at(places), part[places]
        else:
            yield band, part


def _wrong_elements(expected: Expected, got: Array) -> Measure:
    wrong = expected.wrong(got)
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


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def _slack_used(expected: Expected, got: Array) -> float:
    """The least share of the slack that explains `got`: 0 if it is the correctly rounded reference."""
    off = (got != expected.ideal) & ~(expected.unbound | (expected.zero_allowed & (got == 0)))
    used = np.asarray((np.abs(got - expected.estimate.value) - expected.format.ulp(got) / 2) / expected.slack)
    return min(float(np.fmax.reduce(used * (off & (used < np.inf)), None, initial=0.0)), 1.0)
