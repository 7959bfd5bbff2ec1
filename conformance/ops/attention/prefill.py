"""`mla_prefill`: causal attention with heads of 192 for q and k, and of 128 for v."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.bounds.estimate import Estimate
from conformance.bounds.limits import Expected
from conformance.bounds.sums import accumulator_unit, accumulator_window
from conformance.formats import Array
from conformance.formats.dtypes import FLOAT_DTYPES, HALF_DTYPES, float_format, load, store
from conformance.formats.numbers import E4M3FNUZ, FLOAT32
from conformance.op.base import Comparison, Hypothesis, Op, Output, Problem, Rng, Stored
from conformance.op.calls import Arguments, Outputs
from conformance.op.params import Param, Params, choice, count, flag, number
from conformance.op.relations import Relation, permuted
from conformance.ops.attention.inputs import DEFAULT_SCALE, PATTERNS, QK_SIZE, V_SIZE, Batch, assemble
from conformance.ops.attention.model import TileModel, probability_format
from conformance.ops.common import data
from conformance.ops.common.product_model import expected_result
from conformance.references.numpy.attention import Tile, tiles

AXES = ("token", "head", "column")
_DESCALES = ("q_scale", "k_scale", "v_scale")


def _key_bounds(arguments: Arguments) -> Array:
    return arguments["cu_seqlens"] if arguments["cu_seqlens_k"] is None else arguments["cu_seqlens_k"]


def _one_row(tile: Tile, row: int) -> Tile:
    rows = {name: getattr(tile, name)[:, [row - tile.place[0].start]] for name in ("q", "logits", "peak", "p", "total")}
    return replace(tile, place=(slice(row, row + 1), tile.place[1]), **rows)


def _expect(problem: Problem, numerics: Numerics) -> list[Expected]:
    arguments, arithmetic = problem.arguments, problem.arithmetic(numerics)
    q_scale, k_scale, v_scale = (arguments[name] or 1.0 for name in _DESCALES)
    q, k, v = (load(arguments[name]) for name in "qkv")
    scale = arguments["softmax_scale"] * q_scale * k_scale
    output, lse = np.zeros((3, *q.shape[:2], v.shape[2])), np.zeros((2, *q.shape[:2]))
    bounds = arguments["cu_seqlens"], _key_bounds(arguments)
    free = np.zeros(len(q), bool) if problem.focus is None else np.arange(len(q)) != problem.focus
    for whole_tile in tiles(q, k, v * v_scale, *bounds, scale, arguments.get("lookahead", 0)):
        if free[whole_tile.place[0]].all():
            continue
        tile = whole_tile if problem.focus is None else _one_row(whole_tile, problem.focus)
        model = TileModel(tile, arithmetic)
        estimate = model.estimate()
        for whole, part in zip(output, (estimate.value, *estimate.errors), strict=True):
            whole[tile.place] = np.broadcast_to(part, estimate.value.shape).swapaxes(0, 1)
        if arguments["return_lse"]:
            estimate = model.lse()
            for whole, part in zip(lse, (estimate.value, estimate.bound), strict=True):
                whole[tile.place] = np.asarray(part)[..., 0].T
    # Shared by all elements: the scales' roundings, and the shrinking of logits in a truncating accumulator.
    truncation = 2 * accumulator_unit(numerics) * float(accumulator_window(numerics, QK_SIZE))
    bias = probability_format(arithmetic).unit ** 2 + 3 * arithmetic.intermediate.unit + truncation
    result = expected_result(arithmetic, Estimate(*output), arguments["out_dtype"], AXES, bias, free[:, None, None])
    # With 16-bit intermediates, keys and values may be rounded under their scales, which all rows share.
    expected = [replace(result, independent_rows=not arithmetic.narrow)]
    if arguments["return_lse"]:
        expected.append(Expected("lse", AXES[:2], Estimate(*lse), FLOAT32, free=free[:, None]))
    return expected


class MlaPrefill(Op):
    name = "mla_prefill"
    params = (
        choice("dtype", (*HALF_DTYPES, "float8_e4m3fn", "float8_e4m3fnuz"), "bfloat16"),
        choice("out_dtype", FLOAT_DTYPES, "bfloat16", label="to_"),
        count("heads", 2, label="h", from_source=True),
        Param("lengths", "lengths", (128,), "s", from_source=True),
        Param("key_lengths", "lengths", None, "keys"),
        number("softmax_scale"),
        flag("descale"),
        flag("return_lse", claimable=True),
    )
    arguments = ("q", "k", "v", "cu_seqlens", "softmax_scale", "out_dtype")
    optional = {**dict.fromkeys(_DESCALES, "descale"), "cu_seqlens_k": "key_lengths", "return_lse": "return_lse"}
    patterns = PATTERNS
    laid_out = ("q", "k", "v")
    variant = "dtype"
    linear_in = "v"
    can_focus = True
    sharpest = ("indicator", "ladder")
    looser = {
        "probabilities": ("float16", "bfloat16", "e4m3fn", "e5m2"),
        "intermediates": ("float16", "bfloat16"),
        "operands": ("e4m3fn", "e4m3fnuz"),
        "accumulator_bits": (14,),
        "promote_every": (None,),
        "normalized_probabilities": (True,),
    }

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        if p.lengths == ():
            yield "lengths", "a batch has at least one sequence, which may be empty"
        if p.key_lengths is None or p.lengths is None:
            return
        if len(p.key_lengths) != len(p.lengths):
            yield "key_lengths", f"there are {len(p.lengths)} lengths and {len(p.key_lengths)} key_lengths"
        elif any(keys < queries for keys, queries in zip(p.key_lengths, p.lengths, strict=True)):
            yield "key_lengths", "a sequence has at least as many keys as queries"

    def dimensions(self, p: Params) -> dict[str, int | None]:
        known = p.lengths is not None
        sizes: dict[str, Callable[[Sequence[int]], int]] = {"s": sum, "batch": len, "max_seqlen": max}
        return {
            "heads": p.heads,
            "h": p.heads,
            **{name: of(p.lengths) if known else None for name, of in sizes.items()},
        }

    def elements(self, p: Params) -> int:
        return int(sum(p.key_lengths or p.lengths or ()) * (p.heads or 1) * QK_SIZE)

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        """q, k and v are runs of the tensor's values, brought to a deviation of 1."""
        p.heads, p.lengths = p.heads or 2, p.lengths or (128,)
        batch, values = Batch(p), data.as_matrix(tensor, (None, None)).ravel()
        shapes = (batch.q, batch.k, batch.v)
        parts = [np.resize(np.roll(values, rng.integers(len(values))), shape) / (values.std() or 1) for shape in shapes]
        return assemble(batch, rng, parts, None)

    def read_dimensions(self, arguments: Arguments) -> Mapping[str, Any]:
        lengths = tuple(np.diff(arguments["cu_seqlens"]).tolist())
        keys = None if arguments["cu_seqlens_k"] is None else tuple(np.diff(arguments["cu_seqlens_k"]).tolist())
        return {"heads": arguments["q"].shape[1], "lengths": lengths, "key_lengths": keys}

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p, shape = problem.params, problem.arguments["q"].shape[:2]
        output = Output("output", (*shape, V_SIZE), p.out_dtype)
        return (output, Output("lse", shape, "float32")) if p.return_lse else (output,)

    def readings(self, problem: Problem, numerics: Numerics) -> Sequence[Problem]:
        """A kernel that declares FP8 operands may also keep them as they are."""
        dtype = problem.params.dtype
        if numerics.operands is None or dtype not in HALF_DTYPES:
            return (problem,)
        fmt = float_format(numerics.operands)

        def rounded() -> Problem:
            return problem.changed(
                **{x: store(fmt.round(load(problem.arguments[x]), saturate=True), dtype) for x in "qkv"}
            )

        return problem.once(fmt, rounded), problem

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        expected = problem.once(numerics, lambda: _expect(problem, numerics))
        return list(zip(expected, map(load, outputs), strict=True))

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        arguments = problem.arguments
        if not problem.dense:
            return
        if problem.params.heads > 1:
            yield permuted("heads", arguments, rng, "qkv", [1, 1], axis=1)
        if problem.params.descale:
            moved = {**arguments, "q_scale": 4 * arguments["q_scale"], "k_scale": arguments["k_scale"] / 4}
            yield Relation("with a power of two moved from k_scale to q_scale", moved)
        if len(arguments["q"]) > 1:
            yield self._disturbed(problem)

    def _disturbed(self, problem: Problem) -> Relation:
        """Each sequence's last key and value made huge. Only its last query sees them, and is not judged."""
        arguments, p = problem.arguments, problem.params
        filled = np.diff(arguments["cu_seqlens"]) > 0
        keys, queries = _key_bounds(arguments)[1:][filled] - 1, arguments["cu_seqlens"][1:][filled] - 1
        k, v = arguments["k"].copy(), arguments["v"].copy()
        k[keys], v[keys] = store(np.sign(load(k[keys])) * 16, p.dtype), store(224.0, p.dtype)

        changed = {**arguments, "k": k, "v": v}
        return Relation("with later tokens and other sequences disturbed", changed, unrelated_rows=queries)

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        arguments = problem.arguments
        if arguments["return_lse"]:
            yield Hypothesis(
                "returns the log-sum-exp in base 2", outputs=(outputs[0], outputs[1] * np.float32(math.log(2)))
            )
        for name in _DESCALES if problem.params.descale else ():
            yield Hypothesis(f"ignores {name}", problem.changed(**{name: None}))
            yield Hypothesis(f"applies {name} twice", problem.changed(**{name: arguments[name] ** 2}))
        if problem.params.descale:
            yield Hypothesis(
                "swaps k_scale and v_scale", problem.changed(k_scale=arguments["v_scale"], v_scale=arguments["k_scale"])
            )
            for used, meant in (("k_scale", "v_scale"), ("q_scale", "k_scale"), ("k_scale", "q_scale")):
                yield Hypothesis(f"uses {used} for {meant}", problem.changed(**{meant: arguments[used]}))
        scales = {
            "ignores softmax_scale and uses 1/sqrt(192)": DEFAULT_SCALE,
            "uses a softmax scale of 1/sqrt(128)": V_SIZE**-0.5,
            "takes a base-2 exponential without converting the logits": arguments["softmax_scale"] * math.log(2),
        }
        for cause, scale in scales.items():
            yield Hypothesis(cause, problem.changed(softmax_scale=scale))
        masks = {
            "the mask is off by one: a query sees the next key": 1,
            "the mask is off by one: a query misses its own key": -1,
        }
        for cause, lookahead in {**masks, "applies no causal mask": 1 << 30}.items():
            yield Hypothesis(cause, problem.changed(lookahead=lookahead))
        if arguments["cu_seqlens_k"] is not None:
            lengths = np.diff(arguments["cu_seqlens"])
            keys = np.repeat(_key_bounds(arguments)[:-1] - arguments["cu_seqlens"][:-1], lengths) + np.arange(
                lengths.sum()
            )
            first_keys = problem.changed(k=arguments["k"][keys], v=arguments["v"][keys], cu_seqlens_k=None)
            yield Hypothesis("aligns the mask top left, not bottom right", first_keys)
        else:
            yield Hypothesis("attends across sequences", problem.changed(cu_seqlens=arguments["cu_seqlens"][[0, -1]]))
        for tail in (QK_SIZE - V_SIZE, 1):
            q = arguments["q"].copy()
            q[..., -tail:] = 0
            yield Hypothesis(f"leaves the last {tail} of the channels out of q·k", problem.changed(q=q))
        if np.abs(v := problem.values("v")).max(initial=0) > E4M3FNUZ.max:
            clamped = store(v.clip(E4M3FNUZ.min, E4M3FNUZ.max), problem.params.dtype)
            yield Hypothesis("clamps v at 240, the maximum of e4m3fnuz", problem.changed(v=clamped))

    def labels(self, problem: Problem) -> Mapping[str, Array]:
        lengths = problem.params.lengths
        return {"sequence": np.arange(len(lengths))[:, None] == np.repeat(np.arange(len(lengths)), lengths)}
