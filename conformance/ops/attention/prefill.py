"""Causal attention over a ragged batch, with heads of any size."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from conformance.files.tensors import Stored
from conformance.formats import E4M3FNUZ, Array, load, store
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rebatch, Relation, Rng, shuffled
from conformance.ops import data
from conformance.ops.attention.family import EVERY_KEY, Attention, misaligned_masks
from conformance.ops.attention.inputs import DENSE, OPERANDS, Batch
from conformance.ops.attention.signature import DESCALES, PrefillSignature
from conformance.ops.huge import huge
from conformance.references.numpy.attention import View, ragged_views

_Problem = Problem[PrefillSignature]


def _key_bounds(arguments: Arguments) -> Array:
    return arguments["cu_seqlens"] if arguments["cu_seqlens_k"] is None else arguments["cu_seqlens_k"]


def _batch(p: PrefillSignature) -> Batch:
    sizes = (p.heads, p.heads, p.qk_size, p.v_size, 448.0 if p.dtype == "float8_e4m3fn" else 224.0)
    return Batch(p.lengths, p.key_lengths or p.lengths, *sizes, causal=not p.is_set("non_causal"))


def _bounds(p: PrefillSignature) -> dict[str, Array | None]:
    batch = _batch(p)
    return {"cu_seqlens": batch.cu_q, "cu_seqlens_k": batch.cu_k if p.key_lengths else None}


def _is_within(x: Array, limit: float) -> bool:
    return bool(-limit <= x.min(initial=0) and x.max(initial=0) <= limit)


def _assemble(p: PrefillSignature, rng: Rng, tensors: Sequence[Array], factor: float | None) -> Arguments:
    greatest = _batch(p).greatest
    stored = {
        name: store(part if _is_within(part, greatest) else part.clip(-greatest, greatest), p.dtype)
        for name, part in zip("qkv", tensors, strict=True)
    }
    ranges = {"q_scale": (0.55, 0.8), "k_scale": (1.3, 1.9), "v_scale": (0.3, 0.45)}
    scales = {name: float(np.float32(rng.uniform(*ends))) for name, ends in ranges.items()} if p.descale else {}
    if factor is None:
        softmax_scale = p.softmax_scale or p.qk_size**-0.5
    else:
        softmax_scale = factor / (scales.get("q_scale", 1.0) * scales.get("k_scale", 1.0))
    return {**stored, **scales, **_bounds(p), "softmax_scale": softmax_scale}


def _pattern(name: str) -> Pattern:
    def build(p: PrefillSignature, rng: Rng) -> Arguments:
        q, k, v, factor = OPERANDS[name](_batch(p), rng)
        return _assemble(p, rng, (q, k, v), factor)

    return Pattern(build, name in DENSE)


class Prefill(Attention[PrefillSignature]):
    patterns = {**{name: _pattern(name) for name in OPERANDS}, "huge": huge(_pattern("needle"), "heads", period=1)}
    laid_out = unquantized = ("q", "k", "v")
    linear_in = "v"
    tokens = "lengths"
    long_sum = "indicator", {"lengths": (512,), "heads": 1}

    def from_tensor(self, p: PrefillSignature, rng: Rng, tensor: Stored) -> Arguments:
        """q, k and v are runs of the tensor's values, brought to a deviation of 1."""
        p.fill_in()
        batch, values = _batch(p), data.as_matrix(tensor, (None, None)).ravel()
        shapes = (batch.q, batch.k, batch.v)
        parts = [np.resize(np.roll(values, rng.integers(len(values))), shape) / (values.std() or 1) for shape in shapes]
        return _assemble(p, rng, parts, None)

    def views(self, problem: _Problem) -> Iterator[View]:
        arguments = problem.arguments
        k, v = load(arguments["k"]), load(arguments["v"]) * (arguments["v_scale"] or 1.0)
        lookahead = EVERY_KEY if arguments.get("non_causal") else arguments.get("lookahead", 0)
        return ragged_views(k, v, arguments["cu_seqlens"], _key_bounds(arguments), lookahead)

    def logit_scale(self, problem: _Problem) -> float:
        q_scale, k_scale = (problem.arguments[name] or 1.0 for name in DESCALES[:2])
        return float(super().logit_scale(problem) * q_scale * k_scale)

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
        if len(arguments["q"]) > 1 and not arguments.get("non_causal"):
            yield self._disturbed(problem)

    def rebatched(self, problem: _Problem, rng: Rng, size: int) -> Rebatch | None:
        """Whole sequences, a few more as `size` grows."""
        p, batch = problem.params, _batch(problem.params)
        chosen = rng.integers(0, len(p.lengths), size.bit_length())
        rows, keys = (np.concatenate([np.arange(*cu[i : i + 2]) for i in chosen]) for cu in (batch.cu_q, batch.cu_k))
        sizes = {name: tuple(vars(p)[name][i] for i in chosen) for name in ("lengths", "key_lengths") if p.is_set(name)}
        taken = {name: problem.arguments[name][rows if name == "q" else keys] for name in "qkv"}
        return Rebatch.of(problem, "s", rows, taken | _bounds(p.changed(**sizes)), **sizes)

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
        for name in DESCALES if problem.params.descale else ():
            yield Hypothesis(f"ignores {name}", problem.changed(**{name: None}))
            yield Hypothesis(f"applies {name} twice", problem.changed(**{name: arguments[name] ** 2}))
        if problem.params.descale:
            yield Hypothesis(
                "swaps k_scale and v_scale", problem.changed(k_scale=arguments["v_scale"], v_scale=arguments["k_scale"])
            )
            for used, meant in (("k_scale", "v_scale"), ("q_scale", "k_scale"), ("k_scale", "q_scale")):
                yield Hypothesis(f"uses {used} for {meant}", problem.changed(**{meant: arguments[used]}))
        yield from super().hypotheses(problem, outputs)
        if arguments.get("non_causal"):
            yield Hypothesis("ignores non_causal", problem.changed(non_causal=None))
            return
        yield from misaligned_masks(problem)
        if arguments["cu_seqlens_k"] is not None:
            lengths = np.diff(arguments["cu_seqlens"])
            keys = np.repeat(_key_bounds(arguments)[:-1] - arguments["cu_seqlens"][:-1], lengths) + np.arange(
                lengths.sum()
            )
            first_keys = problem.changed(k=arguments["k"][keys], v=arguments["v"][keys], cu_seqlens_k=None)
            yield Hypothesis("aligns the mask top left, not bottom right", first_keys)
        else:
            yield Hypothesis("attends across sequences", problem.changed(cu_seqlens=arguments["cu_seqlens"][[0, -1]]))
        if np.abs(v := problem.values("v")).max(initial=0) > E4M3FNUZ.max:
            clamped = store(v.clip(E4M3FNUZ.min, E4M3FNUZ.max), problem.params.dtype)
            yield Hypothesis("clamps v at 240, the maximum of e4m3fnuz", problem.changed(v=clamped))

    def labels(self, problem: _Problem) -> Mapping[str, Array]:
        lengths = problem.params.lengths
        return {"sequence": np.arange(len(lengths))[:, None] == np.repeat(np.arange(len(lengths)), lengths)}
