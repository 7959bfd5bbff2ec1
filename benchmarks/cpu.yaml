suite: cpu
description: The shapes of the CPU tables in docs/performance.md.
cases:
  - op: fp8_quant
    grid: {dtype: bfloat16, m: 4096, k: 4096}
    each:
      - {granularity: tensor, static: [true, false]}
      - {granularity: token}
      - {granularity: group, group_size: 128}
  - op: int8_quant
    grid: {granularity: token, scheme: [symmetric, asymmetric], dtype: bfloat16, m: 4096, k: 4096}
  - op: mx_quant
    grid: {format: [mxfp4, mxfp6_e2m3, mxfp8_e4m3], dtype: bfloat16, m: 4096, k: 4096}
  - op: gguf_dequant
    grid: {qtype: &types [Q4_0, Q8_0, Q4_K, Q6_K, IQ4_XS], out_dtype: float32, n: 4096, k: 4096}
  - op: gguf_matvec
    grid: {qtype: *types, dtype: float32, n: 4096, k: 4096}
  - op: awq_moe
    inputs: wide
    grid: {m: [1, 33], n: 2048, k: 1024, experts: 64, topk: 6, group_size: 128}
  - op: mla_prefill
    grid: {dtype: bfloat16, heads: 16, lengths: [[512], [2048]]}
