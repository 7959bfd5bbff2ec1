"""A decoded matrix, and what the errors of a product need to know of it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from conformance.bounds.estimate import Arithmetic
from conformance.formats import Array, Groups
from conformance.formats.lazy import lazy
from conformance.formats.numbers import is_power_of_two

# Scales and zero points are shared by runs of at least this many terms, whose errors go together.
RUN = 32
_FRACTION, _INFINITY = (1 << 52) - 1, 0x7FF << 52


def quantum(rows: Array) -> Array:
    """For each row, the greatest power of two that divides all its elements; Inf for a row of zeros."""
    size = np.abs(rows)
    bits = size.view(np.uint64)
    # Clearing the lowest set bit of a fraction takes that much off; a power of two has no such bit.
    cleared = bits - 1
    cleared &= bits
    cleared *= (bits & _FRACTION) != 0
    size -= cleared.view(np.float64)
    bits -= 1  # so that zero is the greatest
    return np.asarray(bits.min(axis=-1, initial=_INFINITY - 1) + 1).view(np.float64)


def magnitude_of(value: Array, offset: Array | None) -> Array:
    """The greatest of a weight, its offset and their sum."""
    size = np.abs(value)
    if offset is not None:
        np.maximum(size, np.abs(offset), out=size)
        held = value + offset
        np.maximum(size, np.abs(held, out=held), out=size)
    return size


@dataclass(frozen=True)
class Weights:
    """A decoded matrix `[N,K]`.

    Where the format has a zero point, `offset` is its share: a kernel may compute with
    `value + offset` and take the offset away again, after the sum.
    """

    value: Array
    offset: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def has_offset(self) -> bool:
        return self.offset is not None

    def exceeds(self, limit: float) -> bool:
        """Whether some weight's magnitude does."""
        return bool(np.maximum(self.value.max(initial=0), -self.value.min(initial=0)) > limit)

    def rows(self, rows: slice) -> Weights:
        return Weights(self.value[rows], None if self.offset is None else self.offset[rows])

    @lazy
    def run_offsets(self) -> Array | None:
        """`[N, K / RUN]`, if there are offsets and each run has just one."""
        if self.offset is None or self.shape[1] % RUN:
            return None
        first = self.offset[:, ::RUN]
        return first if (self.offset.reshape(*first.shape, RUN) == first[..., None]).all() else None

    @lazy
    def magnitude(self) -> Array:
        """The greatest number that a kernel may hold on the way to each weight."""
        return magnitude_of(self.value, self.offset)

    @lazy
    def grain(self) -> Array:
        """For each row, a power of two that divides all its weights and offsets."""
        offset = self.offset if self.run_offsets is None else self.run_offsets
        return quantum(self.value) if offset is None else np.minimum(quantum(self.value), quantum(offset))

    @lazy
    def oddly_scaled(self) -> Array:
        """Where the scale may be no power of two. It is one if it makes a power of two of some code in its run."""
        groups = Groups(self.value.shape, 1, RUN // 2)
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


class ScaledCodes(Weights):
    """Decoded only when asked, so that a product can take a few rows at a time.

    Each `width` codes of a row have one entry of `scale`, of the `share` that is taken off them, and of `offsets`.
    """

    def __init__(
        self, codes: Array, width: int | None, scale: Array, share: Array | None, offsets: Array | None
    ) -> None:
        self._codes, self._groups = codes, Groups(codes.shape, 1, width)
        self._scale, self._share, self._offsets = scale, share, offsets

    @lazy
    def value(self) -> Array:
        return self._groups.decoded(self._codes, self._scale, self._share)

    @lazy
    def offset(self) -> Array | None:
        return None if self._offsets is None else self._groups.spread(self._offsets)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._codes.shape

    @property
    def has_offset(self) -> bool:
        return self._offsets is not None

    @lazy
    def run_offsets(self) -> Array | None:
        width, (n, k) = self._groups.columns or self.shape[1], self.shape
        if self._offsets is None or width % RUN or k % RUN or not k:
            return None
        return Groups((n, k // RUN), 1, width // RUN).spread(self._offsets)

    def exceeds(self, limit: float) -> bool:
        code = np.maximum(float(self._codes.max(initial=0)), -float(self._codes.min(initial=0)))
        share = 0.0 if self._share is None else np.abs(self._share).max(initial=0)
        return not code * np.abs(self._scale).max(initial=0) + share <= limit and super().exceeds(limit)

    def rows(self, rows: slice) -> Weights:
        share, offsets = (part if part is None else part[rows] for part in (self._share, self._offsets))
        return ScaledCodes(self._codes[rows], self._groups.columns, self._scale[rows], share, offsets)
