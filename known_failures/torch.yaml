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
