suite: gpu
description: The shapes of the CUDA targets in docs/performance.md.
cases:
  - op: fp8_quant
    grid: {dtype: bfloat16, m: 16384, k: 7168}
    each:
      - {granularity: tensor, static: [true, false]}
      - {granularity: token}
      - {granularity: group, group_size: 128}
  - op: mx_quant
    grid: {format: &mx [mxfp4, mxfp6_e2m3, mxfp6_e3m2, mxfp8_e4m3, mxfp8_e5m2], dtype: bfloat16, m: 16384, k: 7168}
  - op: mx_dequant
    grid: {format: *mx, out_dtype: bfloat16, m: 16384, k: 7168}
  - op: [gguf_dequant, gguf_matvec]
    grid: {qtype: &types [Q4_0, Q8_0, Q4_K, Q6_K], n: 14336, k: 4096}
  - op: gguf_matmul
    grid: {qtype: *types, m: [128, 2048], n: 14336, k: 4096}
  - op: scaled_mm
    grid: {format: [e4m3fn, int8], granularity: [tensor, token], out_dtype: bfloat16, m: 4096, n: 4096, k: 4096}
  - op: awq_moe
    inputs: wide
    grid: {m: [1, 33, 222, 4096], n: 2048, k: 1024, experts: 64, topk: 6, group_size: 128}
  - op: mla_prefill
    grid: {dtype: [float8_e4m3fn, bfloat16]}
    each:
      - {heads: 16, lengths: [[8192]]}
      - {heads: 128, lengths: [[4096]]}
