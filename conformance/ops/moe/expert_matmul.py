"""Each token against the weights of each of its experts, in any block format."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Estimate, Expected
from conformance.formats import Array, Quantized
from conformance.op import Arguments, Hypothesis, Outputs, Problem, Rng
from conformance.op.signature import Operand, Tensor, Tensors
from conformance.ops import served
from conformance.ops.matmul.model import expected_result
from conformance.ops.matmul.weight_only import WeightMatmul, WeightMatmulSignature, product
from conformance.ops.moe import routing
from conformance.ops.weights import generated
from conformance.references.numpy.moe import routes


class ExpertMatmulSignature(WeightMatmulSignature, routing.Routed):
    @property
    def weight(self) -> Operand:
        return Operand.of(self.block_format, "n", "k", "weight", stack="experts")

    def inputs(self) -> Tensors:
        return {**super().inputs(), "topk_ids": Tensor("int32", "m", "topk", indexes="experts")}

    def outputs(self) -> Tensors:
        return {"output": Tensor(self.dtype, "m", "topk", "n")}

    def flops(self) -> int:
        return super().flops() * self.topk

    def independent(self) -> dict[str, int]:
        return {**super().independent(), "experts": routing.SAMPLE_EXPERTS}

    def assemble(self, rng: Rng, x: Array, layer: Callable[[], Quantized], *, probe: bool = False) -> Arguments:
        ids = routing.route(self, rng, self.experts, self.k if probe else None)[1]
        return {**super().assemble(rng, x, lambda: generated.stacked(self.experts, lambda _: layer())), "topk_ids": ids}


_Problem = Problem[ExpertMatmulSignature]


class ExpertMatmul(WeightMatmul[ExpertMatmulSignature]):
    runs_layers = False

    def served(self) -> Sequence[Mapping[str, int]]:
        return [
            {"n": n, "k": k, "experts": model.experts, "topk": model.topk}
            for model, width in served.mixtures()
            for n, k in ((2 * width, model.hidden), (model.hidden, width))
        ]

    def elements(self, p: ExpertMatmulSignature) -> int:
        """Experts are decoded one at a time, and stay packed until then."""
        m, n, k = (size or 1 for size in (p.m, p.n, p.k))
        return max(m * k, n * k, m * n) * max(p.topk or 1, (p.experts or 1) // 8)

    def expect(self, problem: _Problem, numerics: Numerics) -> Expected:
        p, arithmetic = problem.params, problem.arithmetic(numerics)
        parts = np.zeros((3, p.m, p.topk, p.n))
        for expert, tokens, places in routes(problem.arguments["topk_ids"]):
            x = problem.values("x")[(tokens, places) if p.is_set("per_choice") else tokens]
            estimate = product(arithmetic, x, p.weight.weights(problem.arguments, expert))
            for whole, part in zip(parts, (estimate.value, *estimate.errors), strict=True):
                whole[tokens, places] = part
        return expected_result(arithmetic, Estimate(*parts), p.dtype, ("token", "choice", "column"))

    def hypotheses(self, problem: _Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield from super().hypotheses(problem, outputs)
        if ((ids := problem.arguments["topk_ids"]) < 0).any():
            wrapped = problem.changed(topk_ids=ids % problem.params.experts)
            yield Hypothesis("takes an id of -1 for the last expert", wrapped)

    def with_terms(self, problem: _Problem, terms: Array) -> _Problem:
        per_choice = problem.params.is_set("per_choice")
        return super().with_terms(problem, terms[:, None].repeat(problem.params.topk, 1) if per_choice else terms)

    def labels(self, problem: _Problem) -> Mapping[str, Array]:
        return {"expert": routing.reach(problem.arguments["topk_ids"], problem.params.experts)}
