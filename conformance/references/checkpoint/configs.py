"""What each tool's `quantization_config` says of a layer."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from conformance.errors import InputError, suggest
from conformance.formats import SCALE_RULES
from conformance.references.checkpoint.schemes import Scheme, Spec, mx

# Engines fuse these layers, and an ignore list may use the fused name.
FUSED = {
    "q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj", "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj", "w1": "w13", "w3": "w13",
}  # fmt: skip
_QUARK_MX = {"fp4": "mxfp4", "fp6_e2m3": "mxfp6_e2m3", "fp6_e3m2": "mxfp6_e3m2"}
_QUARK_MX |= {"fp8_e4m3": "mxfp8_e4m3", "fp8_e5m2": "mxfp8_e5m2"}
_QUARK_PLAIN = {"fp8_e4m3": "e4m3fn", "fp8_e5m2": "e5m2", "int8": "int8", "int4": "int4", "uint4": "uint4"}
_COMPRESSED_FORMATS = ["float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"]
_COMPRESSED_FORMATS += ["nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"]


@dataclass(frozen=True)
class Config:
    """One checkpoint's settings.

    Attributes:
        rules: Patterns with their schemes; the first that matches a layer holds.
        kv_scales: It promises scales for the KV cache.
        reordered: 4-bit columns are packed in AWQ's order.
    """

    method: str = "none"
    rules: tuple[tuple[str, Scheme], ...] = ()
    ignored: tuple[str, ...] = ()
    kv_scales: bool = False
    reordered: bool = True

    def ignores(self, layer: str) -> bool:
        return any(matches(pattern, layer) for pattern in self.ignored)

    def scheme(self, layer: str) -> Scheme:
        found = (scheme for pattern, scheme in self.rules if matches(pattern, layer))
        return Scheme() if self.ignores(layer) else next(found, Scheme())


def fused_name(layer: str) -> str:
    parent, dot, leaf = layer.rpartition(".")
    return parent + dot + FUSED.get(leaf, leaf)


def matches(pattern: str, layer: str) -> bool:
    """A `re:` expression, a glob, or whole parts of the name: `mlp.gate` does not take in `mlp.gate_proj`."""
    fused = fused_name(layer)
    names = (layer, fused) if fused.rpartition(".")[2] in pattern else (layer,)
    if pattern.startswith("re:"):
        return any(re.match(pattern[3:], name) for name in names)
    return any(fnmatch.fnmatchcase(name, pattern) or f".{pattern}." in f".{name}." for name in names)


def read_config(settings: Any) -> Config:
    """Raises `InputError`, to which the caller adds the file."""
    if not settings:
        return Config()
    try:
        method = str(settings.get("quant_method")).lower().replace("_", "-")
        if method not in _READERS:
            raise InputError(f"the quant_method {method!r} is unknown; {suggest(method, _READERS)}")
        config = _READERS[method](settings)
        for pattern in (*config.ignored, *(pattern for pattern, _ in config.rules)):
            matches(pattern, "")
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"quantization_config lacks {error}") from None
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise InputError(f"quantization_config is malformed ({error})") from None
    return config


def _names(settings: Mapping[str, Any], *keys: str) -> tuple[str, ...]:
    lists = (settings.get(key) or [] for key in keys)
    return tuple(str(name) for names in lists for name in ([names] if isinstance(names, str) else names))


def _one_of(what: str, value: Any, known: Iterable[Any]) -> Any:
    if value not in known:
        raise InputError(f"the {what} {value!r} is unknown; {suggest(value, known)}")
    return value


def _grouped(format: str, size: Any, symmetric: bool) -> Spec:
    if int(size) == -1:
        return Spec(format, "channel", symmetric=symmetric)
    if int(size) < 1:
        raise InputError(f"the group_size cannot be {size}")
    return Spec(format, "group", int(size), symmetric=symmetric)


def _block(sizes: Any) -> int:
    rows, columns = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
    if rows != columns or rows < 1:
        raise InputError(f"blocks of {rows} by {columns} are unknown; they must be square")
    return int(rows)


def _fp8(settings: Mapping[str, Any]) -> Config:
    kind = _one_of("activation_scheme", settings.get("activation_scheme", "dynamic"), ["static", "dynamic", None])
    scheme = Scheme(Spec("e4m3fn", "tensor"), Spec("e4m3fn", "tensor", static=kind == "static") if kind else None)
    if settings.get("weight_block_size"):
        size = _block(settings["weight_block_size"])
        activation = Spec("e4m3fn", "group", size) if kind == "dynamic" else scheme.activation
        scheme = Scheme(Spec("e4m3fn", "block", size), activation)
    ignored = _names(settings, "ignored_layers", "modules_to_not_convert")
    return Config("fp8", (("*", scheme),), ignored, settings.get("kv_cache_scheme") == "static")


def _awq(settings: Mapping[str, Any]) -> Config:
    _one_of("number of bits", settings.get("bits", settings.get("w_bit", 4)), [4])
    _one_of("AWQ version", str(settings.get("version", "gemm")).lower(), ["gemm"])
    size = settings["q_group_size"] if "q_group_size" in settings else settings["group_size"]
    # Quark writes a symmetric export in two's complement; AutoAWQ's codes are unsigned in either case.
    signed = "pack_method" in settings and not settings.get("zero_point", True)
    scheme = Scheme(_grouped("int4" if signed else "uint4", size, signed))
    reordered = settings.get("pack_method", "reorder") == "reorder"
    return Config("awq", (("*", scheme),), _names(settings, "modules_to_not_convert"), reordered=reordered)


def _quark_spec(entry: Any, *, activation: bool) -> Spec | None:
    if isinstance(entry, list):
        stages = [(stage["dtype"], stage.get("group_size"), bool(stage.get("is_scale_quant"))) for stage in entry]
        if stages != [("fp4", 16, False), ("fp8_e4m3", None, True)]:
            raise InputError(f"quantizing in the stages {[stage[0] for stage in stages]} is unknown")
        return Spec("nvfp4", "group", 16, static=activation)
    if not entry or entry["dtype"] in ("float16", "bfloat16"):
        return None
    if entry.get("scale_format") == "e8m0":
        _one_of("MX group_size", entry["group_size"], [32])
        rule = _one_of("scale_calculation_mode", entry.get("scale_calculation_mode") or "even", SCALE_RULES)
        return mx(_QUARK_MX[_one_of("MX dtype", entry["dtype"], list(_QUARK_MX))], rule)
    format = _QUARK_PLAIN[_one_of("dtype", entry["dtype"], list(_QUARK_PLAIN))]
    symmetric = entry.get("symmetric") is not False or format.startswith("e")
    qscheme = _one_of("qscheme", entry["qscheme"], ["per_tensor", "per_channel", "per_group", "per_block"])
    if qscheme == "per_group":
        return _grouped(format, entry["group_size"], symmetric)
    if qscheme == "per_block":
        return Spec(format, "block", _block(entry["block_size"]))
    granularity = "tensor" if qscheme == "per_tensor" else "token" if activation else "channel"
    return Spec(format, granularity, None, activation and not entry.get("is_dynamic"), symmetric)


def _quark(settings: Mapping[str, Any]) -> Config:
    export = settings.get("export") or {}
    _one_of("weight_format", export.get("weight_format", "real_quantized"), ["real_quantized"])
    entries = list((settings.get("layer_quant_config") or {}).items())
    entries += [("*", entry) for entry in (settings.get("layer_type_quant_config") or {}).values()]
    rules = []
    for pattern, entry in [*entries, ("*", settings["global_quant_config"] or {})]:
        weight = _quark_spec(entry.get("weight"), activation=False)
        rules.append((pattern, Scheme(weight, weight and _quark_spec(entry.get("input_tensors"), activation=True))))
    reordered = export.get("pack_method", "reorder") == "reorder"
    return Config("quark", tuple(rules), _names(settings, "exclude"), bool(export.get("kv_cache_group")), reordered)


def _compressed_spec(entry: Any, *, activation: bool) -> Spec | None:
    if not entry:
        return None
    kind = _one_of(
        "type", f"{entry.get('type', 'int')}{entry.get('num_bits', 8)}", ["float8", "float4", "int8", "int4"]
    )
    size, symmetric = entry.get("group_size"), entry.get("symmetric", True)
    strategy = entry.get("strategy") or ("group" if size else "tensor")
    if kind == "float4" and _one_of("FP4 group_size", size, [16, 32]) == 16:
        return Spec("nvfp4", "group", 16, static=activation)
    if kind == "float4" or (kind == "float8" and "uint8" in str(entry.get("scale_dtype"))):
        return mx("mxfp4" if kind == "float4" else "mxfp8_e4m3")
    format = "e4m3fn" if kind == "float8" else kind
    if _one_of("strategy", strategy, ["tensor", "channel", "token", "group", "block"]) == "block":
        return Spec(format, "block", _block(entry["block_structure"]))
    spec = _grouped(format, size, symmetric) if strategy == "group" else Spec(format, strategy, symmetric=symmetric)
    return replace(spec, static=activation and not entry.get("dynamic"))


def _compressed(settings: Mapping[str, Any]) -> Config:
    groups = (settings.get("config_groups") or {}).values()
    if groups:
        _one_of("format", settings.get("format", "naive-quantized"), _COMPRESSED_FORMATS)
    _one_of("sparsity format", (settings.get("sparsity_config") or {}).get("format", "dense"), ["dense"])
    rules = []
    for group in groups:
        weight = _compressed_spec(group.get("weights"), activation=False)
        scheme = Scheme(weight, weight and _compressed_spec(group.get("input_activations"), activation=True))
        rules += [("*" if target == "Linear" else target, scheme) for target in _names(group, "targets")]
    rules.sort(key=lambda rule: (rule[0] == "*", rule[0].startswith("re:")))  # names, expressions, then the class
    cache = settings.get("kv_cache_scheme") or {}
    kv_scales = bool(cache) and not cache.get("dynamic")
    return Config("compressed-tensors", tuple(rules), _names(settings, "ignore"), kv_scales, reordered=False)


_READERS: dict[str, Callable[[Mapping[str, Any]], Config]] = {
    "fp8": _fp8,
    "quark": _quark,
    "awq": _awq,
    "compressed-tensors": _compressed,
}
