"""The error model of a mixture of experts with SiLU gating."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Arithmetic, Estimate, Expected, Weights, dot
from conformance.formats import FLOAT32, Array
from conformance.op import Arguments, Problem
from conformance.op.signature import Operand
from conformance.ops.matmul.model import expected_result
from conformance.ops.moe.inputs import LINEAR_GATE
from conformance.ops.moe.signature import MoeSignature
from conformance.references.numpy import moe
from conformance.references.numpy.blocks import element_scales

Gate = Callable[[Array], Array]

# SiLU's slope is at most this, and its curvature at most a half.
_STEEPEST = 1.1


@dataclass(frozen=True)
class Fault:
    """A hypothesis that no change of the arguments can state: another activation, or zero points read too high."""

    gate: Gate | None = None
    zero_excess: int = 0

    def weights(self, layer: Operand, arguments: Arguments, expert: int) -> Weights:
        right = layer.weights(arguments, expert)
        if not self.zero_excess or right.offset is None:
            return right
        shift = self.zero_excess * element_scales(layer.block_format, layer.parts(arguments, expert))
        return Weights(right.value - shift, right.offset + shift)


def _silu(arithmetic: Arithmetic, gate: Estimate) -> Estimate:
    g = gate.value
    sigmoid = np.where(g >= LINEAR_GATE, 1.0, moe.sigmoid(g))
    spread = gate.bound + np.sqrt(gate.variance)
    slope = np.abs(sigmoid * (1 + g * (1 - sigmoid))) * np.exp(np.minimum(spread, 50))
    slope = np.minimum(slope + spread / 2 * np.exp(np.minimum(spread - np.abs(g) / 2, 0)), _STEEPEST)
    # A fast exponential errs by a few units and with its argument; a sigmoid from tanh errs absolutely.
    # In 16 bits the exponential, the sum and the sigmoid are rounded as well.
    rounding = 3 * arithmetic.intermediate.unit * sigmoid + arithmetic.intermediate.min_subnormal
    error = np.where(g >= LINEAR_GATE, 0.0, (rounding + 4 * FLOAT32.unit) * np.abs(g))
    if arithmetic.narrow:  # the exponential of a very negative gate overflows, which makes the sigmoid zero
        error = np.where(-g > np.log(arithmetic.intermediate.max), np.maximum(error, np.abs(g * sigmoid)), error)
    return arithmetic.rounded(arithmetic.perturbed(gate.through(g * sigmoid, slope), error))


def _expert(
    arithmetic: Arithmetic, x: Estimate, w13: Weights, w2: Weights, weight: Array, gate: Gate | None
) -> tuple[Estimate, Array]:
    """One expert's weighted share of its tokens' outputs, and the tokens for which a stage overflows."""
    hidden = arithmetic.rounded(dot(arithmetic, x, w13))
    n = hidden.value.shape[1] // 2
    gated = _silu(arithmetic, hidden[:, :n])
    if gate is not None:
        gated = replace(gated, value=gate(hidden.value[:, :n])).widened(2.0**-10 * np.abs(hidden.value[:, :n]))
    activation = arithmetic.rounded(gated * hidden[:, n:])
    # The routing weight may be applied before the second GEMM, with a rounding there, or after it.
    early = arithmetic.rounded(activation * Estimate(weight))
    size = np.where(weight == 0, 1.0, np.abs(weight))
    activation = Estimate(activation.value, early.bound / size, early.variance / size**2)
    y = arithmetic.rounded(dot(arithmetic, activation, w2))
    too_large = arithmetic.overflows(x.value, hidden.value, activation.value, y.value)
    return arithmetic.rounded(y * arithmetic.rounded(Estimate(weight))), too_large


def local_ids(arguments: Arguments) -> Array:
    return moe.local_ids(arguments["topk_ids"], arguments["expert_map"])


def _add_rows(total: Array, rows: Array, part: Array | float) -> None:
    if np.all(np.diff(rows)):
        total[rows] += part
    else:  # a token names one expert twice
        np.add.at(total, rows, part)


def expect(problem: Problem[MoeSignature], numerics: Numerics) -> Expected:
    arguments, arithmetic = problem.arguments, problem.arithmetic(numerics)
    p, x, fault = problem.params, Estimate(problem.values("x")), arguments.get("fault", Fault())
    x = arithmetic.rounded(x) if arithmetic.narrow else x
    value, bound, variance, size, terms = np.zeros((5, *x.value.shape))
    free = (
        np.arange(len(value))[:, None] != problem.focus
        if problem.focus is not None
        else np.zeros((len(value), 1), bool)
    )
    for expert, tokens, places in moe.routes(np.where(free, -1, local_ids(arguments))):
        weight = problem.values("topk_weights")[tokens, places, None]
        w13, w2 = (fault.weights(layer, arguments, expert) for layer in (p.w13, p.w2))
        share, too_large = _expert(arithmetic, x[tokens], w13, w2, weight, fault.gate)
        parts = (share.value, share.bound, share.variance, np.abs(share.value), share.value != 0)
        for total, part in zip((value, bound, variance, size, terms), parts, strict=True):
            _add_rows(total, tokens, part)
        free[tokens] |= too_large
    # The shares may be added one at a time in the intermediates' type, as atomics do.
    additions = np.maximum(terms - 1, 0)
    step = arithmetic.intermediate.ulp(size + bound) / 2
    estimate = arithmetic.perturbed(
        Estimate(value, bound, variance), step * (np.sqrt(additions) if problem.dense else additions)
    )
    return expected_result(arithmetic, estimate, p.dtype, bias=4 * FLOAT32.unit, free=free)
