"""Check 3: on dense data the errors are, taken together, no larger or more one-sided than roundings."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from conformance.bounds import ALPHA, Expected, Measure
from conformance.formats import Array

_Z = NormalDist().inv_cdf(1 - ALPHA / 2)
# With fewer rows or columns than this, their spread says too little about the error that they share.
_LEAST_CLUSTERS = 32


@dataclass(frozen=True)
class _Standardized:
    """The errors, the reference and the bound on systematic error, each over its element's deviation."""

    error: Array
    signal: Array
    drift: Array
    count: int

    @classmethod
    def of(cls, expected: Expected, got: Array) -> "_Standardized":
        estimate = expected.estimate
        usable = np.isfinite(got) & np.isfinite(expected.ideal) & ~(expected.unbound | expected.zero_allowed)
        parts = (part / expected.deviation for part in (got - estimate.value, estimate.value, estimate.bound))
        count = int(np.count_nonzero(usable))
        error, signal, drift = (
            (part if count == got.size else np.where(usable, part, 0.0)).reshape(-1, got.shape[-1]) for part in parts
        )
        return cls(error, signal, drift, count)


class _Sums:
    """All that the two tests need of the standardized errors, gathered band by band."""

    def __init__(self, expected: Expected, got: Array) -> None:
        self.shape = (got.size // got.shape[-1], got.shape[-1])
        self.count, self.excess, self.drift = 0, 0.0, 0.0
        self._rows, self._columns = list[Array](), np.zeros((2, self.shape[1]))
        for band in expected.bands(got):
            self._add(_Standardized.of(*band))
        self.count = max(self.count, 1)

    def _add(self, t: _Standardized) -> None:
        excess = np.maximum(np.abs(t.error) - t.drift, 0.0)
        self.count += t.count
        self.excess += float(np.vdot(excess, excess))
        if min(self.shape) >= _LEAST_CLUSTERS:
            self.drift += float(np.vdot(t.drift, np.abs(t.signal)))
            products = np.empty((2, *t.error.shape))
            np.multiply(t.error, t.signal, out=products[0])
            np.square(t.signal, out=products[1])
            self._rows.append(products @ np.ones(self.shape[1]))
            self._columns += np.ones(len(t.error)) @ products

    def gain(self, bias: float) -> tuple[float, float] | None:
        """How much more than 1 it is, and the most that it may be; None where it cannot be measured."""
        along, power = self._columns.sum(axis=1).tolist()
        if not power > 0:
            return None
        gain, clusters = along / power, (self._columns, np.concatenate(self._rows, axis=1))
        clustered = max(float(np.linalg.norm(sums[0] - gain * sums[1])) for sums in clusters) / power
        # Rounding to nearest shrinks a signal by about the ratio of the noise's power to its own.
        return gain, bias + (self.count + self.drift) / power + _Z * max(power**-0.5, clustered)


def check_statistics(expected: Expected, got: Array) -> list[Measure]:
    """The root mean square of the errors over their deviations, and the gain."""
    if not expected.statistical or got.size == 0:
        return []
    t = _Sums(expected, got)
    # Elements of a row share the activations' errors, and those of a column the weights'.
    clusters = t.shape[0] if expected.independent_rows else min(t.shape)
    rms, rms_limit = math.sqrt(t.excess / t.count), 1 + _Z / math.sqrt(2 * clusters)
    seen = f"errors in {expected.name} are {rms:.3g} times the deviation of legal rounding (limit {rms_limit:.3g})"
    measures = [Measure("noise", rms / rms_limit, seen)]
    if found := t.gain(expected.bias):
        gain, limit = found
        seen = f"{expected.name} is on average {1 + gain:.6g} times the reference (limit 1 ± {limit:.2g})"
        measures.append(Measure("gain", abs(gain) / limit, seen))
    return measures


def measured_gain(expected: Expected, got: Array) -> float | None:
    """The factor between `got` and the reference, if it is illegal and leaves no more than legal noise."""
    if not expected.statistical or got.size == 0 or not np.isfinite(got).all():
        return None
    t = _Standardized.of(expected, got)
    gain, limit = _Sums(expected, got).gain(expected.bias) or (0.0, 0.0)
    return 1 + gain if abs(gain) > limit and np.square(t.error - gain * t.signal).sum() < 2 * t.count else None
