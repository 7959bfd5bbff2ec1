"""`weight_matmul`: float activations against weights in any block format, with a bias."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Expected
from conformance.formats import FLOAT32, Array, Quantized, store
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import Operand, Tensor, Tensors, flag
from conformance.ops import data
from conformance.ops.matmul import activations
from conformance.ops.matmul.model import RELAXATIONS, biased_result, misquantized_activations
from conformance.ops.matmul.weight_only import WeightMatmul, WeightMatmulSignature, product
from conformance.ops.weights import generated
from conformance.ops.weights.formats import AnyWeights


class AnyWeightMatmulSignature(AnyWeights, WeightMatmulSignature):
    bias: bool | None = flag()

    @property
    def weight(self) -> Operand:
        return self.operand

    def inputs(self) -> Tensors:
        return {**super().inputs(), "bias": Tensor(self.dtype, "n", is_added=True) if self.bias else None}

    def assemble(self, rng: Rng, x: Array, layer: Callable[[], Quantized], *, probe: bool = False) -> Arguments:
        bias = store(data.small_integers(rng, (self.n,), 31) / 8, self.dtype) if self.bias else None
        return {**super().assemble(rng, x, layer), "bias": bias}


def _sized(activation: float, weight: float) -> Pattern:
    """Integers that int8 holds, and any weights, both of these sizes."""

    def build(p: AnyWeightMatmulSignature, rng: Rng) -> Arguments:
        x = activation * activations.integers(rng, p.m, p.k)
        return p.assemble(rng, x, lambda: generated.random(p.block_format, rng, (p.k, p.n), weight))

    return Pattern(build, dense=True)


def _every_scale(p: AnyWeightMatmulSignature, rng: Rng) -> Arguments:
    x = data.one_hot((p.m, p.k), data.signs(rng, p.m))
    return p.assemble(rng, x, lambda: generated.under_any_scales(p.block_format, rng, (p.k, p.n), 4), probe=True)


class AnyWeightMatmul(WeightMatmul[AnyWeightMatmulSignature]):
    name = "weight_matmul"
    since = 2
    signature = AnyWeightMatmulSignature
    patterns = {
        **WeightMatmul.patterns,
        "every_scale": Pattern(_every_scale),
        # Scales that are subnormal in float16, under activations whose sums with the codes overflow it.
        "faint": _sized(2.0**10, 2.0**-13),
        "loud": _sized(2.0**-10, 2.0**9),
        "beyond_float16": _sized(2.0**16, 2.0**-4).needing(
            "dtype", lambda p: p.dtype != "float16", "the input beyond_float16 needs bfloat16 or float32"
        ),
    }
    relaxations = {**RELAXATIONS, "bias_after_rounding": (True,)}
    linear_in = "x"
    runs_layers = False

    def expect(self, problem: Problem[AnyWeightMatmulSignature], numerics: Numerics) -> Expected:
        arithmetic, x = problem.arithmetic(numerics), problem.values("x")
        weights = problem.weights(problem.params.weight)
        estimate = product(arithmetic, x, weights)
        if problem.params.bias:  # a sum may start from it, so that each term and each offset is rounded at its size
            additions = 2.0 * np.count_nonzero(x, axis=1)[:, None]
            roundings = np.minimum(additions, 6 * np.sqrt(additions / 3))
            estimate = estimate.widened(roundings * FLOAT32.unit * np.abs(problem.values("bias")))
        shared = arithmetic.intermediate.unit * problem.params.block_format.global_scale
        free = arithmetic.overflows(x) | np.transpose(arithmetic.overflows(weights.value))
        return replace(biased_result(problem, arithmetic, estimate, shared), free=free)

    def hypotheses(self, problem: Problem[AnyWeightMatmulSignature], outputs: Outputs) -> Iterator[Hypothesis]:
        if problem.params.bias:
            yield Hypothesis("ignores the bias", problem.changed(bias=np.zeros_like(problem.arguments["bias"])))
        yield from super().hypotheses(problem, outputs)
        yield from misquantized_activations(problem)


OPS = [AnyWeightMatmul()]
