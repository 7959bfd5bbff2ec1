"""Ways to get a symmetric, dynamic float32 scale wrong."""

from collections.abc import Iterator, Sequence

import numpy as np

from conformance.formats import FLOAT32, Array, store
from conformance.op import LEAST_EVIDENCE, Hypothesis, Problem


def _close(got: Array, value: Array) -> Array:
    return np.isclose(got, value, rtol=1e-6, atol=0)


def _excess(right: Array, scale: Array) -> float:
    """What the least scale is too great by, or 0 unless enough different scales are too great to show a constant."""
    above = (scale > right) & ~_close(scale, right) & (right > 0)
    if np.unique(right[above]).size < LEAST_EVIDENCE:
        return 0.0
    return float((scale - right)[above][np.argmin(right[above])])


def wrong_scales(problem: Problem, scale: Array, tops: Sequence[float]) -> Iterator[Hypothesis]:
    """Each as the static problem that the kernel then solves. `tops` are wrong values to scale amax to."""
    fmt, x = problem.params.block_format, problem.values("x")
    groups, most = fmt.groups(x.shape), fmt.element.max
    amax = groups.amax(x)
    ideal = amax / most
    candidates = {
        "takes amax without the absolute value": groups.reduce(np.maximum(x, 0)) / most,
        "rounds the scale up to a power of two": np.exp2(np.ceil(np.log2(ideal))),
        **{f"scales amax to {top:g}": amax / top for top in tops},
    }
    for width in (width for width in (4, 8, 16, 32, 64, 128, 256) if width < x.shape[1]):
        body = np.where(np.arange(x.shape[1]) < x.shape[1] // width * width, x, 0.0)
        candidates[f"leaves the last {x.shape[1] % width} columns out of amax"] = groups.amax(body) / most
    candidates["adds an epsilon to amax or to the scale"] = ideal + _excess(ideal, scale)
    explained, right = False, _close(scale, ideal)
    for cause, wrong in candidates.items():
        if np.array_equal(wrong, ideal):
            continue
        guarded = wrong < 2 * FLOAT32.min_normal  # a kernel puts something else in place of such a scale
        each = np.where(guarded, ~right | (wrong == ideal), _close(scale, wrong))
        fits = bool(each.all() and not guarded.all() and not right.all())
        explained |= fits
        # One that does not fit is given too, so that a control can refute what fitted by chance elsewhere.
        yield Hypothesis(cause, problem.changed(scale=scale if fits else store(wrong, "float32")))
    of_an_element = groups.reduce(_close(np.abs(x), groups.spread(scale) * most)).all()
    by_chance = problem.arguments.get("scale_ub") or np.any(np.frexp(scale)[0] <= 0.5)  # a round number may equal one
    if of_an_element and not (explained or by_chance or right.all()):
        yield Hypothesis("leaves some elements out of amax", problem.changed(scale=scale))
