"""vLLM's engine. Untested: it is written against the source of vLLM 0.22.1, and has never been run."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from conformance.api import Backend, Unavailable, implements

_CLAIMS: dict[str, Any] = {
    "quantization": ["fp8", "quark", "awq", "compressed-tensors"],
    "quant_method": ["none", "fp8", "quark", "awq", "compressed-tensors"],
    "route": ["weight_only"],
}
# Under a static input scale, this code is exact in FP8 and in INT8.
_PROBE_CODE = 64
# By a part of the name of a scheme's class. The first that matches holds.
_MX_SCHEMES = {
    "mxfp4_fp8": "mxfp4 x e4m3fn",
    "w4a8mxfp4": "mxfp4 x mxfp8_e4m3",
    "mxfp4": "mxfp4 x mxfp4",
    "mxfp6": "mxfp6_e2m3 x mxfp8_e4m3",
    "mxfp8": "mxfp8_e4m3 x mxfp8_e4m3",
}


class VllmEngine(Backend):
    name = "vllm-engine"
    device = "cuda"
    max_workers = 1
    # The model stays in this process, where its layers can be looked at.
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}

    def setup(self) -> None:
        try:
            import vllm
        except ImportError as error:
            raise Unavailable(f"vllm cannot be imported: {error}") from None
        self.vllm, self._engines = vllm, list[Any]()

    def describe(self) -> Mapping[str, str]:
        return {"library": f"vllm {self.vllm.__version__}", "adapter": "untested"}

    def before_case(self) -> None:
        self._release()

    def teardown(self) -> None:
        self._release()

    def _release(self) -> None:
        from vllm.distributed import cleanup_dist_env_and_memory

        while self._engines:
            self._engines.pop().llm_engine.engine_core.shutdown()
        gc.collect()
        cleanup_dist_env_and_memory()

    def configure(
        self, quantization: str | None, kv_cache_dtype: str | None, route: str | None, tensor_parallel_size: int | None
    ) -> dict[str, Any]:
        """`weight_only` forces Marlin, which vLLM otherwise takes only below compute capability 8.9."""
        self.vllm.envs.disable_envs_cache()
        os.environ["VLLM_TEST_FORCE_FP8_MARLIN"] = "1" if route == "weight_only" else "0"
        settings = {"quantization": quantization, "kv_cache_dtype": kv_cache_dtype or "auto"}
        marlin = {"linear_backend": "marlin", "moe_backend": "marlin"} if route == "weight_only" else {}
        return {"settings": {**settings, **marlin, "tensor_parallel_size": tensor_parallel_size or 1}}

    def _start(self, path: str, settings: Mapping[str, Any]) -> Any:
        # A small cache leaves room for the second model of a parity case.
        small = {"max_model_len": 1024, "kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.4}
        scores = {"max_logprobs": -1, "logprobs_mode": "raw_logits"}
        self._engines.append(
            self.vllm.LLM(path, enforce_eager=True, skip_tokenizer_init=True, **small, **scores, **settings)
        )
        return self._engines[-1]

    # Its MoE kernels shuffle their weights, and give no way to see one expert's.
    @implements("load_checkpoint", where="experts == 0", **_CLAIMS)
    def load_checkpoint(
        self, path: str, quantization: str | None, kv_cache_dtype: str | None, route: str | None
    ) -> dict[str, Any]:
        engine = self._start(path, **self.configure(quantization, kv_cache_dtype, route, 1))
        return dict(_layers(engine.apply_model(lambda model: model)[0], engine.model_config.dtype))

    @implements("generate", prepare="configure", **_CLAIMS)
    def generate(
        self, path: str, prompts: list[list[int]], max_new_tokens: int, settings: dict[str, Any]
    ) -> dict[str, Any]:
        engine = self._start(path, settings)
        greedy = self.vllm.SamplingParams(
            temperature=0, max_tokens=max_new_tokens, ignore_eos=True, logprobs=-1, detokenize=False
        )
        outputs = [run.outputs[0] for run in engine.generate([{"prompt_token_ids": ids} for ids in prompts], greedy)]
        logits = [[[step[token].logprob for token in sorted(step)] for step in output.logprobs] for output in outputs]
        return {"tokens": [list(output.token_ids) for output in outputs], "logits": logits}

    @implements("lm_eval", model=["vllm"], prepare="configure", **_CLAIMS)
    def lm_eval(
        self, path: str, evaluate: Callable[..., Any], model: str | None, model_args: Any, settings: dict[str, Any]
    ) -> Any:
        return evaluate("vllm", {"pretrained": path, **settings, **model_args})


def _layers(model: Any, dtype: torch.dtype) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each linear layer, with the fused ones split again, and each attention module's scales."""
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.platforms import current_platform

    for name, module in model.named_modules():
        parent, _, leaf = name.rpartition(".")
        if hasattr(module, "_k_scale_float"):
            scales = {"k": module._k_scale_float, "v": module._v_scale_float}
            yield parent, {"dtype": current_platform.fp8_dtype(), "scales": scales}
        elif isinstance(module, LinearBase):
            leaves = getattr(model, "packed_modules_mapping", {}).get(leaf, [leaf])
            widths = module.output_partition_sizes if len(leaves) > 1 else [sum(module.output_partition_sizes)]
            for index, shard in enumerate(leaves):
                rows = slice(sum(widths[:index]), sum(widths[: index + 1]))
                yield f"{parent}.{shard}", _report(module, rows, dtype)


