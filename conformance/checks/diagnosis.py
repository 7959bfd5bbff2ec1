"""What the wrong elements of any output show: where they lie, and how they differ.

Each finding describes the evidence. One that names a mechanism is made only when that mechanism
reproduces the wrong elements.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from conformance.checks.estimate import Estimate
from conformance.checks.limits import Expected
from conformance.formats import Array
from conformance.formats.numbers import Rounding

_ROUNDINGS: dict[str, Rounding] = {
    "rounds ties away from zero": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "rounds ties toward zero": lambda x: np.copysign(np.ceil(np.abs(x) - 0.5), x),
    "rounds ties up": lambda x: np.floor(x + 0.5),
    "truncates toward zero instead of rounding to nearest": np.trunc,
    "rounds down instead of to nearest": np.floor,
    "rounds up instead of to nearest": np.ceil,
}
# A pattern in fewer wrong elements than this could be chance.
_LEAST_EVIDENCE = 4


@dataclass(frozen=True)
class Finding:
    """One statement about a failure. Those with the same `kind` are reported together.

    A `cause` names a mechanism; any other finding describes the evidence.
    """

    kind: str
    text: str = ""
    cause: bool = False

    def __str__(self) -> str:
        return self.text or self.kind


def describe_values(expected: Expected, got: Array) -> Iterator[Finding]:
    """How the wrong elements relate to the right ones, most telling first."""
    wrong = expected.wrong(got)
    seen, value, fmt = got[wrong], expected.estimate.value[wrong], expected.format
    if not wrong.any():
        return
    if expected.saturate and np.all((value > fmt.max) | (value < fmt.min)):
        yield Finding("does not saturate")
    elif not np.isfinite(seen).any() and np.isfinite(expected.ideal[wrong]).all():
        yield Finding(f"{expected.name} is NaN or Inf where the reference is finite")
    elif np.isinf(expected.ideal[wrong]).all() and np.all(np.abs(seen) == fmt.max):
        yield Finding("saturates where the result overflows to Inf")
    elif np.isnan(value).all():
        yield Finding(f"{expected.name} is a number where the reference is NaN")
    elif not seen.any():
        subnormal = np.all(np.abs(value) < fmt.min_normal)
        yield Finding("flushes subnormals to zero" if subnormal else f"{expected.name} is zero where it should not be")
    elif seen.size >= _LEAST_EVIDENCE:
        yield from _describe_rounding(expected, got)
        yield from _describe_factor(expected, got, wrong)


def _describe_rounding(expected: Expected, got: Array) -> Iterator[Finding]:
    value, slack = expected.estimate.value, expected.slack
    for description, rounding in _ROUNDINGS.items():
        low, high = (
            expected.format.round(end, saturate=expected.saturate, rounding=rounding)
            for end in (value - slack, value + slack)
        )
        if np.all(((got >= low) & (got <= high)) | expected.unbound | np.isnan(value)):
            yield Finding(description)
            return


def _describe_factor(expected: Expected, got: Array, wrong: Array) -> Iterator[Finding]:
    estimate = expected.estimate
    usable = wrong & np.isfinite(got) & np.isfinite(estimate.value) & (estimate.value != 0)
    if np.count_nonzero(usable) < _LEAST_EVIDENCE:
        return
    factor = float(np.median(got[usable] / estimate.value[usable]))
    fit = abs(factor - 1) / 16  # the factor is itself measured through rounded outputs
    slack = abs(factor) * expected.slack + min(fit, abs(factor) / 64) * np.abs(estimate.value)
    scaled = replace(expected, estimate=Estimate(factor * estimate.value, slack))
    varied = np.unique(estimate.value[usable]).size >= _LEAST_EVIDENCE
    near = np.abs(got - expected.ideal)[usable] <= expected.format.ulp(got[usable])
    if factor and varied and not near.all() and not (scaled.wrong(got) & wrong).any():
        digits = 3 if abs(factor - 1) > 0.05 else 5
        yield Finding(
            f"{expected.name} is a multiple of the reference", f"{expected.name} is {factor:.{digits}g}× the reference"
        )


def describe_place(expected: Expected, got: Array, labels: Mapping[str, Array]) -> Iterator[Finding]:
    """Where the wrong elements lie, if they keep to a part of the output.

    Args:
        labels: Further parts, such as "expert": for each, a boolean array `[part, row]` of the rows it reaches.
    """
    wrong = expected.wrong(got)
    if not wrong.any():
        return
    for axis, name in enumerate(expected.axes):
        hit = wrong.any(axis=tuple(other for other in range(wrong.ndim) if other != axis))
        span = _span(name, hit, int(np.count_nonzero(wrong)))
        if span:
            yield span
    rows = wrong.reshape(len(wrong), -1).any(axis=1)
    for name, reach in labels.items():
        if reach.shape[1] == len(rows) and not rows.all():
            suspects = np.flatnonzero(reach[:, rows].all(axis=1) & (reach[:, ~rows].sum(axis=1) <= rows.sum()))
            if len(suspects) == 1:
                yield Finding(f"only one {name}", f"only {name} {suspects[0]}")


def _span(name: str, hit: Array, count: int) -> Finding | None:
    """The indices that were `hit` by `count` wrong elements, unless they could be a scatter."""
    indices, length = np.flatnonzero(hit), len(hit)
    first, last = int(indices[0]), int(indices[-1])
    width = last - first + 1
    if width == length and len(indices) == length:
        return None
    if (width / length) ** max(count - 1, 0) < 1e-3:
        if width == 1:
            return Finding(
                f"only one {name}", f"only the last {name}" if last == length - 1 else f"only {name} {first}"
            )
        if last == length - 1:
            return Finding(f"only the last {name}s", f"only the last {width} {name}s")
        if first == 0:
            return Finding(f"only the first {name}s", f"only the first {width} {name}s")
        return Finding(f"only some {name}s", f"only {name}s {first} to {last}")
    period = int(np.gcd.reduce(indices - first))
    if period > 1 and len(indices) >= _LEAST_EVIDENCE and period ** (count - 1) > 1000:
        return Finding(f"only some {name}s", f"only {name}s {first % period} mod {period}")
    return None
