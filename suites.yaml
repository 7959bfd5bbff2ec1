# The index of the shipped suites. After a change to their cases or to the tiers, `conformance seal` writes
# `edition`, `sealed`, `fitting` and `ops`. A sealed digest lets that edition's certificates verify, so it is never removed.
edition: 3
sealed:
  1: "d49d26a2850ac16350ad3854aefe9c5e81473635fa9c3a7038d18d221f2a11fb"
  2: "f2b86f0618a9dd7a02c9fe0b4db1d91e926e64ca403ea01806f8d0a8d644587c"
  3: "dcf950ba77a23744c57a3c063cccd3043b83405b2958b74857dc33c91bfb1816"
fitting: "febe07d29c90bc97453d51985d22aaf3042ecb2bd3fcc90d29b01c068f450491"
ops: [act_quant, attention_merge, awq_dequant, awq_expert_matmul, awq_matmul, awq_moe, fp8_dequant, fp8_quant,
 fp8_to_fnuz, fp8_weight_matmul, generate, gguf_attention, gguf_dequant, gguf_expert_matmul, gguf_matmul, gguf_matvec,
 grouped_scaled_mm, indexer_logits, int4_dequant, int4_quant, int8_quant, kv_cache_quant, lm_eval, load_checkpoint,
 mla_cache_quant, mla_decode, mla_prefill, moe, moe_topk, mx_dequant, mx_matmul, mx_qdq, mx_quant, nvfp4_dequant,
 nvfp4_matmul, nvfp4_quant, paged_attention, rms_norm_quant, scaled_mm, weight_dequant, weight_matmul]

suites:
  fp8_quant: [suites/fp8_quant.yaml, suites/fp8_ops.yaml]
  quark_schemes: [suites/quark_schemes.yaml, suites/quark_ops.yaml, suites/quark_schemes_libraries.yaml]
  gguf_types: [suites/gguf_types.yaml, suites/gguf_types_libraries.yaml]
  awq_moe: [suites/awq_moe.yaml, suites/awq_ops.yaml]
  weights: [suites/weights.yaml]
  moe: [suites/moe.yaml]
  fused: [suites/fused.yaml]
  mla_prefill: [suites/mla_prefill.yaml, suites/mla_ops.yaml]
  paged_attention: [suites/paged_attention.yaml]
  models: [suites/models.yaml, suites/models_upstream.yaml]
  extensions: [suites/extensions.yaml]

profiles:
  quick: What fits into a minute, with cases fitted to each method. It needs no network.
  standard: Also real models' shapes, the upstream shapes and real weights. Certificates are issued on it.
  full: Also exhaustive float32 sweeps, huge tensors and the upstream models.

