"""What all products `x @ W.T` share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from typing_extensions import TypeVar

from conformance.formats import Array, store
from conformance.op import Op, Problem, Relation, Rng, shuffled
from conformance.op.signature import SAMPLE_ELEMENTS, Signature, Tensor, Tensors, axis
from conformance.ops import data, served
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
    long_sum = "cancelling", {"k": 2048, "m": 16, "n": 32}

    def terms_shape(self, problem: Problem[P]) -> tuple[int, int]:
        return problem.params.m, problem.params.k

    def with_terms(self, problem: Problem[P], terms: Array) -> Problem[P]:
        name = self.arguments[0]
        return problem.changed(**{name: store(terms, problem.arguments[name].dtype.name)})

    def sparse_probes(self, problem: Problem[P], rng: Rng) -> Iterator[Problem[P]]:
        """One power of two in each token; then half of it too, beside it, which no shared scale leaves exact."""
        p = problem.params
        place, power = rng.integers(0, p.k, (p.m, 1)), data.powers_of_two(rng, (p.m, 1), -2, 2)
        for beside in (0, 0.5):
            terms = power * ((np.arange(p.k) == place) + beside * (np.arange(p.k) == place ^ 1))
            yield replace(self.with_terms(problem, terms), dense=False)

    def served(self) -> Sequence[Mapping[str, int]]:
        return [{"n": n, "k": k} for n, k in served.linear_layers()]

    def relations(self, problem: Problem[P], rng: Rng) -> Iterator[Relation]:
        if problem.dense:
            yield shuffled(problem, rng, "m", "tokens")
