"""The algebra of rounding errors, and the limits that it gives. It knows no op."""

from .estimate import RECIPROCAL_ERROR, Arithmetic, Error, Estimate
from .limits import ALPHA, MATRIX, Expected, Measure, check_elements, error_shares
from .sums import dot
from .weights import Weights
