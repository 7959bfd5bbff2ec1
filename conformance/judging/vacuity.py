"""A pass must mean something: no declaration makes a pass of an answer that is plainly wrong."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Measure
from conformance.files.results import DECLARATION_CHECK
from conformance.formats import FLOAT_DTYPES, store
from conformance.judging.standard import Judgement, Standard
from conformance.op import Finding, Outputs, Verdict

# An answer that is 20% off lies beyond this, whichever way, and however it is rounded.
_FAR = 0.15
_PLAINLY_WRONG = {"all zeros": 0.0, "20% too large": 1.2, "20% too small": 0.8}
_PLAIN = Standard(Numerics())


def check_vacuity(judgement: Judgement, outputs: Outputs, standard: Standard) -> Verdict | None:
    """For outputs that are within their limits.

    Arithmetic of a precision class is legal even where it loses the answer, so such a case is only inconclusive.
    A declaration without a class fails wherever it would admit a wrong answer.
    """
    if not standard.numerics.declared():
        return None
    problem = judgement.problem
    for what, answer in _suspects(judgement, outputs, standard):
        if standard.judge(problem, answer).passed and not _PLAIN.judge(problem, answer).passed:
            fields = _to_blame(judgement, answer, standard)
            finding = Finding(f"no pass: under {fields}, the limits admit a plainly wrong answer", cause=True)
            return Verdict(Measure(DECLARATION_CHECK, math.inf, what), [finding], inconclusive=standard.has_class)
    return None


def _suspects(judgement: Judgement, outputs: Outputs, standard: Standard) -> Iterator[tuple[str, Outputs]]:
    problem, op = judgement.problem, judgement.problem.op
    if op.distance(problem, outputs, judgement.comparisons) >= _FAR:
        # What the op leaves free does not count. What the declaration does, does.
        plain = op.compare(problem, outputs, Numerics())
        if op.distance(problem, outputs, [(e, np.where(e.unbound, e.ideal, got)) for e, got in plain]) >= _FAR:
            yield f"such as its own, which is {_FAR:.0%} or more off", outputs
    right, first = judgement.comparisons[0][0].ideal, outputs[0]
    if not standard.has_class and right.shape == first.shape and first.dtype.name in FLOAT_DTYPES:
        for what, gain in _PLAINLY_WRONG.items():
            yield f"such as one that is {what}", (store(gain * right, first.dtype.name), *outputs[1:])


def _to_blame(judgement: Judgement, answer: Outputs, standard: Standard) -> str:
    """The fields that are left once all are dropped that the answer passes without. Promotion only tightens."""
    needed = standard.numerics.declared()
    for name in sorted(needed.keys() - {"promote_every"}):
        others = {field: value for field, value in needed.items() if field != name}
        if replace(standard, numerics=Numerics(**others)).judge(judgement.problem, answer).passed:
            needed = others
    return " and ".join(f"{name}={value!r}" for name, value in needed.items() if name != "promote_every")
