"""`awq_moe`: a fused mixture of experts with SiLU gating, on AWQ weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.bounds.estimate import Arithmetic, Estimate
from conformance.bounds.limits import Expected
from conformance.bounds.sums import dot
from conformance.formats import Array
from conformance.formats.dtypes import load, store
from conformance.formats.numbers import FLOAT32
from conformance.op.base import Comparison, Hypothesis, Op, Output, Problem, Rng, Stored
from conformance.op.calls import Arguments, Outputs
from conformance.op.params import Params, dimension, flag
from conformance.op.relations import Relation, permuted
from conformance.ops.awq import layers, routing
from conformance.ops.awq.layers import Layer
from conformance.ops.awq.moe_inputs import HUGE, LINEAR_GATE, PATTERNS, W2, W13, assemble
from conformance.ops.common import data
from conformance.ops.common.product_model import LOOSER, dropped_terms, expected_result
from conformance.references.numpy import awq

# SiLU's slope is at most this, and its curvature at most a half.
_STEEPEST = 1.1


@dataclass(frozen=True)
class _Fault:
    """A hypothesis that no change of the arguments can state: another activation, or zero points read too high."""

    gate: Callable[[Array], Array] | None = None
    zero_excess: int = 0


def _other_gates(n: int) -> dict[str, Callable[[Array], Array]]:
    def without_tail(tail: int) -> Callable[[Array], Array]:
        return lambda g: g * awq.sigmoid(g) * (np.arange(n) < n - tail)

    def clamped(limit: int) -> Callable[[Array], Array]:
        return lambda g: g.clip(-limit, limit) * awq.sigmoid(g.clip(-limit, limit))

    return {
        "uses ReLU in place of SiLU": lambda g: np.maximum(g, 0),
        "uses sigmoid(1.702 g), as quick GELU does, in place of SiLU's": lambda g: g * awq.sigmoid(1.702 * g),
        **{f"clamps the gate at ±{limit}": clamped(limit) for limit in (7, 10)},
        "uses GELU in place of SiLU": lambda g: g * awq.sigmoid(1.59577 * (g + 0.044715 * g**3)),
        "uses a sigmoid in place of SiLU": awq.sigmoid,
        **{
            f"leaves the last {tail} of N out of the second sum": without_tail(tail)
            for tail in {n % 64, n % 128} - {0, n}
        },
    }


def _silu(arithmetic: Arithmetic, gate: Estimate) -> Estimate:
    g = gate.value
    sigmoid = np.where(g >= LINEAR_GATE, 1.0, awq.sigmoid(g))
    spread = gate.bound + np.sqrt(gate.variance)
    slope = np.abs(sigmoid * (1 + g * (1 - sigmoid))) * np.exp(np.minimum(spread, 50))
    slope = np.minimum(slope + spread / 2 * np.exp(np.minimum(spread - np.abs(g) / 2, 0)), _STEEPEST)
    # A fast exponential errs by a few units and with its argument; a sigmoid from tanh errs absolutely.
    # In 16 bits the exponential, the sum and the sigmoid are rounded as well.
    rounding = 3 * arithmetic.intermediate.unit * sigmoid + arithmetic.intermediate.min_subnormal
    error = np.where(g >= LINEAR_GATE, 0.0, (rounding + 4 * FLOAT32.unit) * np.abs(g))
    if arithmetic.narrow:  # the exponential of a very negative gate overflows, which makes the sigmoid zero
        error = np.where(-g > np.log(arithmetic.intermediate.max), np.maximum(error, np.abs(g * sigmoid)), error)
    return arithmetic.rounded(arithmetic.perturbed(gate.through(g * sigmoid, slope), error))


def _expert(
    arithmetic: Arithmetic, x: Estimate, w13: Layer, w2: Layer, weight: Array, fault: _Fault
) -> tuple[Estimate, Array]:
    """One expert's weighted share of its tokens' outputs, and the tokens for which a stage overflows."""
    hidden = arithmetic.rounded(dot(arithmetic, x, w13.weights(fault.zero_excess)))
    n = hidden.value.shape[1] // 2
    gated = _silu(arithmetic, hidden[:, :n])
    if fault.gate is not None:
        gated = replace(gated, value=fault.gate(hidden.value[:, :n])).widened(2.0**-10 * np.abs(hidden.value[:, :n]))
    activation = arithmetic.rounded(gated * hidden[:, n:])
    # The routing weight may be applied before the second GEMM, with a rounding there, or after it.
    early = arithmetic.rounded(activation * Estimate(weight))
    size = np.where(weight == 0, 1.0, np.abs(weight))
    activation = Estimate(activation.value, early.bound / size, early.variance / size**2)
    y = arithmetic.rounded(dot(arithmetic, activation, w2.weights(fault.zero_excess)))
    too_large = arithmetic.overflows(x.value, hidden.value, activation.value, y.value)
    return arithmetic.rounded(y * arithmetic.rounded(Estimate(weight))), too_large


def _local_ids(arguments: Arguments) -> Array:
    return awq.local_ids(arguments["topk_ids"], arguments["expert_map"])


def _add_rows(total: Array, rows: Array, part: Array | float) -> None:
    if np.all(np.diff(rows)):
        total[rows] += part
    else:  # a token names one expert twice
        np.add.at(total, rows, part)


def _expect(problem: Problem, numerics: Numerics) -> Expected:
    arguments, arithmetic = problem.arguments, problem.arithmetic(numerics)
    x, w13, w2 = Estimate(problem.values("x")), Layer.of(arguments, W13), Layer.of(arguments, W2)
    x = arithmetic.rounded(x) if arithmetic.narrow else x
    value, bound, variance, size, terms = np.zeros((5, *x.value.shape))
    free = (
        np.arange(len(value))[:, None] != problem.focus
        if problem.focus is not None
        else np.zeros((len(value), 1), bool)
    )
    for expert, tokens, places in awq.routes(np.where(free, -1, _local_ids(arguments))):
        weight = problem.values("topk_weights")[tokens, places, None]
        share, too_large = _expert(
            arithmetic, x[tokens], w13.expert(expert), w2.expert(expert), weight, arguments.get("fault", _Fault())
        )
        parts = (share.value, share.bound, share.variance, np.abs(share.value), share.value != 0)
        for total, part in zip((value, bound, variance, size, terms), parts, strict=True):
            _add_rows(total, tokens, part)
        free[tokens] |= too_large
    # The shares may be added one at a time in the intermediates' type, as atomics do.
    additions = np.maximum(terms - 1, 0)
    step = arithmetic.intermediate.ulp(size + bound) / 2
    estimate = arithmetic.perturbed(
        Estimate(value, bound, variance), step * (np.sqrt(additions) if problem.dense else additions)
    )
    return expected_result(arithmetic, estimate, problem.params.dtype, bias=4 * FLOAT32.unit, free=free)


class AwqMoe(Op):
    name = "awq_moe"
    params = (
        layers.GROUP_SIZE,
        layers.DTYPE,
        dimension("m", 33, least=0),
        dimension("n", 128),
        dimension("k", 128),
        routing.EXPERTS,
        routing.TOPK,
        routing.ROUTING,
        flag("expert_map"),
    )
    arguments = ("x", *W13, *W2, "topk_weights", "topk_ids", "group_size")
    optional = {"expert_map": "expert_map"}
    patterns = PATTERNS
    variant = "group_size"
    looser = LOOSER
    sharpest = ("first_gemm", "second_gemm")
    linear_in = "x"
    can_focus = True

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        yield from layers.objections(p, ("k", "n"), ("k", "n"))
        yield from routing.objections(p)
        yield from HUGE.objections(p, pattern)
        if pattern == "beyond_float16" and p.dtype == "float16":
            yield "dtype", "the input beyond_float16 needs bfloat16"

    def dimensions(self, p: Params) -> dict[str, int | None]:
        return {**super().dimensions(p), "e": p.experts, "t": p.topk}

    def elements(self, p: Params) -> int:
        m, n, k, experts = (size or 1 for size in (p.m, p.n, p.k, p.experts))
        return int(max(m * k, 2 * n * k, 3 * experts * n * k // 8))  # experts are decoded one at a time

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        """Each expert's matrices are runs of the tensor's rows."""
        for name in ("m", "n", "experts", "topk"):
            setattr(p, name, getattr(p, name) or self.parameters[name].default)
        w = data.as_matrix(tensor, (None, p.k), (1, max(p.group_size, 8)))
        p.k = w.shape[1]

        def rows(start: int, count: int) -> Array:
            return w.take(np.arange(start, start + count), axis=0, mode="wrap")

        x = data.heavy_tailed(rng, (p.m, p.k))
        x /= np.sqrt(np.square(x).mean(axis=1, keepdims=True) * np.square(w).mean() * p.k)
        return assemble(
            p,
            rng,
            x,
            lambda expert: layers.quantized(p, rows(3 * expert * p.n, 2 * p.n).T),
            lambda expert: layers.quantized(p, rows((3 * expert + 2) * p.n, p.n)),
        )

    def read_dimensions(self, arguments: Arguments) -> Mapping[str, Any]:
        (m, k), (experts, n, _) = arguments["x"].shape, arguments["w2"].shape
        return {"m": m, "n": n, "k": k, "experts": experts, "topk": arguments["topk_ids"].shape[1]}

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p = problem.params
        return (Output("output", (p.m, p.k), p.dtype),)

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        return [(problem.once(numerics, lambda: _expect(problem, numerics)), load(outputs[0]))]

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        arguments = problem.arguments
        if not problem.dense:
            return
        yield permuted("tokens", arguments, rng, ["x", "topk_weights", "topk_ids"], [0])
        order = rng.permutation(problem.params.experts)
        naming = "topk_ids" if arguments["expert_map"] is None else "expert_map"
        renamed = awq.local_ids(arguments[naming], np.argsort(order)).astype(np.int32)
        moved = {name: arguments[name][order] for name in (*W13, *W2)}
        yield Relation("with the experts permuted", {**arguments, **moved, naming: renamed})

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        arguments, weights, ids = problem.arguments, problem.arguments["topk_weights"], _local_ids(problem.arguments)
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
        gate_scales = np.tile(np.split(arguments["w13_scales"], 2, axis=-1)[0], 2)
        yield Hypothesis("uses the gate's scales for up", problem.changed(w13_scales=gate_scales))
        if (table := arguments["expert_map"]) is not None:
            wrapped = problem.changed(topk_ids=arguments["topk_ids"] % len(table))
            yield Hypothesis("looks an id of -1 up in expert_map", wrapped)
            in_order = np.where(table < 0, -1, np.cumsum(table >= 0) - 1)
            yield Hypothesis(
                "takes local experts in order, not where expert_map says", problem.changed(expert_map=in_order)
            )
        for cause, gate in _other_gates(problem.params.n).items():
            yield Hypothesis(cause, problem.changed(fault=_Fault(gate)))
        yield Hypothesis("adds 1 to the zero points", problem.changed(fault=_Fault(zero_excess=1)))
        halves = {name: np.roll(arguments[name], arguments[name].shape[-1] // 2, axis=-1) for name in W13}
        yield Hypothesis("swaps gate and up", problem.changed(**halves))
        if (ids < 0).any():
            for name, expert in (("the last expert", problem.params.experts - 1), ("expert 0", 0)):
                taken = problem.changed(topk_ids=np.where(ids < 0, expert, ids), expert_map=None)
                yield Hypothesis(f"takes an id of -1 for {name}", taken)
        yield from layers.hypotheses(problem, (W13, W2))
        yield from dropped_terms(problem)

    def labels(self, problem: Problem) -> Mapping[str, Array]:
        counted = problem.values("x").any(axis=1, keepdims=True) & (problem.values("topk_weights") != 0)
        return {"expert": routing.reach(np.where(counted, _local_ids(problem.arguments), -1), problem.params.experts)}
