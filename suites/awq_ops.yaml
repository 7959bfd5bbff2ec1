suite: awq_moe
description: The parts of an AWQ mixture of experts, each on its own.
define:
  - &dtypes [float16, bfloat16]
  - &groups [-1, 32, 128]
  - &products [awq_matmul, awq_expert_matmul]
  - &layouts [sliced, transposed, unaligned]

cases:
  - op: awq_dequant
    inputs: every_scale
    grid: {dtype: *dtypes, group_size: *groups, n: 64}
  - op: awq_dequant
    each: [{group_size: 32, n: 40, k: 96}, {n: 128, k: 128}, {n: 64, layout: [sliced, unaligned]}]

  - op: awq_matmul
    inputs: [exact, one_hot]
    each:
      - {group_size: *groups, m: 67}
      - {dtype: bfloat16, m: 256, n: 64}
      - {group_size: 32, m: 5, n: 40, k: 96}
      - {m: [1, 16], n: 128}
  - op: awq_matmul
    inputs: [cancelling, absorbing]
    grid: {dtype: *dtypes, m: 2, n: 64, k: 2048}
  - op: awq_matmul
    inputs: outliers
    grid: {n: 64, k: 128}
    each: [{m: [0, 1]}, {layout: *layouts}]

  - op: awq_expert_matmul
    inputs: one_hot
    grid: {dtype: *dtypes, group_size: 32, m: 256, k: 128, experts: 4}
  - op: awq_expert_matmul
    inputs: exact
    grid: {n: 64, k: 128}
    each:
      - {m: [0, 1]}
      - {m: 67, routing: [skewed, dropped], experts: 4, group_size: -1}
      - {m: 9, experts: 2, layout: sliced}
      - {m: 40, experts: 40, topk: 4, n: 8, k: 32, group_size: 32}
  - op: awq_expert_matmul
    inputs: cancelling
    grid: {m: 2, n: 64, experts: 2}

  - op: moe_topk
    inputs: [normal, ties, extreme]
    grid: {renormalize: [false, true], dtype: float32}
    each: [{experts: 8}, {experts: 60, topk: 6}]
  - op: moe_topk
    inputs: each_expert
    each:
      - {dtype: *dtypes, m: 67, experts: 64, topk: 6}
      - {m: 260, experts: 257, topk: 8}
      - {m: [0, 1], experts: 4, topk: 4}
      - {layout: *layouts}

  # The shapes of vLLM's test of a single expert GEMM.
  - op: awq_expert_matmul
    profile: standard
    grid: {group_size: [-1, 32, 64, 128], m: [1, 33, 64, 222, 512], topk: [2, 6]}
    each:
      - {n: [128, 256], k: [128, 512], experts: 8}
  - op: awq_expert_matmul
    profile: standard
    grid: {group_size: [64, 128], m: [33, 512], topk: 6}
    each:
      - {n: [1024, 2048], k: [512, 1024], experts: 8}
      - {n: 256, k: 512, experts: 64}
  - op: awq_expert_matmul
    profile: full
    grid:
      group_size: [-1, 32, 64, 128]
      m: [1, 33, 64, 222, 512]
      n: [128, 256, 1024, 2048]
      k: [128, 512, 1024]
      experts: [8, 64]
      topk: [2, 6]

  - op: *products
    profile: standard
    inputs: [outliers, exact, one_hot, cancelling]
    grid: {dtype: *dtypes, group_size: [-1, 32, 128], m: 133, n: 192, k: 640}
  - op: awq_matmul
    profile: standard
    inputs: [normal, absorbing]
    grid: {dtype: *dtypes, m: [1, 16, 512], n: 256, k: 4096, repeat: 3}
  # More tiles than a GPU has multiprocessors, so that a block takes a second one.
  - op: awq_matmul
    profile: standard
    inputs: exact
    grid: {m: 2310, n: 2304, k: 256}
  - op: awq_dequant
    profile: standard
    inputs: [normal, every_scale]
    grid: {dtype: *dtypes, group_size: [-1, 32, 64, 128], n: 1032, k: 1024}
  - op: moe_topk
    profile: standard
    inputs: [normal, ties, each_expert, extreme]
    grid: {renormalize: [false, true], dtype: [float16, bfloat16, float32], m: 222, experts: [8, 64, 160, 256], topk: 6}
  - op: [awq_dequant, awq_matmul, awq_expert_matmul]
    profile: standard
    source:
      hub: HuggingFaceTB/SmolLM2-135M-Instruct
      file: model.safetensors
      tensors: model.layers.11.mlp.down_proj.weight

  - op: [awq_dequant, awq_matmul, awq_expert_matmul, moe_topk]
    fit: all
