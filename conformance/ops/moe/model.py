"""The error model of a mixture of experts, whose activations may be quantized before each product."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Arithmetic, Estimate, Expected, Weights, dot
from conformance.formats import FLOAT32, Array, load
from conformance.op import Arguments, Problem
from conformance.op.signature import Operand
from conformance.ops.gating import gated, silu
from conformance.ops.matmul.model import expected_result
from conformance.ops.moe.signature import MoeSignature
from conformance.ops.quantize.scaling import Scaling, requantized
from conformance.references.numpy import moe
from conformance.references.numpy.blocks import element_scales
from conformance.references.numpy.gating import Gating

Gate = Callable[[Array], Array]


@dataclass(frozen=True)
class Fault:
    """A hypothesis that no change of the arguments can state.

    Attributes:
        gate: In place of SiLU.
        zero_excess: Zero points are read as this much more.
        scalings: In place of the quantizers before the two products.
        bias_unweighted: The second bias is added after the router's weight.
    """

    gate: Gate | None = None
    zero_excess: int = 0
    gating: Gating | None = None
    scalings: tuple[Scaling | None, Scaling | None] | None = None
    bias_unweighted: bool = False

    def weights(self, layer: Operand, arguments: Arguments, expert: int) -> Weights:
        right = layer.weights(arguments, expert)
        if not self.zero_excess or right.offset is None:
            return right
        shift = self.zero_excess * element_scales(layer.block_format, layer.parts(arguments, expert))
        return Weights(right.value - shift, right.offset + shift)


@dataclass
class _Experts:
    """The steps of one call.

    Attributes:
        gain: The greatest error of gain that they have handed on as noise.
        leanings: For each quantizer and each row that it has met, the gain of the exact codes over the estimate.
    """

    problem: Problem[MoeSignature]
    arithmetic: Arithmetic
    gain: float = 0.0
    leanings: tuple[list[float], list[float]] = field(default_factory=lambda: ([], []))

    @property
    def bias(self) -> float:
        """A gain before the first product reaches both the gate and the up."""
        first, second = (abs(sum(gains)) / (len(gains) or 1) for gains in self.leanings)
        return self.gain + 2 * first + second

    @cached_property
    def fault(self) -> Fault:
        return self.problem.arguments.get("fault", Fault())

    @cached_property
    def scalings(self) -> tuple[Scaling | None, Scaling | None]:
        return self.fault.scalings or self.problem.params.scalings(self.problem.arguments)

    def quantized(self, x: Estimate, place: int) -> Estimate:
        """On dense data an activation's error meets weights of random signs, so even its bound adds as a variance."""
        if (scaling := self.scalings[place]) is None:
            return x
        if self.arithmetic.dense and np.any(x.bound):
            bound = np.broadcast_to(x.bound, x.value.shape)
            self.gain = max(self.gain, float(np.vdot(bound, np.abs(x.value)) / (np.vdot(x.value, x.value) or np.inf)))
            x = Estimate(x.value, 0.0, x.variance + bound**2)
        result = requantized(self.arithmetic, x, scaling)
        if self.arithmetic.dense:
            # A block's maximum can flip only downward, so where outliers carry the rows their errors share a sign.
            error = scaling.quantized(x.value, self.arithmetic.numerics) - result.value
            along, power = np.vecdot(error, result.value), np.vecdot(result.value, result.value)
            is_usable = (power > 0) & np.isfinite(along)
            self.leanings[place].extend(along[is_usable] / power[is_usable])
        return result

    def product(self, x: Estimate, layer: Operand, expert: int) -> Estimate:
        arithmetic, arguments = self.arithmetic, self.problem.arguments
        result = arithmetic.rounded(dot(arithmetic, x, self.fault.weights(layer, arguments, expert)))
        if (bias := arguments.get(f"{layer.codes}_bias")) is None:
            return result
        return arithmetic.rounded(result + Estimate(load(bias[expert])))

    def activation(self, hidden: Estimate) -> Estimate:
        if self.fault.gate is None:
            return gated(self.arithmetic, hidden, self.fault.gating or self.problem.params.gating)
        gate, up = (hidden[:, columns] for columns in Gating().columns(hidden.value.shape[1]))
        other = replace(self.arithmetic.rounded(silu(self.arithmetic, gate)), value=self.fault.gate(gate.value))
        return self.arithmetic.rounded(other.widened(2.0**-10 * np.abs(gate.value)) * up)

    def share(self, x: Estimate, expert: int, weight: Array) -> tuple[Estimate, Array]:
        """One expert's weighted share of its tokens' outputs, and the tokens for which a stage overflows."""
        arithmetic, p, arguments = self.arithmetic, self.problem.params, self.problem.arguments
        factor, on_input = arithmetic.rounded(Estimate(weight)), p.is_set("weight_on_input")
        if on_input and not arguments.get("weighs_late"):
            hidden = self.product(self.quantized(arithmetic.rounded(x * factor), 0), p.w13, expert)
        else:
            hidden = self.product(self.quantized(x, 0), p.w13, expert)
            hidden = arithmetic.rounded(hidden * factor) if on_input else hidden
        activation = self.activation(hidden)
        if not on_input:  # the weight may be applied before the second product, with a rounding there, or after it
            early, size = arithmetic.rounded(activation * Estimate(weight)), np.where(weight == 0, 1.0, np.abs(weight))
            activation = Estimate(activation.value, early.bound / size, early.variance / size**2)
        y = self.product(self.quantized(activation, 1), p.w2, expert)
        too_large = arithmetic.overflows(x.value, hidden.value, activation.value, y.value)
        if self.fault.bias_unweighted:
            return arithmetic.rounded(
                y * factor + Estimate(load(arguments["w2_bias"][expert]) * (1 - weight))
            ), too_large
        return y if on_input else arithmetic.rounded(y * factor), too_large


def local_ids(arguments: Arguments) -> Array:
    return moe.local_ids(arguments["topk_ids"], arguments["expert_map"])


def _add_rows(total: Array, rows: Array, part: Array | float) -> None:
    if np.all(np.diff(rows)):
        total[rows] += part
    else:  # a token names one expert twice
        np.add.at(total, rows, part)


def expect(problem: Problem[MoeSignature], numerics: Numerics) -> Expected:
    arguments, arithmetic = problem.arguments, problem.arithmetic(numerics)
    experts, x = _Experts(problem, arithmetic), Estimate(problem.values("x"))
    x = arithmetic.rounded(x) if arithmetic.narrow else x
    value, bound, variance, size, terms = np.zeros((5, *x.value.shape))
    free = (
        np.arange(len(value))[:, None] != problem.focus
        if problem.focus is not None
        else np.zeros((len(value), 1), bool)
    )
    for expert, tokens, places in moe.routes(np.where(free, -1, local_ids(arguments))):
        share, too_large = experts.share(x[tokens], expert, problem.values("topk_weights")[tokens, places, None])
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
    if factor := arguments.get("routed_scale"):  # it may meet the weights, each share or the sum
        early = arithmetic.perturbed(arithmetic.rounded(estimate), 2 * arithmetic.intermediate.unit * size)
        estimate = early * Estimate(np.asarray(factor))
    return expected_result(arithmetic, estimate, problem.params.dtype, bias=4 * FLOAT32.unit + experts.bias, free=free)
