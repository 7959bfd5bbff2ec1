"""Products of float activations with weights in any block format."""

from collections.abc import Callable, Iterator

import numpy as np
from typing_extensions import TypeVar

from conformance.api import Numerics
from conformance.bounds import Arithmetic, Estimate, Expected, Weights, dot
from conformance.files.tensors import Stored
from conformance.formats import Array, Format, Quantized, float_format, store
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import DTYPE, Operand, Tensor, Tensors
from conformance.ops import data
from conformance.ops.matmul import activations
from conformance.ops.matmul.family import Product, ProductSignature
from conformance.ops.matmul.model import dropped_terms, expected_result
from conformance.ops.weights import generated, misread
from conformance.references.numpy.blocks import quantize


class WeightMatmulSignature(ProductSignature):
    """`x[m,k]` against a `weight` in a `block_format`, into `x`'s dtype."""

    dtype: str = DTYPE

    @property
    def block_format(self) -> Format:
        raise NotImplementedError

    @property
    def weight(self) -> Operand:
        return Operand.of(self.block_format, "n", "k", "weight")

    def inputs(self) -> Tensors:
        return {"x": Tensor(self.dtype, "m", "k"), **self.weight.tensors()}

    def assemble(self, rng: Rng, x: Array, layer: Callable[[], Quantized], *, probe: bool = False) -> Arguments:
        """A call's tensors. In a `probe`, each token shows one weight."""
        return {"x": store(x, self.dtype), **self.weight.named(layer())}


W = TypeVar("W", bound=WeightMatmulSignature, default=WeightMatmulSignature)


def _normal(p: WeightMatmulSignature, rng: Rng) -> Arguments:
    x = rng.standard_normal((p.m, p.k)) / 10
    return p.assemble(rng, x, lambda: generated.normal(p.weight.block_format, rng, (p.k, p.n), 0.1))


def _outliers(p: WeightMatmulSignature, rng: Rng) -> Arguments:
    x = data.heavy_tailed(rng, (p.m, p.k))
    x[3::7] = 0
    return p.assemble(rng, x, lambda: generated.random(p.weight.block_format, rng, (p.k, p.n), 1 / 8))


def _exact(p: WeightMatmulSignature, rng: Rng) -> Arguments:
    x = activations.integers(rng, p.m, p.k)
    return p.assemble(rng, x, lambda: generated.random(p.weight.block_format, rng, (p.k, p.n), 1, exact=True))


def _one_hot(p: WeightMatmulSignature, rng: Rng) -> Arguments:
    x = activations.one_hot(rng, p.m, p.k, p.dtype)
    return p.assemble(rng, x, lambda: generated.random(p.weight.block_format, rng, (p.k, p.n), 1), probe=True)


def _cancelling(p: WeightMatmulSignature, rng: Rng) -> Arguments:
    x, fmt = activations.cancelling(rng, p.m, p.k, 1024.0), p.weight.block_format
    x[:, -1] = 0
    return p.assemble(
        rng, x, lambda: generated.plain(fmt, np.tile(rng.integers(8, 16, (p.k // 2, p.n)), (2, 1)), 1 / 8)
    )


def _absorbing(p: WeightMatmulSignature, rng: Rng) -> Arguments:
    x = 16 * activations.absorbing(p.m, p.k, float_format(p.dtype).unit / 4)
    return p.assemble(rng, x, lambda: generated.plain(p.weight.block_format, rng.integers(8, 16, (p.k, p.n)), 1 / 8))


def product(arithmetic: Arithmetic, x: Array, weights: Weights) -> Estimate:
    return dot(arithmetic, arithmetic.rounded(Estimate(x)) if arithmetic.narrow else Estimate(x), weights)


class WeightMatmul(Product[W]):
    patterns = {
        "normal": Pattern(_normal, dense=True),
        "outliers": Pattern(_outliers, dense=True),
        "exact": Pattern(_exact, dense=True),
        "one_hot": Pattern(_one_hot),
        "cancelling": Pattern(_cancelling).needing("k", lambda p: p.k % 2 == 0, "the input cancelling needs an even k"),
        "absorbing": Pattern(_absorbing),
    }

    def from_tensor(self, p: W, rng: Rng, tensor: Stored) -> Arguments:
        w = data.real_matrix(p, tensor, "n", "k")
        p.fill_in()
        layer, unit = quantize(p.block_format, w), p.unit_of("n")

        def rotated() -> Quantized:  # so that experts differ
            shift, axis = int(rng.integers(-(-p.n // unit))) * unit, int(p.weight.block_format.transposed)
            parts = (part if part is None else np.roll(part, shift * part.shape[axis] // p.n, axis) for part in layer)
            return Quantized._make(parts)

        return p.assemble(rng, data.heavy_tailed(rng, (p.m, p.k)) / 8, rotated)

    def expect(self, problem: Problem[W], numerics: Numerics) -> Expected:
        arithmetic = problem.arithmetic(numerics)
        estimate = product(arithmetic, problem.values("x"), problem.weights(problem.params.weight))
        return expected_result(arithmetic, estimate, problem.params.dtype)

    def hypotheses(self, problem: Problem[W], outputs: Outputs) -> Iterator[Hypothesis]:
        yield from misread.layers(problem, [problem.params.weight])
        yield from dropped_terms(problem)
