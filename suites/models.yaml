suite: models
description: Checkpoints load to the right tensors, generate the right tokens and keep their accuracy.

define:
  transformers: &transformers transformers>=5.0
  quark: &quark amd-quark>=0.9 and transformers>=5.0
  smollm: &smollm transformers>=5.0 and lm_eval>=0.4.13 and hub("HuggingFaceTB/SmolLM2-135M-Instruct")
  written: &written
    - path: [tiny:llama-fp8, tiny:llama-fp8-skip-qkv, tiny:llama-fp8-block, tiny:phi3-fp8, tiny:moe-fp8, tiny:moe-awq]
    - path: [tiny:llama-compressed-int8, tiny:llama-compressed-int4, tiny:llama-gguf]
    - {path: [tiny:llama-fp8-kv-scale, tiny:llama-fp8-k-v-scales, tiny:llama-compressed-fp8], kv_cache_dtype: fp8}
    - {path: [tiny:llama-fp8, tiny:llama-fp8-block], route: weight_only}
    # A 16-bit model, quantized on load.
    - {path: tiny:llama, quantization: fp8, kv_cache_dtype: [auto, fp8], route: [native, weight_only]}
    - {path: tiny:moe, quantization: [fp8, int8, mxfp4]}

cases:
  - op: load_checkpoint
    profile: standard
    each: *written
  - op: generate
    profile: standard
    requires: *transformers
    each: *written

  # amd-quark's own exports.
  - op: [load_checkpoint, generate]
    profile: standard
    requires: *quark
    each:
      - {path: [tiny:quark-llama-fp8, tiny:quark-llama-as-fp8], kv_cache_dtype: [auto, fp8]}
      - path: [tiny:quark-llama-ptpc, tiny:quark-llama-int8, tiny:quark-llama-nvfp4]
      - path: [tiny:quark-llama-mxfp4, tiny:quark-llama-mxfp4-fp6, tiny:quark-llama-mxfp6]
      - path: [tiny:quark-llama-int4, tiny:quark-llama-uint4, tiny:quark-llama-as-awq]
      - path: [tiny:quark-moe-fp8, tiny:quark-moe-ptpc, tiny:quark-moe-int8, tiny:quark-moe-uint4]
      - path: [tiny:quark-moe-mxfp4, tiny:quark-moe-mxfp4-fp6, tiny:quark-moe-mxfp6]
  - op: generate
    profile: standard
    requires: *quark
    grid: {path: [tiny:quark-llama-mxfp4, tiny:quark-llama-mxfp4-fp6, tiny:quark-llama-mxfp6], route: emulated}
  - op: load_checkpoint
    profile: standard
    requires: *quark
    grid: {path: tiny:quark-llama-fp8, same_as: tiny:quark-llama-as-fp8}

  - op: lm_eval
    profile: standard
    requires: amd-quark>=0.9 and transformers>=5.0 and lm_eval>=0.4.13
    grid: {path: tiny:quark-llama-ptpc}
  - op: lm_eval
    profile: standard
    requires: *smollm
    grid: {path: HuggingFaceTB/SmolLM2-135M-Instruct, task: "perplexity,exact_match"}
    each:
      - quantization: [fp8, int8, mxfp4, mxfp6_e2m3]
  - op: lm_eval
    profile: full
    requires: *smollm
    grid: {path: HuggingFaceTB/SmolLM2-135M-Instruct, task: "perplexity,exact_match"}
    each:
      - quantization: [ptpc_fp8, mxfp6_e3m2, mxfp4_mxfp6_e2m3, mxfp8_e4m3]
      - {quantization: fp8, kv_cache_dtype: fp8}
      - {quantization: fp8, route: weight_only}
      - {quantization: mxfp4, route: emulated}
