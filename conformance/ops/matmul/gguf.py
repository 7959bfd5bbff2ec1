"""`gguf_matvec` and `gguf_matmul`: `x @ W.T` with W in blocks."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Expected
from conformance.files.tensors import Stored
from conformance.formats import FLOAT16, Array, store
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Relation, Rng, shuffled
from conformance.op.signature import Objections, Operand, axis
from conformance.ops import data
from conformance.ops.huge import huge
from conformance.ops.matmul import activations
from conformance.ops.matmul.model import dropped_terms, misquantized_activations
from conformance.ops.matmul.weight_only import WeightMatmul, WeightMatmulSignature
from conformance.ops.weights import gguf as blocks
from conformance.ops.weights.formats import Gguf
from conformance.references.gguf import decode


class GgufMatmulSignature(Gguf, WeightMatmulSignature):
    m: int = axis(7, least=0)

    @property
    def weight(self) -> Operand:
        return Operand(self.block_format, "n", "k", "blocks")


class GgufMatvecSignature(GgufMatmulSignature):
    m: int = axis(1, most=1)

    def rules(self) -> Objections:
        if self.m not in (1, None):
            yield "m", f"gguf_matvec has one token, not {self.m}; use gguf_matmul"


_Operands = tuple[Array, Array]
_VECTOR_CALLS = 4


def _normal(p: GgufMatmulSignature, rng: Rng) -> _Operands:
    return rng.standard_normal((p.m, p.k)), blocks.generate(p, rng)


def _uniform(p: GgufMatmulSignature, rng: Rng) -> _Operands:
    return rng.random((p.m, p.k)), blocks.generate(p, rng)


def _outliers(p: GgufMatmulSignature, rng: Rng) -> _Operands:
    return data.heavy_tailed(rng, (p.m, p.k)), blocks.generate(p, rng, size=1 / 8)


def _exact(p: GgufMatmulSignature, rng: Rng) -> _Operands:
    """Neighbouring tokens and runs of 256 differ in size, so that each needs its own activation scale."""
    sizes = np.exp2((np.arange(p.m)[:, None] + np.arange(p.k) // 256) % 3)
    return sizes * activations.integers(rng, p.m, p.k), blocks.generate(p, rng, exact=True)


def _one_hot(p: GgufMatmulSignature, rng: Rng) -> list[Arguments]:
    """Each output is one product. Half the rows of W have power-of-two scales, and half do not.

    A single token is called several times, so that it meets both kinds of activation in several columns.
    """
    rows = np.where(np.arange(p.n)[:, None] % 2, blocks.generate(p, rng), blocks.generate(p, rng, exact=True))
    x = store(activations.one_hot(rng, _VECTOR_CALLS if p.m == 1 else p.m, p.k, p.dtype), p.dtype)
    return [{"x": tokens, "blocks": rows} for tokens in np.split(x, _VECTOR_CALLS if p.m == 1 else 1)]


def _zeros(p: GgufMatmulSignature, rng: Rng) -> _Operands:
    """Blocks and whole rows of zeros on both sides, and subnormal scales that large activations bring out."""
    kind = p.block_format
    shape = blocks.scale_shape(kind, p.n, p.k)
    least = FLOAT16.min_subnormal * rng.integers(256, 1024, shape) if kind.scale_type != "ue4m3" else 3 * 2.0**-9
    ordinary = blocks.unit_scale(kind) / 8 * rng.uniform(0.5, 1, shape) * (rng.random(shape) < 0.7)
    scales = np.choose(np.arange(p.n)[:, None, None] % 4, [ordinary, least, 0.0, ordinary])
    x = 64 * activations.integers(rng, p.m, p.k)
    width = 256 if p.k >= 1024 else 32
    x *= np.arange(p.k) // width % 3 != 1
    x[1::3] = 0
    return x, blocks.with_scales(kind, blocks.random_blocks(kind, rng, p.n, p.k), scales)


def _large(p: GgufMatmulSignature, rng: Rng) -> _Operands:
    """Same-sign activations over 2048, so that a block's sum passes 65504 while the result does not."""
    return 32 * np.abs(64 * activations.integers(rng, p.m, p.k)).clip(96), blocks.generate(p, rng, size=2.0**-7)


def _faint(p: GgufMatmulSignature, rng: Rng) -> _Operands:
    """Activations so small that their int8 scale is subnormal in float16, and smaller than a careless epsilon."""
    return 2.0**-12 * activations.integers(rng, p.m, p.k), blocks.generate(p, rng, size=16, exact=True)


def _underflowing(p: GgufMatmulSignature, rng: Rng) -> _Operands:
    """Single products that are subnormal in float16."""
    return data.one_hot((p.m, p.k), 127 * 2.0**-14 * data.signs(rng, p.m)), blocks.generate(p, rng, size=2.0**-9)


def _beyond_float16(p: GgufMatmulSignature, rng: Rng) -> _Operands:
    """Activations that the other types hold and float16 does not."""
    return 2.0**16 * activations.integers(rng, p.m, p.k), blocks.generate(p, rng, size=2.0**-8, exact=True)


def _one_sided(p: GgufMatmulSignature, rng: Rng, k: int) -> tuple[Array, Array]:
    """Blocks whose rows are one row under different scales, and the signs of that row's weights."""
    kind = p.block_format
    row = blocks.random_blocks(kind, rng, 1, k)
    scales = blocks.unit_scale(kind) * data.powers_of_two(rng, (p.n, 1, 1), -1, 0)
    rows = blocks.with_scales(kind, np.repeat(row, p.n, axis=0), scales)
    return rows, np.where(decode(blocks.with_scales(kind, row, np.ones(1)), p.qtype) < 0, -1.0, 1.0)


