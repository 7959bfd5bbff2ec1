suite: serving
description: Layers at the batch sizes of decode and prefill, for the serving figures in docs/performance.md.
cases:
  # A fused QKV projection, from one token of decode to a chunk of prefill.
  - op: scaled_mm
    grid: {granularity: token, out_dtype: bfloat16, k: 4096}
    each:
      - {format: [e4m3fn, int8], m: [1, 16, 64, 256, 1024], n: 6144}
      - {format: e4m3fn, m: 4096, n: 4096}
  - op: scaled_mm
    grid: {granularity: block, format: e4m3fn, out_dtype: bfloat16, m: [4, 64, 4096], n: 7168, k: 2048}
  - op: fp8_quant
    grid: {m: [16, 16384], k: 7168, dtype: bfloat16}
    each:
      - {granularity: token}
      - {granularity: group, group_size: 128}
  # An MLP's up projection.
  - op: gguf_matvec
    grid: {n: 14336, k: 4096, qtype: [Q4_K, Q5_K, IQ4_XS, IQ2_XXS]}
  - op: gguf_matmul
    grid: {n: 14336, k: 4096, qtype: Q4_K, m: [2, 8, 32, 2048]}
  # Some wide experts, and many narrow ones.
  - op: awq_moe
    inputs: wide
    grid: {group_size: 128}
    each:
      - {experts: 64, topk: 6, n: 2048, k: 1024, m: [1, 33, 222]}
      - {experts: 128, topk: 8, n: 768, k: 2048, m: [8, 128]}
