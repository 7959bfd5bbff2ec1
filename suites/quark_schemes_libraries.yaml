suite: quark_schemes
description: Agreement with amd-quark. Without it these cases are unavailable.
define:
  - &quark {profile: standard, reference: quark, requires: amd-quark>=0.9}
  - &packed [mxfp4, mxfp6_e2m3, mxfp6_e3m2]
  - &halves [float16, bfloat16]

cases:
  # The shapes of vLLM's tests of Quark's kernels.
  - <<: *quark
    op: mx_qdq
    inputs: scaled_groups
    grid:
      format: [mxfp4, mxfp6_e2m3, mxfp6_e3m2, mxfp8_e4m3, mxfp8_e5m2]
      scale_rule: even
      dtype: *halves
      m: 1
      k: 2048
  - <<: *quark
    op: mx_dequant
    inputs: scaled_groups
    grid: {format: mxfp4, out_dtype: *halves, m: 11008, k: 512}

  - <<: *quark
    op: mx_quant
    inputs: scaled_groups
    grid: {format: *packed, scale_rule: [floor, even], dtype: *halves, m: 16, k: 2048}
  - <<: *quark
    op: mx_dequant
    inputs: scaled_groups
    grid: {format: [mxfp6_e2m3, mxfp6_e3m2], out_dtype: *halves, m: 64, k: 512}
  - <<: *quark
    op: fp8_quant
    grid: {format: [e4m3fn, e5m2], granularity: [tensor, token], dtype: *halves, m: 33, k: 512}
