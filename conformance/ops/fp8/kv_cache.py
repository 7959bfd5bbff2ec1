"""`kv_cache_quant`: keys and values into their slots of an FP8 cache."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.bounds.limits import Expected
from conformance.formats.dtypes import load, store
from conformance.formats.groups import Groups
from conformance.formats.numbers import FP8_FORMATS
from conformance.op.base import Comparison, Hypothesis, Op, Output, Pattern, Problem, Rng
from conformance.op.calls import Arguments, Outputs
from conformance.op.params import DTYPE, Params, choice, count, dimension
from conformance.op.relations import Relation, permuted
from conformance.ops.common.quantizer_inputs import SAMPLERS, Sampler, Target, fitted_scales
from conformance.ops.common.quantizer_model import Quantizer
from conformance.references.numpy import fp8

_PAGE = 16


def _pattern(sampler: Sampler) -> Pattern:
    def build(p: Params, rng: Rng) -> list[Arguments]:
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


def _expect(problem: Problem, numerics: Numerics, name: str) -> Expected:
    arguments, p = problem.arguments, problem.params
    cache = fp8.scatter(problem.values(name), arguments["slot_mapping"], arguments["slots"]).reshape(
        arguments["slots"], -1
    )
    scale, fmt = problem.values(f"{name}_scale")[None], FP8_FORMATS[p.format]
    groups = Groups(cache.shape, None, p.head_size if scale.size > 1 else None)
    quantizer = Quantizer(cache, groups, fmt, scale, True, numerics, fp8.greatest_code(fmt, numerics.fp8_max))
    return replace(quantizer.expected_codes(scale), name=f"{name}_cache", axes=("slot", "column"))


class KvCacheQuant(Op):
    name = "kv_cache_quant"
    params = (
        choice("format", FP8_FORMATS, "e4m3fn"),
        choice("granularity", ("tensor", "head"), "tensor"),
        DTYPE,
        dimension("m", 19, least=0),
        count("heads", 3, label="h", from_source=True),
        count("head_size", 64, label="d", from_source=True),
    )
    arguments = ("k", "v", "k_scale", "v_scale", "slot_mapping", "slots", "format", "granularity")
    patterns = {name: _pattern(SAMPLERS[name]) for name in ("normal", "outliers", "boundaries", "saturating", "zeros")}
    laid_out = ("k", "v")
    looser = {"fp8_max": (224,), **Op.looser}

    def elements(self, p: Params) -> int:
        return int((p.m or 1) * (p.heads or 1) * (p.head_size or 1))

    def read_dimensions(self, arguments: Arguments) -> Mapping[str, Any]:
        return dict(zip(("m", "heads", "head_size"), arguments["k"].shape, strict=True))

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p = problem.params
        shape = (problem.arguments["slots"], p.heads, p.head_size)
        return tuple(Output(f"{name}_cache", shape, f"float8_{p.format}") for name in "kv")

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        expected = problem.once(numerics, lambda: [_expect(problem, numerics, name) for name in "kv"])
        return [(each, load(cache).reshape(len(cache), -1)) for each, cache in zip(expected, outputs, strict=True)]

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        yield permuted("tokens", problem.arguments, rng, ["k", "v", "slot_mapping"], [None, None])

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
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
