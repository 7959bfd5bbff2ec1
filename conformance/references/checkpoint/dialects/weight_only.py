"""The tools that quantize weights alone: AutoAWQ, GPTQ and its heirs, auto-round, bitsandbytes and MLX."""

from collections.abc import Mapping
from typing import Any

from conformance.references.checkpoint.configs import Config, grouped, integers, names, one_of, unknown_keys
from conformance.references.checkpoint.schemes import Scheme, Spec, mx, nvfp4

# How it tuned the weights, which it adds to whichever tool's config it writes.
AUTO_ROUND_KEYS = """autoround_version provider amp bits group_size sym data_type act_* enable_* iters nsamples seqlen
    lr minmax_lr batch_size gradient_accumulate_steps low_gpu_mem_usage scale_dtype dataset to_quant_block_names
    block_name_to_quantize"""
_AWQ_KEYS = f"""w_bit q_group_size version zero_point pack_method modules_to_not_convert backend do_fuse
    fuse_max_seq_len modules_to_fuse exllama_config format checkpoint_format meta pack_dtype {AUTO_ROUND_KEYS}"""
_GPTQ_KEYS = f"""checkpoint_format format method dynamic lm_head desc_act static_groups act_group_aware true_sequential
    damp_* mse meta pack_dtype pack_impl model_name_or_path model_file_base_name model_seqlen max_input_length backend
    use_exllama disable_exllama exllama_config use_cuda_fp16 cache_block_outputs tokenizer pad_token_id
    modules_in_block_to_quantize module_name_preceding_first_block {AUTO_ROUND_KEYS}"""
_BITSANDBYTES_KEYS = "*load_in_4bit bnb_4bit_* llm_int8_*"
_MLX_MODES = {"mxfp4": mx("mxfp4"), "mxfp8": mx("mxfp8_e4m3"), "nvfp4": nvfp4()}


def awq(settings: Mapping[str, Any]) -> Config:
    one_of("number of bits", settings.get("bits", settings.get("w_bit", 4)), [4])
    one_of("AWQ version", str(settings.get("version", "gemm")).lower(), ["gemm"])
    size = settings["q_group_size"] if "q_group_size" in settings else settings["group_size"]
    # Quark writes a symmetric export in two's complement; AutoAWQ's codes are unsigned in either case.
    signed = "pack_method" in settings and not settings.get("zero_point", True)
    rules, ignored = (("*", Scheme(integers(4, size, signed))),), names(settings, "modules_to_not_convert")
    reordered = settings.get("pack_method", "reorder") == "reorder"
    return Config("awq", rules, ignored, reordered=reordered, unknown=unknown_keys(settings, _AWQ_KEYS))


def _gptq_scheme(entry: Mapping[str, Any]) -> Scheme:
    if entry["bits"] >= 16:
        return Scheme()
    return Scheme(integers(entry["bits"], entry.get("group_size", -1), entry.get("sym", True)))


def gptq(settings: Mapping[str, Any]) -> Config:
    """Its first format stores each zero point less one. `dynamic` maps expressions to changes; `-:` excludes."""
    stated = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    is_first = one_of("checkpoint_format", stated, ["gptq", "gptq_v2"]) == "gptq"
    one_of("pack_dtype", settings.get("pack_dtype", "int32"), ["int32"])
    rules = [
        (f"re:{pattern[2:]}", Scheme())
        if pattern.startswith("-:")
        else (f"re:{pattern.removeprefix('+:')}", _gptq_scheme({**settings, **changes}))
        for pattern, changes in (settings.get("dynamic") or {}).items()
    ]
    unknown = unknown_keys(settings, _GPTQ_KEYS)
    return Config(
        "gptq",
        (*rules, ("*", _gptq_scheme(settings))),
        zero_bias=int(is_first),
        takes_head=bool(settings.get("lm_head")),
        unknown=unknown,
    )


def auto_round(settings: Mapping[str, Any]) -> Config:
    """GPTQ's tensors under a config of its own."""
    formats = {"auto_round:auto_gptq": 1, "auto_round": 0}
    zero_bias = formats[one_of("packing_format", settings["packing_format"], formats)]
    one_of("data_type", settings.get("data_type", "int"), ["int"])
    one_of("act_bits", settings.get("act_bits") or 16, [16])
    entries = {**(settings.get("extra_config") or {}), "*": {}}
    rules = tuple((name, _gptq_scheme({**settings, **changes})) for name, changes in entries.items())
    unknown = unknown_keys(settings, f"packing_format extra_config {AUTO_ROUND_KEYS}")
    return Config("gptq", rules, zero_bias=zero_bias, unknown=unknown)


def bitsandbytes(settings: Mapping[str, Any]) -> Config:
    """Each layer states its own size of block, which is 64 on most GPUs."""
    stated = "int8" if settings.get("load_in_8bit") else settings.get("bnb_4bit_quant_type", "fp4")
    rules = (("*", Scheme(Spec(one_of("quant_type", stated, ["nf4"]), "group", 64))),)
    one_of("bnb_4bit_quant_storage", settings.get("bnb_4bit_quant_storage", "uint8"), ["uint8"])
    unknown = unknown_keys(settings, _BITSANDBYTES_KEYS)
    return Config("bitsandbytes", rules, names(settings, "llm_int8_skip_modules"), unknown=unknown)


def _mlx_scheme(entry: Mapping[str, Any]) -> Scheme:
    if (mode := one_of("mode", entry.get("mode", "affine"), ["affine", *_MLX_MODES])) in _MLX_MODES:
        return Scheme(_MLX_MODES[mode])
    return Scheme(grouped(f"affine{one_of('number of bits', entry['bits'], range(2, 9))}", entry["group_size"], True))


def mlx(settings: Mapping[str, Any]) -> Config:
    """A layer's name is a key too, for its own settings or for whether it is quantized."""
    layers = {name: entry for name, entry in settings.items() if isinstance(entry, dict | bool)}
    own = {name: settings if entry is True else entry for name, entry in layers.items()}
    rules = tuple((name, _mlx_scheme(entry) if entry else Scheme()) for name, entry in (own | {"*": settings}).items())
    rest = {key: value for key, value in settings.items() if key not in layers}
    return Config("mlx", rules, takes_head=True, unknown=unknown_keys(rest, "group_size bits mode"))
