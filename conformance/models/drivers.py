"""The model ops inside a backend's worker: through its own method, or through the runner over its kernels."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from conformance.cases import KERNELS_KEY, Declined
from conformance.executors.host import Host
from conformance.executors.tensors import to_numpy
from conformance.formats import Array, decode_e8m0, load
from conformance.models.architecture import build_model, greedy
from conformance.models.kernels import Kernels
from conformance.models.layerwise.recording import Functions, Recorder, answers
from conformance.models.loaded import Report, compare_reports, judge_loaded
from conformance.models.noise import Noise
from conformance.models.plan import Plan
from conformance.models.results import Run
from conformance.models.routes import KernelExecutor, Route
from conformance.op import Arguments, Refuted, Verdict
from conformance.ops import get_op
from conformance.ops.models import GENERATE, LM_EVAL, LOAD_CHECKPOINT
from conformance.references.checkpoint.layers import Layer


class _Backend:
    """The backend under test, for one call of a model op."""

    def __init__(self, host: Host, key: int, arguments: Arguments) -> None:
        self.host, self.key, self.arguments, self.plan = host, key, arguments, Plan.of(arguments)
        self.executor = KernelExecutor(self.plan, Kernels(host)) if key == KERNELS_KEY else None
        self.functions: Functions = {}
        layers = self.plan.checkpoint.layers.values()
        if self.executor and not (self.plan.kv_cache_dtype or any(self.plan.scheme(layer).weight for layer in layers)):
            raise Declined(
                "unsupported", "nothing in this model is quantized, so no kernel would run; set quantization"
            )

    def engine(self, **changed: Any) -> Any:
        arguments = {**self.arguments, **changed}
        result = self.host.guarded(
            "", self.host.prepared(self.key, {key: arguments[key] for key in arguments if key[0] != "_"})
        )
        self.host.synchronize()
        return result

    def model(self) -> Any:
        """On its kernels."""
        assert self.executor is not None
        recorder = Recorder(self.executor)
        self.functions = recorder.functions
        return build_model(recorder)

    def layer(self, name: str, *arguments: torch.Tensor) -> list[Array]:
        """The outputs of one of its `functions`."""
        given: list[Any] = [argument.to(self.host.device, copy=True) for argument in arguments]
        if self.executor:
            result = self.functions[name](*given)
        else:
            given = list(map(to_numpy, given)) if self.host.backend.arrays == "numpy" else given
            result = self.host.guarded(f"the layer {name}", partial(self.functions[name], *given))
            self.host.synchronize()
        outputs = [_values(each).astype(np.float32) for each in (result if isinstance(result, tuple) else [result])]
        layer, x = self.plan.checkpoint.layers.get(name), arguments[0]
        wanted = [(len(x), layer.shape[0])] if layer else [each.shape for each in arguments[: 1 + (x.dim() == 3)]]
        if [output.shape for output in outputs] != wanted:
            got, expected = ([list(shape) for shape in each] for each in ([each.shape for each in outputs], wanted))
            raise Refuted("contract", "a layer's output has the wrong shape", f"{name}: got {got}, expected {expected}")
        return outputs

    @property
    def noise(self) -> Noise:
        if self.executor is None:
            return Noise.of([self.plan.checkpoint.dtype], [self.host.methods[self.key][1].numerics], engine=True)
        return Noise.of(self.executor.dtypes, self.executor.kernels.numerics, fnuz=self.executor.kernels.fnuz)

    def run(self, outcome: Any) -> Run:
        if self.executor is None:
            return Run(outcome, self.plan, self.noise, layers=tuple(self.functions))
        kernels, plan = self.executor.kernels, replace(self.plan, weight_only=tuple(self.executor.weight_only))
        if not kernels.counts:
            raise Declined("unsupported", "no kernel of this backend has a part in this case")
        details = {"kernel_calls": dict(kernels.counts), "routes": dict(self.executor.ways)}
        return Run(outcome, plan, self.noise, kernels.audit, details, tuple(self.functions))


# The backend of the last run, until its layers have been asked for. They must be the very ones that the model ran on.
_waiting: list[_Backend] = []


def drive(op: str, host: Host, key: int, arguments: Arguments) -> Run:
    function = {LOAD_CHECKPOINT: load_checkpoint, GENERATE: generate, LM_EVAL: lm_eval}[get_op(op)]
    _waiting.clear()
    with np.errstate(all="ignore"), torch.no_grad():
        backend = _Backend(host, key, arguments)
        run = backend.run(function(backend))
    _waiting.extend([backend] if run.layers else [])
    return run


def drive_layers(inputs: Path | None) -> Run:
    """The `Answer` of each layer of the last run to the `inputs`, if there are any. Its model is then let go."""
    backend = _waiting.pop()
    with np.errstate(all="ignore"), torch.no_grad():
        return backend.run(answers(backend.functions, inputs, backend.layer) if inputs else {})


def load_checkpoint(backend: _Backend) -> Verdict:
    plan, other = backend.plan, backend.arguments["_same_as"]
    reports = _reports(backend, plan)
    verdict = judge_loaded(plan, reports, backend.noise, backend.arguments["_expect"])
    if other is None or not verdict.measure.passed:
        return verdict
    return compare_reports(reports, _reports(backend, replace(plan, path=other))) or verdict


def _reports(backend: _Backend, plan: Plan) -> dict[str, Report]:
    if backend.executor is None:
        return _engine_reports(backend.host, backend.engine(path=str(plan.path)))
    executor = backend.executor if plan is backend.plan else KernelExecutor(plan, backend.executor.kernels)
    reports = {name: _kernel_report(executor, layer) for name, layer in plan.checkpoint.layers.items()}
    stored = plan.checkpoint.kv_scales()
    for owner in plan.checkpoint.attention_modules:
        reports[owner] = Report(scales=dict(zip("kv", np.array(stored.get(owner, (1.0, 1.0))), strict=True)))
    return reports


def _kernel_report(executor: KernelExecutor, layer: Layer) -> Report:
    """The weight is left to be worked out when it is asked for, so that one layer at a time is in memory."""
    if executor.plan.scheme(layer).weight is None:
        return Report(dtype=layer.dtype, weight=lambda: layer.read().dequantized())
    route = executor.route(layer, weight_alone=True)
    operand, scales = route.operand, {}
    if operand.scale is not None:
        scales["weight"] = _scale(operand.scale.T if operand.spec.family == "int4" else operand.scale)
    if route.input_scale is not None:
        scales["input"] = np.array(route.input_scale * (1 + route.tools.fnuz))
    again = partial(Route.of, route.tools, route.way, layer, route.scheme)
    dtype = str(operand.data.dtype).removeprefix("torch.")
    given_as = route.tools.dtype if executor.plan.on_load(layer) else None
    return Report(str(route.scheme), dtype, scales, lambda: _values(again().weight()), {"route": route.way}, given_as)


def _engine_reports(host: Host, result: Any) -> dict[str, Report]:
    if not (isinstance(result, Mapping) and all(isinstance(layer, Mapping) for layer in result.values())):
        raise Refuted(
            "contract", "load_checkpoint returns no dict of a dict for each layer", f"got {type(result).__name__}"
        )

    def weight(given: Any) -> Array | None:
        given = host.guarded("", given) if callable(given) else given
        return None if given is None else _values(given)

    return {
        str(name): Report(
            str(layer.get("scheme", Report.scheme)),
            str(layer.get("dtype", "")).removeprefix("torch."),
            {role: _scale(scale) for role, scale in (layer.get("scales") or {}).items() if scale is not None},
            partial(weight, layer.get("weight")),
            layer.get("details") or {},
        )
        for name, layer in result.items()
    }


def _array(given: Any) -> Array:
    return (
        to_numpy(given.reshape(-1).contiguous()).reshape(given.shape)
        if isinstance(given, torch.Tensor)
        else np.asarray(given)
    )


def _values(given: Any) -> Array:
    try:
        return load(_array(given))
    except (TypeError, ValueError) as error:
        raise Refuted("contract", "returns something that is no tensor", str(error)) from None


def _scale(given: Any) -> Array:
    return decode_e8m0(_array(given)) if str(getattr(given, "dtype", "")).endswith("uint8") else _values(given)


def generate(backend: _Backend) -> tuple[Array, Array | None]:
    """`tokens[prompt, step]` and, if the backend gives them, `logits[prompt, step, token]`."""
    prompts, count = backend.arguments["prompts"], backend.arguments["max_new_tokens"]
    result = greedy(backend.model(), prompts, count) if backend.executor else backend.engine()
    result = result if isinstance(result, Mapping) else {"tokens": result}
    if (layers := result.get("layers")) is not None:
        if not (isinstance(layers, Mapping) and all(map(callable, layers.values()))):
            raise Refuted("contract", "generate's layers are no dict of functions", f"got {type(layers).__name__}")
        backend.functions = {str(name): function for name, function in layers.items()}
    try:
        tokens = np.array([_values(row) for row in result["tokens"]]).astype(np.int64)
        logits = (
            None if result.get("logits") is None else np.array([_values(row) for row in result["logits"]], np.float32)
        )
    except (KeyError, TypeError, ValueError) as error:
        raise Refuted("contract", "generate returns no list of tokens for each prompt", repr(error)) from None
    for name, array, axes in (("tokens", tokens, 2), ("logits", logits, 3)):
        if array is not None and (array.ndim != axes or array.shape[:2] != (len(prompts), count)):
            detail = f"got {list(array.shape)} for {len(prompts)} prompts and {count} steps"
            raise Refuted("contract", f"generate returns {name} of the wrong shape", detail)
    return tokens, logits


def lm_eval(backend: _Backend) -> Any:
    evaluation = backend.arguments["_evaluation"]
    evaluate = evaluation.evaluator()
    if backend.executor:
        return evaluation.scores(evaluate(evaluation.wrap(backend.model(), backend.plan.checkpoint.path)))
    return evaluation.scores(backend.engine(evaluate=evaluate, model_args=evaluation.arguments()))
