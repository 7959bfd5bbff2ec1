suite: moe
description: Mixtures of experts in FP8, INT8, FP4 and INT4, their grouped products, and DeepSeek's router.
define:
  - &quantized
    - {a_format: e4m3fn, granularity: [tensor, channel, block]}
    - {format: int8, a_format: int8}
    - {format: mxfp4, granularity: group, a_format: [mxfp4, mxfp8_e4m3], scale_rule: rceil}
    - {format: nvfp4, granularity: group, a_format: nvfp4}
  - &weight_only
    - {granularity: channel}
    - {format: [mxfp4, nvfp4], granularity: group}
    - {format: uint4b8, granularity: group, group_size: 64}
  - &gpt_oss {format: mxfp4, granularity: group, activation: swiglu_oai, limit: 7, bias: true, dtype: bfloat16}
  - &deepseek {scoring: sigmoid, bias: true, groups: 8, topk_groups: 4, renormalize: true, routed_scale: 2.5, topk: 8}
  - &real
    hub: HuggingFaceTB/SmolLM2-135M-Instruct
    file: model.safetensors
    tensors: model.layers.11.mlp.down_proj.weight

cases:
  - op: moe
    inputs: [wide, quantizers]
    grid: {dtype: bfloat16, m: 33, n: 256, k: 256, experts: 2}
    each: *quantized
  - op: moe
    inputs: second_gemm
    grid: {m: 128, experts: 2}
    each: *quantized
  - op: moe
    inputs: [first_gemm, second_gemm]
    grid: {m: 128, experts: 2}
    each: *weight_only
  - op: moe
    inputs: [steep, first_gemm, second_gemm, quantizers]
    grid: {<<: *gpt_oss, m: 67, experts: 3}
  - op: moe
    inputs: wide
    grid: {a_format: e4m3fn}
    each:
      - {m: [0, 1]}
      - {m: 222, routing: skewed}
      - {expert_map: true, routing: dropped, topk: 3}
      - {weight_on_input: true, topk: 1}
      - {routed_scale: 2.5, activation: [gelu, gelu_tanh]}

  - op: grouped_scaled_mm
    inputs: [exact, one_hot]
    grid: {granularity: [tensor, token, block], masked: [false, true], out_dtype: bfloat16, m: 67, n: 144, experts: 3}
  - op: grouped_scaled_mm
    inputs: exact
    each:
      - {granularity: block, align: 128, out_dtype: bfloat16, m: 768, n: 128, experts: 5}
      - {format: int8, granularity: token, m: 300, experts: 67, n: 16, k: 64}
      - {m: [0, 1]}
  - op: grouped_scaled_mm
    inputs: [uniform, cancelling]
    grid: {m: 16, n: 16, k: 4096, experts: 2}

  - op: gguf_expert_matmul
    inputs: [exact, one_hot]
    grid: {qtype: [Q4_0, Q4_K, MXFP4], per_choice: [false, true], dtype: float32, m: 9, n: 32}
  - op: gguf_expert_matmul
    inputs: exact
    each: [{m: [0, 1]}, {m: 40, experts: 260, topk: 8, n: 4, k: 32}, {m: 67, routing: skewed}]

  - op: moe_topk
    inputs: [normal, ties, each_expert, extreme]
    grid: {dtype: float32, m: 67}
    each:
      - {<<: *deepseek, experts: 256}
      - {scoring: sigmoid, bias: [false, true], experts: 60, topk: 6}
      - {groups: 8, topk_groups: 3, experts: 160, topk: 6}
  # Routers have a kernel for each size that a model has.
  - op: moe_topk
    inputs: each_expert
    grid: {scoring: [null, sigmoid], bias: true, renormalize: true, dtype: float32, m: 9}
    each: [{experts: [16, 32, 128], topk: [1, 4]}, {experts: [64, 128, 256, 384], topk: 8}, {experts: 512, topk: 10}]

  - op: moe
    profile: standard
    inputs: [normal, outliers, steep, first_gemm, quantizers]
    grid: {dtype: [float16, bfloat16], m: 133, n: 384, k: 512, experts: 4}
    each: *quantized
  - op: moe
    profile: standard
    source: *real
    grid: {a_format: [null, e4m3fn], dtype: bfloat16}
  - op: [grouped_scaled_mm, gguf_expert_matmul]
    profile: standard
    inputs: [normal, outliers]
    grid: {m: 222, n: 256, k: 1024, experts: 8}

  # What well-known models call, and what the tiers ask for.
  - op: moe
    profile: standard
    inputs: [normal, steep]
    grid: {dtype: bfloat16, m: 35, n: 256, k: 256, experts: 4}
    each:
      - *gpt_oss
      - {format: mxfp4, granularity: group, limit: 10}
      - {a_format: e4m3fn, granularity: block, ue8m0: true}
      - {a_format: e4m3fn, weight_on_input: true, topk: 1}
  - op: grouped_scaled_mm
    profile: standard
    inputs: [normal, outliers, one_hot]
    grid: {granularity: block, align: 128, out_dtype: bfloat16, m: 768, n: 256, k: 512, experts: 5}
  - op: gguf_expert_matmul
    profile: standard
    inputs: [normal, exact]
    grid: {qtype: [Q4_0, Q8_0, Q4_K, Q5_K, Q6_K], per_choice: [false, true], m: 9, n: 64, k: 512}

  - op: [moe, grouped_scaled_mm, gguf_expert_matmul]
    fit: all
