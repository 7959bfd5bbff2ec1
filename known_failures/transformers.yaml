backend: transformers
known_failures:
  - cases:
      - "*-tiny:llama-fp8-layers"
      - "*-tiny:llama-fp8-greedy"
      - "*-tiny:llama-fp8-skip-qkv-*"
      - "*-tiny:phi3-fp8-*"
      - "*-tiny:moe-fp8-*"
      - "*-tiny:quark-llama-as-fp8-layers"
      - "*-as_tiny:quark-llama-as-fp8-layers"
      - "*-tiny:quark-llama-as-fp8-greedy"
    reason: It loads a per-tensor fp8 checkpoint's codes as weights, without their scales, and raises nothing.
    versions: transformers<5.28
    hardware: not gpu
    link: docs/models.md#transformers
  - cases: "load_checkpoint-tiny:llama-fp8-block-layers"
    reason: Without a GPU it dequantizes block-scaled FP8 on load, so the weights do not stay FP8.
    versions: transformers<5.28
    hardware: not gpu
    cause: a quantized layer is left unquantized
    link: docs/models.md#transformers
  - cases: "*-tiny:quark-llama-nvfp4-*"
    reason: It loads a Quark NVFP4 export to huge values and NaN, and raises nothing.
    versions: transformers<5.28
    link: docs/models.md#transformers
  - cases: ["*-tiny:quark-moe-fp8-*", "*-tiny:quark-moe-ptpc-*", "*-tiny:quark-moe-int8-*"]
    reason: It stacks the 8-bit codes of a Quark export's experts without their scales, and raises nothing on load.
    versions: transformers<5.28
    link: docs/models.md#transformers
  - cases: ["*-tiny:quark-moe-uint4-*", "*-tiny:quark-moe-mxfp4-*", "*-tiny:quark-moe-mxfp6-*"]
    reason: It raises on the packed experts of a Quark export, whose sizes it takes for a mismatch.
    versions: transformers<5.28
    cause: raises RuntimeError
    link: docs/models.md#transformers
