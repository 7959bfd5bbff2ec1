suite: fp8_quant
description: Quantizing to FP8, in every format and granularity.
define:
  - &formats [e4m3fn, e4m3fnuz, e5m2, e5m2fnuz]
  - &dtypes [float16, bfloat16, float32]
  - &granularities
    - {granularity: [tensor, token]}
    - {granularity: [group, block], group_size: 128}

cases:
  # vLLM's test: no multiple of any vector width, normal × 13.
  - op: fp8_quant
    grid: {dtype: [float16, bfloat16], m: 11, k: 11, static: [false, true], pad_rows_to: [null, 17]}

  # Every format, granularity and input type meets every tie and every kind of zero.
  - op: fp8_quant
    inputs: [boundaries, zeros]
    grid: {format: *formats, dtype: *dtypes, m: 8, k: 256}
    each: *granularities
  - op: fp8_quant
    inputs: [boundaries, saturating]
    grid: {format: *formats, dtype: *dtypes, static: true, m: 8, k: 256}
    each: [{granularity: tensor}]
  - op: fp8_quant
    inputs: [saturating, outliers]
    grid: {format: *formats, dtype: bfloat16, static: true, m: 35, k: 160}
    each: [{granularity: token}, {granularity: [group, block], group_size: 32}]
  - op: fp8_quant
    inputs: every_value
    grid: {format: [e4m3fn, e4m3fnuz], dtype: [float16, bfloat16], m: 256, k: 256}
    each: [{granularity: tensor, static: true}, {granularity: token}]

  # Tails in both directions, with the maximum inside them.
  - op: fp8_quant
    inputs: peaks
    grid: {format: *formats, dtype: float16, m: 5, k: 267}
    each: *granularities
  - op: fp8_quant
    inputs: peaks
    grid: {format: [e4m3fn, e4m3fnuz], dtype: [bfloat16, float32], m: 3, k: 139}
    each: *granularities
  - op: fp8_quant
    inputs: outliers
    grid: {dtype: bfloat16, m: 131, k: 384}
    each: *granularities
  - op: fp8_quant
    inputs: outliers
    grid: {format: e4m3fnuz}
    each:
      - {granularity: block, group_size: 128, dtype: [float16, bfloat16], m: 131, k: 139}
      - {granularity: [tensor, token], dtype: float16, m: 259, k: 32}
      - {granularity: [tensor, token], dtype: bfloat16, m: 2, k: 4128}
      - {granularity: group, group_size: 128, dtype: bfloat16, m: 2, k: 4224}
  - op: fp8_quant
    inputs: peaks
    grid: {dtype: bfloat16}
    each:
      - {granularity: [tensor, token], m: [1, 3], k: [1, 1368, 8200]}
      - {granularity: [tensor, token], m: 2, k: 8320}
      - {granularity: [tensor, token], m: 1030, k: 32}
      - {granularity: [group, block], group_size: [32, 64], m: 70, k: [96, 192]}
      - {granularity: group, group_size: 128, m: 2, k: 7168}
  - op: fp8_quant
    grid: {m: 0, dtype: [float16, bfloat16]}
    each: *granularities

  # Shapes for which a kernel takes another path: one token, whole tiles, more than one launch's worth.
  - op: fp8_quant
    inputs: boundaries
    grid: {dtype: bfloat16}
    each:
      - {granularity: [tensor, token], static: [false, true], m: 1, k: 1024}
      - {granularity: [group, block], group_size: 128, m: 1, k: 1024}
  - op: fp8_quant
    inputs: boundaries
    grid: {dtype: [float16, bfloat16], m: 128, k: 256}
    each: *granularities
  - op: fp8_quant
    inputs: peaks
    each:
      - {granularity: tensor, dtype: bfloat16, m: 263, k: 1024}
      - {granularity: [tensor, token], m: 2, k: 33024}
      - {granularity: token, m: 4100, k: 16}
      - {granularity: [group, block], group_size: 128, m: 2, k: 16512}

  - op: fp8_quant
    inputs: one_signed
    grid: {format: [e4m3fn, e4m3fnuz], dtype: [float16, bfloat16], m: 4, k: 256}
    each: *granularities
  - op: fp8_quant
    inputs: zeros
    grid: {m: 6, k: 256, pad_rows_to: 17}
    each: *granularities
  - op: fp8_quant
    inputs: [zeros, boundaries]
    grid: {m: 6, k: 256, scale_ub: 448.0}
    each: *granularities

  - op: fp8_quant
    inputs: outliers
    grid: {format: [e4m3fn, e4m3fnuz], dtype: bfloat16, scale_ub: 12.3, m: 19, k: 256}
    each: *granularities
  - op: fp8_quant
    grid: {dtype: bfloat16, m: 11, k: 256, pad_rows_to: [8, 17]}
    each: [{granularity: token}, {granularity: group, group_size: 128}]
  - op: fp8_quant
    inputs: outliers
    grid: {dtype: bfloat16, m: 9, k: 256, layout: [sliced, transposed, stepped, unaligned]}
    each:
      - {granularity: tensor, static: [false, true]}
      - {granularity: token}
      - {granularity: [group, block], group_size: 128}
  - op: fp8_quant
    inputs: nonfinite
    grid: {format: *formats}
    each: [{granularity: tensor, static: true}, {granularity: token}]
  - op: fp8_quant
    reference: torch
    inputs: [normal, boundaries]
    grid: {format: [e4m3fn, e5m2], granularity: [tensor, token], dtype: bfloat16}

  # More of what quick has.
  - op: fp8_quant
    profile: standard
    inputs: outliers
    grid: {format: *formats, dtype: bfloat16, scale_ub: 12.3, m: 19, k: 256}
    each: *granularities
  - op: fp8_quant
    profile: standard
    inputs: outliers
    grid: {granularity: [tensor, token], m: 3, k: 128, layout: [sliced, unaligned]}
    each: [{format: [e4m3fnuz, e5m2, e5m2fnuz], dtype: bfloat16}, {dtype: float32}]
  - op: fp8_quant
    profile: standard
    inputs: outliers
    grid: {dtype: *dtypes, m: 131, k: 384}
    each: *granularities
  - op: fp8_quant
    profile: standard
    inputs: every_value
    grid: {format: *formats, dtype: [float16, bfloat16], m: 256, k: 256}
    each: [{granularity: tensor, static: true}, {granularity: token}]
  - op: fp8_quant
    profile: standard
    inputs: outliers
    grid: {format: [e4m3fnuz, e5m2, e5m2fnuz]}
    each:
      - {granularity: block, group_size: 128, dtype: [float16, bfloat16], m: 131, k: 139}
      - {granularity: [tensor, token], dtype: float16, m: 259, k: 32}
      - {granularity: [tensor, token], dtype: bfloat16, m: 2, k: 4128}
      - {granularity: group, group_size: 128, dtype: bfloat16, m: 2, k: 4224}
  - op: fp8_quant
    profile: standard
    inputs: outliers
    grid: {dtype: [float16, bfloat16], m: 9, k: 256, layout: [sliced, transposed, stepped, unaligned]}
    each:
      - {granularity: tensor, static: [false, true]}
      - {granularity: token}
      - {granularity: [group, block], group_size: 128}
  - op: fp8_quant
    profile: standard
    inputs: boundaries
    grid: {format: *formats, dtype: bfloat16}
    each:
      - {granularity: [tensor, token], static: [false, true], m: 1, k: 1024}
      - {granularity: [group, block], group_size: 128, m: 1, k: 1024}

  - op: fp8_quant
    profile: standard
    inputs: [outliers, peaks, saturating]
    grid: {format: *formats, dtype: *dtypes, static: [false, true], m: 133, k: 1368}
    each: *granularities
  - op: fp8_quant
    profile: standard
    inputs: every_value
    grid: {format: *formats, dtype: *dtypes, static: [false, true], m: 256, k: 256}
    each: *granularities
  - op: fp8_quant
    profile: standard
    inputs: outliers
    grid: {dtype: bfloat16, repeat: 3}
    each:
      - {granularity: [tensor, token], m: 512, k: 7168}
      - {granularity: [group, block], group_size: 128, m: 512, k: 7168}
      - {granularity: [tensor, token], m: 70000, k: 16}
      - {granularity: [tensor, token], m: 2, k: 140001}
  - op: fp8_quant
    profile: standard
    inputs: peaks
    grid: {dtype: bfloat16, m: 515, k: 7168}
  - op: fp8_quant
    profile: standard
    source:
      hub: HuggingFaceTB/SmolLM2-135M-Instruct
      file: model.safetensors
      tensors: [model.layers.0.self_attn.q_proj.weight, model.layers.11.mlp.down_proj.weight]
    grid: {format: [e4m3fn, e4m3fnuz], dtype: bfloat16}
    each: *granularities

  # All 2^32 inputs, in tensors of this shape.
  - op: fp8_quant
    profile: full
    inputs: every_float32
    grid: {format: *formats, static: true, dtype: float32, m: 1024, k: 2048}
    each: [{granularity: tensor}]
  - op: fp8_quant
    profile: full
    inputs: every_float32
    grid: {granularity: token, static: true, dtype: float32, m: 1024, k: 2048}

  # More than 2^31 elements.
  - op: fp8_quant
    profile: full
    inputs: huge
    grid: {dtype: bfloat16, m: 305000, k: 7168}
    each: [{granularity: token}, {granularity: group, group_size: 128}]

  - op: fp8_quant
    fit: all
