# Faults of torchao. Each is reduced to its smallest input in docs/findings.md.
known_failures:
  - reason: >-
      A scale for each row of a matrix with one column, or for each group of one, raises an error.
    link: docs/findings.md#fp8-one-column
    versions: torchao<=0.18.0
    status: failed
    cases:
      - "fp8_quant-*-token-*-m3-k1-peaks"
      - "fp8_quant-*-token-*-k1-outliers"
      - "fp8_quant-*-g1-*"
      - "int8_quant-*-token-*-k1-outliers"

  - reason: >-
      An FP8 scale of zero is divided by, which gives NaN: for a group of zeros, or when the scale underflows the
      input's dtype.
    link: docs/findings.md#fp8-a-scale-of-zero
    versions: torchao<=0.18.0
    status: failed
    cases:
      - "fp8_quant-*-group-g128-bfloat16-*-every_value"
      - "fp8_quant-*-zeros"
      - "fp8_quant-*-scale_ub*-every_value"
      - "fp8_quant-*-g[346]?-*-every_value"
      - "fp8_quant-*-group-g128-float16-*-every_value"
      - "fp8_quant-e4m3fn-token-bfloat16-*-every_value"
      - "fp8_quant-e4m3fn-token-float16-*-every_value"
      - "fp8_quant-e5m2-token-bfloat16-*-every_value"
      - "fp8_quant-e5m2-token-float16-*-every_value"
      - "fp8_quant-e5m2fnuz-token-bfloat16-*-every_value"
      - "fp8_quant-e5m2fnuz-token-float16-*-every_value"

  - reason: >-
      The padding of a batch gives rows of zeros, whose FP8 scale of zero is divided by. The NaN spreads.
    link: docs/findings.md#fp8-a-scale-of-zero
    versions: torchao<=0.18.0
    status: failed
    cases:
      - "lm_eval-*-fp8-*exact_match-score"

  - reason: >-
      An asymmetric range is taken in float16, which overflows and gives a scale of Inf.
    link: docs/findings.md#an-asymmetric-range-overflows-float16
    versions: torchao<=0.18.0
    status: failed
    cases:
      - "int8_quant-asymmetric-tensor-float16-*-saturating"
      - "int8_quant-asymmetric-token-float16-*-saturating"
      - "int8_quant-asymmetric-tensor-float16-*-every_value"
      - "int8_quant-asymmetric-token-float16-*-every_value"
      - "int4_quant-uint4-*-float16-*-saturating"
      - "int4_quant-uint4-*-float16-*-every_value"

  - reason: >-
      The E8M0 scale is cast to float16 before it is applied.
    link: docs/findings.md#mx-the-scale-is-cast-to-float16
    versions: torchao<=0.18.0
    status: failed
    cases:
      - "mx_dequant-*-to_float16-*-every_code"
      - "mx_dequant-mxfp8_e5m2-*to_float16-*-k256-scaled_groups"

  - reason: >-
      The rule rceil rounds its logarithm, and is one too low just over a boundary. Blocks under the least scale come
      out as zeros too.
    link: docs/findings.md#mx-rceil-rounds-its-logarithm
    versions: torchao<=0.18.0
    status: failed
    cases:
      - "mx_qdq-*-rceil-float32-*-scale_edges"
      - "mx_quant-*-rceil-float32-*-scale_edges"

  - reason: >-
      A block whose scale is 2^-127 is divided by 2^-126, or under rceil by 1.
    link: docs/findings.md#mx-the-least-scale
    versions: torchao<=0.18.0
    status: failed
    cases:
      - "mx_qdq-*-ceil-*-every_value"
      - "mx_qdq-*-ceil-*-scale_edges"
      - "mx_qdq-*-even-*-every_value"
      - "mx_qdq-*-even-*-scale_edges"
      - "mx_qdq-*-floor-*-every_value"
      - "mx_qdq-*-floor-*-scale_edges"
      - "mx_qdq-*-rceil-*-every_value"
      - "mx_qdq-*-rceil-*-scale_edges"
      - "mx_qdq-mxfp8_e4m3-ceil-bfloat16-*-zeros"
      - "mx_qdq-mxfp8_e4m3-even-bfloat16-*-zeros"
      - "mx_qdq-mxfp8_e4m3-floor-bfloat16-*-zeros"
      - "mx_qdq-mxfp8_e5m2-ceil-bfloat16-*-zeros"
      - "mx_qdq-mxfp8_e5m2-even-bfloat16-*-zeros"
      - "mx_qdq-mxfp8_e5m2-floor-bfloat16-*-zeros"
      - "mx_quant-*-ceil-*-every_value"
      - "mx_quant-*-ceil-*-scale_edges"
      - "mx_quant-*-even-*-every_value"
      - "mx_quant-*-even-*-scale_edges"
      - "mx_quant-*-floor-*-every_value"
      - "mx_quant-*-floor-*-scale_edges"
      - "mx_quant-*-rceil-*-every_value"
      - "mx_quant-*-rceil-*-scale_edges"
      - "mx_quant-mxfp8_e4m3-ceil-bfloat16-*-zeros"
      - "mx_quant-mxfp8_e4m3-even-bfloat16-*-zeros"
      - "mx_quant-mxfp8_e4m3-floor-bfloat16-*-zeros"
      - "mx_quant-mxfp8_e5m2-ceil-bfloat16-*-zeros"
      - "mx_quant-mxfp8_e5m2-even-bfloat16-*-zeros"
      - "mx_quant-mxfp8_e5m2-floor-bfloat16-*-zeros"
