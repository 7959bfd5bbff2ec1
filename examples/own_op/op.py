"""`embedding_bag`: each token's bag of ids picks rows of a table, which are summed. The table has 3-bit codes."""

from collections.abc import Iterator

import numpy as np

from conformance import extend as ext

# Eight levels that lie closer together near zero. Eight codes fill three bytes, and 32 share a float16 scale.
LEVELS = ext.Codebook("levels3", (-1.0, -0.5, -0.25, -0.0625, 0.0625, 0.25, 0.5, 1.0))
LUT3 = ext.BlockFormat("lut3", LEVELS, block=(1, 32), scale="float16", packing=ext.BYTES)
TABLE = ext.Operand(LUT3, "rows", "k", codes="table", scale="scales")


class BagSignature(ext.Signature):
    """The fields are the keys of a suite's grid, and the words of a case's id."""

    mean: bool | None = ext.flag(claimable=True)
    out_dtype: str = ext.OUT_DTYPE
    m: int = ext.axis(8, least=0)
    bag: int = ext.axis(4)
    rows: int = ext.axis(50)
    k: int = ext.axis(64)

    def inputs(self) -> ext.Tensors:
        return {"ids": ext.Tensor("int32", "m", "bag", indexes="rows"), **TABLE.tensors()}

    def outputs(self) -> ext.Tensors:
        return {"output": ext.Tensor(self.out_dtype, "m", "k")}

    def flops(self) -> int:
        return 2 * self.m * self.bag * self.k


def normal(p: BagSignature, rng: ext.Rng) -> ext.Arguments:
    table = ext.quantize(LUT3, ext.data.heavy_tailed(rng, (p.rows, p.k)))
    return {"ids": rng.integers(0, p.rows, (p.m, p.bag), np.int32), **TABLE.named(table)}


def padded(p: BagSignature, rng: ext.Rng) -> ext.Arguments:
    """Ids of -1, which pick nothing. The first token has no others."""
    arguments = normal(p, rng)
    arguments["ids"][rng.random((p.m, p.bag)) < 0.4] = -1
    arguments["ids"][:1] = -1
    return arguments


def one_row(p: BagSignature, rng: ext.Rng) -> ext.Arguments:
    """A probe: any codes, and one id in each bag, from the last row down. Each output shows one entry."""
    ids = np.full((p.m, p.bag), -1, np.int32)
    ids[:, -1] = (-1 - np.arange(p.m)) % p.rows
    return {"ids": ids, **TABLE.named(ext.generated.random(LUT3, rng, (p.k, p.rows), 1))}


class EmbeddingBag(ext.Op[BagSignature]):
    name = "embedding_bag"
    signature = BagSignature
    patterns = {"normal": ext.Pattern(normal), "padded": ext.Pattern(padded), "one_row": ext.Pattern(one_row)}
    variant = "out_dtype"

    def expect(self, problem: ext.Problem[BagSignature], numerics: ext.Numerics) -> ext.Expected:
        """The computation once more, in steps that carry their rounding errors along."""
        p, arithmetic = problem.params, problem.arithmetic(numerics)
        picks = (problem.arguments["ids"][:, :, None] == np.arange(p.rows)).sum(axis=1).astype(np.float64)
        total = ext.dot(arithmetic, ext.Estimate(picks), ext.Weights(problem.weights(TABLE).value.T))
        if p.mean:
            share = ext.Estimate(1 / np.maximum(picks.sum(axis=1, keepdims=True), 1))
            total = arithmetic.rounded(total * arithmetic.rounded(share))
        return ext.expected_result(arithmetic, total, p.out_dtype)

    def relations(self, problem: ext.Problem[BagSignature], rng: ext.Rng) -> Iterator[ext.Relation]:
        yield ext.shuffled(problem, rng, "m", "tokens")
        yield ext.shuffled(problem, rng, "bag", "ids of each bag")

    def hypotheses(self, problem: ext.Problem[BagSignature], outputs: ext.Outputs) -> Iterator[ext.Hypothesis]:
        """Each is the problem that a kernel with that fault solves correctly."""
        wrapped = problem.arguments["ids"] % problem.params.rows
        yield ext.Hypothesis("takes an id of -1 for the last row", problem.changed(ids=wrapped))
        yield ext.Hypothesis("ignores mean", problem.changed(mean=None))
        yield from ext.misread.layers(problem, [TABLE])


OPS = [EmbeddingBag()]
FORMATS = [LUT3]
