"""Hugging Face transformers as an engine: `from_pretrained`, with the quantization support that it brings."""

import os
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from conformance.api import Backend, Unavailable, implements

# AWQ and compressed-tensors need further packages.
_CLAIMS: dict[str, Any] = {"quant_method": ["none", "fp8", "quark", "gguf"]}
_MX = {"fp4": "mxfp4", "fp6_e2m3": "mxfp6_e2m3", "fp6_e3m2": "mxfp6_e3m2", "fp8_e4m3": "mxfp8_e4m3"}


class Transformers(Backend):
    name = "transformers"
    env = {"QUARK_DISABLE_COMPILE": "1"}

    def setup(self) -> None:
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # Quark looks for ninja
        try:
            import transformers
        except ImportError as error:
            raise Unavailable(f"{error}; it comes with quant-conformance[models]") from None
        self.library = transformers

    def describe(self) -> Mapping[str, str]:
        return {"library": f"transformers {self.library.__version__}"}

    def _load(self, kind: Any, path: str, **options: Any) -> Any:
        place = Path(path)
        if file := place if place.is_file() else next(place.glob("*.gguf"), None):
            return kind.from_pretrained(file.parent, gguf_file=file.name, **options)
        return kind.from_pretrained(place, trust_remote_code=False, **options)

    def _model(self, path: str) -> Any:
        torch.manual_seed(0)  # what it does not find in a checkpoint, it makes up
        return self._load(self.library.AutoModelForCausalLM, path, dtype="auto").eval()

    # Its GGUF loader renames and reorders the tensors, so they cannot be reported by the file's names.
    @implements("load_checkpoint", quant_method=["none", "fp8", "quark"])
    def load_checkpoint(self, path: str) -> dict[str, Any]:
        model = self._model(path)
        mixtral = model.config.model_type == "mixtral"
        return {name: layer for at, module in model.named_modules() for name, layer in _layers(at, module, mixtral)}

    @implements("generate", **_CLAIMS)
    def generate(self, path: str, prompts: list[list[int]], max_new_tokens: int) -> dict[str, Any]:
        model = self._model(path)
        wanted = {"max_new_tokens": max_new_tokens, "output_logits": True, "return_dict_in_generate": True}
        model.generation_config = self.library.GenerationConfig(**wanted)
        inputs = [torch.tensor([prompt]) for prompt in prompts]
        runs = [model.generate(ids, attention_mask=torch.ones_like(ids)) for ids in inputs]
        return {
            "tokens": [run.sequences[0, -max_new_tokens:] for run in runs],
            "logits": [torch.cat(run.logits) for run in runs],
            # Of a GGUF file's layers none has the file's name, so none is asked for.
            "layers": {
                name: partial(_apply, each, model.dtype) for name, each in model.named_modules() if _is_linear(each)
            },
        }

    @implements("lm_eval", model=["hf"], **_CLAIMS)
    def lm_eval(self, path: str, evaluate: Callable[..., Any], model: str | None, model_args: dict[str, Any]) -> Any:
        from lm_eval.models.huggingface import HFLM

        tokenizer = self._load(self.library.AutoTokenizer, path)
        return evaluate(HFLM(pretrained=self._model(path), tokenizer=tokenizer, **{"batch_size": 32, **model_args}))


def _is_linear(module: Any) -> bool:
    return isinstance(module, torch.nn.Linear) or getattr(module, "weight_quantizer", None) is not None


def _apply(module: Any, dtype: torch.dtype, x: torch.Tensor) -> Any:
    """The layer's product alone: without its bias, and without Quark's quantizer of keys and values."""
    apart = {name: part for name in ("bias", "output_quantizer") if (part := getattr(module, name, None)) is not None}
    for name in apart:
        setattr(module, name, None)
    try:
        return module(x.to(dtype)[None])[0]  # Quark finds the tokens on a batch's second axis
    finally:
        for name, part in apart.items():
            setattr(module, name, part)


def _layers(name: str, module: Any, mixtral: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    if getattr(module, "weight_quantizer", None) is not None:
        yield name, _quark_layer(module)
    elif isinstance(module, torch.nn.Linear):
        yield name, _plain_layer(module.weight)
    elif type(module).__name__ == "Conv1D":
        yield name, _plain_layer(module.weight.T)
    elif isinstance(getattr(module, "gate_up_proj", None), torch.Tensor):
        stack = name.replace(".mlp.", ".block_sparse_moe.") if mixtral else name
        leaves = ("w1", "w3", "w2") if mixtral else ("gate_proj", "up_proj", "down_proj")
        for expert, (gate_up, down) in enumerate(zip(module.gate_up_proj, module.down_proj, strict=True)):
            for leaf, weight in zip(leaves, (*gate_up.chunk(2), down), strict=True):
                yield f"{stack}.{expert}.{leaf}", _plain_layer(weight)
    elif hasattr(module, "k_proj") and hasattr(module, "v_proj"):
        quantizers = {side: getattr(getattr(module, f"{side}_proj"), "output_quantizer", None) for side in "kv"}
        yield name, {"scales": {side: getattr(quantizer, "scale", None) for side, quantizer in quantizers.items()}}


def _plain_layer(weight: torch.Tensor) -> dict[str, Any]:
    return {"scheme": "unquantized", "dtype": weight.dtype, "weight": weight}


def _quark_layer(module: Any) -> dict[str, Any]:
    sides = {"weight": module.weight_quantizer, "input": module.input_quantizer}
    formats = {role: _quark_format(quantizer) for role, quantizer in sides.items() if quantizer is not None}
    scaled = (role for role, format in formats.items() if format in ("e4m3fn", "e5m2", "int8"))
    return {
        "scheme": " x ".join(formats.values()),
        "dtype": module.weight.dtype,
        "scales": {role: getattr(sides[role], "scale", None) for role in scaled},
        "weight": lambda: module._get_qweight(module.weight),
        "details": {"module": type(module).__name__},
    }


def _quark_format(quantizer: Any) -> str:
    if isinstance(quantizer, torch.nn.Sequential):  # the elements' stage, and then their scales'
        return "nvfp4"
    spec = quantizer.qspec
    name = str(spec.dtype.value)
    return _MX[name] if spec.scale_format == "e8m0" else {"fp8_e4m3": "e4m3fn", "fp8_e5m2": "e5m2"}.get(name, name)
