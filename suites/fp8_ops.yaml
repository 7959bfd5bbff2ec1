suite: fp8_quant
description: What takes FP8 codes further - decoding, conversion, the KV cache and the matmuls.
define:
  - &formats [e4m3fn, e4m3fnuz, e5m2, e5m2fnuz]
  - &dtypes [float16, bfloat16, float32]
  - &layouts [sliced, transposed, unaligned]
  - &granularities
    - {granularity: [tensor, token]}
    - {granularity: [group, block], group_size: 128}
  - &sums [normal, uniform, outliers, exact, one_hot, extreme, cancelling]
  - &real
    hub: HuggingFaceTB/SmolLM2-135M-Instruct
    file: model.safetensors
    tensors: model.layers.11.mlp.down_proj.weight

cases:
  - op: fp8_dequant
    inputs: every_code
    grid: {format: *formats, out_dtype: *dtypes, granularity: token, m: 8, k: 256}
  - op: fp8_dequant
    grid: {out_dtype: bfloat16, m: 131, k: 267}
    each: *granularities
  - op: fp8_dequant
    each: [{m: 0}, {m: 9, layout: *layouts}]

  - op: fp8_to_fnuz
    inputs: every_code
    each: [{granularity: [tensor, token], m: 11, k: 267}, {m: 0}, {m: 4, layout: [sliced, unaligned]}]

  - op: kv_cache_quant
    inputs: [boundaries, saturating]
    grid: {format: *formats, granularity: tensor}
  - op: kv_cache_quant
    inputs: [outliers, zeros]
    grid: {format: [e4m3fn, e4m3fnuz], granularity: head, dtype: bfloat16, heads: 5, head_size: 80}
  - op: kv_cache_quant
    each: [{m: 0}, {dtype: float32, m: 131, heads: 1}, {layout: [sliced, unaligned]}]

  - op: scaled_mm
    inputs: [exact, one_hot]
    grid: {m: 35, n: 272, k: 384}
    each:
      - {granularity: [tensor, token, block], out_dtype: bfloat16}
      - {format: [e4m3fnuz, e5m2], granularity: token}
  - op: [scaled_mm, fp8_weight_matmul]
    inputs: exact
    grid: {granularity: [tensor, block], m: [1, 16, 128], n: 128, k: 256}
  - op: scaled_mm
    inputs: [extreme, cancelling]
    grid: {format: [e4m3fn, e4m3fnuz], m: 4, n: 16, k: 1024}
  - op: scaled_mm
    inputs: uniform
    grid: {granularity: [tensor, token], out_dtype: bfloat16, m: 16, n: 16, k: 8192}
  - op: scaled_mm
    inputs: outliers
    each:
      - {granularity: [tensor, token], bias: true, m: 131, n: 48, k: 208}
      - {granularity: block, bias: [false, true], out_dtype: float32, m: 5, n: 259, k: 267}
      - {m: [0, 1]}
      - {layout: *layouts}
  # More tiles than a GPU has multiprocessors, so that a block takes a second one.
  - op: scaled_mm
    inputs: exact
    grid: {granularity: token, out_dtype: bfloat16, m: 2310, n: 2304, k: 128, sampled: true}
  - op: scaled_mm
    profile: standard
    inputs: exact
    grid: {granularity: token, out_dtype: bfloat16, m: 2310, n: 2304, k: 128}

  - op: fp8_weight_matmul
    inputs: [exact, one_hot]
    grid: {m: 35, n: 192, k: 384}
    each:
      - {granularity: [tensor, channel, block]}
      - {format: [e4m3fn, e4m3fnuz, e5m2], granularity: channel, dtype: bfloat16}
  - op: fp8_weight_matmul
    inputs: [extreme, cancelling, uniform]
    grid: {m: 4, n: 64, k: 1024}
  - op: fp8_weight_matmul
    inputs: outliers
    each:
      - {granularity: [channel, block], bias: true, dtype: [bfloat16, float32], m: 5, n: 131, k: 267}
      - {m: [0, 1, 131], bias: true}
      - {layout: *layouts}

  - op: fp8_dequant
    profile: standard
    inputs: every_code
    grid: {format: *formats, out_dtype: *dtypes, m: 133, k: 400}
    each: *granularities
  - op: kv_cache_quant
    profile: standard
    inputs: [outliers, boundaries, saturating, zeros]
    grid: {format: *formats, granularity: [tensor, head], dtype: *dtypes, m: 67, heads: 4, head_size: 128}
  - op: scaled_mm
    profile: standard
    inputs: *sums
    grid: {format: *formats, granularity: [tensor, token, block], out_dtype: [float16, bfloat16], m: 133, n: 272, k: 512}
  - op: scaled_mm
    profile: standard
    inputs: [normal, uniform]
    grid: {granularity: [tensor, token, block], out_dtype: bfloat16, repeat: 3}
    each: [{m: 512, n: 1024, k: 1024, bias: [false, true]}, {m: [1, 33], n: 256, k: 8192}]
  - op: scaled_mm
    profile: standard
    inputs: exact
    grid: {format: [e4m3fn, e4m3fnuz], m: 2310, n: 2304, k: 256}
    each: [{granularity: [tensor, block]}, {granularity: token, bias: true}]
  - op: fp8_weight_matmul
    profile: standard
    inputs: exact
    grid: {granularity: [channel, block], m: 2310, n: 2304, k: 256}
  - op: fp8_weight_matmul
    profile: standard
    inputs: *sums
    grid: {format: *formats, granularity: [tensor, channel, block], m: 133, n: 192, k: 512}
  - op: fp8_weight_matmul
    profile: standard
    inputs: [outliers, one_hot]
    grid: {granularity: [tensor, channel, block], dtype: [bfloat16, float32], bias: true, m: [1, 67], n: 256, k: 4096}
  - op: [fp8_dequant, fp8_to_fnuz, scaled_mm]
    profile: standard
    source: *real
    grid: {granularity: [tensor, token]}
  - op: fp8_weight_matmul
    profile: standard
    source: *real
    grid: {granularity: [channel, block], dtype: bfloat16}

  - op: [fp8_dequant, fp8_to_fnuz, kv_cache_quant, scaled_mm, fp8_weight_matmul]
    fit: all
