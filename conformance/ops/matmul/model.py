"""The error model and the known faults of any `x @ W.T`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.bounds import MATRIX, Arithmetic, Estimate, Expected
from conformance.formats import Array, Groups, float_format, store
from conformance.op import Hypothesis, Op, Problem

RELAXATIONS: Mapping[str, Sequence[Any]] = {
    **Op.relaxations,
    "offsets": ("float16", "bfloat16"),
    "activation_block": (32, 256),
    "accumulator_bits": (14,),
    "promote_every": (None,),
    "split_k": (8, 16, 32, 64),
}


def expected_result(
    arithmetic: Arithmetic,
    estimate: Estimate,
    dtype: str,
    axes: tuple[str, ...] = MATRIX,
    bias: float = 0.0,
    free: Array | bool = False,
) -> Expected:
    """A sum that is rounded to `dtype`. `bias` is the error of scales that many elements share."""
    output = float_format(dtype)
    estimate = arithmetic.flushed(arithmetic.last_stage(estimate, output), output)
    if arithmetic.numerics.activation_block:  # where blocks have much the same amax, their scales all round one way
        bias += arithmetic.intermediate.unit
    too_large = arithmetic.narrow and np.abs(estimate.value) + estimate.bound > arithmetic.intermediate.max
    return Expected(
        "output", axes, estimate, output, free=free, may_overflow=too_large, statistical=arithmetic.dense, bias=bias
    )


def biased_result(problem: Problem, arithmetic: Arithmetic, estimate: Estimate, shared: float = 0.0) -> Expected:
    """A sum with the problem's `bias`, if it has one. `shared` is the error of scales that many elements share."""
    dtype = problem.params.output_dtype
    if problem.arguments.get("bias") is None:
        return expected_result(arithmetic, estimate, dtype, bias=shared)
    bias = Estimate(problem.values("bias"))
    if not arithmetic.numerics.bias_after_rounding:
        return expected_result(arithmetic, arithmetic.rounded(estimate) + bias, dtype, bias=shared)
    low, high = expected_result(arithmetic, estimate, dtype).interval
    is_bounded = np.isfinite(high - low)
    rounded = Estimate(
        np.where(is_bounded | (low == high), (low + high) / 2, estimate.value),
        np.where(low == high, 0.0, (high - low) / 2),
    )
    return replace(expected_result(arithmetic, rounded + bias, dtype), statistical=False)


def dropped_terms(problem: Problem, name: str = "x") -> Iterator[Hypothesis]:
    """A reduction that stops early."""
    x, dtype = problem.values(name), problem.arguments[name].dtype.name
    k = x.shape[-1]
    tails = {k % tile for tile in (8, 16, 32, 64, 128, 256, 512)} | {1, 32, 256, k - 4096}
    for tail in sorted(tail for tail in tails if 0 < tail < k):
        cut = store(np.where(np.arange(k) < k - tail, x, 0.0), dtype)
        yield Hypothesis(f"leaves the last {tail} of K out of the sum", problem.changed(**{name: cut}))


def misquantized_activations(problem: Problem, name: str = "x") -> Iterator[Hypothesis]:
    """Ways to get int8 activations wrong. Blocks of 32 and of 256 are tried."""
    shape, dtype = problem.arguments[name].shape, problem.arguments[name].dtype.name
    x = problem.values(name).reshape(-1, shape[-1])
    for block in (32, 256):
        groups = Groups(x.shape, 1, block)
        step = groups.spread(np.maximum(groups.amax(x), 1e-30)) / 127
        codes = np.trunc(x / step * (1 + 1e-9))
        if np.any(codes != np.round(x / step)):
            truncated = problem.changed(**{name: store((codes * step).reshape(shape), dtype)})
            yield Hypothesis("truncates when it quantizes activations to int8", truncated)
