"""Well-known models in the forms in which they are served. Their configs add to the dimensions in `ops.served`."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from conformance.models.serving import gguf
from conformance.models.serving.keys import Keys
from conformance.models.serving.reading import from_config
from conformance.models.serving.steps import Model, Options
from conformance.ops.served import MODELS
from conformance.references.checkpoint.dialects import read_config

Settings = Mapping[str, Any]


def _config(name: str, model_type: str, layers: int, **more: Any) -> dict[str, Any]:
    sizes = MODELS[name]
    return {
        "model_type": model_type, "num_hidden_layers": layers, "rms_norm_eps": 1e-6, "hidden_size": sizes.hidden,
        "vocab_size": sizes.vocabulary, "num_attention_heads": sizes.heads, "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_size, "intermediate_size": sizes.mlp, "num_experts": sizes.experts or None,
        "num_experts_per_tok": sizes.topk or None, "moe_intermediate_size": sizes.expert_width or None, **more,
    }  # fmt: skip


_DEEPSEEK_V3 = _config("DeepSeek V3", "deepseek_v3", 61) | {
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "n_shared_experts": 1, "first_k_dense_replace": 3, "n_group": 8, "topk_group": 4, "topk_method": "noaux_tc",
    "routed_scaling_factor": 2.5,
}  # fmt: skip
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128}
_DEEPSEEK_V4 = _INDEXER | {
    "model_type": "deepseek_v4", "num_hidden_layers": 43, "rms_norm_eps": 1e-6, "hidden_size": 4096,
    "vocab_size": 129280, "num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 512, "q_lora_rank": 1024,
    "qk_rope_head_dim": 64, "o_groups": 8, "o_lora_rank": 1024, "num_experts": 256, "n_shared_experts": 1,
    "num_experts_per_tok": 6, "moe_intermediate_size": 2048, "scoring_func": "sqrtsoftplus", "num_hash_layers": 3,
    "swiglu_limit": 10.0, "compress_ratios": [0, 0, 4, 128], "sliding_window": 128, "index_topk": 512,
}  # fmt: skip
_GPT_OSS = {"rms_norm_eps": 1e-5, "sliding_window": 128, "attention_bias": True}
_LLAMA = {"rms_norm_eps": 1e-5}
_CONFIGS: Mapping[str, Settings] = {
    "DeepSeek V3": _DEEPSEEK_V3,
    "DeepSeek V3.2": _DEEPSEEK_V3 | _INDEXER | {"model_type": "deepseek_v32", "index_topk": 2048},
    "DeepSeek V4 Flash": _DEEPSEEK_V4,
    **{
        name: _config(name, model_type, layers, **more)
        for name, model_type, layers, more in [
            ("gpt-oss 20B", "gpt_oss", 24, _GPT_OSS),
            ("gpt-oss 120B", "gpt_oss", 36, _GPT_OSS),
            ("Qwen3 8B", "qwen3", 36, {}),
            ("Qwen3 32B", "qwen3", 64, {}),
            ("Qwen3 30B-A3B", "qwen3_moe", 48, {}),
            ("Qwen3 235B-A22B", "qwen3_moe", 94, {}),
            ("Llama 3 8B", "llama", 32, _LLAMA),
            ("Llama 3 70B", "llama", 80, _LLAMA),
            ("Llama 3.1 405B", "llama", 126, _LLAMA),
            ("Llama 4 Scout", "llama4_text", 48, _LLAMA),
            ("Llama 4 Maverick", "llama4_text", 48, _LLAMA | {"interleave_moe_layer_step": 2}),
            ("Mixtral 8x7B", "mixtral", 32, _LLAMA),
        ]
    },
}

_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_QUANTIZATIONS: Mapping[str, Settings] = {
    "FP8 blocks": _BLOCKS,
    "FP8 blocks, UE8M0": _BLOCKS | {"scale_fmt": "ue8m0"},
    "FP8 blocks, MXFP4 experts": _BLOCKS | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"},
    "FP8 per tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "FP8 per channel": {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "ignore": ["lm_head"]},
    "MXFP4 experts": {"quant_method": "mxfp4"},
    "NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True},
}
_GGUF = "GGUF Q4_K_M"

# A model, its quantization, its shards, and each type of cache that it is shown with.
_BOTH, _PLAIN, _FP8 = (None, "fp8"), (None,), ("fp8",)
_SERVED = [
    ("DeepSeek V3", "FP8 blocks", 8, _BOTH),
    ("DeepSeek V3.2", "FP8 blocks, UE8M0", 8, _FP8),
    ("DeepSeek V4 Flash", "FP8 blocks, MXFP4 experts", 4, _FP8),
    ("gpt-oss 20B", "MXFP4 experts", 1, _PLAIN),
    ("gpt-oss 120B", "MXFP4 experts", 1, _BOTH),
    ("Qwen3 8B", "FP8 blocks", 1, _PLAIN),
    ("Qwen3 32B", "AWQ", 1, _PLAIN),
    ("Qwen3 30B-A3B", "FP8 blocks", 1, _PLAIN),
    ("Qwen3 30B-A3B", _GGUF, 1, _PLAIN),
    ("Qwen3 235B-A22B", "FP8 blocks", 4, _BOTH),
    ("Llama 3 8B", "FP8 per tensor", 1, _PLAIN),
    ("Llama 3 8B", _GGUF, 1, _PLAIN),
    ("Llama 3 70B", "FP8 per channel", 2, _BOTH),
    ("Llama 3.1 405B", "NVFP4", 4, _PLAIN),
    ("Llama 4 Scout", "FP8 per channel", 4, _PLAIN),
    ("Llama 4 Maverick", "FP8 per channel", 8, _BOTH),
    ("Mixtral 8x7B", "AWQ", 1, _PLAIN),
]


@cache
def published_models() -> Mapping[tuple[str, str], Model]:
    """By its name, and the form in which it is served."""
    return {
        (name, quantization + ", FP8 cache" * bool(cache)): _model(name, quantization, Options(shards, None, cache))
        for name, quantization, shards, caches in _SERVED
        for cache in caches
    }


def _model(name: str, quantization: str, options: Options) -> Model:
    if quantization != _GGUF:
        return from_config(name, _CONFIGS[name], read_config(_QUANTIZATIONS[quantization]), options)
    model, experts = Model(f"{name}: quantized as gguf, in float16", "float16"), MODELS[name].experts
    matrices = list(_q4_k_m(name))
    stacks = {each.removesuffix(".0"): experts for each, _, _ in matrices if each.endswith("_exps.0")}
    gguf.add_matrices(model, Keys(name, _CONFIGS[name]), matrices, stacks)
    model.notes.append("The KV cache is in 16 bits, so attention is not run.")
    return model


def _q4_k_m(name: str) -> Iterator[gguf.Matrix]:
    """This mix keeps the head in Q6_K, and `attn_v` and `ffn_down` in about half of the layers."""
    sizes = MODELS[name]
    hidden, width, suffix = sizes.hidden, sizes.expert_width or sizes.mlp, "_exps.0" * bool(sizes.experts)
    q, kv = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
    finer = {"attn_v": (kv, hidden), f"ffn_down{suffix}": (hidden, width)}
    usual = {"token_embd": (sizes.vocabulary, hidden), "attn_q": (q, hidden), "attn_k": (kv, hidden)}
    usual |= {"attn_output": (hidden, q), f"ffn_up{suffix}": (width, hidden), **finer}
    yield from ((each, "Q4_K", shape) for each, shape in usual.items())
    yield from ((each, "Q6_K", shape) for each, shape in (finer | {"output": (sizes.vocabulary, hidden)}).items())
