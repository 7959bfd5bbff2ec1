"""`kv_cache_quant`: keys and values into their slots of a fresh FP8 cache, or of a paged one that exists."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Estimate, Expected
from conformance.formats import FP8_FORMATS, Array, Groups, NumberFormat, load, scaled, store
from conformance.formats.numbers import INT8
from conformance.op import Arguments, Comparison, Hypothesis, Op, Outputs, Pattern, Problem, Relation, Rng, shuffled
from conformance.op.signature import DTYPE, Objections, Tensor, Tensors, axis, choice, count
from conformance.ops import served
from conformance.ops.quantize.inputs import SAMPLERS, Sampler, Target, fitted_scales
from conformance.ops.quantize.model import Quantizer
from conformance.ops.quantize.paged_cache import SLOT_AXES, PagedWrite, misplaced, untouched, written
from conformance.ops.quantize.scaling import Scaling
from conformance.references.numpy import fp8

_PAGE = 16


_ELEMENTS: Mapping[str, NumberFormat] = {**FP8_FORMATS, "int8": INT8}


class KvCacheSignature(PagedWrite):
    """With a `page_size` the caches are arguments. Then each head of each `token` may have a dynamic scale."""

    format: str = choice(_ELEMENTS, "e4m3fn", since={"int8": 2})
    granularity: str = choice(("tensor", "head", "token"), "tensor", since={"token": 2})
    page_size: int | None = count(
        label="page", claimable=True, argument=False, exclusive=True, tries=(16, 1, 48), since=2
    )
    spare: int | None = count(tries=(1,), since=2)
    dtype: str = DTYPE
    m: int = axis(19, least=0)
    heads: int = axis(3, label="h", most=131)
    head_size: int = axis(64, label="d", most=576)

    in_place = ("k_cache", "v_cache", "k_scale_cache", "v_scale_cache")
    switches = {
        **dict.fromkeys(in_place, "page_size"),
        **dict.fromkeys(("k_scale", "v_scale"), "granularity"),
    }

    def inputs(self) -> Tensors:
        is_dynamic, dtype = self.granularity == "token", "int8" if self.format == "int8" else f"float8_{self.format}"
        cache = Tensor(dtype, "pages", "page_size", "heads", "head_size") if self.page_size else None
        scales = Tensor("float32", "pages", "page_size", "heads") if is_dynamic else None
        tokens = Tensor(self.dtype, "m", "heads", "head_size")
        scale = Tensor("float32", "heads" if self.granularity == "head" else 1, is_scale=True)
        mapping = Tensor("int64", "m", indexes="slots")
        return {
            "k": tokens,
            "v": tokens,
            **dict.fromkeys(("k_scale", "v_scale"), None if is_dynamic else scale),
            "slot_mapping": mapping,
            "slots": int,
            "k_cache": cache,
            "v_cache": cache,
            **dict.fromkeys(("k_scale_cache", "v_scale_cache"), scales),
        }

    def outputs(self) -> Tensors:
        fresh = None if self.page_size else Tensor(f"float8_{self.format}", "slots", "heads", "head_size")
        return dict.fromkeys(("k_cache", "v_cache"), fresh)

    def rules(self) -> Objections:
        later = {"format": self.format == "int8", "granularity": self.granularity == "token", "spare": self.spare}
        for name in (name for name, is_set in later.items() if is_set and not self.page_size):
            yield name, "int8, the granularity token and spare go with a page_size"

    def read(self, arguments: Arguments) -> Mapping[str, Any]:
        cache = arguments.get("k_cache")
        return {**super().read(arguments), **({} if cache is None else self.read_pages(cache))}


def _pattern(sampler: Sampler) -> Pattern:
    def build(p: KvCacheSignature, rng: Rng) -> list[Arguments]:
        fmt, shape, is_static = _ELEMENTS[p.format], (p.m, p.heads * p.head_size), p.granularity != "token"
        groups = Groups(shape, None if is_static else 1, None if p.granularity == "tensor" else p.head_size)
        target = Target(groups, p.dtype, fmt, (fmt.max,), is_static)
        calls: list[Arguments] = []
        for samples in zip(sampler(target, rng), sampler(target, rng), strict=True):
            slots = (p.m // _PAGE + 2) * _PAGE
            mapping = rng.permutation(slots - 1)[: p.m]  # the last slot stays free, for a -1 that wraps around
            mapping[2::7] = -1
            arguments: dict[str, Any] = {"slot_mapping": mapping.astype(np.int64), "slots": slots}
            if p.page_size:
                arguments = {**p.existing(rng), "slots": p.pages * p.page_size}
            for name, (x, scale) in zip("kv", samples, strict=True):
                arguments[name] = store(x, p.dtype, saturate=True).reshape(p.m, p.heads, p.head_size)
                scale = fitted_scales(target, rng, x) if scale is None else scale
                arguments[f"{name}_scale"] = store(scale, "float32").ravel() if is_static else None
            calls.append(arguments)
        return calls

    return Pattern(build)


def _static(problem: Problem[KvCacheSignature], numerics: Numerics, name: str, rows: Array) -> Expected:
    scale, fmt = problem.values(f"{name}_scale")[None], _ELEMENTS[problem.params.format]
    groups = Groups(rows.shape, None, problem.params.head_size if scale.size > 1 else None)
    quantizer = Quantizer(rows, groups, fmt, scale, True, numerics, fp8.greatest_code(fmt, numerics.fp8_max))
    return replace(quantizer.expected_codes(scale), name=f"{name}_cache", axes=("slot", "column"))


def _expect(problem: Problem[KvCacheSignature], numerics: Numerics, name: str) -> Expected:
    mapping, slots = problem.arguments["slot_mapping"], problem.arguments["slots"]
    return _static(problem, numerics, name, fp8.scatter(problem.values(name), mapping, slots).reshape(slots, -1))


def _paged(problem: Problem[KvCacheSignature], outputs: Outputs, numerics: Numerics) -> Iterator[Comparison]:
    arguments, p = problem.arguments, problem.params
    caches = dict(zip(p.output_tensors, outputs, strict=True))
    for name in "kv":
        x = problem.values(name)[arguments["slot_mapping"] >= 0].reshape(-1, p.heads * p.head_size)
        codes = load(written(arguments, caches[f"{name}_cache"]))
        if p.granularity == "token":
            scaling = Scaling(scaled(_ELEMENTS[p.format], "group", p.head_size))
            scales = load(written(arguments, caches[f"{name}_scale_cache"]))
            for expected, got in Quantizer.of(Estimate(x), scaling, numerics).compare(codes, scales):
                yield replace(expected, name=f"{name}'s {expected.name}"), got
        else:
            yield replace(_static(problem, numerics, name, x), axes=SLOT_AXES), codes
    yield from (untouched(problem, name, cache) for name, cache in caches.items())


class KvCacheQuant(Op[KvCacheSignature]):
    name = "kv_cache_quant"
    signature = KvCacheSignature
    patterns = {name: _pattern(SAMPLERS[name]) for name in ("normal", "outliers", "boundaries", "saturating", "zeros")}
    laid_out = ("k", "v", "k_cache", "v_cache")
    runs_layers = True
    relaxations = {"min_scale": (1e-10, 1e-6), "fp8_max": (224,), "ties": ("away",), **Op.relaxations}

    def served(self) -> Sequence[Mapping[str, int]]:
        return [
            {"heads": model.local_kv_heads(count), "head_size": model.head_size} for model, count in served.shards()
        ]

    def compare(self, problem: Problem[KvCacheSignature], outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        if problem.params.page_size:
            return list(_paged(problem, outputs, numerics))
        expected = problem.once(numerics, lambda: [_expect(problem, numerics, name) for name in "kv"])
        return [(each, load(cache).reshape(len(cache), -1)) for each, cache in zip(expected, outputs, strict=True)]

    def relations(self, problem: Problem[KvCacheSignature], rng: Rng) -> Iterator[Relation]:
        yield shuffled(problem, rng, "m", "tokens")

    def hypotheses(self, problem: Problem[KvCacheSignature], outputs: Outputs) -> Iterator[Hypothesis]:
        arguments = problem.arguments
        k_scale, v_scale, mapping = arguments["k_scale"], arguments["v_scale"], arguments["slot_mapping"]
        if problem.params.page_size:
            yield from misplaced(problem, arguments["slots"])
        else:
            wrapped = problem.changed(slot_mapping=mapping % arguments["slots"])
            yield Hypothesis("takes a slot of -1 for the last one", wrapped)
        if k_scale is None:
            return
        yield Hypothesis("uses k_scale for v_scale", problem.changed(v_scale=k_scale))
        yield Hypothesis("swaps k_scale and v_scale", problem.changed(k_scale=v_scale, v_scale=k_scale))
        yield Hypothesis("multiplies by the scales", problem.changed(k_scale=1 / k_scale, v_scale=1 / v_scale))
        if len(k_scale) > 1:
            yield Hypothesis(
                "uses the first head's scales throughout", problem.changed(k_scale=k_scale[:1], v_scale=v_scale[:1])
            )


OPS = [KvCacheQuant()]
