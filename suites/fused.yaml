suite: fused
description: Quantizers that are fused with an activation or with RMSNorm.
define:
  - &quantizers
    - {granularity: [tensor, token]}
    - {granularity: group, group_size: 128, ue8m0: [false, true]}
    - {format: int8}
    - {format: mxfp4, granularity: group, scale_rule: even}
    - {format: nvfp4, granularity: group}

cases:
  - op: act_quant
    inputs: [outliers, steep]
    grid: {dtype: bfloat16, m: 22, k: 384}
    each: *quantizers
  - op: act_quant
    inputs: [outliers, steep]
    each: [{activation: [gelu, gelu_tanh]}, {activation: [silu, swiglu_oai], limit: 7}]
  - op: rms_norm_quant
    inputs: [outliers, faint]
    grid: {residual: true, dtype: bfloat16, m: 19, k: 384}
    each: *quantizers
  - op: rms_norm_quant
    inputs: [peaks, large]
    grid: {residual: [false, true], m: 5, k: [33, 5137]}
  - op: [act_quant, rms_norm_quant]
    each:
      - {m: 0}
      - {granularity: group, group_size: 128, scale_layout: column, m: 19, k: 640}

  - op: [act_quant, rms_norm_quant]
    profile: standard
    inputs: [normal, outliers, peaks]
    grid: {dtype: [float16, bfloat16, float32], m: 67, k: 2048}
    each: *quantizers

  - op: act_quant
    profile: standard
    inputs: [normal, steep]
    grid: {granularity: group, group_size: 128, ue8m0: true, limit: 10, dtype: bfloat16, m: 67, k: 512}

  - op: [act_quant, rms_norm_quant]
    fit: all
