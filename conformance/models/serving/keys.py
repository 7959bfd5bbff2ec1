"""A config's keys: their spellings, what a model's code implies beside them, and those that nothing has read."""

import re
from collections.abc import Mapping
from typing import Any

from conformance.errors import InputError

_MOST = 1 << 24
_SPELLINGS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_kv_heads"),
    "head_dim": ("attention_head_dim",),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "hidden_activation": ("hidden_act", "activation_function", "activation"),
    "attention_bias": ("qkv_bias", "use_qkv_bias"),
    "use_bias": ("bias", "enable_bias"),
    "num_experts": ("n_routed_experts", "num_local_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "moe_k", "moe_topk"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "shared_expert_intermediate_size": ("shared_intermediate_size",),
    "first_k_dense_replace": ("moe_layer_start_index", "num_dense_layers"),
    "decoder_sparse_step": ("interleave_moe_layer_step", "moe_layer_interval"),
    "scoring_func": ("score_function",),
    "use_routing_bias": ("moe_router_enable_expert_bias",),
    "compress_ratios": ("compress_rates",),
    "dtype": ("torch_dtype",),
}

_GEMMA = {"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "head_dim": 256}
_BIASED_SIGMOID = {"scoring_func": "sigmoid", "use_routing_bias": True}
# What these models' code does, and their configs may leave unsaid. No other model needs an entry.
_IMPLIED: Mapping[str, Mapping[str, Any]] = {
    "llama": {
        "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
        "hidden_activation": "silu", "rms_norm_eps": 1e-6,
    },
    "gemma": _GEMMA,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208},
    **{name: {"attention_bias": True} for name in ("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen2_5_vl_text")},
    **{name: {"use_bias": True} for name in ("phi", "gpt2", "gpt_neox")},
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm4_moe", "glm_moe_dsa", "minimax_m2"), _BIASED_SIGMOID),
    "phimoe": {"scoring_func": "sparsemixer"},
    "llama4_text": {"scoring_func": "sigmoid", "norm_topk_prob": False, "weight_on_input": True, "n_shared_experts": 1},
    "gpt_oss": {"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "expert_bias": True, "attention_sinks": True},
}  # fmt: skip

# Keys that change no call of a quantized kernel.
_IRRELEVANT = re.compile(
    r"""
    # The file, and what other modules read
    _.* | architectures | auto_map | model_type | .*_version | unsloth.* | (text|llm|language|compression)_config
    | quantization(_config)? | expert_dtype | tie_(word_embeddings|embedding|encoder_decoder) | vocab_size
    # Training
    | .*(dropout|pdrop|drop_rate|layerdrop|jitter_noise|loss_coef|loss_alpha).* | init.*_(range|std|factor) | seq_aux
    | pretraining_tp | ep_size | gradient_checkpointing | summary_.* | moe_norm_min
    # Tokens and generation
    | .*_token_(ids?|index) | tokenizer_class | use_cache | cache_implementation | output_.* | return_dict.*
    | (id2label|label2id|problem_type|task_specific_params|finetuning_task|prefix|is_decoder|torchscript|use_bfloat16)
    | is_llama_config | transformers.js_config | (max|min)_length
    | do_sample | num_(beams|beam_groups|return_sequences|logits_to_keep) | temperature
    | (top|typical)_[kp] | .*_penalty | chunk_size_feed_forward
    # Positions
    | .*(rope|rotary)(?!_head_dim).* | .*position_embedding.* | n_(positions|ctx) | (max_)?seq_(len|length)
    | (initial_context|max_sequence)_length | model_max_length | attn_temperature_tuning | floor_scale
    | interpolate_factor
    # Which layers have a window
    | sliding_window_(pattern|size) | max_window_layers | full_attn_mod
    # Norms, and factors on activations and logits
    | .*norm_eps(ilon)? | (use_)?qk_(layer)?norm(_type)? | do_layer_norm_before | layer_norm_elementwise_affine
    | use_parallel_residual | parallel_attn | clip_qkv | .*_multiplier | logits?_scal(e|ing) | attn_scale
    | query_pre_attn_scalar | final_logit_softcapping | reorder_and_upcast_attn | scale_attn_.* | hc_.* | qk_head_dim
    # Draft layers, which have the shapes of the others
    | num_nextn_predict_layers | use_mtp | num_mtp_modules | mtp_transformer_layers
    # How images reach the language model
    | (image|video|vision|mm|multimodal|projector|spatial|media)_.*(?<!_config) | ignore_index
    """,
    re.VERBOSE,
)


class Keys:
    """A config that remembers what was asked of it. A null is a key that is left out."""

    def __init__(self, source: str, settings: Mapping[str, Any]) -> None:
        self.source, self.settings = source, settings
        self._implied, self._read = _IMPLIED.get(str(settings.get("model_type")), {}), set[str]()

    def spelled(self, key: str) -> str:
        """As this config has it."""
        return next((name for name in (key, *_SPELLINGS.get(key, ())) if self.settings.get(name) is not None), key)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.update((key, *_SPELLINGS.get(key, ())))
        value = self.settings.get(self.spelled(key))
        return self._implied.get(key, default) if value is None else value

    def count(self, key: str, default: int | None = None, *, most: int = _MOST) -> int:
        """A whole number. Without a default it must be there, and positive."""
        value, least = self.get(key, default), int(default != 0)
        if value is None:
            raise InputError(f"{self.source}: the harness cannot work out the model's shapes without {key}")
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            raise self._misread(key, f"a whole number from {least} to {most:,}")
        return value

    def number(self, key: str) -> float | None:
        value = self.get(key)
        if value and (isinstance(value, bool) or not isinstance(value, int | float) or not value > 0):
            raise self._misread(key, "a positive number")
        return float(value) if value else None

    def listed(self, key: str) -> list[Any] | None:
        if (value := self.get(key)) is not None and not isinstance(value, list):
            raise self._misread(key, "a list")
        return value

    def shard(self, key: str, size: int, shards: int) -> int:
        """One shard's part of a size that follows from the key."""
        if size % shards:
            raise InputError(f"--tensor-parallel {shards} does not divide {self.spelled(key)}, which is {size}")
        return size // shards

    def take(self, pattern: str) -> list[str]:
        """The keys of that form that are in use."""
        names = [name for name in self.settings if re.fullmatch(pattern, name)]
        self._read.update(names)
        return [name for name in names if self.settings[name]]

    def unread(self) -> dict[str, Any]:
        known = (name for name in self.settings if name in self._read or _IRRELEVANT.fullmatch(name))
        return {name: self.settings[name] for name in sorted(self.settings.keys() - set(known))}

    def _misread(self, key: str, wanted: str) -> InputError:
        return InputError(
            f"{self.source}: the harness reads {self.spelled(key)} as {wanted}, not {self.get(key)!r:.80}"
        )
