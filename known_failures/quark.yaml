# Faults of amd-quark. Each is reduced to its smallest input in docs/findings.md.
known_failures:
  - reason: >-
      An asymmetric range is taken in float16, which overflows and gives a scale of Inf.
    link: docs/findings.md#an-asymmetric-range-overflows-float16
    backend: quark
    versions: amd-quark<=0.13
    status: failed
    cases:
      - "int8_quant-asymmetric-tensor-float16-*-saturating"
      - "int8_quant-asymmetric-token-float16-*-saturating"
      - "int8_quant-asymmetric-tensor-float16-*-every_value"
      - "int8_quant-asymmetric-token-float16-*-every_value"
      - "int4_quant-uint4-*-float16-*-saturating"
      - "int4_quant-uint4-*-float16-*-every_value"

  - reason: >-
      By convention the integer observer refuses a tensor that holds NaN.
    link: docs/findings.md#integers-nan-is-refused
    backend: quark
    versions: amd-quark<=0.13
    status: failed
    cases:
      - "int8_quant-*-token-*-nonfinite"
      - "int8_quant-*-tensor-float*-nonfinite"
      - "int8_quant-*-tensor-bfloat16-*-nonfinite"
      - "int4_quant-*-nonfinite"

  - reason: >-
      By convention a block of zeros gets float32's epsilon for its scale, which a small global scale makes visible.
    link: docs/findings.md#nvfp4-a-block-of-zeros
    backend: quark
    versions: amd-quark<=0.13
    status: failed
    cases:
      - "nvfp4_quant-*-faint"

  - reason: >-
      The loader computes the scale in the output's dtype, and reads the NaN scale as Inf.
    link: docs/findings.md#mx-the-loaders-scale
    backend: quark
    versions: amd-quark<=0.13
    status: failed
    cases:
      - "mx_dequant-*-every_code"

  - reason: >-
      The rules floor and ceil take a logarithm and a power in the input's dtype, so some exponents are wrong.
    link: docs/findings.md#mx-floor-and-ceil-round-their-logarithm
    backend: quark
    versions: amd-quark<=0.13
    status: failed
    cases:
      - "mx_qdq-mxfp4-ceil-bfloat16-*-every_value"
      - "mx_qdq-mxfp4-ceil-*-scale_edges"
      - "mx_qdq-*-floor-*-every_value"
      - "mx_qdq-*-floor-*-scale_edges"
      - "mx_qdq-mxfp6_e2m3-ceil-bfloat16-*-every_value"
      - "mx_qdq-mxfp6_e2m3-ceil-*-scale_edges"
      - "mx_qdq-mxfp6_e3m2-ceil-bfloat16-*-every_value"
      - "mx_qdq-mxfp6_e3m2-ceil-*-scale_edges"
      - "mx_quant-*-ceil-bfloat16-*-every_value"
      - "mx_quant-*-ceil-*-scale_edges"
      - "mx_quant-*-floor-*-every_value"
      - "mx_quant-*-floor-*-scale_edges"

  - reason: >-
      The rules floor and ceil round their logarithm. On random data and real weights, the data decide whether it shows.
    link: docs/findings.md#mx-floor-and-ceil-round-their-logarithm
    backend: quark
    versions: amd-quark<=0.13
    status: failed
    may_pass: true
    cases:
      - "mx_q*-floor-*float16-*"
      - "mx_q*-ceil-*float16-*"
      - "mx_q*-ceil-float32-*-zeros"
      - "mx_qdq-mxfp8_e4m3-ceil-float32-*-scale_edges"

  - reason: >-
      The scale 2^-127 is exported as 2^-126, and an amax that rounds to 2^128 gets the greatest scale.
    link: docs/findings.md#mx-the-ends-of-e8m0
    backend: quark
    versions: amd-quark<=0.13
    status: failed
    cases:
      - "mx_qdq-mxfp4-even-bfloat16-*-scale_edges"
      - "mx_qdq-mxfp4-even-float32-*-scale_edges"
      - "mx_qdq-mxfp6_e2m3-even-bfloat16-*-scale_edges"
      - "mx_qdq-mxfp6_e2m3-even-float32-*-scale_edges"
      - "mx_qdq-mxfp6_e3m2-even-bfloat16-*-scale_edges"
      - "mx_qdq-mxfp6_e3m2-even-float32-*-scale_edges"
      - "mx_quant-*-even-bfloat16-*-every_value"
      - "mx_quant-*-even-float32-*-every_value"
      - "mx_quant-*-ceil-float32-*-every_value"
      - "mx_quant-*-even-bfloat16-*-scale_edges"
      - "mx_quant-*-even-float32-*-scale_edges"
      - "mx_quant-mxfp6_e3m2-even-bfloat16-*-zeros"

  - reason: >-
      An amax that rounds to 2^128 gets the greatest scale. In MXFP8 that shows only if the block has a small element.
    link: docs/findings.md#mx-the-ends-of-e8m0
    backend: quark
    versions: amd-quark<=0.13
    status: failed
    may_pass: true
    cases:
      - "mx_qdq-mxfp8_e4m3-even-bfloat16-*-scale_edges"
      - "mx_qdq-mxfp8_e4m3-even-float32-*-scale_edges"

  - reason: >-
      The fused decoder clamps the scale to the output's range, and does not read 255 as NaN.
    link: docs/findings.md#fused-mxfp4-kernels
    backend: quark-cuda
    versions: amd-quark<=0.13
    status: failed
    cases:
      - "mx_dequant-*-every_code"

  - reason: >-
      The fused quantizer keeps amax and the scale in the input's dtype, which gives NaN or a wrong scale at the ends
      of its range.
    link: docs/findings.md#fused-mxfp4-kernels
    backend: quark-cuda
    versions: amd-quark<=0.13
    status: failed
    cases:
      - "mx_qdq-*-even-*-scale_edges"
      - "mx_qdq-*-even-float16-*-every_value"
      - "mx_qdq-*-even-float16-*-zeros"
