suite: mla_prefill
description: Causal attention with MLA's head sizes, in FP8 and 16 bits.
define:
  - &dtypes [bfloat16, float16, float8_e4m3fn, float8_e4m3fnuz]
  - &main [bfloat16, float8_e4m3fn]
  - &types
    - {dtype: [bfloat16, float8_e4m3fn, float8_e4m3fnuz]}
    - {dtype: float16, out_dtype: float16}

cases:
  # No optional argument, so that every kernel meets these.
  - op: mla_prefill
    inputs: [normal, indicator, needle, ladder]
    grid: {heads: 2, lengths: [[133, 0, 1, 66]]}
    each: *types
  - op: mla_prefill
    inputs: ramp
    grid: {heads: 2, lengths: [[290]]}
    each: *types
  - op: mla_prefill
    inputs: [shifted, positive, steep]
    grid: {heads: 1, lengths: [[2, 2, 2, 2, 17]]}
    each: *types
  - op: mla_prefill
    inputs: [indicator, needle, positive, sink]
    grid: {dtype: *main, heads: 1, lengths: [[520]]}
  - op: mla_prefill
    inputs: indicator
    grid: {dtype: *main, heads: 1, lengths: [[1], [128], [256, 64], [1030]]}
  - op: mla_prefill
    inputs: [needle, positive]
    grid: {heads: 1, lengths: [[520]]}
    each: [{dtype: float16, out_dtype: float16}, {dtype: float8_e4m3fnuz}]
  - op: mla_prefill
    inputs: outliers
    grid: {softmax_scale: 0.1147}
    each:
      - {dtype: *dtypes, heads: 12, lengths: [[17]]}
      - {dtype: *main, heads: 16, lengths: [[20]], out_dtype: float16}
      - {dtype: *main, heads: 1, lengths: [[128, 64, 65]], out_dtype: float32}
  - op: mla_prefill
    inputs: needle
    grid: {dtype: *main}
    each:
      - {heads: 128, lengths: [[3], [2, 3, 2]]}
      - {heads: 16, lengths: [[70, 2]]}
      - {heads: 1, lengths: [[1, 2, 3, 0, 0, 5, 1, 1, 4, 2, 7, 1, 3, 2, 1, 9, 2, 1, 0]]}
  - op: mla_prefill
    inputs: [indicator, ladder]
    grid: {dtype: *main}
    each: [{heads: 16, lengths: [[18]]}, {heads: [40, 128], lengths: [[3]]}]
  - op: mla_prefill
    each:
      - {dtype: *main, lengths: [[0]]}
      - {dtype: *main, lengths: [[17]], layout: [sliced, transposed, unaligned]}
      - {dtype: float16, out_dtype: float16, lengths: [[17]], layout: sliced}

  - op: mla_prefill
    inputs: [normal, ladder]
    grid: {dtype: *dtypes, lengths: [[40, 9]]}
    each: [{descale: true}, {return_lse: true}]
  - op: mla_prefill
    inputs: shifted
    grid: {dtype: *dtypes, heads: 1, lengths: [[140]], descale: true, return_lse: true}
  - op: mla_prefill
    inputs: shifted
    grid: {dtype: *dtypes, heads: 1, lengths: [[17]], return_lse: true}
  - op: mla_prefill
    inputs: indicator
    grid: {heads: 1, lengths: [[270]], return_lse: true}
    each: *types
  - op: mla_prefill
    inputs: [indicator, needle, normal]
    grid: {dtype: *main, lengths: [[5, 0, 70, 1]], key_lengths: [[133, 4, 71, 257]]}
  - op: mla_prefill
    inputs: needle
    grid: {dtype: [float16, float8_e4m3fnuz], lengths: [[5, 9]], key_lengths: [[70, 10]]}
  - op: mla_prefill
    inputs: [sink, positive, indicator]
    grid: {dtype: *main, heads: 1, lengths: [[3]], key_lengths: [[2050]]}
  - op: mla_prefill
    inputs: indicator
    grid: {dtype: *main, heads: 1, lengths: [[2]], key_lengths: [[4200]]}

  # vLLM's test of AITER's kernel.
  - op: mla_prefill
    profile: standard
    grid: {dtype: *dtypes, heads: 16, lengths: [[128], [512]]}

  - op: mla_prefill
    profile: standard
    inputs: [outliers, indicator, needle, ladder, ramp]
    grid: {dtype: *dtypes, descale: [false, true], return_lse: true}
    each:
      - {heads: 3, lengths: [[63, 64, 65, 0, 127, 128, 129, 255, 256, 257]]}
      - {heads: 2, lengths: [[1, 130, 64]], key_lengths: [[1025, 511, 64]], out_dtype: float16}
  - op: mla_prefill
    profile: standard
    inputs: [normal, needle]
    grid: {dtype: *main}
    each:
      - {heads: 128, lengths: [[129]]}
      - {heads: 1, lengths: [[2049, 1023]], repeat: 3}
  - op: mla_prefill
    profile: standard
    inputs: [sink, positive]
    grid: {dtype: *dtypes, heads: 1, lengths: [[2048]]}
  - op: mla_prefill
    profile: standard
    grid: {dtype: *main, heads: 1, lengths: [[8192]]}
  - op: mla_prefill
    profile: standard
    source:
      hub: HuggingFaceTB/SmolLM2-135M-Instruct
      file: model.safetensors
      tensors: model.layers.0.self_attn.q_proj.weight
    grid: {dtype: *main, heads: 4, lengths: [[200, 57]]}

  # More than 2^31 elements of k.
  - op: mla_prefill
    profile: full
    inputs: huge
    grid: {dtype: *main, heads: 128, lengths: [[16]], key_lengths: [[90000]]}

  # A chunk of context, and other heads.
  - op: mla_prefill
    inputs: [needle, indicator]
    each:
      - {non_causal: true, lengths: [[70, 3, 5, 0]], key_lengths: [[33, 200, 0, 4]], return_lse: true}
      - {head_size: 64, v_head_size: 64, lengths: [[140, 9]]}

  - op: mla_prefill
    fit: all
