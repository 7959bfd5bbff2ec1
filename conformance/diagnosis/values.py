"""How the wrong elements of any output differ from the right ones.

A finding that names a mechanism is made only when that mechanism reproduces the wrong elements.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from conformance.bounds import Estimate, Expected
from conformance.formats import Array
from conformance.formats.numbers import BFLOAT16, E4M3FN, FLOAT16, IntFormat, Rounding, ties_away
from conformance.op import LEAST_EVIDENCE, Finding

_TO_EVEN = "rounds ties to even"
_ROUNDINGS: dict[str, Rounding] = {
    _TO_EVEN: np.rint,
    "rounds ties away from zero": ties_away,
    "rounds ties toward zero": lambda x: np.copysign(np.ceil(np.abs(x) - 0.5), x),
    "rounds ties up": lambda x: np.floor(x + 0.5),
    "truncates toward zero instead of rounding to nearest": np.trunc,
    "rounds down instead of to nearest": np.floor,
    "rounds up instead of to nearest": np.ceil,
}


def describe_values(expected: Expected, got: Array) -> Iterator[Finding]:
    """The most telling thing that all the wrong elements have in common, if there is one."""
    wrong = expected.wrong(got)
    if wrong.any():
        describers = (
            _describe_saturation,
            _describe_extremes,
            _describe_order,
            _describe_rounding,
            _describe_offset,
            _describe_factor,
        )
        if finding := next(filter(None, (describe(expected, got, wrong) for describe in describers)), None):
            yield finding


def _describe_saturation(expected: Expected, got: Array, wrong: Array) -> Finding | None:
    """A clamp at the wrong value, on one side or on both, or none where the format needs one."""
    seen, value, fmt = got[wrong], expected.estimate.value[wrong], expected.format
    ceiling = float(np.abs(seen[0]))
    end, sign = (fmt.min, -1) if np.all(value < 0) else (fmt.max, 1)
    beyond = expected.saturate and np.all((value >= fmt.max) | (value <= fmt.min)) and np.any(np.abs(value) > fmt.max)
    fmt_least = np.abs(value).min() / 2**20  # so far under all values, it is a floor that stands in for zero
    if (
        fmt_least < ceiling < abs(end)
        and np.all(seen == np.copysign(ceiling, value))
        and np.all(np.abs(value) > ceiling)
    ):
        judged = got[~expected.unbound | wrong]
        reached = np.nanmax(sign * judged if np.all(sign * value > 0) else np.abs(judged))
        if reached == ceiling and np.unique(np.abs(value)).size >= LEAST_EVIDENCE:
            instead = f", not at {end:g}" if expected.saturate else ""
            return Finding("saturates too early", f"saturates at {sign * ceiling:g}{instead}", cause=True)
        if beyond:  # a wrap and an early clamp may look alike in so few values
            return Finding("wrong only beyond the format's range")
    return Finding("does not saturate", cause=True) if beyond else None


def _describe_extremes(expected: Expected, got: Array, wrong: Array) -> Finding | None:
    seen, value, fmt, name = got[wrong], expected.estimate.value[wrong], expected.format, expected.name
    if not np.isfinite(seen).any() and np.isfinite(expected.ideal[wrong]).all():
        return Finding(f"{name} is NaN or Inf where the reference is finite")
    if np.isinf(expected.ideal[wrong]).all() and np.all(np.abs(seen) == fmt.max):
        return Finding("saturates where the result overflows to Inf", cause=True)
    if np.isnan(value).all():
        return Finding(f"{name} is a number where the reference is NaN")
    if seen.any():
        return None
    subnormal = np.abs(expected.ideal) < fmt.min_normal
    if np.all(np.abs(value) < fmt.min_normal) and not got[subnormal & ~expected.unbound].any():
        return Finding("flushes subnormals to zero", cause=True)
    return Finding(f"{name} is zero where it should not be")


def _describe_order(expected: Expected, got: Array, wrong: Array) -> Finding | None:
    if got.ndim != 2 or np.count_nonzero(wrong) < 2 or expected.wrong(got.reshape(got.shape[::-1]).T).any():
        return None
    return Finding(f"{expected.name} is stored transposed", cause=True)


def _describe_rounding(expected: Expected, got: Array, wrong: Array) -> Finding | None:
    """Another rounding that gives every element, the right ones too. Only tight limits can tell one from a drift."""
    value, slack, fmt, saturate = expected.estimate.value, expected.slack, expected.format, expected.saturate
    step = fmt.ulp(value[wrong])
    if np.count_nonzero(slack[wrong] < step / 2) < LEAST_EVIDENCE or np.any(
        np.abs(got - value)[wrong] > 2 * step + slack[wrong]
    ):
        return None
    if not saturate and slack[wrong].any() and np.unique(np.frexp(value[wrong])[0]).size < LEAST_EVIDENCE:
        return None  # copies of one sum are one piece of evidence
    excused = expected.unbound | np.isnan(value) | (expected.zero_allowed & (got == 0))

    def fits(rounded: Callable[[Array], Array]) -> bool:
        return bool(np.all(((got >= rounded(value - slack)) & (got <= rounded(value + slack))) | excused))

    found = [
        description
        for description, rounding in _ROUNDINGS.items()
        if fits(lambda x, rounding=rounding: fmt.round(x, saturate=saturate, rounding=rounding))  # type: ignore[misc]
    ]
    twice = [
        first.name
        for first in (FLOAT16, BFLOAT16, E4M3FN)
        if fits(lambda x, first=first: fmt.round(first.round(x), saturate=saturate))  # type: ignore[misc]
    ]
    found += [f"rounds twice, first to {' or '.join(twice)}"] if twice and _TO_EVEN not in found else []
    if found:
        return Finding(found[0], ", or ".join(found), cause=True)
    on_ties = np.abs(value - expected.ideal)[wrong] == step / 2
    return Finding("wrong only on ties") if on_ties.all() else None


def _describe_offset(expected: Expected, got: Array, wrong: Array) -> Finding | None:
    offsets = np.unique((got - expected.ideal)[wrong])
    if not isinstance(expected.format, IntFormat) or len(offsets) > 1 or np.count_nonzero(wrong) < 2:
        return None
    return Finding(f"{expected.name} is {abs(offsets[0]):g} too {'high' if offsets[0] > 0 else 'low'}")


def _describe_factor(expected: Expected, got: Array, wrong: Array) -> Finding | None:
    estimate = expected.estimate
    usable = wrong & np.isfinite(got) & np.isfinite(estimate.value) & (estimate.value != 0)
    if np.count_nonzero(usable) < LEAST_EVIDENCE:
        return None
    factor = float(np.median(got[usable] / estimate.value[usable]))
    fit = abs(factor - 1) / 16  # the factor is itself measured through rounded outputs
    slack = abs(factor) * expected.slack + min(fit, abs(factor) / 64) * np.abs(estimate.value)
    scaled = replace(expected, estimate=Estimate(factor * estimate.value, slack))
    varied = np.unique(estimate.value[usable]).size >= LEAST_EVIDENCE
    near = np.abs(got - expected.ideal)[usable] <= expected.format.ulp(got[usable])
    misfits = scaled.wrong(got)
    # Elements that only just leave wide limits lie near some multiple too, but the others do not.
    gross = np.median((np.abs(got - estimate.value) / expected.slack)[usable]) > 4
    if not factor or not varied or near.all() or (misfits & wrong if gross else misfits).any():
        return None
    return multiple(expected.name, factor, "the wrong part of " if misfits.any() else "")


def multiple(name: str, factor: float, part: str = "") -> Finding:
    digits = 3 if abs(factor - 1) > 0.05 else 5
    return Finding(f"{name} is a multiple of the reference", f"{part}{name} is {factor:.{digits}g}× the reference")
