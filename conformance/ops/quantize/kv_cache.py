"""`kv_cache_quant`: keys and values into their slots of an FP8 cache."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Expected
from conformance.formats import FP8_FORMATS, Groups, load, store
from conformance.op import Arguments, Comparison, Hypothesis, Op, Outputs, Pattern, Problem, Relation, Rng, shuffled
from conformance.op.signature import DTYPE, Signature, Tensor, Tensors, axis, choice
from conformance.ops import served
from conformance.ops.quantize.inputs import SAMPLERS, Sampler, Target, fitted_scales
from conformance.ops.quantize.model import Quantizer
from conformance.ops.weights.formats import FP8_FORMAT
from conformance.references.numpy import fp8

_PAGE = 16


class KvCacheSignature(Signature):
    format: str = FP8_FORMAT
    granularity: str = choice(("tensor", "head"), "tensor")
    dtype: str = DTYPE
    m: int = axis(19, least=0)
    heads: int = axis(3, label="h", most=131)
    head_size: int = axis(64, label="d", most=576)

    def inputs(self) -> Tensors:
        tokens = Tensor(self.dtype, "m", "heads", "head_size")
        scale = Tensor("float32", "heads" if self.granularity == "head" else 1, is_scale=True)
        mapping = Tensor("int64", "m", indexes="slots")
        return {"k": tokens, "v": tokens, "k_scale": scale, "v_scale": scale, "slot_mapping": mapping, "slots": int}

    def outputs(self) -> Tensors:
        return dict.fromkeys(("k_cache", "v_cache"), Tensor(f"float8_{self.format}", "slots", "heads", "head_size"))


def _pattern(sampler: Sampler) -> Pattern:
    def build(p: KvCacheSignature, rng: Rng) -> list[Arguments]:
        fmt, shape = FP8_FORMATS[p.format], (p.m, p.heads * p.head_size)
        groups = Groups(shape, None, p.head_size if p.granularity == "head" else None)
        target = Target(groups, p.dtype, fmt, (fmt.max,), static=True)
        calls: list[Arguments] = []
        for samples in zip(sampler(target, rng), sampler(target, rng), strict=True):
            slots = (p.m // _PAGE + 2) * _PAGE
            mapping = rng.permutation(slots - 1)[: p.m]  # the last slot stays free, for a -1 that wraps around
            mapping[2::7] = -1
            arguments: dict[str, Any] = {"slot_mapping": mapping.astype(np.int64), "slots": slots}
            for name, (x, scale) in zip("kv", samples, strict=True):
                arguments[name] = store(x, p.dtype, saturate=True).reshape(p.m, p.heads, p.head_size)
                scale = fitted_scales(target, rng, x) if scale is None else scale
                arguments[f"{name}_scale"] = store(scale, "float32").ravel()
            calls.append(arguments)
        return calls

    return Pattern(build)


def _expect(problem: Problem[KvCacheSignature], numerics: Numerics, name: str) -> Expected:
    arguments, p = problem.arguments, problem.params
    cache = fp8.scatter(problem.values(name), arguments["slot_mapping"], arguments["slots"]).reshape(
        arguments["slots"], -1
    )
    scale, fmt = problem.values(f"{name}_scale")[None], FP8_FORMATS[p.format]
    groups = Groups(cache.shape, None, p.head_size if scale.size > 1 else None)
    quantizer = Quantizer(cache, groups, fmt, scale, True, numerics, fp8.greatest_code(fmt, numerics.fp8_max))
    return replace(quantizer.expected_codes(scale), name=f"{name}_cache", axes=("slot", "column"))


class KvCacheQuant(Op[KvCacheSignature]):
    name = "kv_cache_quant"
    signature = KvCacheSignature
    patterns = {name: _pattern(SAMPLERS[name]) for name in ("normal", "outliers", "boundaries", "saturating", "zeros")}
    laid_out = ("k", "v")
    runs_layers = True
    relaxations = {"fp8_max": (224,), "ties": ("away",), **Op.relaxations}

    def served(self) -> Sequence[Mapping[str, int]]:
        return [
            {"heads": model.local_kv_heads(count), "head_size": model.head_size} for model, count in served.shards()
        ]

    def compare(self, problem: Problem[KvCacheSignature], outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        expected = problem.once(numerics, lambda: [_expect(problem, numerics, name) for name in "kv"])
        return [(each, load(cache).reshape(len(cache), -1)) for each, cache in zip(expected, outputs, strict=True)]

    def relations(self, problem: Problem[KvCacheSignature], rng: Rng) -> Iterator[Relation]:
        yield shuffled(problem, rng, "m", "tokens")

    def hypotheses(self, problem: Problem[KvCacheSignature], outputs: Outputs) -> Iterator[Hypothesis]:
        arguments = problem.arguments
        k_scale, v_scale, mapping = arguments["k_scale"], arguments["v_scale"], arguments["slot_mapping"]
        yield Hypothesis("uses k_scale for v_scale", problem.changed(v_scale=k_scale))
        yield Hypothesis("swaps k_scale and v_scale", problem.changed(k_scale=v_scale, v_scale=k_scale))
        yield Hypothesis("multiplies by the scales", problem.changed(k_scale=1 / k_scale, v_scale=1 / v_scale))
        yield Hypothesis(
            "takes a slot of -1 for the last one", problem.changed(slot_mapping=mapping % arguments["slots"])
        )
        if len(k_scale) > 1:
            yield Hypothesis(
                "uses the first head's scales throughout", problem.changed(k_scale=k_scale[:1], v_scale=v_scale[:1])
            )


OPS = [KvCacheQuant()]