def _report(module: Any, rows: slice, dtype: torch.dtype) -> dict[str, Any]:
    method = getattr(module, "scheme", module.quant_method)
    stored = next(getattr(module, name) for name in ("qweight", "weight_packed", "weight") if hasattr(module, name))
    scheme, scales = _scheme(method, stored), {}
    # Marlin and MX kernels permute their scales.
    if stored.dtype.itemsize == 1 and stored.dtype != torch.uint8 and not scheme.startswith("mx"):
        if hasattr(module, "weight_scale_inv"):
            scale = module.weight_scale_inv[rows.start // 128 : -(-rows.stop // 128)]
        else:
            scale = module.weight_scale if module.weight_scale.numel() == 1 else module.weight_scale[rows]
        scales = {"weight": scale, "input": getattr(module, "input_scale", None)}
    details = {"quant_method": type(module.quant_method).__name__, "scheme_class": type(method).__name__}
    weight = partial(_weight, module, rows, dtype, scales.get("input"))
    return {"scheme": scheme, "dtype": stored.dtype, "scales": scales, "weight": weight, "details": details}


def _scheme(method: Any, stored: torch.Tensor) -> str:
    kind = type(method).__name__.lower()
    if "ocp_mx" in kind:
        return " x ".join(filter(None, [method.weight_dtype, method.input_dtype]))
    if mx := next((scheme for part, scheme in _MX_SCHEMES.items() if part in kind), None):
        return mx
    if "fp4" in kind:
        return "nvfp4" if "a16" in kind or getattr(method, "use_a16", False) else "nvfp4 x nvfp4"
    if "wna16" in kind:
        return f"int{method.quant_type.size_bits}"
    if stored.dtype == torch.int32:
        return "e4m3fn" if "fp8" in kind else "int4"
    name = str(stored.dtype).removeprefix("torch.").removeprefix("float8_")
    return f"{name} x {name}" if stored.dtype.itemsize == 1 else "unquantized"


@torch.inference_mode()
def _weight(module: Any, rows: slice, dtype: torch.dtype, input_scale: torch.Tensor | None) -> torch.Tensor:
    """The layer times an identity matrix, which works however a kernel has packed its weights."""
    size = 1.0 if input_scale is None else _PROBE_CODE * float(input_scale.max())
    identity = torch.eye(module.input_size_per_partition, dtype=dtype, device="cuda") * size
    return module.quant_method.apply(module, identity, None).float().T[rows] / size
