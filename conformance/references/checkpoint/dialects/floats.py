"""FP8 and FP4 as DeepSeek, Qwen, gpt-oss and NVIDIA's ModelOpt write them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from conformance.references.checkpoint.configs import Config, block, names, one_of, unknown_keys
from conformance.references.checkpoint.dialects.weight_only import AUTO_ROUND_KEYS
from conformance.references.checkpoint.schemes import FP8_CACHE, Scheme, Spec, mx, nvfp4

_FP8_KEYS = f"""activation_scheme weight_block_size ignored_layers modules_to_not_convert kv_cache_scheme fmt scale_fmt
    expert_dtype dequantize weight_per_tensor {AUTO_ROUND_KEYS}"""
_MODELOPT_KEYS = """quant_algo kv_cache_quant_algo kv_cache_scheme exclude_modules ignore group_size quantized_layers
    config_groups producer quant_library"""
_MODELOPT = {
    "FP8": Scheme(Spec("e4m3fn", "tensor"), Spec("e4m3fn", "tensor", static=True)),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(Spec("e4m3fn", "channel"), Spec("e4m3fn", "token")),
    "FP8_PB_WO": Scheme(Spec("e4m3fn", "block", 128)),
    "NVFP4": Scheme(nvfp4(), nvfp4(activation=True)),
    "W4A16_NVFP4": Scheme(nvfp4()),
    "MXFP8": Scheme(mx("mxfp8_e4m3"), mx("mxfp8_e4m3", "rceil")),
}
_ROUTED_EXPERTS = r"re:.*\.experts\."


def fp8(settings: Mapping[str, Any]) -> Config:
    """`expert_dtype` is DeepSeek V4's, whose routed experts are MXFP4."""
    kind = one_of("activation_scheme", settings.get("activation_scheme", "dynamic"), ["static", "dynamic", None])
    format = {"e4m3": "e4m3fn", "e5m2": "e5m2"}[one_of("fmt", settings.get("fmt") or "e4m3", ["e4m3", "e5m2"])]
    scheme = Scheme(Spec(format, "tensor"), Spec(format, "tensor", static=kind == "static") if kind else None)
    if settings.get("weight_block_size"):
        size = block(settings["weight_block_size"])
        ue8m0 = one_of("scale_fmt", settings.get("scale_fmt"), [None, "float", "ue8m0"]) == "ue8m0"
        activation = Spec(format, "group", size, ue8m0=ue8m0) if kind == "dynamic" else scheme.activation
        scheme = Scheme(Spec(format, "block", size), activation)
    rules = [(_ROUTED_EXPERTS, Scheme(mx("mxfp4"))), ("*", scheme)]
    is_fp4 = one_of("expert_dtype", settings.get("expert_dtype"), [None, "fp8", "fp4"]) == "fp4"
    cache = FP8_CACHE if settings.get("kv_cache_scheme") == "static" else None
    ignored, unknown = names(settings, "ignored_layers", "modules_to_not_convert"), unknown_keys(settings, _FP8_KEYS)
    return Config("fp8", tuple(rules if is_fp4 else rules[1:]), ignored, cache, unknown=unknown)


def mxfp4(settings: Mapping[str, Any]) -> Config:
    rules, unknown = (
        ((_ROUTED_EXPERTS, Scheme(mx("mxfp4"))),),
        unknown_keys(settings, "modules_to_not_convert dequantize"),
    )
    return Config("mxfp4", rules, names(settings, "modules_to_not_convert"), unknown=unknown)


def _modelopt_scheme(entry: Mapping[str, Any]) -> Scheme:
    if not entry["quant_algo"]:
        return Scheme()
    scheme = _MODELOPT[one_of("quant_algo", str(entry["quant_algo"]).upper(), _MODELOPT)]
    if scheme.weight and scheme.weight.group_size and entry.get("group_size"):
        one_of("group_size", entry["group_size"], [scheme.weight.group_size])
    return scheme


def modelopt(settings: Mapping[str, Any]) -> Config:
    """Its `config_groups` only restate `quant_algo`. It may leave out the scales of a cache, which are then 1."""
    is_mixed = settings["quant_algo"] == "MIXED_PRECISION"
    entries = settings["quantized_layers"] if is_mixed else {"*": settings}
    rules = tuple((name, _modelopt_scheme(entry)) for name, entry in entries.items())
    stated = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    is_fp8 = stated == "FP8" or (isinstance(stated, dict) and (stated["type"], stated["num_bits"]) == ("float", 8))
    unknown = (*unknown_keys(settings, _MODELOPT_KEYS), *[f"a KV cache in {stated}"] * bool(stated and not is_fp8))
    cache = replace(FP8_CACHE, static=False) if is_fp8 else None
    return Config(
        "modelopt", rules, names(settings, "exclude_modules", "ignore"), cache, takes_head=True, unknown=unknown
    )
