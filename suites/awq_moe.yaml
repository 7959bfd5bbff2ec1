suite: awq_moe
description: The fused mixture of experts on AWQ weights.
define:
  - &dtypes [float16, bfloat16]
  - &groups [-1, 32, 128]

cases:
  # With 256 tokens, each of four experts shows every weight of one GEMM.
  - op: awq_moe
    inputs: [first_gemm, second_gemm]
    grid: {dtype: *dtypes, group_size: *groups, m: 256, n: 128, k: 128, experts: 4}
  - op: awq_moe
    inputs: [wide, cancelling]
    grid: {dtype: *dtypes, group_size: 128, m: 33, n: 256, k: 256, experts: 3}
  - op: awq_moe
    grid: {group_size: *groups, m: [1, 33]}
  - op: awq_moe
    inputs: outliers
    grid: {dtype: *dtypes, group_size: [32, 64], m: 37, n: 192, k: 320, experts: 3}
  - op: awq_moe
    inputs: [first_gemm, second_gemm]
    each:
      - {group_size: 32, m: 160, n: 96, k: 160, experts: 3, topk: 3}
      - {group_size: 128, m: 384, n: 256, k: 384, experts: 2}
  - op: awq_moe
    inputs: wide
    each:
      - {m: 0}
      - {m: 5, topk: 1, experts: 1}
      - {m: 222, routing: skewed}
      - {m: 33, routing: dropped, dtype: *dtypes}
      - {m: 33, expert_map: true, experts: 4, topk: 3, dtype: *dtypes}
      - {m: 64, experts: 64, topk: 6}
      - {m: 80, experts: 260, topk: 8, group_size: 32, n: 32, k: 32}
      - {m: 9, experts: 2, layout: [sliced, transposed, stepped, unaligned]}
      - {m: 3, experts: 2, n: 128, k: 1024, repeat: 4}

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
