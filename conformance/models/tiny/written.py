"""Tiny checkpoints in the layouts that amd-quark does not export. They need numpy alone."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from conformance.formats import E4M3FN, Array, BlockFormat, Groups, load, scaled
from conformance.formats.numbers import INT8
from conformance.formats.packing import pack_int32
from conformance.models.tiny.model import DEPTH, FAINT, HEADS, HIDDEN, INNER, KV_HEADS, VOCABULARY, Model, random_model
from conformance.references.numpy.blocks import quantize

_GGUF_LAYERS = {
    "self_attn.q_proj": ("attn_q", "Q4_0"), "self_attn.k_proj": ("attn_k", "Q5_0"),
    "self_attn.v_proj": ("attn_v", "Q8_0"), "self_attn.o_proj": ("attn_output", "Q4_1"),
    "mlp.gate_proj": ("ffn_gate", "Q4_0"), "mlp.up_proj": ("ffn_up", "Q5_1"), "mlp.down_proj": ("ffn_down", "Q8_0"),
    "input_layernorm": ("attn_norm", "F32"), "post_attention_layernorm": ("ffn_norm", "F32"),
}  # fmt: skip


def _quantize(model: Model, layer: str, fmt: BlockFormat) -> Array:
    """Puts a layer's codes in the place of its weight, and gives their scales."""
    parts = quantize(fmt, load(model.tensors[f"{layer}.weight"]))
    model.tensors[f"{layer}.weight"] = parts.codes
    return np.asarray(parts.scale)


def _to_fp8(model: Model, layers: Iterable[str], granularity: str, *, static: bool = False) -> None:
    for layer in layers:
        scale = _quantize(model, layer, scaled(E4M3FN, granularity, 128))
        name = "weight_scale_inv" if granularity == "block" else "weight_scale"
        model.tensors[f"{layer}.{name}"] = scale.reshape(()) if granularity == "tensor" else scale
        if static:
            faint = FAINT if model.config["dtype"] == "bfloat16" else 1.0
            reach = {"o_proj": 11 * faint, "down_proj": 19.0}.get(layer.rpartition(".")[2], 5.0)
            model.tensors[f"{layer}.input_scale"] = np.array(reach / 448, np.float32)


def _add_kv_scales(model: Model, **reaches: float) -> None:
    for index in range(DEPTH):
        for name, reach in reaches.items():
            model.tensors[f"model.layers.{index}.self_attn.{name}"] = np.array(
                reach * (1 + index / 3) / 448, np.float32
            )


def _autofp8(
    folder: Path,
    kind: str = "llama",
    activations: str = "static",
    ignored: Iterable[str] = (),
    kept: tuple[str, ...] = (),
    shards: int = 1,
    **kv_scales: float,
) -> None:
    model = random_model(kind, faint_values=bool(kv_scales))
    layers = [layer for layer in model.linear_layers() if not layer.endswith(kept)]
    _to_fp8(model, layers, "tensor", static=activations == "static")
    _add_kv_scales(model, **kv_scales)
    names = ["lm_head", *(f"model.layers.{index}.{name}" for index in range(DEPTH) for name in ignored)]
    settings = {"quant_method": "fp8", "activation_scheme": activations, "ignored_layers": names}
    model.config["quantization_config"] = settings | ({"kv_cache_scheme": "static"} if kv_scales else {})
    model.save(folder, shards)


def _fp8_block(folder: Path) -> None:
    model = random_model()
    _to_fp8(model, model.linear_layers(), "block")
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    model.config["quantization_config"] = settings
    model.save(folder)


def _save_compressed(model: Model, folder: Path, format: str, weights: Any, activations: Any, **rest: Any) -> None:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    settings = {"quant_method": "compressed-tensors", "format": format, "quantization_status": "compressed"}
    model.config["quantization_config"] = settings | {
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        **rest,
    }
    model.save(folder)


