"""The ops that decode a block format to a matrix."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from typing_extensions import TypeVar

from conformance.api import Numerics
from conformance.bounds import Expected, Weights
from conformance.files.tensors import Stored
from conformance.formats import FLOAT32, BlockFormat, Format, load
from conformance.formats.numbers import is_power_of_two
from conformance.op import Arguments, Op, Pattern, Problem, Relation, Rng, shuffled
from conformance.op.signature import OUT_DTYPE, SAMPLE_ELEMENTS, Operand, Signature, Tensor, Tensors, axis
from conformance.ops import data, served
from conformance.ops.dequantize.model import expected_weights
from conformance.references.numpy.blocks import element_scales, quantize


class DecodeSignature(Signature):
    """An `operand` into a matrix, which is stored the way round that its parts are."""

    k: int

    @property
    def operand(self) -> Operand:
        raise NotImplementedError

    def inputs(self) -> Tensors:
        return self.operand.tensors()

    def outputs(self) -> Tensors:
        operand, lengths = self.operand, (self.operand.rows, self.operand.columns)
        return {"output": Tensor(self.output_dtype, *lengths[:: -1 if _is_transposed(operand.format) else 1])}

    def independent(self) -> dict[str, int]:
        return {str(self.operand.rows): SAMPLE_ELEMENTS // self.k}


class DequantizeSignature(DecodeSignature):
    """`[m,k]` in a `block_format`, into `out_dtype`."""

    out_dtype: str = OUT_DTYPE
    m: int = axis(16, least=0)
    k: int = axis(256)

    @property
    def block_format(self) -> BlockFormat:
        raise NotImplementedError

    @property
    def operand(self) -> Operand:
        return Operand.of(self.block_format, "m", "k", "packed" if self.block_format.packing.word else "q")


D = TypeVar("D", bound=DecodeSignature, default=DecodeSignature)


def _is_transposed(fmt: Format) -> bool:
    return isinstance(fmt, BlockFormat) and fmt.transposed


def quantized(p: DecodeSignature, x: np.ndarray) -> Arguments:
    return p.operand.named(quantize(p.operand.format, x))


NORMAL = Pattern(lambda p, rng: quantized(p, data.heavy_tailed(rng, (p.m, p.k))))


class Dequantize(Op[D]):
    """The exact value, rounded to the output's type.

    Attributes:
        shuffles_rows: Each row has scales of its own, so the rows are also tried in another order.
    """

    patterns = {"normal": NORMAL}
    runs_layers = shuffles_rows = True
    relaxations = {"offsets": ("float16", "bfloat16"), **Op.relaxations}

    def served(self) -> Sequence[Mapping[str, int]]:
        rows = str(self.bind().operand.rows)
        return [{rows: n, "k": k} for n, k in served.linear_layers()]

    def from_tensor(self, p: D, rng: Rng, tensor: Stored) -> Arguments:
        return quantized(p, data.real_matrix(p, tensor, str(p.operand.rows), "k"))

    def expect(self, problem: Problem[D], numerics: Numerics) -> Expected:
        operand, dtype, arithmetic = problem.params.operand, problem.params.output_dtype, problem.arithmetic(numerics)
        fmt, weights = operand.format, problem.weights(operand)
        if not isinstance(fmt, BlockFormat):
            return expected_weights(weights, dtype, numerics, exact=not fmt.has_minimum)
        weights = Weights(fmt.oriented(weights.value), None if weights.offset is None else fmt.oriented(weights.offset))
        whole, in_powers = operand.parts(problem.arguments).global_scale, fmt.scale == "e8m0"
        is_odd = whole is not None and not is_power_of_two(load(whole)).all()
        expected = expected_weights(
            weights, dtype, numerics, exact=in_powers, scale_rounds=not in_powers, odd_factor=is_odd
        )
        if fmt.scale != "float32" or not arithmetic.narrow:
            return expected
        # A scale that is subnormal in 16 bits loses more than a unit. It may round, but not to zero.
        scales = np.abs(fmt.oriented(element_scales(fmt, operand.parts(problem.arguments))))
        rounded = arithmetic.intermediate.round(scales, saturate=True)
        slip = np.where((rounded > 0) & (scales < arithmetic.intermediate.min_normal), np.abs(rounded / scales - 1), 0)
        slip += FLOAT32.unit * (slip > 0)  # the product with that scale rounds too, and may be a tie
        return replace(expected, estimate=expected.estimate.widened(slip * np.nan_to_num(np.abs(weights.value))))

    def relations(self, problem: Problem[D], rng: Rng) -> Iterator[Relation]:
        rows = str(problem.params.operand.rows)
        if self.shuffles_rows and problem.params.unit_of(rows) == 1:
            yield shuffled(problem, rng, rows, "rows")
