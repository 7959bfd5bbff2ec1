suite: quark_schemes
description: The OCP MX quantizers and their decoder, in every format and scale rule.
define:
  - &formats [mxfp4, mxfp6_e2m3, mxfp6_e3m2, mxfp8_e4m3, mxfp8_e5m2]
  - &rules [floor, even, ceil, rceil]
  - &dtypes [float16, bfloat16, float32]
  - &quantizers [mx_quant, mx_qdq]

cases:
  # vLLM's test of Quark's kernel.
  - op: mx_qdq
    inputs: scaled_groups
    grid: {scale_rule: even, dtype: [float16, bfloat16], m: 1, k: 2048}

  - op: *quantizers
    inputs: scale_edges
    grid: {format: *formats, scale_rule: *rules, dtype: *dtypes, m: 29, k: 256}
  - op: *quantizers
    inputs: boundaries
    grid: {format: *formats, m: 5, k: 256}
    each:
      - {scale_rule: [floor, even], dtype: [bfloat16, float32]}
      - {scale_rule: [even, ceil, rceil], dtype: float16}
  - op: *quantizers
    inputs: zeros
    grid: {format: *formats, m: 7, k: 96}
    each:
      - {scale_rule: floor, dtype: float32}
      - {scale_rule: [even, rceil], dtype: bfloat16}
      - {scale_rule: [even, ceil], dtype: float16}
  - op: *quantizers
    inputs: one_signed
    grid: {format: *formats, scale_rule: [floor, even], dtype: bfloat16, m: 4, k: 96}
  - op: *quantizers
    inputs: boundaries
    grid: {scale_rule: [floor, even], dtype: bfloat16}
    each: [{m: 1, k: 16416}, {m: 128, k: 128}, {m: 1030, k: 32}]
  - op: *quantizers
    inputs: every_value
    grid: {scale_rule: even, dtype: [float16, bfloat16], m: 16, k: 4128}
  - op: *quantizers
    grid: {scale_rule: [floor, even], dtype: bfloat16}
    each:
      - {m: [0, 1], k: 32}
      - {m: 9, k: 128, layout: [sliced, transposed, stepped, unaligned]}
  - op: *quantizers
    grid: {scale_rule: [floor, even], dtype: float16, m: 3, k: 64, layout: sliced}
  - op: *quantizers
    inputs: nonfinite
    grid: {format: [mxfp4, mxfp8_e4m3], scale_rule: even, dtype: bfloat16}
  - op: *quantizers
    reference: torch
    grid: {scale_rule: even, dtype: bfloat16}

  - op: mx_dequant
    inputs: every_code
    grid: {out_dtype: *dtypes, k: 256}
    each:
      - {format: [mxfp4, mxfp6_e2m3, mxfp6_e3m2], m: 64}
      - {format: [mxfp8_e4m3, mxfp8_e5m2], m: 256}
  - op: mx_dequant
    grid: {format: *formats, out_dtype: bfloat16}
    each:
      - {m: 259, k: 96}
      - {m: 1, k: 4128}
      - {m: 9, k: 128, layout: [sliced, unaligned]}
  - op: mx_dequant
    each:
      - {m: [0, 1], k: 32}
      - {m: 3, k: 16416}
      - {m: [128, 1030], k: 128}
      - {m: 9, k: 128, layout: transposed}

  # More of what quick has.
  - op: *quantizers
    profile: standard
    grid: {format: *formats, scale_rule: [floor, even], dtype: float16, m: 3, k: 64, layout: sliced}
  - op: *quantizers
    profile: standard
    inputs: outliers
    grid: {format: *formats, scale_rule: even, dtype: bfloat16, m: 259, k: 96}
  - op: *quantizers
    profile: standard
    inputs: outliers
    grid: {format: *formats}
    each:
      - {scale_rule: floor, dtype: float16, m: 259, k: 32}
      - {scale_rule: [floor, even], dtype: bfloat16, m: 1, k: 4128}

  - op: mx_dequant
    profile: standard
    inputs: scaled_groups
    grid: {out_dtype: [float16, bfloat16], m: 11008, k: 512}
  - op: mx_qdq
    profile: standard
    inputs: scaled_groups
    grid: {format: *formats, scale_rule: even, dtype: [float16, bfloat16], m: 1, k: 2048}
  - op: *quantizers
    profile: standard
    inputs: [boundaries, zeros, peaks]
    grid: {format: *formats, scale_rule: *rules, dtype: *dtypes, m: 37, k: 96}
  - op: *quantizers
    profile: standard
    inputs: every_value
    grid: {format: *formats, scale_rule: *rules, dtype: [float16, bfloat16], m: 256, k: 256}
  - op: *quantizers
    profile: standard
    inputs: outliers
    grid: {format: *formats, scale_rule: even, dtype: bfloat16, m: 257, k: 7168, repeat: 2}
  - op: *quantizers
    profile: standard
    source: &real
      hub: HuggingFaceTB/SmolLM2-135M-Instruct
      file: model.safetensors
      tensors: model.layers.11.mlp.down_proj.weight
    grid: {format: *formats, scale_rule: [floor, even], dtype: bfloat16}
  - op: mx_dequant
    profile: standard
    source: *real
    grid: {format: *formats, out_dtype: bfloat16}

  # More than 2^31 elements.
  - op: *quantizers
    profile: full
    inputs: huge
    grid: {scale_rule: even, dtype: bfloat16, m: 305000, k: 7168}
  - op: mx_dequant
    profile: full
    inputs: huge
    grid: {out_dtype: bfloat16, m: 305000, k: 7168}

  - op: [mx_quant, mx_qdq, mx_dequant]
    fit: all
