"""A small engine whose loading steps can be replaced one at a time."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from conformance.api import Backend, implements
from conformance.formats import load, store
from conformance.models.architecture import Product, build_model, greedy
from conformance.models.plan import Plan
from conformance.models.reference import Reference
from conformance.references.checkpoint.layers import Layer
from conformance.references.checkpoint.quantize import quantize_dequantize
from conformance.references.checkpoint.schemes import Scheme, Spec
from conformance.references.checkpoint.weights import Weights

FP8 = Spec("e4m3fn", "tensor")
Loaded = tuple[Scheme, Weights]


def to_fp8(values: Any, scale: float, like: Weights) -> Weights:
    return replace(like, spec=FP8, data=store(values / scale, "e4m3fn", saturate=True), scale=np.full((1, 1), scale))


class Loader(Backend):
    """Loads every layer as it is stored, and computes in the checkpoint's dtype."""

    cache_dtype = "float8_e4m3fn"

    def layer(self, plan: Plan, layer: Layer) -> Loaded:
        return layer.scheme, layer.read()

    def kv_scales(self, plan: Plan) -> dict[str, tuple[float, float]]:
        return plan.checkpoint.kv_scales()

    def report(self, scheme: Scheme, weights: Weights) -> dict[str, Any]:
        scales = {"weight": weights.scale, "input": weights.input_scale}
        return {"scheme": scheme, "dtype": weights.data.dtype, "scales": scales, "weight": weights.dequantized}

    @implements("load_checkpoint")
    def load_checkpoint(self, path: str, kv_cache_dtype: str | None) -> dict[str, Any]:
        plan = Plan(Path(path))
        reports = {name: self.report(*self.layer(plan, layer)) for name, layer in plan.checkpoint.layers.items()}
        for owner, (k, v) in self.kv_scales(plan).items():
            reports[owner] = {"dtype": self.cache_dtype, "scales": {"k": k, "v": v}}
        return reports

    @implements("generate")
    def generate(self, path: str, prompts: list[list[int]], max_new_tokens: int, kv_cache_dtype: str | None) -> Any:
        executor = _Executor(Plan(Path(path), kv_cache_dtype=kv_cache_dtype), self)
        return greedy(build_model(executor), prompts, max_new_tokens)


class _Executor(Reference):
    def __init__(self, plan: Plan, loader: Loader) -> None:
        super().__init__(plan)
        self._loader, self.kv_scales = loader, loader.kv_scales(plan)

    def product(self, layer: Layer) -> Product:
        scheme, weights = self._loader.layer(self.plan, layer)

        def narrow(values: Any) -> Any:
            return load(store(values, self.plan.checkpoint.dtype))

        def multiply(x: torch.Tensor) -> torch.Tensor:
            values = narrow(x.numpy())
            if scheme.activation:
                values = quantize_dequantize(values, scheme.activation, weights.input_scale, weights.input_zero)
            return torch.from_numpy(narrow(values @ matrix.T)).float()

        matrix = narrow(weights.dequantized())
        return multiply
