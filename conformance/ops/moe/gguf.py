"""`gguf_expert_matmul`: ggml's `mul_mat_id`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Expected
from conformance.files.tensors import Stored
from conformance.formats import store
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import Operand, Tensor, Tensors, axis, choice, flag
from conformance.ops import data
from conformance.ops.matmul.gguf import GgufMatmul
from conformance.ops.matmul.model import dropped_terms, misquantized_activations
from conformance.ops.moe import routing
from conformance.ops.moe.expert_matmul import ExpertMatmul, ExpertMatmulSignature
from conformance.ops.weights import gguf as blocks
from conformance.ops.weights.formats import Gguf


class GgufExpertMatmulSignature(Gguf, ExpertMatmulSignature):
    """With `per_choice`, a token has another row of `x` for each of its experts, as in the down projection."""

    per_choice: bool | None = flag(claimable=True)
    m: int = axis(7, least=0)
    experts: int = axis(4, label="e", most=515)
    routing: str | None = choice(("skewed",), None, claimable=False)

    @property
    def weight(self) -> Operand:
        return Operand(self.block_format, "n", "k", "blocks", stack="experts")

    def inputs(self) -> Tensors:
        return {**super().inputs(), "x": Tensor(self.dtype, "m", *["topk"] * bool(self.per_choice), "k")}


def _routed(p: GgufExpertMatmulSignature, rng: Rng, flat: Arguments) -> Arguments:
    """From one product with the rows of all experts."""
    shaped = {name: flat[name].reshape(p.input_tensors[name].shape(p.size_of)) for name in ("x", "blocks")}
    return {**shaped, "topk_ids": routing.route(p, rng, p.experts)[1]}


def _pattern(plain: Pattern) -> Pattern:
    def build(p: GgufExpertMatmulSignature, rng: Rng) -> list[Arguments]:
        built = plain.build(p.changed(m=p.m * (p.topk if p.per_choice else 1), n=p.experts * p.n), rng)
        return [_routed(p, rng, call) for call in ([built] if isinstance(built, Mapping) else built)]

    return replace(plain, build=build)


_PATTERNS = (
    "normal",
    "outliers",
    "exact",
    "zeros",
    "large",
    "one_hot",
    "cancelling",
    "absorbing",
    "near_integers",
)


class GgufExpertMatmul(ExpertMatmul):
    name = "gguf_expert_matmul"
    since = 2
    signature = GgufExpertMatmulSignature
    patterns = {name: _pattern(GgufMatmul.patterns[name]) for name in _PATTERNS}
    linear_in = "x"
    variant = "qtype"
    effort = 2

    def from_tensor(self, p: GgufExpertMatmulSignature, rng: Rng, tensor: Stored) -> Arguments:  # type: ignore[override]
        rows = blocks.from_tensor(p, tensor)
        p.fill_in()
        x = store(data.heavy_tailed(rng, p.input_tensors["x"].shape(p.size_of)) / 8, p.dtype)
        return _routed(p, rng, {"x": x, "blocks": np.stack([np.roll(rows, e, 0) for e in range(p.experts)])})

    def expect(self, problem: Problem, numerics: Numerics) -> Expected:
        """`x` may be float32, and so too large for the intermediates' type."""
        too_large = np.abs(problem.values("x")).max(axis=-1, initial=0) > problem.arithmetic(numerics).intermediate.max
        return replace(
            super().expect(problem, numerics),
            free=too_large[..., None] if problem.params.per_choice else too_large[:, None, None],
        )

    def flushed(self, arguments: Arguments) -> Arguments:
        return {**super().flushed(arguments), "blocks": blocks.flushed(arguments)}

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        x, ids = problem.arguments["x"], problem.arguments["topk_ids"]
        if problem.params.per_choice:
            first = np.broadcast_to(x[:, :1], x.shape)
            yield Hypothesis("uses a token's first row of x for all its experts", problem.changed(x=first))
        yield Hypothesis("sorts a token's experts", problem.changed(topk_ids=np.sort(ids, axis=1)))
        yield Hypothesis(
            "uses the first token's experts for all", problem.changed(topk_ids=ids[:1].repeat(len(ids), 0))
        )
        yield from blocks.hypotheses(problem)
        yield from dropped_terms(problem)
        yield from misquantized_activations(problem)


OPS = [GgufExpertMatmul()]
