# Faults of vLLM 0.22.1. Each is reduced to its smallest input in docs/findings.md.
known_failures:
  - reason: >-
      The IQ3_S codebook has 15.5 where the format has 15.
    link: docs/findings.md#iq3_s-has-a-wrong-codebook
    status: failed
    cases:
      - "gguf_dequant-IQ3_S-*-normal"
      - "gguf_dequant-IQ3_S-*-every_scale"
      - "gguf_dequant-IQ3_S-*-exact"

  - reason: >-
      The IQ3_S codebook has 15.5 where the format has 15. Products and small probes show it or not as the data fall.
    link: docs/findings.md#iq3_s-has-a-wrong-codebook
    status: failed
    may_pass: true
    cases:
      - "gguf_*-IQ3_S-*"

  - reason: >-
      The sum of a block of 32 activations is kept in float16, which overflows from 2048 each.
    link: docs/findings.md#a-block-sum-overflows-float16
    status: failed
    cases:
      - "gguf_matmul-IQ1_S-*-large"
      - "gguf_matmul-Q4_0-*-large"
      - "gguf_matmul-Q4_1-*-large"
      - "gguf_matmul-Q4_K-*-large"
      - "gguf_matmul-Q5_1-*-large"
      - "gguf_matmul-Q5_K-*-large"
      - "gguf_matvec-IQ1_S-*-large"
      - "gguf_matvec-Q4_0-*-large"
      - "gguf_matvec-Q4_1-*-large"
      - "gguf_matvec-Q5_0-*-large"
      - "gguf_matvec-Q5_1-*-large"

  - reason: >-
      The sum of a block of 32 activations is kept in float16, which overflows from 2048 each.
    link: docs/findings.md#a-block-sum-overflows-float16
    status: failed
    cause: NaN or Inf
    may_pass: true
    cases: ["gguf_expert_matmul-Q?_0-*-large", "gguf_expert_matmul-Q?_1-*-large", "gguf_expert_matmul-IQ1_S-*-large"]

  - reason: >-
      The tiled product reads past the last row of weights when K ends inside a tile.
    link: docs/findings.md#the-gguf-matmul-reads-past-its-weights
    method: mmq
    status: failed
    cause: "reads *"
    may_pass: true
    cases: ["gguf_matmul-Q?_0-*", "gguf_matmul-Q?_1-*", "gguf_matmul-Q2_K-*", "gguf_matmul-Q3_K-*"]

  - reason: Each choice of an expert is a block along the grid's third axis, which ends at 65,535.
    link: docs/findings.md#the-gguf-experts-take-65535-choices
    method: moe_vec
    status: failed
    cause: "raises *"
    cases: ["gguf_expert_matmul-*-m819?-*-top8-*", "gguf_expert_matmul-*-m?????-n*"]

  - reason: The decoder counts its weights in 32 bits.
    link: docs/findings.md#gguf-decoding-counts-weights-in-32-bits
    method: ggml_dequantize
    status: failed
    cause: "raises *"
    cases: ["gguf_dequant-*-huge"]

  - reason: The decoder writes whole runs of 256 weights.
    link: docs/findings.md#iq4_nl-decoding-writes-past-its-output
    status: failed
    cause: wrote past its buffer
    may_pass: true
    cases: ["gguf_dequant-IQ4_NL-*"]

  - reason: >-
      With no tokens the quantizers launch an empty grid, and leave a CUDA error behind.
    link: docs/findings.md#quantizers-fail-on-no-tokens
    status: failed
    cases:
      - "fp8_quant-*-m0-*-normal"
      - "int8_quant-*-m0-*-outliers"

  - reason: >-
      Adding the zero point to a saturated int32 wraps around.
    link: docs/findings.md#static-int8-wraps-around
    status: failed
    cases:
      - "int8_quant-asymmetric-*-static-bfloat16-*-every_value"
      - "int8_quant-asymmetric-*-static-bfloat16-*-saturating"
      - "int8_quant-asymmetric-*-static-float32-*-every_value"
      - "int8_quant-asymmetric-*-static-float32-*-saturating"

  - reason: >-
      An asymmetric range need not hold zero, so a constant row gets a scale of zero and loses its value.
    link: docs/findings.md#an-asymmetric-range-leaves-zero-out
    status: failed
    cases:
      - "int8_quant-asymmetric-*-one_signed"

  - reason: An asymmetric range need not hold zero, and a short row can have one sign by chance.
    link: docs/findings.md#an-asymmetric-range-leaves-zero-out
    status: failed
    may_pass: true
    cases: ["int8_quant-asymmetric-*-k?-*"]

  - reason: >-
      The output of a part with no keys is multiplied by zero, so NaN in it comes through.
    link: docs/findings.md#the-merge-reads-an-empty-part
    status: failed
    cases:
      - "attention_merge-*-empty"

  - reason: >-
      With one group, Marlin rounds the sum to float16 before it applies the scale, and overflows.
    link: docs/findings.md#marlin-overflows-before-the-scale
    status: failed
    cases:
      - "awq_moe-*-float16-*-faint"

  - reason: >-
      With one group, Marlin rounds the sum to float16 before it applies the scale, and overflows.
    link: docs/findings.md#marlin-overflows-before-the-scale
    method: marlin_weights
    status: failed
    cause: NaN or Inf
    cases:
      - "weight_matmul-uint4-float16-*-faint"
      - "weight_matmul-uint4-bias-float16-*-faint"
      - "weight_matmul-uint4b8-float16-*-faint"
      - "weight_matmul-uint4b8-bias-float16-*-faint"

  - reason: >-
      The cache is written in vectors whatever its alignment, so a head size that is no multiple of 8 can crash.
    link: docs/findings.md#the-cache-writer-assumes-aligned-heads
    status: crashed
    cause: "*misaligned address*"
    may_pass: true
    cases:
      - "kv_cache_quant-*"

  - reason: The Triton writer with a scale for each token casts to int8 without rounding.
    link: docs/findings.md#the-int8-cache-writer-truncates
    method: triton_cache_per_token
    status: failed
    may_pass: true
    cases: ["kv_cache_quant-int8-token-*"]

  - reason: Triton's soft cap divides two exponentials, which overflow from 89 times the cap.
    link: docs/findings.md#the-soft-cap-overflows
    method: unified_attention
    status: failed
    cause: NaN or Inf
    may_pass: true
    cases: ["paged_attention-*soft_cap*-steep", "paged_attention-*soft_cap*-steeper", "paged_attention-*soft_cap*-shifted"]

  - reason: Where no kernel is built for the number of experts, a biased score under -1 is never chosen.
    link: docs/findings.md#the-router-passes-over-scores-under--1
    method: topk_s*
    status: failed
    may_pass: true
    cases: ["moe_topk-*bias-*"]

  - reason: The fast path of the grouped router has a warp for each of eight groups, and takes more groups than that.
    link: docs/findings.md#the-grouped-router-sees-eight-groups
    method: grouped_topk
    status: failed
    may_pass: true
    cases: ["moe_topk-*-groups9-*", "moe_topk-*-groups??-*"]

  - reason: The int8 quantizer of groups casts without rounding.
    link: docs/findings.md#int8-groups-truncate
    method: triton_mixture
    status: failed
    may_pass: true
    cases: ["moe-int8-block-*"]

  - reason: The logarithm of a scale is rounded to bfloat16 before its ceiling is taken.
    link: docs/findings.md#the-masked-silu-rounds-its-logarithm
    method: silu_masked
    status: failed
    may_pass: true
    cases: ["act_quant-*-ue8m0-*"]

  - reason: With more groups in a row than threads in a block, no thread writes a scale.
    link: docs/findings.md#the-norm-writes-no-scales-for-long-rows
    method: norm_per_block
    status: failed
    may_pass: true
    cases: ["rms_norm_quant-*-k?????-*"]

  - reason: Block scales that are subnormal in E4M3 are set to zero when the layer is repacked.
    link: docs/findings.md#marlin-drops-subnormal-nvfp4-scales
    method: marlin_*
    status: failed
    may_pass: true
    cases: ["weight_matmul-nvfp4-*-every_scale"]

  - reason: Only the last two pages of a split are masked, so the first of over 65 queries can see later keys.
    link: docs/findings.md#flashmla-masks-two-pages
    method: flash_mla_dense
    status: failed
    may_pass: true
    cases: ["mla_decode-*-q????-*"]

  - reason: A slot is multiplied by the cache's stride in 32 bits, so a key past 2^31 elements is read from before the cache.
    link: docs/findings.md#tritons-mla-offsets-are-32-bits
    method: triton_mla
    cases: ["mla_decode-*-page64-*-spare66000-needle"]

  - reason: The global scale of NVFP4 is folded into the routing weight, which also multiplies the bias.
    link: docs/findings.md#marlin-scales-an-experts-bias
    method: marlin_mixture
    status: failed
    may_pass: true
    cases: ["moe-nvfp4-*-bias-*"]

  - reason: A sink is left out of the running maximum, so its exponential overflows from 89 above the greatest logit.
    link: docs/findings.md#a-high-sink-overflows-the-lse
    method: flash_attention_3_paged
    status: failed
    cause: NaN or Inf
    may_pass: true
    cases: ["paged_attention-*sinks*return_lse*"]
