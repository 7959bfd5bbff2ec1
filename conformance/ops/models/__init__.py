"""The ops on whole models. They only describe cases: `conformance.models` is loaded when one runs."""

import importlib
from collections.abc import Iterator
from typing import Any

from conformance.op.base import Op, Pattern
from conformance.op.params import Param, Params, choice, count, flag, number
from conformance.ops.models.params import KV_CACHE_DTYPE, QUANTIZATION, Expectations, Settings, Text
from conformance.references.checkpoint.schemes import METHODS

ROUTES = ("native", "emulated", "weight_only")
# A backend with none of these cannot run any quantized layer.
LAYER_KERNELS = (
    "scaled_mm", "fp8_weight_matmul", "fp8_dequant", "mx_matmul", "mx_dequant", "nvfp4_dequant", "awq_matmul",
    "awq_moe", "awq_dequant", "int4_dequant", "gguf_matmul", "gguf_matvec", "gguf_dequant", "kv_cache_quant",
)  # fmt: skip

_PARAMS = (
    Text("path", "text"),
    QUANTIZATION,
    KV_CACHE_DTYPE,
    choice("route", ROUTES, None),
    count("tensor_parallel_size", label="tp", claimable=True),
    # The checkpoint decides these two. They are there for an engine to claim.
    choice("quant_method", METHODS, None, from_source=True),
    count("experts", least=0, from_source=True),
)
_OPTIONAL = {name: name for name in ("quantization", "kv_cache_dtype", "route", "tensor_parallel_size")}


def _pattern(examiner: str) -> Pattern:
    def late(module: str, name: str) -> Any:
        return lambda *arguments: getattr(importlib.import_module(f"conformance.models.{module}"), name)(*arguments)

    return Pattern(late("plan", "locate_case"), examiner=late("examine", examiner))


class ModelOp(Op):
    """An engine implements it itself. A backend with kernels alone gets it through the harness's runner."""

    common = ()
    laid_out = ()
    variant = "quantization"
    looser = {}

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        if not p.path:
            yield "path", f"{self.name} needs a path: a folder, a GGUF file, a Hub repo or tiny:NAME"
        if not pattern:
            yield "path", f"{self.name} takes a path, not a source"
        for name in ("quant_method", "experts"):
            if getattr(p, name) is not None:
                yield name, f"the checkpoint decides {name}; leave it out"

    def elements(self, p: Params) -> int:
        return 1


class LoadCheckpoint(ModelOp):
    name = "load_checkpoint"
    params = (*_PARAMS, Text("same_as", "text", label="as_"), Expectations("expect", "text", label="expect_"))
    arguments = ("path",)
    optional = _OPTIONAL
    patterns = {"layers": _pattern("load_checkpoint")}


class Generate(ModelOp):
    name = "generate"
    params = (*_PARAMS, Text("prompt", "text"), count("max_new_tokens", label="new"))
    arguments = ("path", "prompts", "max_new_tokens")
    optional = _OPTIONAL
    patterns = {"greedy": _pattern("generate")}


class LmEval(ModelOp):
    name = "lm_eval"
    params: tuple[Param, ...] = (
        *_PARAMS,
        Text("task", "text", "perplexity"),
        Text("include_path", "text"),
        Text("metric", "text"),
        count("num_fewshot", label="shots", least=0),
        count("limit"),
        Text("model", "text", claimable=True),
        Settings("model_args", "text"),
        number("expected"),
        number("tolerance"),
        flag("expected_only"),
    )
    arguments = ("path", "evaluate")
    optional = {**_OPTIONAL, "model": "model", "model_args": "model_args"}
    patterns = {"score": _pattern("lm_eval")}

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        yield from super().objections(p, pattern)
        if (p.expected is None) != (p.tolerance is None):
            yield "expected", "expected and tolerance go together"
        if p.expected_only and p.expected is None:
            yield "expected_only", "expected_only needs expected and tolerance"
        if "," in p.task and (p.expected or p.metric):
            yield "task", "expected and metric go with a single task"


OPS = [LoadCheckpoint(), Generate(), LmEval()]
