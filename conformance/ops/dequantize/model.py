"""The error model of a decoder: the exact value, rounded to the output type as IEEE does."""

import numpy as np

from conformance.api import Numerics
from conformance.bounds import MATRIX, Arithmetic, Estimate, Expected, Weights
from conformance.formats import FLOAT32, Groups, float_format

# The fewest weights that share a scale.
_RUN = 16


def expected_weights(
    weights: Weights,
    dtype: str,
    numerics: Numerics,
    *,
    exact: bool = True,
    scale_rounds: bool = True,
    odd_factor: bool = False,
) -> Expected:
    """What a decoder may return.

    Args:
        exact: float32 holds every step of the decoding.
        scale_rounds: 16-bit intermediates may round a scale; they cannot round a power of two.
        odd_factor: A global scale is no power of two, so that even a short weight has been rounded on its way.
    """
    arithmetic, output = Arithmetic(numerics, dense=False), float_format(dtype)
    estimate = Estimate(weights.value)
    if not exact:
        estimate = estimate.widened(2 * FLOAT32.ulp(weights.magnitude) if odd_factor else _float32_error(weights))
    if arithmetic.narrow:
        if scale_rounds:
            estimate = estimate.widened(weights.decoding_error(arithmetic))
        estimate = arithmetic.last_stage(estimate, output)
    least_normal = max(output.min_normal, arithmetic.intermediate.min_normal)
    flushed = numerics.flush_subnormals and np.abs(weights.value) < least_normal
    too_large = arithmetic.narrow and _too_large(weights, arithmetic, _RUN if scale_rounds else 1)
    return Expected("output", MATRIX, estimate, output, zero_allowed=flushed, may_overflow=too_large)


def _too_large(weights: Weights, arithmetic: Arithmetic, run: int) -> np.ndarray:
    """Weights that the intermediates' type cannot hold, and the others in their `run`, whose scale may overflow."""
    groups, fmt = Groups(weights.value.shape, 1, run), arithmetic.intermediate
    return groups.spread(groups.reduce(weights.magnitude) > fmt.max * (1 - 2 * fmt.unit))


def _float32_error(weights: Weights) -> np.ndarray:
    """Two roundings, for weights that need nearly all of float32's bits. Shorter ones stay exact, ties too."""
    step = 4 * FLOAT32.ulp(weights.magnitude)
    short = _is_whole(weights.value / step)
    if weights.offset is not None:  # the difference of two rounded terms may be short by chance
        short &= _is_whole(weights.offset / step)
    return np.asarray(~short * step / 2)


def _is_whole(x: np.ndarray) -> np.ndarray:
    return np.asarray(x - np.rint(x) == 0)
