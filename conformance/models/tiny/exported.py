"""Tiny checkpoints that amd-quark calibrates, quantizes and exports."""

import os
import shutil
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance.api import Unavailable
from conformance.models.tiny.model import VOCABULARY, random_model


@dataclass(frozen=True)
class Export:
    """`scheme` is one of Quark's templates, and `layout` its `custom_mode`."""

    kind: str
    scheme: str
    layout: str = "quark"
    kv_cache: bool = False
    excluded: tuple[str, ...] = ()
    pack_method: str = "reorder"


_MX = {"mxfp4": "mxfp4", "mxfp4-fp6": "mxfp4_mxfp6_e2m3", "mxfp6": "mxfp6_e3m2"}
EXPORTS = {
    "quark-llama-fp8": Export("llama", "fp8", kv_cache=True),
    "quark-llama-as-fp8": Export("llama", "fp8", "fp8", kv_cache=True),
    "quark-llama-ptpc": Export("llama", "ptpc_fp8"),
    "quark-llama-int8": Export("llama", "int8", excluded=("*.0.self_attn.o_proj",)),
    "quark-llama-int4": Export("llama", "int4_wo_32", pack_method="order"),
    "quark-llama-uint4": Export("llama", "uint4_wo_64"),
    "quark-llama-as-awq": Export("llama", "uint4_wo_128", "awq"),
    "quark-llama-nvfp4": Export("llama", "nvfp4"),
    **{f"quark-llama-{name}": Export("llama", scheme) for name, scheme in _MX.items()},
    **{f"quark-moe-{name}": Export("qwen2_moe", scheme) for name, scheme in _MX.items()},
    "quark-moe-fp8": Export("qwen2_moe", "fp8"),
    "quark-moe-ptpc": Export("qwen2_moe", "ptpc_fp8"),
    "quark-moe-int8": Export("qwen2_moe", "int8"),
    "quark-moe-uint4": Export("qwen2_moe", "uint4_wo_32"),
}


def export_all(host: object, folder: Path) -> None:
    """Runs in a worker of its own."""
    os.environ.setdefault("QUARK_DISABLE_COMPILE", "1")
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # Quark looks for ninja
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # and leaves logs where it stands
        try:
            import quark.torch  # noqa: F401
        except Exception as error:
            raise Unavailable(f"amd-quark cannot be imported: {type(error).__name__}: {error}") from None
        for name, export in EXPORTS.items():
            _export(export, Path(scratch) / name, folder / name)


def _export(export: Export, source: Path, target: Path) -> None:
    import torch
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.quantization.config.config import AWQConfig
    from quark.torch.utils.llm.model_preparation import preprocess_for_quantization
    from transformers import AutoModelForCausalLM

    random_model(export.kind, faint_values=export.kv_cache).save(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    if export.kind == "qwen2_moe":
        preprocess_for_quantization(model)
    config = LLMTemplate.get(export.kind).get_config(export.scheme, kv_cache_scheme="fp8" if export.kv_cache else None)
    config.exclude = [*config.exclude, *export.excluded]
    quantizer = ModelQuantizer(config)
    tokens = torch.randint(VOCABULARY, (1, 64), generator=torch.Generator().manual_seed(0))
    calibration: Any = list(tokens)
    model = quantizer.freeze(quantizer.quantize_model(model, torch.utils.data.DataLoader(calibration)))
    if export.layout == "awq":  # the exporter asks for it; the search for smoothing factors changes no layout
        model.quant_config.algo_config = [AWQConfig()]
    with torch.no_grad():
        export_safetensors(model, target, custom_mode=export.layout, pack_method=export.pack_method)
    for file in source.glob("tokenizer*"):
        shutil.copy(file, target)
    if export.layout == "awq":
        _restore_names(target / "model.safetensors")


def _restore_names(file: Path) -> None:
    """Since transformers 5.6, Quark's AWQ export adds a `q` to the names of plain weights, and in 5.17 to others."""
    from safetensors.torch import load, save_file

    tensors = load(file.read_bytes())
    for name in list(tensors):
        layer, _, part = name.rpartition(".")
        if part in ("qscales", "qqzeros") or (part == "qweight" and tensors[name].is_floating_point()):
            tensors[f"{layer}.{part[1:]}"] = tensors.pop(name)
    save_file(tensors, file, {"format": "pt"})
