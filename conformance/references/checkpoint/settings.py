"""A checkpoint's config files, which can be read without its weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from conformance.errors import InputError
from conformance.references.checkpoint.configs import Config
from conformance.references.checkpoint.dialects import read_config
from conformance.references.checkpoint.tensors import read_json

# Where tools keep their settings if config.json lacks them, and the method of those that name none.
SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": None,
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_TEXT_KEYS = ("text_config", "llm_config", "language_config")


def read_settings(folder: Path) -> tuple[dict[str, Any], Config]:
    """config.json, with a multimodal model's settings for text laid over it, and how the model is quantized."""
    whole = read_json(folder / "config.json")
    text: dict[str, Any] = next((whole[key] for key in _TEXT_KEYS if isinstance(whole.get(key), dict)), {})
    settings = whole | {key: value for key, value in text.items() if value is not None}
    source, stated = _stated(folder, settings)
    if isinstance(stated, dict) and "expert_dtype" in settings:
        stated = {"expert_dtype": settings["expert_dtype"], **stated}
    try:
        config = read_config(stated)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    if stated:
        return settings, config
    hints = [f"the key {key!r}" for key, value in settings.items() if value and ("quant" in key or "compress" in key)]
    hints += [f"the file {file.name}" for file in sorted(folder.glob("*quant*.json"))]
    return settings, replace(
        config, unknown=tuple(hint for hint in hints if "config" in hint or "quantization" in hint)
    )


def _stated(folder: Path, settings: dict[str, Any]) -> tuple[Path, Any]:
    source = folder / "config.json"
    if isinstance(own := settings.get("quantization"), dict) and "bits" in own:
        return source, {"quant_method": "mlx", **own}
    if stated := settings.get("quantization_config") or settings.get("compression_config"):
        is_modelopt = isinstance(stated, dict) and "quant_algo" in stated
        return source, stated | {"quant_method": "modelopt"} if is_modelopt else stated
    for name, method in SIDE_FILES.items():
        if (folder / name).is_file():
            content = read_json(folder / name)
            inner = content.get("quantization")
            return folder / name, {"quant_method": method, **(inner if isinstance(inner, dict) else content)}
    return source, None
