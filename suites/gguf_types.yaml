suite: gguf_types
description: Decoding, matvec and matmul for every GGUF block type.
define:
  - &all [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S,
          IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS, TQ1_0, TQ2_0, MXFP4, NVFP4]
  - &short_blocks [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, MXFP4]
  - &common [Q4_0, Q8_0, Q4_K, Q6_K]
  - &upstream [IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ3_S, IQ3_XXS, IQ4_NL, IQ4_XS, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q4_0, Q5_0, Q8_0]
  - &upstream_matmul [Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q4_0, Q5_0, Q8_0]
  - &products [gguf_matvec, gguf_matmul]
  - &layouts [sliced, transposed, stepped, unaligned]

cases:
  - op: gguf_dequant
    grid: {qtype: *common}
    each: [{out_dtype: float16, n: 260, k: 256}, {out_dtype: bfloat16, n: 1, k: 4352}]
  - op: gguf_dequant
    inputs: every_scale
    grid: {n: 43, k: 768}
    each: [{qtype: *all, out_dtype: [float16, float32]}, {qtype: *common, out_dtype: bfloat16}]
  - op: gguf_dequant
    inputs: extreme_codes
    grid: {qtype: *all, n: 8, k: 256}
  - op: gguf_dequant
    inputs: exact
    each:
      - {qtype: *short_blocks, n: 7, k: [96, 352]}
      - {qtype: *common, out_dtype: [float16, bfloat16], n: 1, k: 256}
      - {qtype: *common, n: 2, k: 16640}
      - {qtype: *common, n: 1030, k: 256}
      - {qtype: *common, n: 5, k: 512, layout: [sliced, unaligned]}

  # An odd number of blocks, partial tiles, and sums that are hard on narrow types.
  - op: *products
    inputs: drowned
    grid: {qtype: *common, dtype: [float16, bfloat16], n: 16, k: 256}
  - op: gguf_matvec
    inputs: exact
    grid: {qtype: *common, n: 83, k: 768}
  - op: gguf_matmul
    inputs: exact
    grid: {qtype: *all, m: 35, n: 19, k: 768}
  - op: gguf_matmul
    inputs: exact
    grid: {qtype: *common, dtype: bfloat16, m: 131, n: 67, k: 256}
  - op: gguf_matvec
    inputs: zeros
    grid: {qtype: *common, dtype: bfloat16, n: 19, k: 512}
  - op: *products
    inputs: outliers
    grid: {qtype: *common, dtype: bfloat16, n: 260, k: 256}
  - op: *products
    inputs: [zeros, large]
    grid: {qtype: *all, n: 32, k: 256}
  - op: *products
    inputs: large
    grid: {qtype: *common, dtype: bfloat16, n: 8, k: 256}
  - op: *products
    inputs: cancelling
    grid: {n: 8, k: 1024}
    each: [{qtype: *all}, {qtype: *common, dtype: bfloat16}]
  - op: *products
    inputs: [faint, underflowing, overflowing]
    grid: {qtype: *common, n: 8, k: 256}
  - op: *products
    inputs: absorbing
    grid: {qtype: *common, dtype: [float16, bfloat16], n: 2, k: 2048}
  - op: gguf_matvec
    inputs: near_integers
    grid: {qtype: *common, n: 2, k: 4352}
  - op: gguf_matmul
    inputs: near_integers
    grid: {qtype: *common, m: 2, n: 2, k: 4352}
  - op: *products
    inputs: beyond_float16
    grid: {qtype: *common, dtype: bfloat16, n: 8, k: 256}
  - op: gguf_matvec
    inputs: one_hot
    grid: {qtype: *all, n: 64, k: 256}
  - op: gguf_matmul
    inputs: one_hot
    grid: {qtype: *all, m: 259, n: 16, k: 256}
  - op: *products
    inputs: [normal, exact]
    grid: {qtype: *common, dtype: float32, n: 32, k: 256}
  - op: *products
    inputs: exact
    grid: {qtype: *short_blocks, n: 33}
    each: [{k: 352}, {k: 96, dtype: bfloat16}]

  # Shapes for which a kernel takes another path: few tokens, whole tiles, long rows, many rows.
  - op: gguf_matmul
    inputs: outliers
    grid: {qtype: *common, m: 128, n: 128, k: 512}
  - op: gguf_matmul
    inputs: exact
    grid: {qtype: *common, m: [2, 4, 8, 16, 32, 64], n: 64, k: 512}
  - op: gguf_matvec
    inputs: exact
    each: [{qtype: *all, n: 8, k: 16640}, {qtype: *common, n: 1030, k: 256}]
  - op: gguf_matmul
    inputs: exact
    grid: {qtype: *common}
    each: [{m: 2, n: 2, k: 16640}, {m: 1030, n: 8, k: 256}, {m: 3, n: 1030, k: 256}]

  - op: *products
    inputs: [positive, absorbing, exact]
    grid: {qtype: *common, n: 8, k: 4352}
  - op: *products
    inputs: [one_hot, zeros]
    grid: {qtype: *common, dtype: [bfloat16, float32], n: 64, k: 1024}
  - op: *products
    inputs: far_apart
    grid: {qtype: *common, n: 2, k: 8192}
  - op: *products
    inputs: beyond_float16
    grid: {qtype: *common, dtype: float32, n: 8, k: 256}
  - op: gguf_matmul
    inputs: uniform
    grid: {qtype: *common, m: 67, n: 136, k: 512}
  - op: *products
    grid: {qtype: [Q4_0, Q4_K], n: 32, k: 8192, repeat: 6}
  - op: gguf_matmul
    grid: {qtype: *common, m: [0, 1], n: 5, k: 256}
  - op: *products
    grid: {qtype: [Q4_0, Q8_0, Q4_K], n: 16, k: 256, layout: *layouts}

  # More of what quick has.
  - op: gguf_dequant
    profile: standard
    inputs: every_scale
    grid: {qtype: *all, out_dtype: [float16, bfloat16, float32], n: 43, k: 768}

  # What quick has on the common types, on every type.
  - op: *products
    profile: standard
    inputs: drowned
    grid: {qtype: *all, dtype: [float16, bfloat16], n: 16, k: 256}
  - op: gguf_matvec
    profile: standard
    inputs: zeros
    grid: {qtype: *all, dtype: bfloat16, n: 19, k: 512}
  - op: *products
    profile: standard
    inputs: large
    grid: {qtype: *all, dtype: bfloat16, n: 8, k: 256}
  - op: *products
    profile: standard
    inputs: cancelling
    grid: {qtype: *all, dtype: [float16, bfloat16], n: 8, k: 1024}
  - op: *products
    profile: standard
    inputs: [faint, underflowing, overflowing]
    grid: {qtype: *all, n: 8, k: 256}
  - op: *products
    profile: standard
    inputs: absorbing
    grid: {qtype: *all, dtype: [float16, bfloat16], n: 2, k: 2048}
  - op: gguf_matvec
    profile: standard
    inputs: near_integers
    grid: {qtype: *all, n: 2, k: 4352}
  - op: gguf_matmul
    profile: standard
    inputs: near_integers
    grid: {qtype: *all, m: 2, n: 2, k: 4352}
  - op: *products
    profile: standard
    inputs: beyond_float16
    grid: {qtype: *all, dtype: bfloat16, n: 8, k: 256}
  - op: *products
    profile: standard
    inputs: [normal, exact]
    grid: {qtype: *all, dtype: float32, n: 32, k: 256}
  - op: gguf_matmul
    profile: standard
    grid: {qtype: *all, m: 3, n: 8, k: 256, layout: sliced}
  - op: gguf_matmul
    profile: standard
    inputs: outliers
    grid: {qtype: *all, m: 128, n: 128, k: 512}
  - op: *products
    profile: standard
    inputs: outliers
    grid: {qtype: *all, dtype: bfloat16, n: 260, k: 256}
  - op: gguf_matmul
    profile: standard
    inputs: exact
    grid: {qtype: *all, dtype: bfloat16, m: 131, n: 67, k: 256}
  - op: gguf_matvec
    profile: standard
    inputs: exact
    grid: {qtype: *all, n: 83, k: 768}
  - op: *products
    profile: standard
    inputs: [positive, absorbing, exact]
    grid: {qtype: *common, dtype: [float16, bfloat16], n: 8, k: 4352}
  - op: gguf_dequant
    profile: standard
    grid: {qtype: *all}
    each: [{out_dtype: float16, n: 260, k: 256}, {out_dtype: bfloat16, n: 1, k: 4352}]

  # The shapes of vLLM's tests, on generated blocks.
  - op: gguf_dequant
    profile: standard
    inputs: [normal, exact]
    grid: {qtype: *all, out_dtype: [float16, bfloat16, float32], n: 512, k: [256, 1024]}
  - op: gguf_matvec
    profile: standard
    inputs: uniform
    grid: {qtype: *all, dtype: [float16, bfloat16, float32], n: 512, k: [256, 1024]}
  - op: gguf_matmul
    profile: standard
    inputs: uniform
    grid: {qtype: *all, m: [7, 83, 128, 2048], n: 256, k: [256, 1024]}

  - op: *products
    profile: standard
    inputs: [exact, one_hot, zeros, large, positive, cancelling, absorbing]
    grid: {qtype: *all, dtype: [float16, bfloat16, float32], n: 37, k: 2560}
  - op: gguf_matmul
    profile: standard
    inputs: outliers
    grid: {qtype: *all, dtype: [bfloat16, float32], m: 83, n: 136, k: 1024}
  - op: *products
    profile: standard
    grid: {qtype: *common, n: 256, k: 14336, repeat: 8}
  # More tiles than a GPU has multiprocessors, so that a block takes a second one.
  - op: gguf_matmul
    profile: standard
    inputs: exact
    grid: {qtype: *common, m: 2310, n: 2304, k: 256}
  - op: [gguf_dequant, gguf_matvec, gguf_matmul]
    profile: standard
    source:
      hub: HuggingFaceTB/SmolLM2-135M-Instruct
      file: model.safetensors
      tensors: model.layers.11.mlp.down_proj.weight
    grid: {qtype: [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, TQ1_0, TQ2_0, MXFP4]}

  # More than 2^31 weights.
  - op: [gguf_dequant, gguf_matvec, gguf_matmul]
    profile: full
    inputs: huge
    grid: {qtype: [Q8_0, Q4_K], n: 305000, k: 7168}

  - op: [gguf_dequant, gguf_matvec, gguf_matmul]
    fit: all
