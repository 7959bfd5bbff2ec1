suite: gguf_types
description: Real weights in the block types that only ggml can write. Without ggml these cases are unavailable.

cases:
  - op: [gguf_dequant, gguf_matvec, gguf_matmul]
    profile: standard
    requires: ggml-python>=0.0.45
    source:
      hub: HuggingFaceTB/SmolLM2-135M-Instruct
      file: model.safetensors
      tensors: model.layers.11.mlp.down_proj.weight
    grid:
      qtype: [Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS, NVFP4]
      n: 96
