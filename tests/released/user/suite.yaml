# A user's suite, as written against the release. The stored results are of its cases, so it must not change.
format: 1
suite: ours
description: Each kind of key and spelling.
define:
  small: &small {m: 3, k: "32"}
cases:
  - op: fp8_quant
    inputs: [normal, zeros]
    grid: {<<: *small, format: [float8_e4m3fn, E5M2], dtype: fp16}
    each:
      - {granularity: [tensor, token]}
      - {granularity: group, group_size: 32}
  - {op: fp8_quant, grid: {m: 4, k: 64, layout: sliced, repeat: 2}, atol: 1e3, rtol: 0.5, nmse: 1}
  - {op: fp8_quant, grid: {m: 5, k: 64}, reference: torch}
  - {op: fp8_quant, grid: {m: 6, k: 32}, requires: vendor.gen>=3}
  - {op: fp8_quant, grid: {m: 7, k: 32}, requires: no-such-package>=1.0}
  - {op: fp8_quant, grid: {m: 8, k: 32}, profile: standard}
  - {op: fp8_quant, source: {file: activations.npz, tensors: "layer.*"}}
