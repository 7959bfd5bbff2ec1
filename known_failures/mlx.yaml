# Faults of MLX on the CPU. Each is reduced to its smallest input in docs/findings.md.
known_failures:
  - reason: >-
      An MX exponent under -127 is not clamped, and wraps around to NaN or to a huge scale.
    link: docs/findings.md#mx-the-exponent-wraps-around
    versions: mlx<=0.32.5
    status: failed
    cases:
      - "mx_quant-*-bfloat16-*-every_value"
      - "mx_quant-*-bfloat16-*-scale_edges"
      - "mx_quant-*-float32-*-every_value"
      - "mx_quant-*-float32-*-scale_edges"

  - reason: >-
      amax over the greatest element is taken in float16, where it is subnormal or zero for a small block.
    link: docs/findings.md#mx-small-float16-blocks
    versions: mlx<=0.32.5
    status: failed
    cases:
      - "mx_quant-*-float16-*-every_value"
      - "mx_quant-*-float16-*-scale_edges"
      - "mx_quant-*-float16-*-zeros"

  - reason: >-
      The E8M0 scale is cast to float16 before it is applied.
    link: docs/findings.md#mx-decoding-to-float16
    versions: mlx<=0.32.5
    status: failed
    cause: NaN or Inf
    cases:
      - "mx_dequant-*-to_float16-*-every_code"
      - "weight_dequant-mx*-to_float16-*-every_scale"

  - reason: >-
      Under a global scale, dequantize returns float32 whatever dtype is asked for.
    link: docs/findings.md#nvfp4-the-dtype-is-ignored
    versions: mlx<=0.32.5
    status: failed
    cause: output has the wrong dtype
    cases:
      - "nvfp4_dequant-to_*float16-*"
      - "weight_dequant-nvfp4-to_*float16-*"

  - reason: >-
      Under a global scale, dequantize returns float32 whatever dtype is asked for. These models' layers call it.
    link: docs/findings.md#nvfp4-the-dtype-is-ignored
    versions: mlx<=0.32.5
    status: failed
    cause: nvfp4_dequant output has the wrong dtype
    cases:
      - "generate-tiny:quark-llama-nvfp4-*"
      - "load_checkpoint-tiny:quark-llama-nvfp4-*"

  - reason: >-
      An odd number of NVFP4 blocks cannot be reshaped into runs of 32 elements.
    link: docs/findings.md#nvfp4-an-odd-number-of-blocks
    versions: mlx<=0.32.5
    status: failed
    cause: raises ValueError
    may_pass: true  # a pattern can ask for an odd number of rows, but not of blocks in a row
    cases:
      - "nvfp4_*quant-*[13579]-k*"
      - "weight_dequant-nvfp4-*[13579]-k*"
