"""What all products `x @ W.T` share."""

from collections.abc import Iterator, Mapping, Sequence

from typing_extensions import TypeVar

from conformance.op import Op, Problem, Relation, Rng, shuffled
from conformance.op.signature import SAMPLE_ELEMENTS, Signature, Tensor, Tensors, axis
from conformance.ops import served
from conformance.ops.matmul.model import RELAXATIONS

SAMPLE_TOKENS = 64


class ProductSignature(Signature):
    """`m` tokens of `k` against `n` rows of weights."""

    m: int = axis(16, least=0)
    n: int = axis(64)
    k: int = axis(256)

    def outputs(self) -> Tensors:
        return {"output": Tensor(self.output_dtype, "m", "n")}

    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def independent(self) -> dict[str, int]:
        return {"n": SAMPLE_ELEMENTS // self.k, "m": min(SAMPLE_TOKENS, max(SAMPLE_ELEMENTS // self.k, 8))}


P = TypeVar("P", bound=ProductSignature, default=ProductSignature)


class Product(Op[P]):
    relaxations = RELAXATIONS
    exact_patterns: tuple[str, ...] = ("exact", "one_hot")
    shape_patterns = ("exact",)
    runs_layers = True

    def served(self) -> Sequence[Mapping[str, int]]:
        return [{"n": n, "k": k} for n, k in served.linear_layers()]

    def relations(self, problem: Problem[P], rng: Rng) -> Iterator[Relation]:
        if problem.dense:
            yield shuffled(problem, rng, "m", "tokens")
