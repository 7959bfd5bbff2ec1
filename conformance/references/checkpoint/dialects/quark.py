"""amd-quark's exports."""

from collections.abc import Mapping
from typing import Any

from conformance.errors import InputError
from conformance.formats import SCALE_RULES
from conformance.references.checkpoint.configs import Config, block, grouped, names, one_of, unknown_keys
from conformance.references.checkpoint.schemes import FP8_CACHE, Scheme, Spec, mx, nvfp4

_MX = {"fp4": "mxfp4", "fp6_e2m3": "mxfp6_e2m3", "fp6_e3m2": "mxfp6_e3m2"}
_MX |= {"fp8_e4m3": "mxfp8_e4m3", "fp8_e5m2": "mxfp8_e5m2"}
_PLAIN = {"fp8_e4m3": "e4m3fn", "fp8_e5m2": "e5m2", "int8": "int8", "int4": "int4", "uint4": "uint4"}
_KEYS = """export exclude global_quant_config layer_quant_config layer_type_quant_config kv_cache_quant_config
    kv_cache_post_rope softmax_quant_spec algo_config quant_mode version pack_method log_severity_level"""


def _spec(entry: Any, *, activation: bool) -> Spec | None:
    if isinstance(entry, list):
        stages = [(stage["dtype"], stage.get("group_size"), bool(stage.get("is_scale_quant"))) for stage in entry]
        if stages != [("fp4", 16, False), ("fp8_e4m3", None, True)]:
            raise InputError(f"quantizing in the stages {[stage[0] for stage in stages]} is unknown")
        return nvfp4(activation=activation)
    if not entry or entry["dtype"] in ("float16", "bfloat16"):
        return None
    if entry.get("scale_format") == "e8m0":
        one_of("MX group_size", entry["group_size"], [32])
        rule = one_of("scale_calculation_mode", entry.get("scale_calculation_mode") or "even", SCALE_RULES)
        return mx(_MX[one_of("MX dtype", entry["dtype"], list(_MX))], rule)
    format = _PLAIN[one_of("dtype", entry["dtype"], list(_PLAIN))]
    symmetric = entry.get("symmetric") is not False or format.startswith("e")
    qscheme = one_of("qscheme", entry["qscheme"], ["per_tensor", "per_channel", "per_group", "per_block"])
    if qscheme == "per_group":
        return grouped(format, entry["group_size"], symmetric)
    if qscheme == "per_block":
        return Spec(format, "block", block(entry["block_size"]))
    granularity = "tensor" if qscheme == "per_tensor" else "token" if activation else "channel"
    return Spec(format, granularity, None, activation and not entry.get("is_dynamic"), symmetric)


def quark(settings: Mapping[str, Any]) -> Config:
    export = settings.get("export") or {}
    one_of("weight_format", export.get("weight_format", "real_quantized"), ["real_quantized"])
    entries = list((settings.get("layer_quant_config") or {}).items())
    entries += [("*", entry) for entry in (settings.get("layer_type_quant_config") or {}).values()]
    rules = []
    for pattern, entry in [*entries, ("*", settings["global_quant_config"] or {})]:
        weight = _spec(entry.get("weight"), activation=False)
        rules.append((pattern, Scheme(weight, weight and _spec(entry.get("input_tensors"), activation=True))))
    reordered = export.get("pack_method", "reorder") == "reorder"
    cache, unknown = FP8_CACHE if export.get("kv_cache_group") else None, unknown_keys(settings, _KEYS)
    return Config("quark", tuple(rules), names(settings, "exclude"), cache, reordered, takes_head=True, unknown=unknown)
