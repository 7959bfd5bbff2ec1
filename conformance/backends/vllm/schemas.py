"""The arguments that the adapter gives each op, and their fit to the schema that a release registers."""

from collections.abc import Callable
from typing import Any, cast

# In the order of vLLM 0.22. An argument without a type is a tensor, and one with `?` may be None.
ARGUMENTS = {
    "static_scaled_fp8_quant": "result input scale group_shape:List[int]?",
    "dynamic_scaled_fp8_quant": "result input scale",
    "dynamic_per_token_scaled_fp8_quant": "result input scale scale_ub?",
    "per_token_group_fp8_quant": (
        "input output_q output_s group_size:int eps:float fp8_min:float fp8_max:float scale_ue8m0:bool"
        " dummy_is_scale_transposed:bool dummy_is_tma_aligned:bool"
    ),
    "per_token_group_fp8_quant_packed": (
        "input output_q output_s_packed group_size:int eps:float fp8_min:float fp8_max:float"
    ),
    "static_scaled_int8_quant": "result input scale azp?",
    "dynamic_scaled_int8_quant": "result input scale azp?",
    "per_token_group_quant_int8": "input output_q output_s group_size:int eps:float int8_min:float int8_max:float",
    "reshape_and_cache_flash": "key value key_cache value_cache slot_mapping kv_cache_dtype:str k_scale v_scale",
    "concat_and_cache_mla": "kv_c k_pe kv_cache slot_mapping kv_cache_dtype:str scale",
    "silu_and_mul": "result input",
    "silu_and_mul_with_clamp": "result input limit:float",
    "gelu_and_mul": "out input",
    "gelu_tanh_and_mul": "out input",
    "swigluoai_and_mul": "out input alpha:float limit:float",
    "silu_and_mul_quant": "result input scale",
    "silu_and_mul_per_block_quant": "out input scales group_size:int scale_ub? is_scale_transposed:bool",
    "persistent_masked_m_silu_mul_quant": "input counts y_q y_s use_ue8m0:bool",
    "rms_norm_static_fp8_quant": "result input weight scale epsilon:float",
    "fused_add_rms_norm_static_fp8_quant": "result input residual weight scale epsilon:float",
    "rms_norm_dynamic_per_token_quant": "result input weight scale epsilon:float scale_ub? residual?",
    "rms_norm_per_block_quant": (
        "result input weight scale epsilon:float scale_ub? residual? group_size:int is_scale_transposed:bool"
    ),
    "cutlass_scaled_mm": "out a b a_scales b_scales bias?",
    "cutlass_scaled_mm_azp": "out a b a_scales b_scales azp_adj azp? bias?",
    "cutlass_moe_mm": (
        "out_tensors a_tensors b_tensors a_scales b_scales expert_offsets problem_sizes a_strides b_strides c_strides"
        " per_act_token:bool per_out_ch:bool"
    ),
    "get_cutlass_moe_mm_problem_sizes_from_expert_offsets": (
        "expert_first_token_offset problem_sizes1 problem_sizes2 n:int k:int swap_ab:bool"
    ),
    "awq_dequantize": "_kernel _scaling_factors _zeros split_k_iters:int thx:int thy:int",
    "awq_gemm": "_in_feats _kernel _scaling_factors _zeros split_k_iters:int",
    "awq_marlin_repack": "b_q_weight size_k:int size_n:int num_bits:int is_a_8bit:bool",
    "gptq_marlin_repack": "b_q_weight perm size_k:int size_n:int num_bits:int is_a_8bit:bool",
    "marlin_gemm": (
        "a c_or_none? b_q_weight b_bias_or_none? b_scales a_scales? global_scale? b_zeros_or_none? g_idx_or_none?"
        " perm_or_none? workspace b_type_id:int size_m:int size_n:int size_k:int is_k_full:bool use_atomic_add:bool"
        " use_fp32_reduce:bool is_zp_float:bool"
    ),
    "moe_wna16_marlin_gemm": (
        "a c_or_none? b_q_weight b_bias_or_none? b_scales a_scales? global_scale? b_zeros_or_none? g_idx_or_none?"
        " perm_or_none? workspace sorted_token_ids expert_ids num_tokens_past_padded topk_weights moe_block_size:int"
        " top_k:int mul_topk_weights:bool b_type_id:int size_m:int size_n:int size_k:int is_full_k:bool"
        " use_atomic_add:bool use_fp32_reduce:bool is_zp_float:bool thread_k:int thread_n:int blocks_per_sm:int"
    ),
    "machete_prepack_B": "B a_type:int b_type:int group_scales_type:int?",
    "machete_mm": (
        "A B b_type:int out_type:int? group_scales? group_zeros? group_size:int? channel_scales? token_scales?"
        " schedule:str?"
    ),
    "topk_softmax": "topk_weights topk_indices token_expert_indices gating_output renormalize:bool bias?",
    "topk_sigmoid": "topk_weights topk_indices token_expert_indices gating_output renormalize:bool bias?",
    "grouped_topk": (
        "scores n_group:int topk_group:int topk:int renormalize:bool routed_scaling_factor:float bias scoring_func:int"
    ),
    "moe_align_block_size": (
        "topk_ids num_experts:int block_size:int sorted_token_ids experts_ids num_tokens_post_pad maybe_expert_map?"
    ),
    "moe_permute": (
        "input topk_ids token_expert_indices expert_map? n_expert:int n_local_expert:int topk:int permuted_input"
        " expert_first_token_offset inv_permuted_idx permuted_idx"
    ),
    "moe_unpermute": (
        "permuted_hidden_states topk_weights inv_permuted_idx expert_first_token_offset? topk:int hidden_states"
    ),
    "moe_sum": "input output",
    "ggml_dequantize": "W type:int m:int n:int dtype:int?",
    "ggml_mul_mat_vec_a8": "W X type:int row:int",
    "ggml_mul_mat_a8": "W X type:int row:int",
    "ggml_moe_a8_vec": "X W topk_ids top_k:int type:int row:int tokens:int",
    "merge_attn_states": (
        "output output_lse? prefix_output prefix_lse suffix_output suffix_lse prefill_tokens_with_context:int?"
        " output_scale?"
    ),
    "fwd": (
        "q k v k_new? v_new? q_v? out? cu_seqlens_q? cu_seqlens_k? cu_seqlens_k_new? seqused_q? seqused_k?"
        " max_seqlen_q:int? max_seqlen_k:int? page_table? kv_batch_idx? leftpad_k? rotary_cos? rotary_sin?"
        " seqlens_rotary? q_descale? k_descale? v_descale? softmax_scale:float is_causal:bool window_size_left:int"
        " window_size_right:int softcap:float is_rotary_interleaved:bool scheduler_metadata? num_splits:int"
        " pack_gqa:bool? sm_margin:int s_aux? cp_world_size:int cp_rank:int cp_tot_seqused_k?"
    ),
}
# Marlin's act-order and 8-bit activations, which the adapter leaves off and 0.36 no longer has.
_RETIRED = {"a_scales", "g_idx_or_none", "perm_or_none", "perm", "is_k_full", "is_full_k", "is_a_8bit"}
# What the routers of 0.36 also need, with the values that change nothing.
_ADDED = {"is_padding": None, "routed_scaling_factor": 1.0}


