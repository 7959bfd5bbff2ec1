suite: awq_moe
description: The fused mixture of experts on AWQ weights.
define:
  - &dtypes [float16, bfloat16]
  - &groups [-1, 32, 128]

cases:
  # With 128 tokens, each of two experts shows every weight of one GEMM.
  - op: awq_moe
    inputs: [first_gemm, second_gemm]
    grid: {dtype: *dtypes, group_size: *groups, m: 128, n: 128, k: 128, experts: 2}
  - op: awq_moe
    inputs: [wide, cancelling]
    grid: {dtype: *dtypes, group_size: 128, m: 33, n: 256, k: 256, experts: 2}
  - op: awq_moe
    grid: {group_size: *groups}
    each: [{m: 1}, {m: 33, dtype: *dtypes}]
  - op: awq_moe
    inputs: outliers
    grid: {m: 37, n: 192, k: 320, experts: 3}
    each: [{dtype: float16, group_size: 32}, {dtype: bfloat16, group_size: 64}]
  - op: awq_moe
    inputs: [first_gemm, second_gemm]
    each:
      - {group_size: 32, m: 160, n: 96, k: 160, experts: 3, topk: 3}
      - {group_size: 128, m: 256, n: 256, k: 256, experts: 1, topk: 1, dtype: bfloat16}
  - op: awq_moe
    inputs: absorbing
    grid: {dtype: *dtypes, group_size: 32, m: 2, experts: 1, topk: 1}
    each: [{n: 32, k: 2048}, {n: 2048, k: 32}]
  - op: awq_moe
    inputs: faint
    grid: {m: 5, experts: 2, dtype: *dtypes}
  - op: awq_moe
    inputs: beyond_float16
    grid: {m: 5, experts: 2, dtype: bfloat16}
  - op: awq_moe
    inputs: wide
    each:
      - {m: 0, experts: 2, dtype: *dtypes}
      - {m: 5, topk: 1, experts: 3}
      - {m: [1, 16, 64], experts: 2, dtype: bfloat16}
      - {m: 1030, experts: 3, group_size: 32, n: 32, k: 32}
      - {m: 2, experts: 1, topk: 1, group_size: 32, n: 32, k: 7168}
      - {m: 222, routing: skewed}
      - {m: 270, routing: skewed, experts: 3, topk: 1, dtype: bfloat16}
      - {m: 33, routing: dropped, experts: 4, dtype: *dtypes}
      - {m: 33, expert_map: true, experts: 4, topk: 3, dtype: bfloat16}
      - {m: 33, expert_map: true, experts: 4, topk: 3, routing: dropped}
      - {m: 23, experts: 64, topk: 6}
      - {m: 5, experts: 17, topk: 4, dtype: bfloat16}
      - {m: 33, experts: 260, topk: 8, group_size: 32, n: 32, k: 32, dtype: bfloat16}
      - {m: 9, experts: 260, topk: 4, group_size: 32, n: 32, k: 32}
      - {m: 2, experts: 1, topk: 1, group_size: [-1, 32], n: 1056, k: 32, dtype: *dtypes}
      - {m: 2, experts: 1, topk: 1, group_size: [-1, 32], n: 32, k: 1056, dtype: *dtypes}
      - {m: 2, experts: 1, topk: 1, n: 1152, k: 128, dtype: bfloat16}
      - {m: 9, experts: 2, layout: [sliced, transposed, stepped, unaligned]}
      - {m: 9, experts: 2, layout: sliced, group_size: 32, dtype: bfloat16}
      - {m: 3, experts: 2, n: 128, k: 1024, repeat: 6}

  # The shapes of vLLM's tests.
  - op: awq_moe
    profile: standard
    grid: {group_size: *groups, m: [1, 33, 64, 222], topk: [2, 6]}
    each:
      - {n: [128, 2048], k: [128, 1024], experts: 8}
      - {n: 128, k: [128, 1024], experts: 64}
      - {n: 2048, k: 128, experts: 64}
  - op: awq_moe
    profile: full
    grid: {group_size: *groups, m: [1, 33, 64, 222], topk: [2, 6], n: 2048, k: 1024, experts: 64}

  - op: awq_moe
    profile: standard
    inputs: [first_gemm, second_gemm, outliers]
    grid: {dtype: *dtypes, group_size: [-1, 32, 64, 128], m: 1024, n: 384, k: 512, experts: 8, topk: 4}
  - op: awq_moe
    profile: standard
    inputs: wide
    grid: {dtype: *dtypes, group_size: [-1, 32]}
    each:
      - {m: 1030, routing: [skewed, dropped]}
      - {m: 222, expert_map: true, experts: 16, topk: 6}
      - {m: 2, experts: 2, n: 512, k: 4096, repeat: 8}
  - op: awq_moe
    profile: standard
    source:
      hub: HuggingFaceTB/SmolLM2-135M-Instruct
      file: model.safetensors
      tensors: model.layers.11.mlp.down_proj.weight
    grid: {dtype: *dtypes, group_size: [32, 128]}

  # More than 2^31 activations.
  - op: awq_moe
    profile: full
    inputs: huge
    grid: {group_size: 32, dtype: bfloat16, m: 305000, n: 32, k: 7168, topk: 1}

  - op: awq_moe
    fit: all