def _positive(p: GgufMatmulSignature, rng: Rng) -> _Operands:
    """Every product is positive and every activation 127, so integer sums are as large as they can be."""
    rows, signs = _one_sided(p, rng, p.k)
    return signs * 127 * data.powers_of_two(rng, (p.m, 1), -9, -7), rows


def _overflowing(p: GgufMatmulSignature, rng: Rng) -> _Operands:
    """Sums of positive products, or of negative ones, that float16 cannot hold."""
    rows, signs = _one_sided(p, rng, p.k)
    return signs * 127 * 8 * data.signs(rng, (p.m, 1)), rows


def _cancelling(p: GgufMatmulSignature, rng: Rng) -> _Operands:
    """The sum passes 65504 in the first half of K, and comes back in the second."""
    rows, signs = _one_sided(p, rng, p.k // 2)
    x = activations.cancelling(rng, p.m, p.k, 1024.0) * np.tile(signs, 2)
    x[:, -1] = 0
    return x, np.tile(rows, 2)


def _absorbing(p: GgufMatmulSignature, rng: Rng) -> _Operands:
    """After the first block, each adds under half a unit of a 16-bit running sum."""
    rows, signs = _one_sided(p, rng, p.k)
    return activations.absorbing(p.m, p.k, 2.0**-10 if p.dtype == "bfloat16" else 2.0**-13) * signs * 16, rows


def _near_integers(p: GgufMatmulSignature, rng: Rng) -> list[Arguments]:
    """Every product is positive, so int8 activations that are not rounded to nearest all err the same way."""
    rows, signs = _one_sided(p, rng, p.k)
    tokens = (activations.near_integers(rng, p.m, p.k, offset) * signs for offset in (-1 / 16, 1 / 16))
    return [{"x": store(x, p.dtype), "blocks": rows} for x in tokens]


def _drowned(p: GgufMatmulSignature, rng: Rng) -> list[Arguments]:
    """Every product is positive, so activations that are quantized, or in longer blocks than declared, fall short."""
    rows, signs = _one_sided(p, rng, p.k)
    return [
        {"x": store(activations.drowned(p.m, p.k, period) * signs, p.dtype), "blocks": rows} for period in (32, 256)
    ]


def _far_apart(p: GgufMatmulSignature, rng: Rng) -> _Operands:
    rows, signs = _one_sided(p, rng, p.k)
    return activations.far_apart(p.m, p.k) * signs, rows


def _pattern(operands: Callable[[GgufMatmulSignature, Rng], _Operands], *, dense: bool) -> Pattern:
    def build(p: GgufMatmulSignature, rng: Rng) -> Arguments:
        x, rows = operands(p, rng)
        return {"x": store(x, p.dtype), "blocks": rows}

    return Pattern(build, dense)


class GgufMatmul(WeightMatmul[GgufMatmulSignature]):
    name = "gguf_matmul"
    signature = GgufMatmulSignature
    patterns = {
        "normal": _pattern(_normal, dense=True),
        "uniform": _pattern(_uniform, dense=True),
        "outliers": _pattern(_outliers, dense=True),
        "exact": _pattern(_exact, dense=True),
        "zeros": _pattern(_zeros, dense=True),
        "large": _pattern(_large, dense=True),
        "faint": _pattern(_faint, dense=True),
        "beyond_float16": _pattern(_beyond_float16, dense=True).needing(
            "dtype", lambda p: p.dtype != "float16", "the input beyond_float16 needs bfloat16 or float32"
        ),
        "overflowing": _pattern(_overflowing, dense=False),
        "underflowing": _pattern(_underflowing, dense=False),
        "one_hot": Pattern(_one_hot),
        "positive": _pattern(_positive, dense=False),
        "cancelling": _pattern(_cancelling, dense=False).needing(
            "k",
            lambda p: p.k % (2 * p.block_format.weights) == 0,
            "the input cancelling needs an even number of blocks",
        ),
        "absorbing": _pattern(_absorbing, dense=False),
        "near_integers": Pattern(_near_integers),
        "drowned": Pattern(_drowned),
        "far_apart": _pattern(_far_apart, dense=False),
        "huge": huge(_pattern(_normal, dense=True), "n"),
    }
    linear_in = "x"
    is_product = True
    variant = "qtype"

    def from_tensor(self, p: GgufMatmulSignature, rng: Rng, tensor: Stored) -> Arguments:
        rows = blocks.from_tensor(p, tensor)
        p.fill_in()
        return {"x": store(data.heavy_tailed(rng, (p.m, p.k)) / 8, p.dtype), "blocks": rows}

    def expect(self, problem: Problem[GgufMatmulSignature], numerics: Numerics) -> Expected:
        """`x` may be float32, and so too large for the intermediates' type."""
        return replace(
            super().expect(problem, numerics), free=problem.arithmetic(numerics).overflows(problem.values("x"))
        )

    def flushed(self, arguments: Arguments) -> Arguments:
        return {**super().flushed(arguments), "blocks": blocks.flushed(arguments)}

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        if problem.params.m > 1:
            yield shuffled(problem, rng, "m", "tokens")
        yield shuffled(problem, rng, "n", "rows of W")

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield from blocks.hypotheses(problem)
        yield from dropped_terms(problem)
        yield from misquantized_activations(problem)


class GgufMatvec(GgufMatmul):
    name = "gguf_matvec"
    signature = GgufMatvecSignature


OPS = [GgufMatvec(), GgufMatmul()]
