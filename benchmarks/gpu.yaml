suite: gpu
description: Layers of real models, from one token of decode to a chunk of prefill.

define:
  tokens: &tokens [1, 16, 64, 128, 256, 1024]
  mx: &mx [mxfp4, mxfp6_e2m3, mxfp6_e3m2, mxfp8_e4m3, mxfp8_e5m2]
  common: &common [Q4_0, Q8_0, Q4_K, Q6_K]

cases:
  - op: scaled_mm
    grid: {format: [e4m3fn, int8], granularity: token, out_dtype: bfloat16, m: *tokens}
    each:
      - {n: 6144, k: 4096}  # Llama 3 8B: QKV
      - {n: 4096, k: 14336}  # its down projection
      - {n: 2560, k: 8192}  # Llama 3 70B on four GPUs: QKV
      - {n: 8192, k: 7168}  # its down projection
      - {n: 37888, k: 3584}  # Qwen2.5 7B: gate and up
  - op: scaled_mm
    grid: {format: [e4m3fn, int8], granularity: [tensor, token], out_dtype: bfloat16, m: 4096, n: 4096, k: 4096}
  # DeepSeek V3.
  - op: scaled_mm
    grid: {format: e4m3fn, granularity: block, out_dtype: bfloat16, m: [4, 64, 4096]}
    each:
      - {n: 7168, k: 2048}  # a shared expert's down projection
      - {n: 24576, k: 1536}  # the queries' up projection
      - {n: 2112, k: 7168}  # the down projections of queries, keys and values
      - {n: 4608, k: 7168}  # a dense layer's gate and up, on eight GPUs
  - op: awq_moe
    inputs: wide
    grid: {group_size: 128, m: [1, 8, 32, 128, 1024, 4096]}
    each:
      - {experts: 8, topk: 2, n: 14336, k: 4096}  # Mixtral 8x7B
      - {experts: 64, topk: 6, n: 1408, k: 2048}  # DeepSeek V2 Lite
      - {experts: 128, topk: 8, n: 768, k: 2048}  # Qwen3 30B A3B
      - {experts: 256, topk: 8, n: 256, k: 7168}  # DeepSeek V3 on eight GPUs
  - op: awq_moe
    inputs: wide
    grid: {group_size: 128, m: [1, 33, 222, 4096], experts: 64, topk: 6, n: 2048, k: 1024}
  # Llama 3 8B's up projection, its down projection, and Qwen2.5 7B's up projection.
  - op: gguf_matmul
    grid: {m: [2, 8, 32]}
    each:
      - {qtype: *common, n: 14336, k: 4096}
      - {qtype: Q4_K, n: 4096, k: 14336}
      - {qtype: Q4_K, n: 18944, k: 3584}
  - op: gguf_matmul
    grid: {qtype: *common, m: [128, 2048], n: 14336, k: 4096}
  - op: [gguf_matvec, gguf_dequant]
    grid: {qtype: *common, n: 14336, k: 4096}
  - op: gguf_matvec
    grid: {qtype: [Q5_K, IQ4_NL, IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S], n: 14336, k: 4096}
  # DeepSeek V3's attention, on eight, four and one GPUs, and its activations.
  - op: mla_prefill
    grid: {dtype: [float8_e4m3fn, bfloat16]}
    each:
      - {heads: 16, lengths: [[8192], [1024, 1024]]}
      - {heads: 32, lengths: [[3000, 1500, 700, 2992]]}
      - {heads: 128, lengths: [[4096]]}
  - op: fp8_quant
    grid: {dtype: bfloat16, k: 7168}
    each:
      - {m: 16384, granularity: tensor, static: [true, false]}
      - {m: [16, 16384], granularity: token}
      - {m: [16, 16384], granularity: group, group_size: 128}
  - op: mx_quant
    grid: {format: *mx, dtype: bfloat16, m: 16384, k: 7168}
  - op: mx_dequant
    grid: {format: *mx, out_dtype: bfloat16, m: 16384, k: 7168}
