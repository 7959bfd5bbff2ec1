suite: weights
description: Weight-only formats, NVFP4's product, and scales in the layouts that tensor cores read.
define:
  - &dtypes [float16, bfloat16, float32]
  - &formats
    - {format: [uint4b8, uint4, affine4, uint8b128], group_size: 128}
    - {format: nf4, group_size: 64}
    - {format: [mxfp4, mxfp8_e4m3, nvfp4]}
  - &real
    hub: HuggingFaceTB/SmolLM2-135M-Instruct
    file: model.safetensors
    tensors: model.layers.11.mlp.down_proj.weight

cases:
  - op: weight_dequant
    inputs: every_scale
    grid: {out_dtype: [float16, bfloat16], n: 64}
    each: *formats
  - op: weight_dequant
    each:
      - {format: [uint2b2, uint3, affine5, uint6b32, uint7], group_size: 48, n: 9, k: 200}
      - {n: 0}

  - op: weight_matmul
    inputs: [exact, every_scale]
    grid: {m: 67, n: 64, k: 256}
    each: *formats
  - op: weight_matmul
    inputs: every_scale
    grid: {dtype: bfloat16, m: 19, n: 64, k: 256}
    each: [{format: [mxfp4, nvfp4]}, {group_size: 128}]
  # More columns than int16 counts, beside a partial tile of tokens.
  - op: weight_matmul
    inputs: exact
    grid: {format: affine4, group_size: 64, m: 35, n: 32803, k: 64, sampled: true}
  - op: weight_matmul
    inputs: [cancelling, absorbing]
    grid: {group_size: 128, dtype: [float16, bfloat16], m: 2, n: 64, k: 2048}
  - op: weight_matmul
    inputs: outliers
    each:
      - {format: [uint4, affine3, nf4], group_size: 64, bias: true, dtype: float32, m: 5, n: 35, k: 200}
      - {m: [0, 1], bias: true}

  - op: nvfp4_matmul
    inputs: [exact, one_hot, every_scale]
    grid: {scale_layout: [null, swizzled], m: 131, n: 144, k: 96}
  - op: nvfp4_matmul
    inputs: [extreme, cancelling]
    grid: {m: 4, n: 16, k: 1024}
  - op: nvfp4_matmul
    inputs: outliers
    grid: {m: [0, 1], bias: true, out_dtype: bfloat16}

  # Several tiles of 128 × 4 scales along both axes, the last of them partial.
  - op: [mx_quant, nvfp4_quant]
    inputs: outliers
    grid: {scale_layout: swizzled, dtype: bfloat16}
    each: &tiles [{m: 163, k: 288}, {m: 256, k: 256}, {m: [0, 1], k: 32}]
  - op: [mx_dequant, nvfp4_dequant]
    inputs: normal
    grid: {scale_layout: swizzled, out_dtype: bfloat16}
    each: *tiles
  - op: mx_matmul
    inputs: exact
    grid: {scale_layout: swizzled, m: 163, n: 144, k: 288}
  - op: fp8_quant
    inputs: [outliers, boundaries, zeros]
    grid: {granularity: group, group_size: 128, dtype: bfloat16, m: 19, k: 640}
    each: [{scale_layout: column}, {ue8m0: true, scale_layout: [null, packed]}]
  - op: scaled_mm
    inputs: exact
    grid: {granularity: block, out_dtype: bfloat16, m: 35, n: 144, k: 640}
    each: [{scale_layout: column}, {ue8m0: true, scale_layout: packed}]
  - op: scaled_mm
    inputs: [exact, outliers]
    grid: {out_format: e4m3fn, bias: [false, true], m: 35}

  - op: weight_matmul
    profile: standard
    inputs: [outliers, faint, loud]
    grid: {dtype: *dtypes, m: [1, 133], n: 192, k: 1024}
    each: *formats
  - op: [weight_dequant, weight_matmul]
    profile: standard
    source: *real
    each: *formats
  - op: nvfp4_matmul
    profile: standard
    source: *real
  # What well-known models call, and what the tiers ask for.
  - op: weight_matmul
    profile: standard
    grid: {dtype: [float16, bfloat16], m: 35, n: 128, k: 1024}
    each: *formats
  - op: nvfp4_matmul
    profile: standard
    grid: {out_dtype: [float16, bfloat16], m: 35, n: 128, k: 1024}
  - op: scaled_mm
    profile: standard
    inputs: [normal, exact]
    grid: {granularity: block, ue8m0: true, out_dtype: bfloat16, m: 35, n: 144, k: 640}

  - op: [weight_dequant, weight_matmul, nvfp4_matmul]
    fit: all
