"""What the ops that decode to a matrix have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from conformance.api import Numerics
from conformance.bounds.limits import Expected
from conformance.bounds.sums import Weights
from conformance.formats import Array
from conformance.formats.dtypes import load
from conformance.formats.numbers import FLOAT32
from conformance.op.base import Comparison, Op, Output, Problem, Rng
from conformance.op.calls import Outputs
from conformance.op.relations import Relation, permuted
from conformance.ops.common.decoder_model import expected_weights


class Decoder(Op):
    """An op that gives `weights`, of `[m, k]`, in `out_dtype`.

    Attributes:
        by_row: The arguments that have one row for each row of the result.
    """

    by_row: tuple[str, ...] = ()

    def weights(self, problem: Problem) -> Weights:
        raise NotImplementedError

    def float32_scales(self, problem: Problem) -> Array | None:
        """Each element's scale, where scales are stored in float32."""
        return None

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p = problem.params
        return (Output("output", (p.m, p.k), p.out_dtype),)

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        return [(problem.once(numerics, lambda: self._expect(problem, numerics)), load(outputs[0]))]

    def _expect(self, problem: Problem, numerics: Numerics) -> Expected:
        weights, arithmetic = self.weights(problem), problem.arithmetic(numerics)
        expected = expected_weights(weights, self.outputs(problem)[0].dtype, numerics, exact=False)
        scales = self.float32_scales(problem) if arithmetic.narrow else None
        if scales is None:
            return expected
        # A scale that is subnormal in 16 bits loses more than a unit. It may round, but not to zero.
        rounded = arithmetic.intermediate.round(scales, saturate=True)
        slip = np.where((rounded > 0) & (rounded < arithmetic.intermediate.min_normal), np.abs(rounded / scales - 1), 0)
        slip += FLOAT32.unit * (slip > 0)  # the product with that scale rounds too, and may be a tie
        return replace(expected, estimate=expected.estimate.widened(slip * np.nan_to_num(np.abs(weights.value))))

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        if self.by_row:
            yield permuted("rows", problem.arguments, rng, self.by_row, [0])
