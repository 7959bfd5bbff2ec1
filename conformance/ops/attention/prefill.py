"""Causal attention over a ragged batch, with heads of any size."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Estimate, Expected
from conformance.bounds.sums import accumulator_unit, accumulator_window
from conformance.files.tensors import Stored
from conformance.formats import E4M3FNUZ, FLOAT32, HALF_DTYPES, Array, float_format, load, store
from conformance.op import Arguments, Hypothesis, Op, Outputs, Problem, Rebatch, Relation, Rng, shuffled
from conformance.ops import data
from conformance.ops.attention.inputs import PATTERNS, Batch, assemble
from conformance.ops.attention.model import TileModel, probability_format
from conformance.ops.attention.signature import AXES, DESCALES, PrefillSignature
from conformance.ops.matmul.model import expected_result
from conformance.references.numpy.attention import Tile, tiles

_Problem = Problem[PrefillSignature]


def _key_bounds(arguments: Arguments) -> Array:
    return arguments["cu_seqlens"] if arguments["cu_seqlens_k"] is None else arguments["cu_seqlens_k"]


def _one_row(tile: Tile, row: int) -> Tile:
    rows = {name: getattr(tile, name)[:, [row - tile.place[0].start]] for name in ("q", "logits", "peak", "p", "total")}
    return replace(tile, place=(slice(row, row + 1), tile.place[1]), **rows)


def _expect(problem: _Problem, numerics: Numerics) -> list[Expected]:
    arguments, arithmetic = problem.arguments, problem.arithmetic(numerics)
    q_scale, k_scale, v_scale = (arguments[name] or 1.0 for name in DESCALES)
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
        # Logits that the declared type cannot hold bind nothing.
        excess = np.inf if arithmetic.narrow and model.reach > arithmetic.intermediate.max else 0.0
        estimate = model.estimate().widened(excess)
        for whole, part in zip(output, (estimate.value, *estimate.errors), strict=True):
            whole[tile.place] = np.broadcast_to(part, estimate.value.shape).swapaxes(0, 1)
        if arguments["return_lse"]:
            estimate = model.lse().widened(excess)
            for whole, part in zip(lse, (estimate.value, estimate.bound), strict=True):
                whole[tile.place] = np.asarray(part)[..., 0].T
    # Shared by all elements: the scales' roundings, and the shrinking of logits in a truncating accumulator.
    truncation = 2 * accumulator_unit(numerics) * float(accumulator_window(numerics, q.shape[2]))
    bias = probability_format(arithmetic).unit ** 2 + 3 * arithmetic.intermediate.unit + truncation
    result = expected_result(arithmetic, Estimate(*output), arguments["out_dtype"], AXES, bias, free[:, None, None])
    # With 16-bit intermediates, keys and values may be rounded under their scales, which all rows share.
    expected = [replace(result, independent_rows=not arithmetic.narrow)]
    if arguments["return_lse"]:
        expected.append(Expected("lse", AXES[:2], Estimate(*lse), FLOAT32, free=free[:, None]))
    return expected


class Prefill(Op[PrefillSignature]):
    patterns = PATTERNS
    laid_out = ("q", "k", "v")
    variant = "dtype"
    linear_in = "v"
    can_focus = True
    exact_patterns = ("indicator", "ladder")
    shape_patterns = ("needle", "indicator")
    tokens = "lengths"
    long_sum = "indicator", {"lengths": (512,), "heads": 1}
    relaxations = {
        "probabilities": ("float16", "bfloat16", "e4m3fn", "e4m3fnuz", "e5m2"),
        "intermediates": ("float16", "bfloat16"),
        "operands": ("e4m3fn", "e4m3fnuz"),
        "accumulator_bits": (14,),
        "promote_every": (None,),
        "normalized_probabilities": (True,),
    }

    def from_tensor(self, p: PrefillSignature, rng: Rng, tensor: Stored) -> Arguments:
        """q, k and v are runs of the tensor's values, brought to a deviation of 1."""
        p.fill_in()
        batch, values = Batch(p), data.as_matrix(tensor, (None, None)).ravel()
        shapes = (batch.q, batch.k, batch.v)
        parts = [np.resize(np.roll(values, rng.integers(len(values))), shape) / (values.std() or 1) for shape in shapes]
        return assemble(batch, rng, parts, None)

    def readings(self, problem: _Problem, numerics: Numerics) -> Sequence[_Problem]:
        """A kernel that declares FP8 operands may also keep them as they are."""
        dtype = problem.params.dtype
        if numerics.operands is None or dtype not in HALF_DTYPES:
            return (problem,)
        fmt = float_format(numerics.operands)

        def rounded() -> _Problem:
            return problem.changed(
                **{x: store(fmt.round(load(problem.arguments[x]), saturate=True), dtype) for x in "qkv"}
            )

        return problem.once(fmt, rounded), problem

    def expect(self, problem: _Problem, numerics: Numerics) -> list[Expected]:
        return _expect(problem, numerics)

    def terms_shape(self, problem: _Problem) -> tuple[int, int]:
        """All weights are equal, so the second half may start just before the last key."""
        return problem.params.v_size, 2 * max(problem.params.lengths[0] - 8, 1)

    def with_terms(self, problem: _Problem, terms: Array) -> _Problem:
        """As values under equal weights, which the first sequence's last query sums."""
        v, keys = np.zeros(problem.arguments["v"].shape), problem.params.lengths[0]
        v[:keys] = np.pad(terms, ((0, 0), (0, keys))).T[:keys, None]
        return replace(problem.changed(v=store(v, problem.params.dtype)), focus=keys - 1)

    def relations(self, problem: _Problem, rng: Rng) -> Iterator[Relation]:
        arguments = problem.arguments
        if not problem.dense:
            return
        if problem.params.heads > 1:
            yield shuffled(problem, rng, "heads", "heads")
        if problem.params.descale:
            moved = {**arguments, "q_scale": 4 * arguments["q_scale"], "k_scale": arguments["k_scale"] / 4}
            yield Relation("with a power of two moved from k_scale to q_scale", moved)
        if len(arguments["q"]) > 1:
            yield self._disturbed(problem)

    def rebatched(self, problem: _Problem, rng: Rng, size: int) -> Rebatch | None:
        """Whole sequences, a few more as `size` grows."""
        p, batch = problem.params, Batch(problem.params)
        chosen = rng.integers(0, len(p.lengths), size.bit_length())
        rows, keys = (np.concatenate([np.arange(*cu[i : i + 2]) for i in chosen]) for cu in (batch.cu_q, batch.cu_k))
        sizes = {name: tuple(vars(p)[name][i] for i in chosen) for name in ("lengths", "key_lengths") if p.is_set(name)}
        taken = {name: problem.arguments[name][rows if name == "q" else keys] for name in "qkv"}
        return Rebatch.of(problem, "s", rows, taken | Batch(p.changed(**sizes)).bounds, **sizes)

    def _disturbed(self, problem: _Problem) -> Relation:
        """Each sequence's last key and value made huge. Only its last query sees them, and is not judged."""
        arguments, p = problem.arguments, problem.params
        filled = np.diff(arguments["cu_seqlens"]) > 0
        keys, queries = _key_bounds(arguments)[1:][filled] - 1, arguments["cu_seqlens"][1:][filled] - 1
        k, v = arguments["k"].copy(), arguments["v"].copy()
        k[keys], v[keys] = store(np.sign(load(k[keys])) * 16, p.dtype), store(224.0, p.dtype)

        changed = {**arguments, "k": k, "v": v}
        return Relation("with later tokens and other sequences disturbed", changed, unrelated_rows=queries)

    def hypotheses(self, problem: _Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        arguments = problem.arguments
        if arguments["return_lse"]:
            yield Hypothesis(
                "returns the log-sum-exp in base 2", outputs=(outputs[0], outputs[1] * np.float32(math.log(2)))
            )
        for name in DESCALES if problem.params.descale else ():
            yield Hypothesis(f"ignores {name}", problem.changed(**{name: None}))
            yield Hypothesis(f"applies {name} twice", problem.changed(**{name: arguments[name] ** 2}))
        if problem.params.descale:
            yield Hypothesis(
                "swaps k_scale and v_scale", problem.changed(k_scale=arguments["v_scale"], v_scale=arguments["k_scale"])
            )
            for used, meant in (("k_scale", "v_scale"), ("q_scale", "k_scale"), ("k_scale", "q_scale")):
                yield Hypothesis(f"uses {used} for {meant}", problem.changed(**{meant: arguments[used]}))
        qk_size, v_size = arguments["q"].shape[2], arguments["v"].shape[2]
        scales = {
            f"ignores softmax_scale and uses 1/sqrt({qk_size})": qk_size**-0.5,
            **({f"uses a softmax scale of 1/sqrt({v_size})": v_size**-0.5} if v_size != qk_size else {}),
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
        for tail in dict.fromkeys((max(qk_size - v_size, 1), 1)):
            q = arguments["q"].copy()
            q[..., -tail:] = 0
            yield Hypothesis(f"leaves the last {tail} of the channels out of q·k", problem.changed(q=q))
        if np.abs(v := problem.values("v")).max(initial=0) > E4M3FNUZ.max:
            clamped = store(v.clip(E4M3FNUZ.min, E4M3FNUZ.max), problem.params.dtype)
            yield Hypothesis("clamps v at 240, the maximum of e4m3fnuz", problem.changed(v=clamped))

    def labels(self, problem: _Problem) -> Mapping[str, Array]:
        lengths = problem.params.lengths
        return {"sequence": np.arange(len(lengths))[:, None] == np.repeat(np.arange(len(lengths)), lengths)}
