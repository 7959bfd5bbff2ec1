# Faults of llama.cpp's Vulkan shaders. Each is reduced to its smallest input in docs/findings.md.
known_failures:
  - reason: >-
      A float16 running sum that has passed 65504 stays infinite, and is then clamped to a finite, wrong result.
    link: docs/findings.md#a-float16-sum-saturates
    method: mul_mm_f16acc
    status: failed
    cases:
      - "gguf_matmul-*-overflowing"
      - "gguf_matmul-*-cancelling"
      - "gguf_expert_matmul-*-cancelling"

  - reason: The tiles of the experts keep a token's number in 16 bits.
    link: docs/findings.md#the-experts-take-65536-tokens
    method: mul_mm_f16acc
    status: failed
    cases: ["gguf_expert_matmul-*-m65539-*", "gguf_expert_matmul-*-m9????-n*"]

  - reason: Under NV_coopmat2, each token's activations are padded to a whole tile, and their buffer reaches 4 GiB.
    link: docs/findings.md#the-experts-abort-on-a-long-batch
    method: mul_mm_f16acc
    status: crashed
    cause: "the worker was killed by SIGABRT"
    cases: ["gguf_expert_matmul-*-m8192-*-k????-*", "gguf_expert_matmul-*-m65539-*-k256-*"]

  - reason: The scalar shader's running output is float16, and overflows before it is divided.
    link: docs/findings.md#attentions-running-output-saturates
    method: flash_attn_ext
    status: failed
    cause: "output is a multiple of the reference"
    may_pass: true
    cases: ["gguf_attention-*-positive"]
