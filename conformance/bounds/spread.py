"""The sums over K that a product's errors scale with on dense data. They are most of a reference's work.

They measure errors, so six digits of them are plenty: a large product takes them in float32, where that has the range.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from conformance.bounds.estimate import Error, Estimate, is_zero
from conformance.bounds.weights import RUN, Weights, magnitude_of
from conformance.formats import Array, Groups
from conformance.formats.lazy import lazy
from conformance.formats.numbers import binade

# With tokens under 2 and weights under the first, nothing overflows, and what underflows is nothing beside the second.
_GREATEST_WEIGHT, _LEAST_SUM = 2.0**24, 2.0**-40
# How many sums of runs are held at a time, and for how many tokens.
_HELD, _BAND = 1 << 17, 256


class Spread(NamedTuple):
    """For each output.

    Attributes:
        squares: Of the terms and of their runs.
        offsets: The magnitude of the sum over the offsets alone.
        bound: What the activations' own errors come to; `variance` likewise.
    """

    squares: Array
    offsets: Error
    bound: Error
    variance: Error


class _Rows:
    """A matrix in float32, with each row over a power of two, its `unit`; or as it is."""

    def __init__(self, matrix: Array, *, single: bool) -> None:
        self.values, self.unit = matrix, None
        if single:
            greatest = np.maximum(matrix.max(axis=1, keepdims=True), -matrix.min(axis=1, keepdims=True))
            self.unit, self._is_used = np.maximum(binade(greatest), 2.0**-500), greatest[:, 0] != 0
            self.values = np.multiply(
                matrix, 1 / self.unit, out=np.empty(matrix.shape, np.float32), casting="same_kind"
            )

    def restored(self, sums: Array, power: int = 1) -> Array:
        return sums if self.unit is None else sums * self.unit**power

    def has_range(self, sums: Array) -> bool:
        return self.unit is None or bool(sums.min(axis=1)[self._is_used].min(initial=1) >= _LEAST_SUM)


class DenseTokens:
    """The activations' side, which all rows of the weights share."""

    def __init__(self, x: Estimate, *, single: bool) -> None:
        self.x, self.single, self._rows = x, single, _Rows(x.value, single=single)
        self._squares = np.square(self._rows.values)
        self._bound, self._variance = (
            None if is_zero(part) else _Rows(np.broadcast_to(part, x.value.shape), single=single) for part in x.errors
        )

    @lazy
    def _in_float64(self) -> DenseTokens:
        return DenseTokens(self.x, single=False)

    @lazy
    def _run_sums(self) -> Array:
        values = self._rows.values
        return np.asarray(values.reshape(-1, RUN) @ np.ones(RUN, values.dtype)).reshape(len(values), -1)

    def spread(self, weights: Weights, *, errors_meet_offsets: bool) -> Spread:
        return self._spread(weights, errors_meet_offsets) or self._in_float64.spread(
            weights, errors_meet_offsets=errors_meet_offsets
        )

    def _spread(self, weights: Weights, errors_meet_offsets: bool) -> Spread | None:
        """None if float32 lacks the range."""
        x, kind = self._rows.values, self._rows.values.dtype
        value, offsets = np.asarray(weights.value, kind), None
        squares = _squared_runs(x, value)
        if not weights.has_offset:
            magnitude = np.abs(value)
        elif weights.run_offsets is None or not x.size:
            offset = np.asarray(weights.offset, kind)
            magnitude, offsets = magnitude_of(value, offset), x @ offset.T
            squares += _squared_runs(x, offset)
        else:
            by_run = np.asarray(weights.run_offsets, kind)
            magnitude, offsets = _magnitude_by_run(value, by_run), self._run_sums @ by_run.T
            squares += np.square(self._run_sums) @ np.square(by_run).T
        if self.single and not magnitude.max() <= _GREATEST_WEIGHT:
            return None
        errors: list[Error] = [0.0, 0.0]
        if self._bound or self._variance:
            reach = magnitude if errors_meet_offsets or not weights.has_offset else np.abs(value)
            for place, rows in enumerate((self._bound, self._variance)):
                if rows:
                    sums = rows.values @ (np.square(reach) if place else reach).T
                    if not rows.has_range(sums):
                        return None
                    errors[place] = rows.restored(sums)
        squares += self._squares @ np.square(magnitude, out=magnitude).T
        if not self._rows.has_range(squares):
            return None
        summed = 0.0 if offsets is None else self._rows.restored(np.abs(offsets))
        return Spread(self._rows.restored(squares, 2), summed, *errors)


def _magnitude_by_run(value: Array, offsets: Array) -> Array:
    """It is the distance between the greatest and the least of a weight, zero, and the negative of its offset."""
    groups = Groups(value.shape, 1, RUN)
    high = groups.apply(np.maximum, value, np.maximum(-offsets, 0))
    return np.subtract(high, groups.apply(np.minimum, value, np.minimum(-offsets, 0)), out=high)


def _squared_runs(x: Array, w: Array) -> Array:
    """For each output, the sum of the squares of its runs' sums."""
    (m, k), n = x.shape, len(w)
    whole = k // RUN * RUN
    total = np.square(x[:, whole:] @ w[:, whole:].T) if whole < k else np.zeros((m, n), x.dtype)
    if not total.size:
        return np.asarray(total)
    left = x[:, :whole].reshape(m, -1, RUN).transpose(1, 0, 2)
    right = w.T[:whole].reshape(-1, RUN, n)
    step = max(_HELD // (min(m, _BAND) * n), 1)
    for first in range(0, m, _BAND):
        band = total[first : first + _BAND]
        for start in range(0, len(left), step):
            runs = left[start : start + step, first : first + _BAND] @ right[start : start + step]
            band += np.square(runs[0], out=runs[0]) if len(runs) == 1 else np.einsum("rmn,rmn->mn", runs, runs)
    return np.asarray(total)
