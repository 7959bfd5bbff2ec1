"""What the ops that decode to a matrix have in common."""

from collections.abc import Iterator, Sequence

from conformance.api import Numerics
from conformance.checks.calls import Outputs
from conformance.checks.relations import Relation, permuted
from conformance.checks.sums import Weights
from conformance.formats.dtypes import load
from conformance.ops.base import Comparison, Op, Output, Problem, Rng
from conformance.ops.common.decoder_model import expected_weights


class Decoder(Op):
    """An op that gives `weights`, of `[m, k]`, in `out_dtype`.

    Attributes:
        by_row: The arguments that have one row for each row of the result.
    """

    by_row: tuple[str, ...] = ()

    def weights(self, problem: Problem) -> Weights:
        raise NotImplementedError

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p = problem.params
        return (Output("output", (p.m, p.k), p.out_dtype),)

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        dtype = self.outputs(problem)[0].dtype
        expected = problem.once(numerics, lambda: expected_weights(self.weights(problem), dtype, numerics, exact=False))
        return [(expected, load(outputs[0]))]

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        if self.by_row:
            yield permuted("rows", problem.arguments, rng, self.by_row, [0])
