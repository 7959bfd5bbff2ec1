# Faults of PyTorch. Each is reduced to its smallest input in docs/findings.md.
known_failures:
  - reason: >-
      cuDNN's attention has a finite mask, so a masked key whose logit is far above the others comes through.
    link: docs/findings.md#cudnn-attention-has-a-finite-mask
    backend: torch-cuda
    method: fused_attention
    status: failed
    may_pass: true
    cases:
      - "mla_prefill-*-keys*-steeper"

  - reason: >-
      With AVX-512 VNNI, `_int_mm` leaves its output unwritten if K is 1 and the weights are a transposed view.
    link: docs/findings.md#the-int8-product-can-write-nothing
    backend: torch
    method: int_mm
    hardware: avx512_vnni
    status: failed
    may_pass: true
    cases:
      - "scaled_mm-int8-*-k1-*"