# What `conformance certify` runs and awards; docs/certification.md explains it.
certification:
  profile: standard
  fresh_seeds: 2
  fresh_cases: 32
  model_ops: [load_checkpoint, generate, lm_eval]

  precision_classes:
    A:
      title: float32 throughout
      free: &conventions [ties, amax_bits, e8m0_zero, zero_scale, finite_empty_parts, finite_unused_slots, zero_point_first]
      allows: &exact
        fp8_max: [224]
        full_range: [true]
        deterministic: [false]
        batch_invariant: [true]
        normalized_probabilities: [true]
      at_most: &floors {min_scale: 1.0e-5, split_k: 64}
      # NVFP4's block scales are e4m3fn, whose least normal number this is.
      at_most_in: &block_scales {nvfp4_quant: {min_scale: 0.015625}}
      accumulators: [{bits: 22}]
    B:
      title: 16-bit intermediates
      free: *conventions
      allows: &half
        <<: *exact
        intermediates: [float16, bfloat16]
        probabilities: [float16, bfloat16]
        flush_subnormals: [true]
        offsets: [float16, bfloat16]
        bias_after_rounding: [true]
      # float16's least normal number.
      at_most: &half_floors {<<: *floors, min_scale: 6.103515625e-5}
      at_most_in: *block_scales
      accumulators: &promoted [{bits: 22}, {bits: 14, promote_every: 256}]
    C:
      title: 8-bit activations or probabilities
      free: *conventions
      allows: &byte
        <<: *half
        operands: [e4m3fn, e4m3fnuz]
        activation_format: [e4m3fn, e4m3fnuz]
        probabilities: [float16, bfloat16, e4m3fn, e4m3fnuz]
      at_most: &blocks {<<: *half_floors, activation_block: 256}
      at_most_in: *block_scales
      accumulators: *promoted
    D:
      title: a narrow accumulator that is seldom or never promoted, or one 8-bit scale for a token
      free: *conventions
      allows: *byte
      at_most: &tokens {<<: *blocks, activation_block: 1048576}
      at_most_in: *block_scales
      accumulators: [{bits: 14}]
    E:
      title: a float16 accumulator
      free: *conventions
      allows: *byte
      at_most: *tokens
      at_most_in: *block_scales
      accumulators: [{bits: 14}, {bits: 11, rounds: true}]

  # No tier asks for these features, and a claim may leave them out.
  beyond_tiers: [layout, scale_ub, pad_rows_to, expert_map, key_lengths, return_lse, a_zero, scale_layout, ue8m0,
    out_format, non_causal, v_head_size, routed_scale, weight_on_input, soft_cap, filled]
  # A tier's claims must hold at these extents too, within its `where`.
  sizes:
    m: [1, 2, 5, 24, 77, 640, 4099, 32768]
    n: [128, 768, 2816, 5120, 28672]
    k: [128, 768, 2816, 5120, 28672]
    experts: [8, 60, 128, 256]
    topk: [1, 4, 8]
    heads: [16, 32, 64, 128]
    lengths: [1, 77, 4099, 32768]
    contexts: [1, 77, 4099, 32768]
    keys: [256, 4096, 32768]
    kv_heads: [1, 4, 8]
    group: [1, 4, 8]

  tiers:
    fp8-w8a8:
      title: FP8 W8A8
      precision: B
      cases:
        - op: fp8_quant
          having: {format: e4m3fn, granularity: tensor, dtype: &halves [float16, bfloat16]}
          where: &rows m > 0 and k % 16 == 0
        - {op: fp8_quant, having: {format: e4m3fn, granularity: token, static: null, dtype: *halves}, where: *rows}
        - op: scaled_mm
          having: {format: e4m3fn, granularity: &plain [tensor, token], out_dtype: *halves}
          where: &tiles m > 0 and n % 16 == 0 and k % 16 == 0
    fp8-w8a8-fnuz:
      title: FP8 W8A8 (fnuz)
      precision: B
      cases:
        - {op: fp8_quant, having: {format: e4m3fnuz, granularity: tensor, dtype: *halves}, where: *rows}
        - {op: fp8_quant, having: {format: e4m3fnuz, granularity: token, static: null, dtype: *halves}, where: *rows}
        - {op: scaled_mm, having: {format: e4m3fnuz, granularity: *plain, out_dtype: *halves}, where: *tiles}
    fp8-block:
      title: FP8 block-scaled
      precision: B
      cases:
        - op: fp8_quant
          having: {format: e4m3fn, granularity: group, group_size: 128, static: null, dtype: *halves}
          where: m > 0 and k % 128 == 0
        - op: scaled_mm
          having: {format: e4m3fn, granularity: block, bias: null, out_dtype: *halves}
          where: &wide m > 0 and n % 16 == 0 and k % 128 == 0
    fp8-weight-only:
      title: FP8 weight-only
      precision: B
      cases:
        - op: fp8_weight_matmul
          having: {format: e4m3fn, granularity: [tensor, channel], dtype: *halves}
          where: m > 0 and n % 64 == 0 and k % 128 == 0
    fp8-kv-cache:
      title: FP8 KV cache
      precision: B
      cases:
        - op: kv_cache_quant
          having: {format: e4m3fn, granularity: tensor, page_size: null, dtype: *halves}
          where: m > 0
    int8-w8a8:
      title: INT8 W8A8
      precision: B
      cases:
        - {op: int8_quant, having: {scheme: symmetric, granularity: tensor, dtype: *halves}, where: *rows}
        - {op: int8_quant, having: {scheme: symmetric, granularity: token, static: null, dtype: *halves}, where: *rows}
        - {op: scaled_mm, having: {format: int8, granularity: *plain, out_dtype: *halves}, where: *tiles}
    mxfp4:
      title: MXFP4
      precision: B
      cases:
        - {op: mx_quant, having: {format: mxfp4, scale_rule: floor, dtype: *halves}, where: m > 0}
        - {op: mx_dequant, having: {format: mxfp4, out_dtype: *halves}, where: m > 0}
        - {op: mx_matmul, having: {a_format: mxfp4, b_format: mxfp4, out_dtype: *halves}, where: *wide}
    ocp-mx:
      title: OCP MX
      precision: B
      cases:
        - op: mx_quant
          having:
            format: &mx [mxfp4, mxfp6_e2m3, mxfp6_e3m2, mxfp8_e4m3, mxfp8_e5m2]
            scale_rule: floor
            dtype: *halves
          where: m > 0
        - {op: mx_dequant, having: {format: *mx, out_dtype: *halves}, where: m > 0}
        - {op: mx_matmul, having: {a_format: *mx, b_format: *mx, out_dtype: *halves}, where: m > 0 and n % 8 == 0}
    nvfp4:
      title: NVFP4 conversion
      precision: B
      cases:
        - {op: nvfp4_quant, having: {dtype: *halves}, where: m > 0}
        - {op: nvfp4_dequant, having: {out_dtype: *halves}, where: m > 0}
    gguf-legacy:
      title: GGUF legacy quants
      precision: C
      cases:
        - {op: gguf_dequant, having: {qtype: &legacy [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0], out_dtype: float16}, where: n > 0}
        - {op: &products [gguf_matvec, gguf_matmul], having: {qtype: *legacy, dtype: float16}, where: m > 0}
    gguf-k-quants:
      title: GGUF K-quants
      precision: C
      cases:
        - op: gguf_dequant
          having: {qtype: &k [Q2_K, Q3_K, Q4_K, Q5_K, Q6_K], out_dtype: float16}
          where: n > 0 and k % 256 == 0
        - {op: *products, having: {qtype: *k, dtype: float16}, where: m > 0 and k % 256 == 0}
    gguf-i-quants:
      title: GGUF I-quants
      precision: C
      cases:
        - op: gguf_dequant
          having:
            qtype: &i [IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS]
            out_dtype: float16
          where: n > 0 and k % 256 == 0
        - {op: *products, having: {qtype: *i, dtype: float16}, where: m > 0 and k % 256 == 0}
    awq-moe:
      title: AWQ MoE
      precision: B
      cases:
        - {op: awq_moe, having: {dtype: float16}, where: m > 0 and n % 128 == 0 and k % 128 == 0}
    mla:
      title: 16-bit MLA
      precision: B
      cases:
        - {op: mla_prefill, having: {dtype: bfloat16, out_dtype: bfloat16, descale: null}, where: s > 0}
    fp8-mla:
      title: FP8 MLA
      precision: C
      cases:
        - {op: mla_prefill, having: {dtype: float8_e4m3fn, out_dtype: bfloat16}, where: s > 0}
    fp8-mla-fnuz:
      title: FP8 MLA (fnuz)
      precision: C
      cases:
        - {op: mla_prefill, having: {dtype: float8_e4m3fnuz, out_dtype: bfloat16}, where: s > 0}
    int4-weight-only:
      title: INT4 weight-only
      precision: B
      cases:
        - op: weight_matmul
          having: {format: [uint4b8, uint4], group_size: 128, bias: null, dtype: *halves}
          where: &marlin m > 0 and n % 64 == 0 and k % 128 == 0
    nf4-weight-only:
      title: NF4 weight-only
      precision: B
      cases:
        - {op: weight_dequant, having: {format: nf4, group_size: 64, out_dtype: *halves}, where: n > 0 and k % 64 == 0}
        - {op: weight_matmul, having: {format: nf4, group_size: 64, bias: null, dtype: *halves}, where: *marlin}
    mxfp4-weight-only:
      title: MXFP4 weight-only
      precision: B
      cases:
        - {op: weight_matmul, having: {format: mxfp4, bias: null, dtype: bfloat16}, where: *marlin}
    nvfp4-weight-only:
      title: NVFP4 weight-only
      precision: B
      cases:
        - {op: weight_matmul, having: {format: nvfp4, bias: null, dtype: *halves}, where: *marlin}
    nvfp4-w4a4:
      title: NVFP4 W4A4
      precision: B
      cases:
        - {op: nvfp4_quant, having: {dtype: *halves}, where: m > 0}
        - op: nvfp4_matmul
          having: {bias: null, out_dtype: *halves}
          where: m > 0 and n % 16 == 0 and k % 32 == 0
    fp8-fused:
      title: FP8 fused quantizers
      precision: B
      cases:
        - op: act_quant
          having: {format: e4m3fn, group_size: 128, activation: silu, limit: null, dtype: *halves}
          where: m > 0
        - {op: rms_norm_quant, having: {format: e4m3fn, group_size: 128, dtype: *halves}, where: m > 0}
        - {op: rms_norm_quant, having: {format: e4m3fn, granularity: token, dtype: *halves}, where: *rows}
    fp8-grouped:
      title: FP8 grouped products
      precision: B
      cases:
        - op: grouped_scaled_mm
          having: {format: e4m3fn, granularity: *plain, masked: null, align: null, out_dtype: *halves}
          where: *tiles
    fp8-grouped-block:
      title: FP8 block-scaled grouped products
      precision: B
      cases:
        - op: grouped_scaled_mm
          having: {format: e4m3fn, granularity: block, align: 128, out_dtype: bfloat16}
          where: m > 0 and m % 128 == 0 and n % 128 == 0 and k % 128 == 0
    fp8-moe:
      title: FP8 MoE
      precision: B
      cases:
        - op: moe
          having:
            <<: &silu {activation: silu, limit: null, bias: null, dtype: *halves}
            format: e4m3fn
            a_format: e4m3fn
            granularity: [tensor, channel]
          where: &experts m > 0 and n % 128 == 0 and k % 128 == 0
    fp8-moe-block:
      title: FP8 block-scaled MoE
      precision: B
      cases:
        - {op: moe, having: {<<: *silu, format: e4m3fn, a_format: e4m3fn, granularity: block}, where: *experts}
    mxfp4-moe:
      title: MXFP4 MoE, as gpt-oss has it
      precision: B
      cases:
        - op: moe
          having: {format: mxfp4, a_format: null, activation: swiglu_oai, bias: true, dtype: bfloat16}
          where: *experts
    nvfp4-moe:
      title: NVFP4 MoE
      precision: B
      cases:
        - {op: moe, having: {<<: *silu, format: nvfp4, a_format: nvfp4}, where: *experts}
    gguf-moe:
      title: GGUF MoE
      precision: C
      cases:
        - op: gguf_expert_matmul
          having: {qtype: [Q4_0, Q8_0, Q4_K, Q5_K, Q6_K], dtype: float16}
          where: m > 0 and k % 256 == 0
    fp8-paged-attention:
      title: FP8 paged attention
      precision: C
      cases:
        - &paged_cache
          op: kv_cache_quant
          having: {format: e4m3fn, granularity: tensor, page_size: 16, dtype: *halves}
          where: m > 0
        - op: paged_attention
          having:
            <<: &paged {format: e4m3fn, granularity: tensor, page_size: 16, head_size: [64, 128], dtype: bfloat16}
            window: null
            sinks: null
    fp8-paged-attention-sinks:
      title: FP8 paged attention with windows and sinks
      precision: C
      cases: [*paged_cache, {op: paged_attention, having: *paged}]
    fp8-mla-decode:
      title: FP8 MLA decode
      precision: C
      cases:
        - {op: mla_cache_quant, having: {format: e4m3fn, dtype: bfloat16}, where: m > 0}
        - op: mla_decode
          having: {format: e4m3fn, topk: null, page_size: 64, queries: 1, dtype: bfloat16}
          where: heads >= 16
    sparse-mla-decode:
      title: Sparse MLA decode
      precision: C
      cases:
        - {op: mla_cache_quant, having: {format: deepseek, dtype: bfloat16}, where: m > 0}
        - op: mla_decode
          having: {format: deepseek, topk: 2048, page_size: 64, dtype: bfloat16}
          where: heads >= 16 and topk == 2048
    fp8-indexer:
      title: FP8 indexer
      # Its sums have one head's products, so kernels have no cause to promote them.
      precision: D
      cases:
        - {op: indexer_logits, having: {format: e4m3fn}, where: "m > 0 and heads in (32, 64)"}
    gguf-attention:
      title: GGUF attention
      precision: C
      cases:
        - {op: gguf_attention, having: {k_qtype: Q8_0, v_qtype: Q8_0, sinks: null, dtype: float32}}
        - {op: gguf_attention, having: {k_qtype: Q4_0, v_qtype: Q4_0, sinks: null, dtype: float32}}
