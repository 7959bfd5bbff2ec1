"""Every float32 value through a static quantizer.

The inputs that may give one code form an interval, so a run of equal codes is right if both its ends are.
"""

from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Measure, check_elements
from conformance.formats import numpy_dtype
from conformance.op import Arguments, Call, Caller, Finding, Pattern, Problem, Rng, Sweep, Verdict

_SIGN, _INFINITY = 1 << 31, 0x7F800000
# The bit patterns of the finite values. Inf and NaN are swept too, but no rule binds their codes.
FINITE = (range(_INFINITY), range(_SIGN, _SIGN + _INFINITY))
_NOT_FINITE = (range(_INFINITY, _SIGN), range(_SIGN + _INFINITY, 2 * _SIGN))


def _build(p: Any, rng: Rng) -> Arguments:
    """`x` stands in for the tensors of `m` by `k` that are made on the device."""
    return {
        "x": np.zeros((1, 1), np.float32),
        "scale": np.ones((p.m if p.granularity == "token" else 1, 1), np.float32),
    }


def examine_bits(problem: Problem, caller: Caller, numerics: Numerics, bits: range) -> Verdict:
    """Judge the codes of the values whose bit patterns are `bits`."""
    p = problem.params
    starts, codes, stop = caller(Call(problem.arguments, driver=Sweep(bits, (p.m, p.k)))).report
    x = np.stack([starts, np.array([*starts[1:], stop]) - 1], axis=1).astype(np.uint32).view(np.float32)
    q = np.repeat(np.array(codes, np.uint8)[:, None], 2, axis=1).view(numpy_dtype(p.format))
    scale = np.ones((1, 1), np.float32)
    expected, got = problem.op.compare(problem.changed(x=x, scale=scale, granularity="tensor"), (q, scale), numerics)[1]
    wrong = expected.wrong(got)
    if wrong.any():
        run, end = np.argwhere(wrong)[0]
        seen = f"x from {x[run, 0]:.9g} to {x[run, 1]:.9g} gives {got[run, 0]:g} under a scale of 1"
        message = f"{seen}, and {x[run, end]:.9g} should give {expected.ideal[run, end]:g}"
        return Verdict(Measure("sweep", check_elements(expected, got).share, message), comparisons=[(expected, got)])
    if stop < bits.stop and np.isfinite(x).any():
        message = f"the code changes over {len(starts)} times up to x = {x[-1, 1]:.9g}"
        return Verdict(Measure("sweep", np.inf, message), [Finding("codes are not monotonic in x")])
    return Verdict(Measure("sweep", check_elements(expected, got).share))


def _examine(problem: Problem, caller: Caller, numerics: Numerics) -> Verdict:
    verdicts = []
    for bits in (*FINITE, *_NOT_FINITE):
        verdicts.append(examine_bits(problem, caller, numerics, bits))
        if not verdicts[-1].measure.passed:
            break
    return max(verdicts, key=lambda verdict: verdict.measure.share)


EVERY_FLOAT32 = Pattern(_build, examiner=_examine).needing(
    "static",
    lambda p: p.static and p.dtype == "float32" and p.granularity in ("tensor", "token") and p.m and not p.pad_rows_to,
    "the input every_float32 needs rows of float32, a static scale by tensor or token, and no padding",
)
