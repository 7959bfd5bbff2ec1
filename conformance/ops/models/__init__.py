"""The ops on whole models. They only describe cases, which the engine hands to `conformance.models`."""

from pathlib import Path
from types import FunctionType
from typing import Any

from conformance.op import Op, Pattern
from conformance.op.signature import Objections, Signature, Tensors, choice, count, flag, number
from conformance.ops.models.params import KV_CACHE_DTYPE, QUANTIZATION, Expectations, Settings, Text
from conformance.references.checkpoint.schemes import METHODS

ROUTES = ("native", "emulated", "weight_only")

# A case's input is its checkpoint, which is no pattern's to build.
_CHECKPOINT = Pattern(lambda p, rng: {})


class ModelSignature(Signature):
    """`folder` is what the case's paths are relative to."""

    path: str = Text.field()
    quantization: str | None = QUANTIZATION
    kv_cache_dtype: str | None = KV_CACHE_DTYPE
    route: str | None = choice(ROUTES, None)
    tensor_parallel_size: int | None = count(label="tp", claimable=True)
    # The checkpoint decides these two. They are there for an engine to claim.
    quant_method: str | None = choice(METHODS, None, from_source=True, argument=False, since=METHODS)
    experts: int | None = count(least=0, from_source=True)
    folder = Path()

    def inputs(self) -> Tensors:
        return {"path": str}

    def rules(self) -> Objections:
        if not self.path:
            yield "path", "a model op needs a path: a folder, a GGUF file, a Hub repo or tiny:NAME"
        for name in filter(self.is_set, ("quant_method", "experts")):
            yield name, f"the checkpoint decides {name}; leave it out"


class LoadSignature(ModelSignature, append=True):
    same_as: str | None = Text.field(label="as_")
    expect: str | None = Expectations.field(label="expect_")


class GenerateSignature(ModelSignature, append=True):
    prompt: str | None = Text.field()
    max_new_tokens: int | None = count(label="new")

    def inputs(self) -> Tensors:
        return {"path": str, "prompts": list, "max_new_tokens": int}


class LmEvalSignature(ModelSignature, append=True):
    task: str = Text.field("perplexity")
    include_path: str | None = Text.field()
    metric: str | None = Text.field()
    num_fewshot: int | None = count(label="shots", least=0)
    limit: int | None = count()
    model: str | None = Text.field(claimable=True, argument=True)
    model_args: str | None = Settings.field(argument=True)
    expected: float | None = number()
    tolerance: float | None = number()
    expected_only: bool | None = flag()

    def inputs(self) -> Tensors:
        return {"path": str, "evaluate": FunctionType}

    def rules(self) -> Objections:
        yield from super().rules()
        if (self.expected is None) != (self.tolerance is None):
            yield "expected", "expected and tolerance go together"
        if self.expected_only and self.expected is None:
            yield "expected_only", "expected_only needs expected and tolerance"
        if "," in self.task and (self.expected or self.metric):
            yield "task", "expected and metric go with a single task"


class ModelOp(Op[Any]):
    """An engine implements it itself. A backend with kernels alone gets it through the harness's runner."""

    common = ()
    laid_out = ()
    variant = "quantization"
    relaxations = {}

    def objections(self, p: ModelSignature, pattern: str) -> Objections:
        yield from p.rules()
        if not pattern:
            yield "path", f"{self.name} takes a path, not a source"


class LoadCheckpoint(ModelOp):
    name = "load_checkpoint"
    signature = LoadSignature
    patterns = {"layers": _CHECKPOINT}


class Generate(ModelOp):
    name = "generate"
    signature = GenerateSignature
    patterns = {"greedy": _CHECKPOINT}


class LmEval(ModelOp):
    name = "lm_eval"
    signature = LmEvalSignature
    patterns = {"score": _CHECKPOINT}


OPS: list[Op] = [LoadCheckpoint(), Generate(), LmEval()]
LOAD_CHECKPOINT, GENERATE, LM_EVAL = OPS
