"""The algebra of rounding errors, and the limits that it gives. It knows no op."""

from conformance.bounds.estimate import RECIPROCAL_ERROR, Arithmetic, Estimate
from conformance.bounds.limits import MATRIX, Expected, Measure, check_elements
from conformance.bounds.sums import Weights, dot

__all__ = [
    "MATRIX", "RECIPROCAL_ERROR", "Arithmetic", "Estimate", "Expected", "Measure", "Weights", "check_elements", "dot",
]  # fmt: skip
