"""A fused mixture of experts on weights in any block format. Its patterns need scales for each output column."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Expected
from conformance.files.tensors import Stored
from conformance.formats import Array, store
from conformance.op import Arguments, Hypothesis, Op, Outputs, Problem, Relation, Rng, shuffled
from conformance.ops import data, served
from conformance.ops.matmul.model import RELAXATIONS, dropped_terms
from conformance.ops.moe import model, routing
from conformance.ops.moe.inputs import PATTERNS, Layers, assemble
from conformance.ops.moe.model import Fault, Gate, local_ids
from conformance.ops.moe.signature import MoeSignature
from conformance.ops.weights import misread
from conformance.references.numpy import moe
from conformance.references.numpy.blocks import quantize

_Problem = Problem[MoeSignature]


def _other_gates(n: int) -> dict[str, Gate]:
    def without_tail(tail: int) -> Gate:
        return lambda g: g * moe.sigmoid(g) * (np.arange(n) < n - tail)

    def clamped(limit: int) -> Gate:
        return lambda g: g.clip(-limit, limit) * moe.sigmoid(g.clip(-limit, limit))

    return {
        "uses ReLU in place of SiLU": lambda g: np.maximum(g, 0),
        "uses sigmoid(1.702 g), as quick GELU does, in place of SiLU's": lambda g: g * moe.sigmoid(1.702 * g),
        **{f"clamps the gate at ±{limit}": clamped(limit) for limit in (7, 10)},
        "uses GELU in place of SiLU": lambda g: g * moe.sigmoid(1.59577 * (g + 0.044715 * g**3)),
        "uses a sigmoid in place of SiLU": moe.sigmoid,
        **{
            f"leaves the last {tail} of N out of the second sum": without_tail(tail)
            for tail in {n % 64, n % 128} - {0, n}
        },
    }


class Moe(Op[MoeSignature]):
    patterns = PATTERNS
    relaxations = RELAXATIONS
    exact_patterns = ("first_gemm", "second_gemm")
    shape_patterns = ("wide",)
    linear_in = "x"
    can_focus = runs_layers = True

    def served(self) -> Sequence[Mapping[str, int]]:
        return [{"n": n, "k": m.hidden, "experts": m.experts, "topk": m.topk} for m, n in served.mixtures()]

    def elements(self, p: MoeSignature) -> int:
        """Experts are decoded one at a time, and stay packed until then."""
        m, n, k, experts = (size or 1 for size in (p.m, p.n, p.k, p.experts))
        return max(m * k, 2 * n * k, 3 * experts * n * k // 8)

    def from_tensor(self, p: MoeSignature, rng: Rng, tensor: Stored) -> Arguments:
        """Each expert's matrices are runs of the tensor's rows."""
        w = data.as_matrix(tensor, (None, p.k), (1, p.multiple_of("k")))
        p.k = w.shape[1]
        p.fill_in()

        def rows(start: int, count: int) -> Array:
            return w.take(np.arange(start, start + count), axis=0, mode="wrap")

        x = data.heavy_tailed(rng, (p.m, p.k))
        x /= np.sqrt(np.square(x).mean(axis=1, keepdims=True) * np.square(w).mean() * p.k)
        return self.assemble(
            p,
            rng,
            x,
            lambda expert: quantize(p.block_format, rows(3 * expert * p.n, 2 * p.n)),
            lambda expert: quantize(p.block_format, rows((3 * expert + 2) * p.n, p.n).T),
        )

    def assemble(self, p: Any, rng: Rng, x: Array, w13: Layers, w2: Layers) -> Arguments:
        """All tensor arguments, around activations and weights that give gates of about 1."""
        return assemble(p, rng, x, w13, w2)

    def expect(self, problem: _Problem, numerics: Numerics) -> Expected:
        return model.expect(problem, numerics)

    def relations(self, problem: _Problem, rng: Rng) -> Iterator[Relation]:
        arguments, p = problem.arguments, problem.params
        if not problem.dense:
            return
        yield shuffled(problem, rng, "m", "tokens")
        order = rng.permutation(p.experts)
        naming = "topk_ids" if arguments["expert_map"] is None else "expert_map"
        renamed = moe.local_ids(arguments[naming], np.argsort(order)).astype(np.int32)
        moved = {
            name: arguments[name][order] for name, each in p.input_tensors.items() if each.place_of("experts") == 0
        }
        yield Relation("with the experts permuted", {**arguments, **moved, naming: renamed})

    def hypotheses(self, problem: _Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        arguments, weights, ids = problem.arguments, problem.arguments["topk_weights"], local_ids(problem.arguments)
        p = problem.params
        reweighted = {
            "renormalizes the top-k weights": weights / weights.sum(axis=1, keepdims=True),
            "applies the top-k weights twice": weights**2,
            "ignores the top-k weights": np.ones_like(weights),
            "clamps the top-k weights at 1": np.minimum(weights, 1),
            "sorts the top-k weights, and not their ids": -np.sort(-weights, axis=1),
            "drops each token's last expert": weights * (np.arange(ids.shape[1]) < ids.shape[1] - 1),
        }
        for cause, changed in reweighted.items():
            yield Hypothesis(cause, problem.changed(topk_weights=changed))
        if ids.shape[1] == 1:
            early = store(problem.values("x") * weights, problem.params.dtype)
            yield Hypothesis(
                "applies the top-k weight to the input", problem.changed(x=early, topk_weights=np.ones_like(weights))
            )
        if ids.shape[1] > 4:
            yield Hypothesis(
                "sums only the first 4 slots", problem.changed(topk_weights=weights * (np.arange(ids.shape[1]) < 4))
            )
        along = -1 if p.block_format.transposed else -2  # the axis of gate and up
        if arguments[p.w13.scale].shape[along] > 1 and not p.gating.interleaved:
            gate_scales = np.concatenate(np.split(arguments[p.w13.scale], 2, along)[:1] * 2, along)
            yield Hypothesis("uses the gate's scales for up", problem.changed(**{p.w13.scale: gate_scales}))
        if (table := arguments["expert_map"]) is not None:
            wrapped = problem.changed(topk_ids=arguments["topk_ids"] % len(table))
            yield Hypothesis("looks an id of -1 up in expert_map", wrapped)
            in_order = np.where(table < 0, -1, np.cumsum(table >= 0) - 1)
            yield Hypothesis(
                "takes local experts in order, not where expert_map says", problem.changed(expert_map=in_order)
            )
        yield from self.own_hypotheses(problem)
        if p.block_format.zero_point:
            yield Hypothesis("adds 1 to the zero points", problem.changed(fault=Fault(zero_excess=1)))
        yield Hypothesis("swaps gate and up", problem.changed(fault=Fault(gating=replace(p.gating, swapped=True))))
        if (ids < 0).any():
            for name, expert in (("the last expert", problem.params.experts - 1), ("expert 0", 0)):
                taken = problem.changed(topk_ids=np.where(ids < 0, expert, ids), expert_map=None)
                yield Hypothesis(f"takes an id of -1 for {name}", taken)
        yield from misread.layers(problem, (p.w13, p.w2))
        yield from dropped_terms(problem)

    def own_hypotheses(self, problem: _Problem) -> Iterator[Hypothesis]:
        """Those that hang on its activation and its further arguments."""
        return (
            Hypothesis(cause, problem.changed(fault=Fault(gate)))
            for cause, gate in _other_gates(problem.params.n).items()
        )

    def labels(self, problem: _Problem) -> Mapping[str, Array]:
        counted = problem.values("x").any(axis=1, keepdims=True) & (problem.values("topk_weights") != 0)
        return {"expert": routing.reach(np.where(counted, local_ids(problem.arguments), -1), problem.params.experts)}
