# Faults of compressed-tensors. Each is reduced to its smallest input in docs/findings.md.
known_failures:
  - reason: >-
      An amax that is rounded up past the greatest power of two of its dtype gives a scale of Inf, which is stored as 1.
    link: docs/findings.md#mx-the-greatest-blocks
    versions: compressed-tensors<=0.21.0
    status: failed
    cases:
      - "mx_qdq-*-every_value"
      - "mx_qdq-*-scale_edges"
      - "mx_quant-*-every_value"
      - "mx_quant-*-scale_edges"

  - reason: >-
      A subnormal float16 amax is taken for zero, and its block is lost.
    link: docs/findings.md#mx-subnormal-float16-blocks
    versions: compressed-tensors<=0.21.0
    status: failed
    cases:
      - "mx_qdq-*-float16-*-zeros"
      - "mx_quant-*-float16-*-zeros"

  - reason: >-
      The scale code 255 is decoded as Inf, and not as NaN.
    link: docs/findings.md#mx-the-nan-scale
    versions: compressed-tensors<=0.21.0
    status: failed
    cause: NaN or Inf
    cases:
      - "mx_dequant-*-every_code"

  - reason: >-
      An asymmetric range is taken in float16, which overflows and gives a scale of Inf.
    link: docs/findings.md#integers-the-range-overflows-float16
    versions: compressed-tensors<=0.21.0
    status: failed
    cause: NaN or Inf
    cases:
      - "int8_quant-asymmetric-tensor-float16-*-saturating"
      - "int8_quant-asymmetric-token-float16-*-saturating"
      - "int8_quant-asymmetric-tensor-float16-*-every_value"
      - "int8_quant-asymmetric-token-float16-*-every_value"
      - "int4_quant-uint4-*-float16-*-saturating"
      - "int4_quant-uint4-*-float16-*-every_value"
