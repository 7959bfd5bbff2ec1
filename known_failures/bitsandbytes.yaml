# Faults of bitsandbytes. Each is reduced to its smallest input in docs/findings.md.
known_failures:
  - reason: >-
      The INT8 product is scaled by 6.200124e-05 in the place of 1 / 127², which is 6.2000124e-05. It shows in a 16-bit
      output only where that changes a rounding.
    link: docs/findings.md#int8-a-mistyped-constant
    versions: bitsandbytes<=0.51.0
    status: failed
    cause: slightly wrong values
    may_pass: true
    cases:
      - "scaled_mm-int8-token-*"

  - reason: The mistyped constant of the INT8 product shows in a model's layers.
    link: docs/findings.md#int8-a-mistyped-constant
    versions: bitsandbytes<=0.51.0
    status: failed
    cause: scaled_mm is wrong on the model's own data
    cases:
      - "lm_eval-*SmolLM2-135M-Instruct-int8-*"
      - "load_checkpoint-tiny:moe-int8-*"

  - reason: >-
      With AVX-512 VNNI, torch's `_int_mm` leaves its output unwritten if K is 1, or if rows lie 2^31 bytes apart or more.
    link: docs/findings.md#the-int8-product-can-write-nothing
    hardware: avx512_vnni
    status: failed
    may_pass: true
    cases:
      - "scaled_mm-int8-token-*-k1-*"
      - "scaled_mm-int8-token-*-far-*"
