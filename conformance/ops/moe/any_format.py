"""`moe`: a mixture of experts in any of the formats that are served, with or without quantized activations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from conformance.api import Numerics
from conformance.formats import Array
from conformance.op import Arguments, Hypothesis, Problem, Rng
from conformance.ops.gating import misgatings
from conformance.ops.matmul.model import RELAXATIONS
from conformance.ops.moe import any_inputs
from conformance.ops.moe.any_signature import AnyMoeSignature
from conformance.ops.moe.family import Moe
from conformance.ops.moe.inputs import Layers
from conformance.ops.moe.model import Fault
from conformance.ops.quantize.fused import FusedQuant


class AnyMoe(Moe):
    name = "moe"
    since = 2
    signature = AnyMoeSignature
    patterns = any_inputs.PATTERNS
    relaxations = {
        **FusedQuant.relaxations,
        **{k: v for k, v in RELAXATIONS.items() if k not in ("offsets", "split_k")},
    }
    exact_patterns = ("second_gemm", "quantizers")
    runs_layers = False
    effort = 2

    def assemble(self, p: AnyMoeSignature, rng: Rng, x: Array, w13: Layers, w2: Layers) -> Arguments:
        return any_inputs.assemble(p, rng, x, w13, w2, hidden=8.0)

    def readings(self, problem: Problem, numerics: Numerics) -> Sequence[Problem]:
        """A weight on the input may also meet the first product, after a quantizer has seen the plain input."""
        readings = super().readings(problem, numerics)
        if not problem.params.weight_on_input:
            return readings
        return [*readings, *(each.once("late", partial(each.changed, weighs_late=True)) for each in readings)]

    def own_hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        p, arguments = problem.params, problem.arguments
        for cause, gating in misgatings(p.gating):
            yield Hypothesis(cause, problem.changed(fault=Fault(gating=gating)), inexcusable=True)
        for name in (name for name in ("routed_scale", "w13_bias", "w2_bias") if arguments[name] is not None):
            yield Hypothesis(f"ignores {name}", problem.changed(**{name: None}))
        if p.bias:
            yield Hypothesis(
                "adds w2_bias after the router's weight", problem.changed(fault=Fault(bias_unweighted=True))
            )
        if p.routed_scale:
            yield Hypothesis("applies routed_scale twice", problem.changed(routed_scale=p.routed_scale**2))
        if p.weight_on_input:
            yield Hypothesis("applies the top-k weight to the output", problem.changed(weight_on_input=None))
        for name in (name for layer in (p.w13, p.w2) for name in (layer.scale, layer.global_scale)):
            if (scale := arguments[name]) is not None and scale.dtype == np.float32:
                yield Hypothesis(f"ignores {name}", problem.changed(**{name: np.ones_like(scale)}))
            if scale is not None and len(scale) > 1:
                first = np.broadcast_to(scale[:1], scale.shape)
                yield Hypothesis(f"uses the first expert's {name} for all", problem.changed(**{name: first}))
        yield from _misquantized(problem)


def _misquantized(problem: Problem[AnyMoeSignature]) -> Iterator[Hypothesis]:
    first, second = problem.params.scalings(problem.arguments)
    if first is None or second is None:
        return
    wrong = {"does not quantize x": (None, second), "does not quantize the hidden activations": (first, None)}
    wrong["does not quantize the activations"] = (None, None)
    if first.given is not None:
        wrong["quantizes the hidden activations under x_scale"] = (first, first)
    for rule in ("floor", "even", "ceil", "rceil") if first.rule else ():
        wrong[f"matches scale rule {rule}"] = (replace(first, rule=rule), replace(second, rule=rule))
    wrong.pop(f"matches scale rule {first.rule}", None)
    # Noise of that size is legal on dense data, so only a probe tells these apart.
    for cause, scalings in () if problem.dense else wrong.items():
        yield Hypothesis(cause, problem.changed(fault=Fault(scalings=scalings)))


OPS = [AnyMoe()]
