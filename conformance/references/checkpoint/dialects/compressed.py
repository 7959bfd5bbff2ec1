"""compressed-tensors, which llmcompressor writes."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from conformance.references.checkpoint.configs import EMBEDDING, Config, block, grouped, names, one_of, unknown_keys
from conformance.references.checkpoint.schemes import Scheme, Spec, mx, nvfp4

_FORMATS = ["float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"]
_FORMATS += ["nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"]
_TYPES = ["float8", "float4", *(f"int{bits}" for bits in range(2, 9))]
_KEYS = """config_groups format ignore kv_cache_scheme sparsity_config transform_config quantization_status version
    global_compression_ratio provider"""
_SIDES = ("weights", "input_activations")
_SIDE_KEYS = """type num_bits group_size symmetric strategy block_structure dynamic actorder observer observer_kwargs
    scale_dtype zp_dtype"""
# A target is a name, an expression or the class of a module, which a checkpoint does not record.
_CLASSES = {"Linear": "*", "Embedding": f"re:.*?{EMBEDDING.pattern}"}
_CLASS = re.compile(r"[A-Z][A-Za-z0-9_]*")


def _spec(entry: Any, *, activation: bool) -> Spec | None:
    if not entry:
        return None
    kind = one_of("type", f"{entry.get('type', 'int')}{entry.get('num_bits', 8)}", _TYPES)
    size, symmetric = entry.get("group_size"), entry.get("symmetric", True)
    strategy = entry.get("strategy") or ("group" if size else "tensor")
    if kind == "float4" and one_of("FP4 group_size", size, [16, 32]) == 16:
        return nvfp4(activation=activation)
    if kind == "float4" or (kind == "float8" and "uint8" in str(entry.get("scale_dtype"))):
        return mx("mxfp4" if kind == "float4" else "mxfp8_e4m3")
    format = "e4m3fn" if kind == "float8" else kind
    if one_of("strategy", strategy, ["tensor", "channel", "token", "group", "block", "attn_head"]) == "block":
        return Spec(format, "block", block(entry["block_structure"]))
    spec = Spec(format, strategy.removeprefix("attn_"), symmetric=symmetric)
    spec = grouped(format, size, symmetric) if strategy == "group" else spec
    return replace(spec, static=activation and not entry.get("dynamic"))


def _is_attention(group: Mapping[str, Any]) -> bool:
    return bool(group.get("input_activations")) and not group.get("weights")


def _unknown(settings: Mapping[str, Any], groups: list[Any]) -> Iterator[str]:
    yield from unknown_keys(settings, _KEYS)
    yield from unknown_keys(settings.get("kv_cache_scheme") or {}, _SIDE_KEYS)
    for group in groups:
        yield from unknown_keys(group, "targets weights input_activations format")
        for side in _SIDES:
            yield from unknown_keys(group.get(side) or {}, _SIDE_KEYS)
        for target in names(group, "targets"):
            if _is_attention(group) and not re.search("att", target, re.IGNORECASE):
                yield f"quantizing only the inputs of {target!r}"
            elif _CLASS.fullmatch(target) and target not in _CLASSES and not _is_attention(group):
                yield f"the target {target!r}"


def compressed_tensors(settings: Mapping[str, Any]) -> Config:
    groups = list((settings.get("config_groups") or {}).values())
    one_of("sparsity format", (settings.get("sparsity_config") or {}).get("format", "dense"), ["dense"])
    rules = []
    for group in (group for group in groups if group.get("weights")):
        one_of("format", group.get("format") or settings.get("format", "naive-quantized"), _FORMATS)
        weight, activation = (_spec(group.get(side), activation=side != "weights") for side in _SIDES)
        rules += [(_CLASSES.get(target, target), Scheme(weight, activation)) for target in names(group, "targets")]
    rules.sort(key=lambda rule: (rule[0] == "*", rule[0].startswith("re:")))  # names, expressions, then the class
    transforms = ((settings.get("transform_config") or {}).get("config_groups") or {}).values()
    return Config(
        "compressed-tensors",
        tuple(rules),
        names(settings, "ignore"),
        _spec(settings.get("kv_cache_scheme"), activation=True),
        reordered=False,
        takes_head=True,
        queries=any(map(_is_attention, groups)),
        rotated=any(not each["location"].startswith("weight") for group in transforms for each in group["apply"]),
        unknown=tuple(dict.fromkeys(_unknown(settings, groups))),
    )
