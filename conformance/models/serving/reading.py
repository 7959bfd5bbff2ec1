"""From a path or a Hub repo to what serving its model asks of a backend. No weight is read or fetched."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conformance.api import Unavailable
from conformance.errors import InputError
from conformance.files import hub
from conformance.models.locate import REPO, locate
from conformance.models.plan import check_quantization
from conformance.models.serving import gguf
from conformance.models.serving.attention import add_attention
from conformance.models.serving.decoder import Decoder
from conformance.models.serving.keys import Keys
from conformance.models.serving.naming import Schemes
from conformance.models.serving.steps import Model, Options
from conformance.references.checkpoint.configs import Config
from conformance.references.checkpoint.reader import open_checkpoint
from conformance.references.checkpoint.schemes import FP8_CACHE
from conformance.references.checkpoint.settings import SIDE_FILES, read_settings

_WITHOUT_OPS = {"linear attention": r"linear_.*|full_attention_interval", "Mamba": r".*(mamba|ssm)_.*|hybrid_.*"}


def read_model(path: str, options: Options) -> Model:
    """Raises `InputError` for what cannot be read, or cannot be sharded so."""
    if options.route == "emulated":
        raise InputError("--shapes-only runs the kernels that form the products, which --route emulated leaves out")
    try:
        place = _locate(path)
    except Unavailable as reason:
        raise InputError(f"{path}: {reason}") from None
    if place.suffix.lower() == ".gguf" or (not (place / "config.json").exists() and any(place.glob("*.gguf"))):
        return _from_gguf(path, place, options)
    if place.is_file() and place.name != "config.json":
        raise InputError(f"{path}: --shapes-only reads a file named config.json, its folder, or a GGUF file")
    return from_config(path, *read_settings(place.parent if place.is_file() else place), options)


def _locate(path: str) -> Path:
    local, repo = Path(path).expanduser(), REPO.fullmatch(path)
    if not repo or local.parent.is_dir():
        return locate(path)
    if repo["file"]:
        raise InputError(f"{path}: a GGUF file's shapes are in the file, and --shapes-only downloads no weights")
    config = hub.download(repo["repo"], "config.json", repo["revision"])
    for name in SIDE_FILES:
        with contextlib.suppress(hub.Absent):  # on any other error, a quantized model might pass for a 16-bit one
            hub.download(repo["repo"], name, config.parent.name)  # which is the commit
    return config.parent


def from_config(path: str, settings: Mapping[str, Any], config: Config, options: Options) -> Model:
    """`path` only names it."""
    check_quantization(path, config.method, options.quantization)
    keys, shards = Keys(path, settings), options.tensor_parallel
    method = f"quantized on load to {options.quantization}" if options.quantization else "not quantized"
    method = method if config.method == "none" else f"quantized as {config.method}"
    dtype = keys.get("dtype") if keys.get("dtype") in ("float16", "bfloat16") else "bfloat16"
    model = Model(f"{path}: {settings.get('model_type', 'unknown model')}, {method}, in {dtype}", dtype)
    model.title += f", one shard of {shards}" * (shards > 1)
    towers = keys.take("(vision|audio)_config")
    schemes = Schemes(config, options, is_multimodal=bool(towers or settings.get("text_config")))
    decoder = Decoder(model, keys, schemes)
    decoder.add_attention_layers()
    add_attention(model, keys, config.cache or (FP8_CACHE if options.kv_cache_dtype else None), shards)
    decoder.add_mlps()
    decoder.add_vocabulary()
    for part in config.unknown:
        model.leave_out(f"quantization: {part}")
    if unmet := schemes.unmet():
        more = f" and {len(unmet) - 3} more" * (len(unmet) > 3)
        model.leave_out(f"quantization: no layer that the harness knows is named as in {', '.join(unmet[:3])}{more}")
    if config.rotated or config.queries:
        what = "rotations of activations" if config.rotated else "quantizing attention's queries"
        model.leave_out(f"quantization: no step is worked out for {what}")
    for key in schemes.quantized_towers(towers):
        model.leave_out(f"{key}: nothing leaves this encoder in 16 bits, and its layers are not worked out")
    _add_unread(model, keys)
    return model


def _add_unread(model: Model, keys: Keys) -> None:
    for what, pattern in _WITHOUT_OPS.items():
        if names := keys.take(pattern):
            model.leave_out(f"{what}: no op has it ({', '.join(names)})")
    unread = keys.unread()
    if unknown := [name for name, value in unread.items() if value]:
        model.leave_out(f"unknown keys, which may change the shapes: {', '.join(unknown)}")
    if off := [name for name, value in unread.items() if not value and value is not None]:
        model.notes.append(f"These keys are false, 0 or empty, and are taken to change nothing: {', '.join(off)}")


def _from_gguf(path: str, place: Path, options: Options) -> Model:
    if options.tensor_parallel > 1:
        raise InputError(f"{path}: a GGUF file is served whole or split by layers, so it takes no --tensor-parallel")
    checkpoint = open_checkpoint(place)
    check_quantization(path, checkpoint.method, options.quantization)
    kind, keys = checkpoint.settings.get("general.architecture", "unknown model"), gguf.keys_of(checkpoint)
    model = Model(f"{path}: {kind}, quantized as gguf, in {checkpoint.dtype}", checkpoint.dtype)
    gguf.add_layers(model, checkpoint, keys)
    if options.kv_cache_dtype and any(key.endswith("kv_lora_rank") for key in checkpoint.settings):
        model.leave_out("attention: the FP8 cache of a GGUF file's latent attention is not worked out")
    elif options.kv_cache_dtype:
        add_attention(model, keys, FP8_CACHE, 1)
    if any(".ssm." in key for key in checkpoint.settings):
        model.leave_out("Mamba or linear attention: no op has it, though its matrices are run")
    return model
