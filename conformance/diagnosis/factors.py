"""Outputs that are right but for one constant factor, however near to 1 that is."""

import math
from collections.abc import Sequence

import numpy as np

from conformance.bounds import Expected
from conformance.formats import Array
from conformance.op import LEAST_EVIDENCE


def factor_range(expected: Expected, got: Array) -> tuple[float, float] | None:
    """The least and the greatest factor on the reference under which every element is within its limit."""
    value = expected.estimate.value
    usable = np.isfinite(got) & np.isfinite(expected.ideal) & (value != 0) & ~(expected.unbound | expected.zero_allowed)
    if expected.saturate or not usable.any() or expected.wrong(got)[~usable].any():
        return None
    ratio, room = (part[usable] / value[usable] for part in (got, expected.slack + expected.format.ulp(got) / 2))
    low, high = float((ratio - np.abs(room)).max()), float((ratio + np.abs(room)).min())
    return (low, high) if low <= high else None


def common_factor(name: str, ranges: Sequence[tuple[float, float]]) -> str | None:
    """In words, with as many digits as the ranges fix; None if they share no factor but 1."""
    low, high = max(low for low, _ in ranges), min(high for _, high in ranges)
    if low > high or low <= 1 <= high or low <= 0 <= high:
        return None
    factor = (low + high) / 2
    known, needed = (-math.floor(math.log10(abs(part / factor) + 1e-9)) for part in (high - low, factor - 1))
    return f"{name} is {factor:.{max(min(known + 1, needed + 3, 7), needed + 1, 3)}g}× the reference"


def constant_factor(expected: Expected, got: Array) -> str | None:
    is_varied = np.unique(expected.estimate.value[expected.wrong(got)]).size >= LEAST_EVIDENCE
    found = factor_range(expected, got) if is_varied else None
    return common_factor(expected.name, [found]) if found else None
