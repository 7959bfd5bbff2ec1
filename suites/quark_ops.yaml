suite: quark_schemes
description: Quark's other schemes - INT8, INT4 groups, NVFP4 and the MX matmul.
define:
  - &dtypes [float16, bfloat16, float32]
  - &layouts [sliced, transposed, unaligned]
  - &schemes [symmetric, asymmetric]
  - &int4 [int4, uint4]
  - &mx [mxfp4, mxfp6_e2m3, mxfp6_e3m2, mxfp8_e4m3, mxfp8_e5m2]
  - &sums [normal, uniform, outliers, exact, one_hot, extreme, cancelling]
  - &real
    hub: HuggingFaceTB/SmolLM2-135M-Instruct
    file: model.safetensors
    tensors: model.layers.11.mlp.down_proj.weight

cases:
  - op: int8_quant
    inputs: [boundaries, zeros]
    grid: {scheme: *schemes, granularity: token, dtype: *dtypes, m: 8}
  - op: int8_quant
    inputs: [boundaries, saturating]
    grid: {scheme: *schemes, static: true, dtype: [float16, bfloat16], m: 8}
  - op: int8_quant
    inputs: peaks
    grid: {scheme: *schemes, granularity: [tensor, token], m: 5, k: 1371}
  - op: int8_quant
    inputs: outliers
    grid: {dtype: bfloat16}
    each:
      - {scheme: *schemes, granularity: token, static: [false, true], m: 131, k: 96}
      - {granularity: [tensor, token], m: 0}
      - {granularity: token, layout: *layouts}
  - op: int8_quant
    inputs: [boundaries, zeros]
    grid: {m: 8}
  - op: int8_quant
    inputs: one_signed
    grid: {scheme: *schemes, granularity: token, m: 4}
  - op: int8_quant
    inputs: peaks
    grid: {granularity: [tensor, token]}
    each: [{m: 1, k: 16416}, {m: 1030, k: 128}]

  - op: scaled_mm
    inputs: [exact, one_hot]
    grid: {format: int8, out_dtype: bfloat16, m: 35, n: 144, k: 384}
    each: [{granularity: [tensor, token], a_zero: [false, true]}]
  - op: scaled_mm
    inputs: exact
    grid: {format: int8, granularity: token, m: [1, 16, 128], n: 128, k: 256}
  - op: scaled_mm
    inputs: [extreme, cancelling]
    grid: {format: int8, m: 17, n: 16, k: 2048}
  - op: scaled_mm
    inputs: outliers
    grid: {format: int8, granularity: [token, block], bias: true, m: 5, n: 131, k: 267}
  # More tiles than a GPU has multiprocessors, so that a block takes a second one.
  - op: scaled_mm
    inputs: exact
    grid: {format: int8, granularity: token, out_dtype: bfloat16, m: 2310, n: 2304, k: 128, sampled: true}
  - op: scaled_mm
    profile: standard
    inputs: exact
    grid: {format: int8, granularity: token, out_dtype: bfloat16, m: 2310, n: 2304, k: 128}

  - op: int4_quant
    inputs: [boundaries, zeros]
    grid: {format: *int4, dtype: *dtypes, m: 4}
  - op: int4_quant
    inputs: one_signed
    grid: {format: *int4, m: 4}
  - op: int4_quant
    inputs: peaks
    grid: {format: *int4, group_size: 32, m: 35, k: 96}
  - op: int4_quant
    each: [{m: 0}, {layout: *layouts}]
  - op: int4_dequant
    grid: {format: *int4}
    each:
      - {out_dtype: *dtypes, m: 64}
      - {group_size: 32, m: 35, k: 96}
  - op: int4_dequant
    each: [{m: 0}, {layout: [sliced, unaligned]}]

  - op: nvfp4_quant
    inputs: [scale_edges, boundaries, zeros]
    grid: {dtype: *dtypes, m: 32}
  - op: nvfp4_quant
    inputs: one_signed
    grid: {dtype: bfloat16, m: 1}
  - op: nvfp4_quant
    inputs: outliers
    grid: {dtype: bfloat16}
    each: [{m: [0, 131], k: 80}, {layout: *layouts}]
  - op: nvfp4_dequant
    each: [{out_dtype: *dtypes}, {m: [0, 131], k: 80}, {layout: [sliced, unaligned]}]

  # Quark's pairs, then each other format on each side.
  - op: mx_matmul
    inputs: [exact, one_hot]
    grid: {out_dtype: bfloat16, m: 35, n: 48, k: 384}
    each:
      - {a_format: [mxfp4, mxfp6_e2m3]}
      - {a_format: mxfp6_e3m2, b_format: mxfp6_e3m2}
      - {a_format: mxfp8_e5m2, b_format: [mxfp6_e2m3, mxfp8_e5m2]}
      - {a_format: mxfp8_e4m3, b_format: mxfp8_e4m3}
  - op: mx_matmul
    inputs: exact
    grid: {m: [16, 128], n: 128, k: 256}
  - op: mx_matmul
    inputs: [far_scales, extreme, cancelling, uniform]
    grid: {m: 4, n: 16, k: 1024}
  - op: mx_matmul
    inputs: outliers
    each: [{m: [0, 131], n: 35, k: 96}, {out_dtype: float32, m: 1}, {layout: [sliced, unaligned]}]

  - op: int8_quant
    profile: standard
    inputs: [outliers, peaks, boundaries, saturating]
    grid: {scheme: *schemes, granularity: [tensor, token], static: [false, true], dtype: *dtypes, m: 67, k: 1368}
  - op: int8_quant
    profile: standard
    inputs: every_value
    grid: {dtype: [float16, bfloat16], m: 256}
    each: [{scheme: *schemes, static: true}, {granularity: token}]
  - op: int8_quant
    profile: standard
    inputs: nonfinite
    each: [{static: true}, {granularity: token}]
  - op: scaled_mm
    profile: standard
    inputs: *sums
    grid: {format: int8, out_dtype: [float16, bfloat16], m: 133, n: 272, k: 512}
    each: [{granularity: [tensor, token], a_zero: [false, true]}, {granularity: block}]
  - op: scaled_mm
    profile: standard
    grid: {format: int8, granularity: token, bias: true, m: [1, 512], n: 512, k: 4096, repeat: 3}
  - op: scaled_mm
    profile: standard
    inputs: exact
    grid: {format: int8, m: 2310, n: 2304, k: 256}
    each: [{granularity: tensor}, {granularity: token, bias: true, a_zero: true}]
  - op: int4_quant
    profile: standard
    inputs: [outliers, peaks, boundaries]
    grid: {format: *int4, group_size: [32, 64, 128], dtype: *dtypes, m: 67, k: 1152}
  - op: int4_dequant
    profile: standard
    grid: {format: *int4, group_size: [32, 64, 128], out_dtype: *dtypes, m: 259, k: 1152}
  - op: nvfp4_quant
    profile: standard
    inputs: [outliers, peaks, scale_edges]
    grid: {dtype: *dtypes, m: 259, k: 1168}
  - op: mx_matmul
    profile: standard
    inputs: [outliers, one_hot, far_scales]
    grid: {a_format: *mx, b_format: *mx, out_dtype: bfloat16, m: 133, n: 136, k: 416}
  - op: mx_matmul
    profile: standard
    inputs: *sums
    grid: {a_format: [mxfp4, mxfp6_e2m3, mxfp8_e4m3], m: 67, n: 256, k: 4096}
  - op: mx_matmul
    profile: standard
    inputs: exact
    grid: {out_dtype: bfloat16, m: 2310, n: 2304, k: 256}
    each: [{a_format: mxfp4}, {a_format: mxfp8_e4m3, b_format: mxfp8_e4m3}]
  - op: int8_quant
    profile: standard
    source: *real
    grid: {scheme: *schemes, granularity: [tensor, token], dtype: bfloat16}
  - op: [int4_quant, int4_dequant]
    profile: standard
    source: *real
    grid: {format: *int4}
  - op: [nvfp4_quant, nvfp4_dequant, mx_matmul]
    profile: standard
    source: *real

  - op: [int8_quant, int4_quant, int4_dequant, nvfp4_quant, nvfp4_dequant, mx_matmul]
    fit: all