def _name(argument: str) -> str:
    return argument.removesuffix("?").partition(":")[0]


def _spelt(argument: Any) -> str:
    kind, mark = argument.type, ""
    if kind.kind() == "OptionalType":
        kind, mark = kind.getElementType(), "?"
    return f"{argument.name}:{kind}".removesuffix(":Tensor") + mark


def names(op: str) -> list[str]:
    return [_name(argument) for argument in ARGUMENTS[op].split()]


def fitted(op: str, registered: Any) -> Callable[..., Any]:
    """The `registered` op as a function of its `ARGUMENTS`. Raises `TypeError` if its schema is of another kind."""
    schema, given, order = registered.default._schema, ARGUMENTS[op].split(), names(op)
    taken = {argument.name: _spelt(argument) for argument in schema.arguments}
    if [*taken.values()] == given:
        return cast(Callable[..., Any], registered)
    dropped = _RETIRED.intersection(order) - taken.keys() if "marlin" in op else set()
    added = [each.name for each in schema.arguments if each.name not in order and not each.has_default_value()]
    misfits = [each for each in given if _name(each) not in dropped and taken.get(_name(each)) != each]
    if misfits := [*map(_name, misfits), *(name for name in added if name not in _ADDED)]:
        raise TypeError(f"{op} differs in {', '.join(misfits)}")
    neutral = {name: _ADDED[name] for name in added}

    def call(*values: Any, **named: Any) -> Any:
        named |= {name: value for name, value in zip(order, values, strict=False) if name not in dropped}
        return registered(**neutral, **named)

    return call
