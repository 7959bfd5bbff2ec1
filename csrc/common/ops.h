// The functions that each kernel library defines; bindings.cpp exports them. docs/ops.md says what they compute.
//
// conformance_kernels has already checked every shape, dtype and device, and has allocated the outputs, which come
// last and are uninitialized. It makes no call for an empty output, so every dimension is at least 1. What it cannot
// check without reading a tensor (slots, expert ids, cu_seqlens) the kernel must survive.
#pragma once

#include <string_view>

#include "common/call.h"

namespace qc {

// `Token` also stands for `channel`. `group_size` is 0 unless the granularity is `Group` or `Block`.
enum class Granularity { Tensor, Token, Group, Block };
enum class MxFormat { Fp4, Fp6E2M3, Fp6E3M2, Fp8E4M3, Fp8E5M2 };
enum class ScaleRule { Floor, Even, Ceil, Rceil };

// FP8. The format is the dtype of the FP8 tensor. A dynamic scale is never under FLT_MIN.

// `scale` is written if `dynamic`, and read otherwise. `scale_ub` is Inf when unset. `q` and `scale` may have more rows
// than `x`, which are left alone.
void fp8_quant(const Context&, Tensor x, Granularity, int64_t group_size, bool dynamic, double scale_ub, Tensor q,
               Tensor scale);
void fp8_dequant(const Context&, Tensor q, Tensor scale, Granularity, int64_t group_size, Tensor out);
void fp8_to_fnuz(const Context&, Tensor q, Tensor scale, Tensor q_out, Tensor scale_out);
// The caches already hold zeros. A slot outside them is skipped. Both scales are [1], or both [H].
void kv_cache_quant(const Context&, Tensor k, Tensor v, Tensor k_scale, Tensor v_scale, Tensor slot_mapping,
                    Tensor k_cache, Tensor v_cache);
// `a` and `b` share an FP8 dtype or int8. `bias` and `a_zero` are optional. `native_fp8` asks for FP8 tensor cores and
// is set only on sm89 and later, for e4m3fn and e5m2; without it FP8 operands are widened.
void scaled_mm(const Context&, Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Granularity, Tensor bias,
               Tensor a_zero, bool native_fp8, Tensor out);
// `bias` is optional, in `x`'s dtype.
void fp8_weight_matmul(const Context&, Tensor x, Tensor weight, Tensor scale, Granularity, Tensor bias, Tensor out);

// Integers. `zero_point` is set if the scheme is asymmetric, or the format `uint4`. An int4 `group_size` is even and
// divides K.

// `scale` and `zero_point` are written if `dynamic`, and read otherwise.
void int8_quant(const Context&, Tensor x, Granularity, bool dynamic, Tensor q, Tensor scale, Tensor zero_point);
void int4_quant(const Context&, Tensor x, int64_t group_size, Tensor packed, Tensor scale, Tensor zero_point);
void int4_dequant(const Context&, Tensor packed, Tensor scale, Tensor zero_point, int64_t group_size, Tensor out);

// MX and NVFP4. K is a multiple of the block: 32 and 16.

void mx_quant(const Context&, Tensor x, MxFormat, ScaleRule, Tensor packed, Tensor scale);
void mx_dequant(const Context&, Tensor packed, Tensor scale, MxFormat, Tensor out);
void mx_qdq(const Context&, Tensor x, MxFormat, ScaleRule, Tensor out);
void mx_matmul(const Context&, Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, MxFormat a_format,
               MxFormat b_format, Tensor out);
void nvfp4_quant(const Context&, Tensor x, Tensor global_scale, Tensor packed, Tensor scale);
void nvfp4_dequant(const Context&, Tensor packed, Tensor scale, Tensor global_scale, Tensor out);

// GGUF. `qtype` is a name such as "Q4_K", and a row of `blocks` holds whole blocks.

void gguf_dequant(const Context&, Tensor blocks, std::string_view qtype, Tensor out);
void gguf_matvec(const Context&, Tensor x, Tensor blocks, std::string_view qtype, Tensor out);
void gguf_matmul(const Context&, Tensor x, Tensor blocks, std::string_view qtype, Tensor out);

// AWQ. A layer's group size is its input width over the rows of its scales, and is any divisor of that width. Output
// widths are multiples of 8. An expert id that is out of range, before or after `expert_map`, counts as -1.

void awq_dequant(const Context&, Tensor weight, Tensor scales, Tensor zeros, Tensor out);
void awq_matmul(const Context&, Tensor x, Tensor weight, Tensor scales, Tensor zeros, Tensor out);
void awq_expert_matmul(const Context&, Tensor x, Tensor weight, Tensor scales, Tensor zeros, Tensor topk_ids,
                       Tensor out);
// `expert_map` is optional.
void awq_moe(const Context&, Tensor x, Tensor w13, Tensor w13_scales, Tensor w13_zeros, Tensor w2, Tensor w2_scales,
             Tensor w2_zeros, Tensor topk_weights, Tensor topk_ids, Tensor expert_map, Tensor out);
void moe_topk(const Context&, Tensor x, bool renormalize, Tensor topk_weights, Tensor topk_ids);

// Attention. `lse` is optional.

// `logit_scale` is softmax_scale * q_scale * k_scale. `cu_seqlens_k` is always set. Offsets are clamped to the tensors,
// and a sequence that ends before it starts is empty; rows of `out` that no valid sequence covers hold anything.
void mla_prefill(const Context&, Tensor q, Tensor k, Tensor v, Tensor cu_seqlens, Tensor cu_seqlens_k,
                 double logit_scale, double v_scale, Tensor out, Tensor lse);
void attention_merge(const Context&, Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor out, Tensor lse);

}  // namespace qc
