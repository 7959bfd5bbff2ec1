"""Gated activations inside an op: their parameters, their error model and their known faults."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from conformance.bounds import Arithmetic, Error, Estimate
from conformance.formats import FLOAT32, Array
from conformance.op.signature import Objections, Signature, choice, number
from conformance.references.numpy.gating import OAI_ALPHA, Gating, gelu_share, sigmoid

# From here up, each gate's function is the identity to within float32.
LINEAR_GATE = 32.0
# SiLU's slope is at most the first, and its curvature at most a half. GELU's are at most the others.
_SILU_SLOPE, _GELU_SLOPE, _GELU_CURVATURE = 1.1, 1.13, 0.8
_NAMES = {"silu": "SiLU", "gelu": "GELU", "gelu_tanh": "GELU's tanh form"}


class Gated(Signature):
    activation: str = choice(("silu", "gelu", "gelu_tanh", "swiglu_oai"), "silu", guessed=False)
    limit: float | None = number(claimable=True, exclusive=True, tries=(7.0,))

    @property
    def gating(self) -> Gating:
        return Gating.of(self.activation, self.limit)

    def rules(self) -> Objections:
        yield from super().rules()
        if self.limit and self.activation.startswith("gelu"):
            yield "limit", "limit goes with silu and swiglu_oai"
        if self.activation == "swiglu_oai" and not self.limit:
            yield "limit", "swiglu_oai needs a limit, which is 7 in gpt-oss"


def _rough_exp(x: Error) -> Array:
    """For a factor of an error. numpy's exponential is several times as fast in float32, which holds e^±80."""
    return np.exp(np.asarray(x, np.float32) if np.min(x, initial=0) > -80 else x)


def silu(arithmetic: Arithmetic, gate: Estimate) -> Estimate:
    g = gate.value
    share = np.where(g >= LINEAR_GATE, 1.0, sigmoid(g))
    spread = gate.bound + np.sqrt(gate.variance)
    slope = np.abs(share * (1 + g * (1 - share))) * _rough_exp(np.minimum(spread, 50))
    slope = np.minimum(slope + spread / 2 * _rough_exp(np.minimum(spread - np.abs(g) / 2, 0)), _SILU_SLOPE)
    # A fast exponential errs by a few units and with its argument; a sigmoid from tanh errs absolutely.
    # In 16 bits the exponential, the sum and the sigmoid are rounded as well.
    rounding = 3 * arithmetic.intermediate.unit * share + arithmetic.intermediate.min_subnormal
    error = np.where(g >= LINEAR_GATE, 0.0, (rounding + 4 * FLOAT32.unit) * np.abs(g))
    if arithmetic.narrow:  # the exponential of a very negative gate overflows, which makes the sigmoid zero
        error = np.where(-g > np.log(arithmetic.intermediate.max), np.maximum(error, np.abs(g * share)), error)
    return arithmetic.perturbed(gate.through(g * share, slope), error)


def _steeper_silu(arithmetic: Arithmetic, gate: Estimate, alpha: float) -> Estimate:
    """`g * sigmoid(alpha * g)`. The rounding of that product moves the sigmoid, and not the `g` before it."""
    argument = gate * Estimate(np.asarray(alpha))
    size, share = np.abs(argument.value), sigmoid(argument.value)
    moved = 2 * arithmetic.intermediate.unit * size**2 * share * (1 - share)
    return arithmetic.perturbed(silu(arithmetic, argument), moved) * Estimate(np.asarray(1 / alpha))


def _gelu(arithmetic: Arithmetic, gate: Estimate, *, tanh: bool) -> Estimate:
    """It is computed from 1 + erf or 1 + tanh, whose error is absolute."""
    g, spread = gate.value, gate.bound + np.sqrt(gate.variance)
    share = gelu_share(g, tanh=tanh)
    slope = np.abs(share + g * np.exp(-(g**2) / 2) / math.sqrt(2 * math.pi)) + 0.003 * tanh
    slope = np.minimum(slope + _GELU_CURVATURE * spread * np.exp(np.minimum(spread - np.abs(g) / 2, 0)), _GELU_SLOPE)
    error = (3 * arithmetic.intermediate.unit + 4 * FLOAT32.unit) * np.abs(g) * (np.abs(g) < LINEAR_GATE)
    return arithmetic.perturbed(gate.through(g * share, slope), error)


def _clamped(estimate: Estimate, ends: tuple[float, float]) -> Estimate:
    if ends == (-math.inf, math.inf):
        return estimate
    value = np.clip(estimate.value, *ends)
    return estimate.through(value, np.abs(value - estimate.value) <= estimate.reach)


def gated(arithmetic: Arithmetic, both: Estimate, gating: Gating) -> Estimate:
    """Of rows that hold the gate and up."""
    gate, up = (both[:, columns] for columns in gating.columns(both.value.shape[1]))
    gate, up = _clamped(gate, gating.gate_range), _clamped(up, gating.up_range)
    if gating.function != "silu":
        gate = _gelu(arithmetic, gate, tanh=gating.function != "gelu")
    else:
        gate = silu(arithmetic, gate) if gating.alpha == 1 else _steeper_silu(arithmetic, gate, gating.alpha)
    if gating.up_offset:
        up = arithmetic.rounded(up + Estimate(np.asarray(gating.up_offset)))
    return arithmetic.rounded(arithmetic.rounded(gate) * up)


def misgatings(right: Gating) -> Iterator[tuple[str, Gating]]:
    """Ways to get it wrong."""
    whole, most = (-math.inf, math.inf), right.gate_range[1]
    order = "as two halves, not interleaved" if right.interleaved else "interleaved, not as two halves"
    wrong = {
        "swaps gate and up": replace(right, swapped=True),
        f"reads gate and up {order}": replace(right, interleaved=not right.interleaved),
        "ignores the limit": replace(right, gate_range=whole, up_range=whole),
        "does not clamp the gate": replace(right, gate_range=whole),
        "does not clamp up": replace(right, up_range=whole),
        "clamps the gate from below too": replace(right, gate_range=(-most, most)),
        "clamps up from above only": replace(right, up_range=(-math.inf, most)),
        "does not add 1 to up": replace(right, up_offset=0.0),
        "adds 1 to up": replace(right, up_offset=1.0),
        f"uses sigmoid({OAI_ALPHA} g)": replace(right, function="silu", alpha=OAI_ALPHA),
        **{f"uses {name}": replace(right, function=function, alpha=1.0) for function, name in _NAMES.items()},
        **{f"clamps at {end}": replace(right, gate_range=(-math.inf, end), up_range=(-end, end)) for end in (6, 7, 10)},
    }
    distinct = {gating: cause for cause, gating in reversed(wrong.items()) if gating != right}
    return ((cause, gating) for gating, cause in reversed(distinct.items()))