def _compressed_fp8(folder: Path) -> None:
    model, fp8 = random_model(faint_values=True), {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
    _to_fp8(model, [layer for layer in model.linear_layers() if not layer.endswith("1.mlp.down_proj")], "channel")
    _add_kv_scales(model, k_scale=5, v_scale=13 * FAINT)
    sides = {**fp8, "strategy": "channel"}, {**fp8, "strategy": "token", "dynamic": True}
    ignored, cache = ["lm_head", r"re:.*\.1\.mlp\.down_proj$"], {**fp8, "strategy": "tensor"}
    _save_compressed(model, folder, "float-quantized", *sides, ignore=ignored, kv_cache_scheme=cache)


def _compressed_int8(folder: Path) -> None:
    model, int8 = random_model(), {"num_bits": 8, "type": "int"}
    for layer in model.linear_layers():
        model.tensors[f"{layer}.weight_scale"] = _quantize(model, layer, scaled(INT8, "channel"))
    activations = {**int8, "strategy": "token", "dynamic": True, "symmetric": False}
    _save_compressed(model, folder, "int-quantized", {**int8, "strategy": "channel", "symmetric": True}, activations)


def _to_uint4(model: Model, layer: str, group_size: int) -> tuple[Array, Array, Array]:
    """Takes a layer's weight out of the model. Gives its codes `[N,K]`, scales and zero points."""
    weight = load(model.tensors.pop(f"{layer}.weight"))
    groups = Groups.of(weight.shape, "group", group_size)
    low, high = groups.reduce(weight, np.minimum), groups.reduce(weight)
    scale = ((high - low) / 15).astype(np.float16)
    zero = np.clip(np.rint(-low / scale), 0, 15)
    codes = np.clip(np.rint(weight / groups.spread(scale)) + groups.spread(zero), 0, 15)
    return codes.astype(np.uint8), scale, zero.astype(np.uint8)


def _compressed_int4(folder: Path) -> None:
    model = random_model()
    for layer in model.linear_layers():
        codes, model.tensors[f"{layer}.weight_scale"], zero = _to_uint4(model, layer, 128)
        model.tensors[f"{layer}.weight_packed"] = pack_int32(codes, range(8))
        model.tensors[f"{layer}.weight_zero_point"] = pack_int32(zero.T, range(8)).T
        model.tensors[f"{layer}.weight_shape"] = np.array(codes.shape)
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": False}
    _save_compressed(model, folder, "pack-quantized", weights, None)


def _moe_awq(folder: Path) -> None:
    """Only the routed experts are quantized, so that `awq_moe` alone can run it."""
    model = random_model("qwen2_moe")
    for layer in (layer for layer in model.linear_layers() if ".experts." in layer):
        codes, scale, zero = _to_uint4(model, layer, 128)
        packed = {"qweight": pack_int32(codes.T), "qzeros": pack_int32(zero.T), "scales": scale.T}
        model.tensors |= {f"{layer}.{name}": tensor for name, tensor in packed.items()}
    kept = ["self_attn", "shared_expert", "shared_expert_gate", "mlp.gate"]
    settings = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    model.config["quantization_config"] = settings | {"modules_to_not_convert": kept}
    model.save(folder)


def _gguf(folder: Path) -> None:
    model, writer = random_model(), gguf.GGUFWriter(folder / "model.gguf", "llama")
    counts = {"block_count": DEPTH, "context_length": 4096, "embedding_length": HIDDEN, "feed_forward_length": INNER}
    counts |= {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS, "vocab_size": VOCABULARY}
    for key, count in (counts | {"rope.dimension_count": HIDDEN // HEADS}).items():
        writer.add_uint32(f"llama.{key}", count)
    writer.add_name("tiny llama")
    writer.add_layer_norm_rms_eps(model.config["rms_norm_eps"])
    places = {"model.embed_tokens": ("token_embd", "Q8_0"), "model.norm": ("output_norm", "F32")}
    places |= {"lm_head": ("output", "Q8_0")}
    for index in range(DEPTH):
        places |= {f"model.layers.{index}.{old}": (f"blk.{index}.{new}", q) for old, (new, q) in _GGUF_LAYERS.items()}
    for old, (name, qtype) in places.items():
        weight, kind = model.tensors[f"{old}.weight"].astype(np.float32), gguf.GGMLQuantizationType[qtype]
        if name.endswith(("attn_q", "attn_k")):  # llama.cpp keeps the two halves of a rotated pair side by side
            weight = weight.reshape(-1, 2, HIDDEN // HEADS // 2, HIDDEN).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(f"{name}.weight", gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


WRITERS: dict[str, Callable[[Path], None]] = {
    "llama": lambda folder: random_model().save(folder),
    "moe": lambda folder: random_model("qwen2_moe").save(folder),
    "llama-fp8": _autofp8,
    "llama-fp8-kv-scale": partial(_autofp8, kv_scale=5),
    "llama-fp8-k-v-scales": partial(_autofp8, shards=3, k_scale=5, v_scale=13 * FAINT),
    "llama-fp8-skip-qkv": partial(_autofp8, ignored=["self_attn.qkv_proj"], kept=("q_proj", "k_proj", "v_proj")),
    "llama-fp8-block": _fp8_block,
    "phi3-fp8": partial(_autofp8, kind="phi3", ignored=["mlp.gate"]),
    "moe-fp8": partial(
        _autofp8, kind="qwen2_moe", activations="dynamic", ignored=["mlp.gate", "mlp.shared_expert_gate"]
    ),
    "moe-awq": _moe_awq,
    "llama-compressed-fp8": _compressed_fp8,
    "llama-compressed-int8": _compressed_int8,
    "llama-compressed-int4": _compressed_int4,
    "llama-gguf": _gguf,
}
