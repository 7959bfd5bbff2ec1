# Faults of ggml. Each is reduced to its smallest input in docs/findings.md.
known_failures:
  - reason: >-
      The sum of a block of 32 activations is kept in float16, which overflows from 2048 each.
    link: docs/findings.md#a-block-sum-overflows-float16
    versions: ggml-python<=0.0.45
    status: failed
    cases:
      - "gguf_matmul-Q4_1-*-large"
      - "gguf_matmul-Q5_1-*-large"
      - "gguf_matvec-Q4_1-*-large"
      - "gguf_matvec-Q5_1-*-large"
      - "gguf_expert_matmul-Q4_1-*-large"
      - "gguf_expert_matmul-Q5_1-*-large"
