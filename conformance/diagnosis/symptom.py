"""The kind of a failure, as known-failure files and `diff` hold it."""

import numpy as np

from conformance.files.results import symptoms
from conformance.op import Verdict

# In fewer elements than this, the size of an error is left to chance.
_LEAST_ELEMENTS = 32
_SLIGHT, _GROSS = 1 / 8, 1 / 2


def symptom_of(verdict: Verdict) -> str:
    if verdict.measure.check in ("", "exception", "contract", "memory", "declaration") and verdict.findings:
        return verdict.findings[0].kind
    for expected, got in verdict.comparisons:
        if not (wrong := expected.wrong(got)).any():
            continue
        if np.isnan(got[wrong]).any() or np.isinf(got[wrong]).all():
            return symptoms.NOT_FINITE
        if not got.any():
            return symptoms.ZEROS
        right = expected.ideal[np.isfinite(expected.ideal)]
        if np.count_nonzero(right) < _LEAST_ELEMENTS:
            break
        scale = np.maximum(np.abs(expected.ideal[wrong]), np.sqrt(np.mean(right**2)))
        if np.all(np.abs(got[wrong] - expected.ideal[wrong]) < _SLIGHT * scale):
            return symptoms.SLIGHT
        return symptoms.GROSS if expected.distance(np.where(wrong, got, expected.ideal)) > _GROSS else symptoms.WRONG
    return symptoms.WRONG
