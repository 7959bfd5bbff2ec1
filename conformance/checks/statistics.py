"""Check 3: on dense data the errors are, taken together, no larger or more one-sided than roundings."""

import math
from statistics import NormalDist

import numpy as np

from conformance.checks.limits import ALPHA, Expected, Measure
from conformance.formats import Array

_Z = NormalDist().inv_cdf(1 - ALPHA / 2)
# With fewer rows or columns than this, their spread says too little about the error that they share.
_LEAST_CLUSTERS = 32


def check_statistics(expected: Expected, got: Array) -> list[Measure]:
    """The root mean square of the errors over their deviations, and the gain."""
    if not expected.statistical or got.size == 0:
        return []
    estimate = expected.estimate
    usable = np.isfinite(got) & np.isfinite(expected.ideal) & ~(expected.unbound | expected.zero_allowed)
    half_step = expected.format.ulp(np.abs(estimate.value) + np.sqrt(estimate.variance)) / 2
    rounding = np.maximum(half_step**2 / 3, (expected.ideal - estimate.value) ** 2)
    deviation = np.sqrt(estimate.variance + rounding)
    error, signal, drift = (
        np.where(usable, part / deviation, 0.0).reshape(-1, got.shape[-1])
        for part in (got - estimate.value, estimate.value, estimate.bound)
    )
    count = max(int(np.count_nonzero(usable)), 1)
    # Elements of a row share the activations' errors, and those of a column the weights'.
    clusters = min(error.shape)
    rms = math.sqrt(np.square(np.maximum(np.abs(error) - drift, 0.0)).sum() / count)
    rms_limit = 1 + _Z / math.sqrt(2 * clusters)
    seen = f"errors in {expected.name} are {rms:.3g} times the deviation of legal rounding (limit {rms_limit:.3g})"
    measures = [Measure("noise", rms / rms_limit, seen)]
    power = float(np.square(signal).sum())
    if clusters >= _LEAST_CLUSTERS and power > 0:
        measures.append(_check_gain(expected, error, signal, drift, power, count))
    return measures


def _check_gain(expected: Expected, error: Array, signal: Array, drift: Array, power: float, count: int) -> Measure:
    gain = float((error * signal).sum()) / power
    residue = (error - gain * signal) * signal
    clustered = max(math.sqrt(np.square(residue.sum(axis=axis)).sum()) for axis in (0, 1)) / power
    # Rounding to nearest shrinks a signal by about the ratio of the noise's power to its own.
    bias = expected.bias + (count + float((drift * np.abs(signal)).sum())) / power
    limit = bias + _Z * max(power**-0.5, clustered)
    seen = f"{expected.name} is on average {1 + gain:.6g} times the reference (limit 1 ± {limit:.2g})"
    return Measure("gain", abs(gain) / limit, seen)
